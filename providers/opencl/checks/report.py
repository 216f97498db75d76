"""Checks every device again, and gathers what a bug report needs."""

from dataclasses import asdict
from typing import Any

import pyopencl as cl

from mortise.compiler.errors import DeviceFault
from mortise.providers.opencl.checks import ranking, self_test
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.devices import DeviceInfo


def check_devices() -> list[dict[str, Any]]:
    """The new results replace those that were remembered."""
    found = [_checked(name, device) for name, device in devices.all_devices().items()]
    ranking.timings.cache_clear()
    return found


def _checked(name: str, device: cl.Device) -> dict[str, Any]:
    info = DeviceInfo.of(device)
    try:
        verdict = self_test.verdict_on(device, info, afresh=True)
    except DeviceFault as fault:
        verdict = self_test.Verdict(failure=str(fault))
    timing = ranking.timing_of(device, afresh=True)
    return {
        "id": name,
        **asdict(info),
        "features": [feature.name for feature in info.features],
        "self_test": asdict(verdict),
        "timing": timing._asdict() | {"beats_simd": timing.beats_simd},
    }
