"""Puts our sessions behind onnxruntime's own classes, for libraries that cannot be changed.

The classes are changed in place, so that this also reaches names that were imported earlier.
"""

from mortise.adapters.opening import Providers, requests_of
from mortise.runtime.selection import preferred_names


def install(providers: Providers | None = None) -> None:
    """Run every later `onnxruntime.InferenceSession` with these providers ahead of its own.

    None means those in `MORTISE_PROVIDERS`, or else the default ones. Whatever Mortise cannot do
    is left to onnxruntime, and the reason is logged.
    """
    requests = requests_of(providers, None) or [(name, {}) for name in preferred_names()]
    # First, because under `mortise exec` this import calls `install` too.
    import onnxruntime  # noqa: F401

    from mortise.adapters.takeover import patches

    patches.apply(requests)


def uninstall() -> None:
    """Undo `install`. The sessions that exist stay ours."""
    import onnxruntime  # noqa: F401

    from mortise.adapters.takeover import patches

    patches.revert()
