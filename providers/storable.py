"""What a provider adds to the contract so that its sessions can be stored."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mortise.providers.contract import Provider

Fingerprint = dict[str, Any]
"""Numbers and text, by the words in which a message names them."""


class NotStorable(Exception):
    """Says why a session can neither be stored nor be loaded."""


def difference(stored: Fingerprint, wanted: Fingerprint) -> str | None:
    for name in wanted | stored:
        if (then := stored.get(name)) != (now := wanted.get(name)):
            return f"it was made with {name} {then!r}, and the session has {now!r}"
    return None


class StorableProvider(Provider):
    """Its executables can be pickled. The provider itself is made anew, and never stored."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """All that its answers and its executables depend on. It may raise `NotStorable`."""

    def mismatch(self, stored: Fingerprint) -> str | None:
        """Why it cannot run what a provider with that fingerprint has compiled."""
        return difference(stored, self.fingerprint())

    def adopt(self, stored: Fingerprint) -> None:
        """Compile like that provider from now on, so that new variants share its weights."""


def fingerprints_of(providers: Sequence[Provider]) -> dict[str, Fingerprint]:
    found = {}
    for provider in providers:
        # A subclass from elsewhere may change without any change of our release.
        is_ours = type(provider).__module__.startswith("mortise.")
        if not (is_ours and isinstance(provider, StorableProvider)):
            raise NotStorable(f"{provider.name} is not one of Mortise's own providers")
        found[provider.name] = provider.fingerprint()
    return found
