"""The ways in which our providers can generate code for a model here."""

from typing import NamedTuple

from mortise.providers.simd.native.target import host_targets
from tests.harness.running import OUR_PROVIDERS, SIMD, open_session


class Setup(NamedTuple):
    provider: str
    isa: str | None = None
    fusion: bool = True

    @property
    def name(self):
        parts = (
            self.provider.removesuffix("ExecutionProvider"),
            self.isa,
            not self.fusion and "unfused",
        )
        return "-".join(filter(None, parts)).lower()

    def open(self, model, **settings):
        provider = self.provider, {"isa": self.isa} if self.isa else {}
        return open_session(provider, model, fusion=self.fusion, **settings)


SETUPS = {
    setup.name: setup
    for setup in (
        *(Setup(provider, fusion=fusion) for provider in OUR_PROVIDERS for fusion in (True, False)),
        *(Setup(SIMD, isa) for isa in list(host_targets())[1:]),
    )
}
TARGETS = [name for name, setup in SETUPS.items() if setup.fusion]
"""One setup for each provider and instruction set."""
