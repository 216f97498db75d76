"""Times each GPU against Simd, since a small one is often slower than the CPU beside it."""

from __future__ import annotations

import contextlib
import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import pyopencl as cl

from mortise.compiler.errors import DeviceFault
from mortise.compiler.lazy import LazyModule
from mortise.providers import registry
from mortise.providers.opencl.checks.memory import are_checks_on, remembered
from mortise.providers.opencl.checks.self_test import Verdict, verdict_on
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.system import host

if TYPE_CHECKING:
    from mortise.providers.opencl.checks import isolation
else:
    isolation = LazyModule("mortise.providers.opencl.checks.isolation")

_RUN = "mortise.providers.opencl.checks.running:timings"
_WORTH_A_GPU = 1.25
"""A smaller lead may be noise, and does not pay for a GPU's slower start."""


class Timing(NamedTuple):
    seconds: float | None
    simd_seconds: float | None
    failure: str | None = None

    @property
    def beats_simd(self) -> bool:
        return (self.seconds or math.inf) * _WORTH_A_GPU < (self.simd_seconds or math.inf)


def timing_of(device: cl.Device, *, afresh: bool = False) -> Timing:
    """Equal GPUs share a measurement. One that could not be finished is not remembered."""
    info = DeviceInfo.of(device)

    def measure() -> Timing:
        with isolation.DeviceProcess(device) as process:
            first = Timing(None, None)
            with contextlib.suppress(isolation.Failed):
                first = Timing(*process.call(_RUN, info, Verdict()))
            if first.seconds and not first.beats_simd:
                return first  # It is spared the self-test, which takes longer.
            verdict = verdict_on(device, info)
            if verdict.failure:
                return Timing(None, None, verdict.failure)
            if first.seconds and not verdict.failures:
                return first
            try:
                return Timing(*process.call(_RUN, verdict.applied_to(info), verdict))
            except isolation.Failed as error:
                return Timing(None, None, str(error))

    is_absent = registry.unavailable_reason(registry.SIMD)
    rival = None if is_absent else (registry.find(registry.SIMD).devices(), host.usable_cores())
    try:
        return Timing(*remembered(("ranking", info, rival), measure, afresh=afresh))
    except DeviceFault as fault:
        return Timing(None, None, str(fault))


@cache
def timings() -> dict[str, Timing]:
    """The timing of each GPU by its name, the fastest first."""
    found = {name: timing_of(devices.all_devices()[name]) for name in _gpus()}
    return dict(sorted(found.items(), key=lambda item: item[1].seconds or math.inf))


def _gpus() -> list[str]:
    names = devices.all_devices() if devices.has_gpu() else ()
    return [name for name in names if name.startswith("gpu")]


def has_gpu_worth_using() -> bool:
    if not _gpus() or not are_checks_on():
        return bool(_gpus())
    return next(iter(timings().values())).beats_simd


def best_gpu() -> str | None:
    """The name of the fastest GPU. None if there are fewer than two, or the checks are off."""
    return next(iter(timings())) if len(_gpus()) > 1 and are_checks_on() else None
