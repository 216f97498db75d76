"""What onnxruntime gets when it registers the library: an `OrtEpFactory` for each provider."""

from collections.abc import Callable
from functools import cache

from mortise import __version__
from mortise.adapters.plugin import abi, provider
from mortise.adapters.plugin.abi import Pointer, api, check, ffi, forever, text
from mortise.providers import registry

_CPU = 0


@cache
def connect(library_path: str, offered: Callable[[], list[str]]) -> None:
    """Make the library's entry point lead here."""

    def create_factories(
        registered_as: Pointer, base: Pointer, factories: Pointer, room: int, count: Pointer
    ) -> None:
        abi.bind(base)
        names = offered()
        # There is room for only a few. Any other can be registered alone, under its own name.
        names = [text(registered_as)] if text(registered_as) in names else names[:room]
        factories[0 : len(names)] = list(map(_factory, names))
        count[0] = len(names)

    library = forever(ffi.dlopen(library_path))
    kind = ffi.typeof(library.mortise_create_factories)
    library.mortise_create_factories = abi.callback(kind, create_factories)


@cache
def _factory(name: str) -> Pointer:
    def create(*arguments: Pointer) -> None:
        *_, options, logger, result = arguments
        result[0] = provider.create(registry.find(name), options, logger)

    fields = abi.methods(
        "Factory",
        GetName=_constant(name),
        GetVendor=_constant("Mortise"),
        GetVendorId=lambda _: 0,
        GetVersion=_constant(__version__),
        GetSupportedDevices=_offer_host,
        CreateEp=create,
        ReleaseEp=lambda _, ep, release=provider.release: release(ep),
        CreateDataTransfer=_no_transfer,
        IsStreamAware=lambda _: False,
    )
    return forever(ffi.new("Factory *", fields))


def _constant(words: str) -> Callable[[Pointer], Pointer]:
    characters = ffi.new("char[]", words.encode())
    return lambda _: characters


def _offer_host(
    factory: Pointer, devices: Pointer, known: int, offers: Pointer, room: int, count: Pointer
) -> None:
    """Tensors enter and leave in the host's memory, whichever device the provider computes on."""
    hosts = [device for device in devices[0:known] if api["HardwareDevice_Type"](device) == _CPU]
    count[0] = min(len(hosts), room, 1)
    if count[0]:
        check(api["CreateEpDevice"](factory, hosts[0], ffi.NULL, ffi.NULL, offers))


def _no_transfer(_: Pointer, transfer: Pointer) -> None:
    transfer[0] = ffi.NULL
