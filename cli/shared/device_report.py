"""`mortise providers --check`: plain lines that can be pasted into a bug report."""

import platform
from typing import Any

from mortise.cli.shared.display import say
from mortise.compiler.release import release
from mortise.providers import registry
from mortise.runtime.selection import default_names
from mortise.system import host

_TRAITS = {
    "has_doubles": "float64",
    "has_subnormals": "subnormals",
    "has_fma": "fma",
    "divides_exactly": "exact division",
}


def gathered() -> dict[str, Any]:
    simd, opencl = map(registry.unavailable_reason, (registry.SIMD, registry.OPENCL))
    checked, default = [], None
    if opencl is None:
        from mortise.providers.opencl.checks import ranking, report

        checked = report.check_devices()
        default = ranking.best_gpu() or checked[0]["id"]
    return {
        "release": release(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": host.usable_cores(),
        "simd": simd or registry.find(registry.SIMD).devices()[0].description,
        "opencl_absence": opencl,
        "devices": checked,
        "default_device": default,
        "default": default_names(),
    }


def show(report: dict[str, Any]) -> None:
    say("Mortise {release}, Python {python}, {system}".format_map(report))
    say("Simd: {simd}; {cores} cores".format_map(report))
    if report["opencl_absence"]:
        say(f"OpenCL cannot run here: {report['opencl_absence']}")
    for device in report["devices"]:
        say("\n{id}: {name} ({vendor})".format_map(device))
        for label, text in _lines(device):
            say(f"  {label:<10}{text}")
    say(f"\nA session uses {', '.join(report['default'])} by default.")
    if report["default_device"]:
        say(f"OpenCL's default device is {report['default_device']}.")


def _lines(device: dict[str, Any]) -> list[tuple[str, str]]:
    limits = (
        "{compute_units} compute units, groups of {largest_group}, "
        "{local_bytes:,} bytes of local memory, buffers of {largest_buffer:,} bytes"
    )
    has = [text for name, text in _TRAITS.items() if device[name]]
    lacks = [text for text in _TRAITS.values() if text not in has]
    return [
        ("driver", device["driver"]),
        ("version", device["version"]),
        ("limits", limits.format_map(device)),
        ("has", ", ".join([*has, *device["features"]]) or "no optional feature"),
        *[("lacks", ", ".join(lacks))] * bool(lacks),
        *_self_test(device["self_test"]),
        ("speed", _speed(device["timing"])),
    ]


def _self_test(outcome: dict[str, Any]) -> list[tuple[str, str]]:
    if outcome["failure"]:
        return [("self-test", outcome["failure"])]
    kinds = {kind: outcome[kind] for kind in ("variants", "features") if outcome[kind]}
    counts = " and ".join(
        f"{list(found.values()).count(None)} of {len(found)} {kind}"
        for kind, found in kinds.items()
    )
    failed = (item for found in kinds.values() for item in found.items() if item[1])
    return [("self-test", f"{counts} passed"), *(("failed", ": ".join(item)) for item in failed)]


def _speed(timing: dict[str, Any]) -> str:
    if timing["failure"]:
        return f"not measured: {timing['failure']}"
    own, simd = timing["seconds"], timing["simd_seconds"]
    rival = f", and {simd * 1e3:.2f} ms on Simd: {simd / own:.2f} times its speed" if simd else ""
    return f"{own * 1e3:.2f} ms{rival}"
