"""`mortise providers`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from mortise.cli.shared import device_report, options
from mortise.cli.shared.display import say, show_json
from mortise.compiler.errors import Unsupported
from mortise.providers import Option, registry
from mortise.runtime.selection import default_names

Check = Annotated[
    bool, typer.Option("--check", help="Test each OpenCL device, and time it against Simd.")
]


def providers(as_json: options.Json = False, check: Check = False) -> None:
    """List the execution providers with their devices and options, or why they cannot run.

    \b
    Examples:
      mortise providers
      mortise providers --json
      mortise providers --check
    """
    if check:
        report = device_report.gathered()
        show_json(report) if as_json else device_report.show(report)
        return
    available = registry.available()
    names = [*available, *(name for name in registry.names() if name not in available)]
    found = list(map(_describe, names))
    plugin = _plugin()
    if as_json:
        show_json({"default": default_names(), "providers": found, "plugin": plugin})
        return
    for provider in found:
        _show(provider)
    say(f"A session uses {', '.join(default_names())} by default, and fallbacks run the rest.")
    if plugin["available"]:
        say(f"Stock onnxruntime can load {', '.join(plugin['providers'])} as plugins.")
    else:
        say(plugin["reason"])


def _plugin() -> dict[str, Any]:
    from mortise.adapters import plugin

    try:
        plugin.get_library_path()
    except Unsupported as error:
        return {"available": False, "reason": str(error)}
    return {"available": True, "providers": plugin.get_ep_names()}


def _describe(name: str) -> dict[str, Any]:
    if reason := registry.unavailable_reason(name):
        return {"name": name, "available": False, "reason": reason}
    provider = registry.find(name)
    return {
        "name": name,
        "available": True,
        "fallback": name in registry.FALLBACKS,
        "devices": list(map(asdict, provider.devices())),
        "capabilities": asdict(provider.capabilities),
        "options": list(map(_option, provider.accepted_options)),
    }


def _option(option: Option) -> dict[str, Any]:
    default = None if option.default is None else str(option.default)
    return {
        "name": option.name,
        "description": option.description,
        "choices": option.choices,
        "default": default,
    }


def _show(provider: dict[str, Any]) -> None:
    say(provider["name"] + " (a fallback)" * provider.get("fallback", False))
    if not provider["available"]:
        say(f"  cannot run here: {provider['reason']}\n")
        return
    for device in provider["devices"]:
        say(f"  device   {device['id']}: {device['description']}")
    for label, wanted in (("supports", True), ("lacks   ", False)):
        if names := [name for name, has in provider["capabilities"].items() if has == wanted]:
            say(f"  {label} {', '.join(names)}")
    for option in provider["options"]:
        choices = f" = {' | '.join(option['choices'])}" if option["choices"] else ""
        default = f" The default is {option['default']}." if option["default"] else ""
        say(f"  option   {option['name']}{choices}: {option['description']}{default}")
    say()
