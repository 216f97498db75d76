"""Finds the OpenCL devices, and asks each what it can do."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import pyopencl as cl

from mortise.compiler.errors import DeviceFault, InvalidArgument
from mortise.providers.opencl.driver.exiting import ExitGuard
from mortise.providers.opencl.driver.features import Feature, features_of
from mortise.system import host

_NO_DRIVER = (
    "no OpenCL driver was found; install your GPU's (on Debian, nvidia-opencl-icd, "
    "intel-opencl-icd or mesa-opencl-icd), or for the CPU, pip install 'pyopencl[pocl]'"
)
_OLD_POCL = (
    "the only OpenCL driver is a PoCL that is older than this CPU, and cannot compile for it; "
    "install a later one, such as Debian's pocl-opencl-icd"
)
_POCL = "Portable Computing Language"
_FORKED = (
    "OpenCL was in use before this process was forked, and drivers do not survive that; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    driver: str
    is_cpu: bool
    compute_units: int
    largest_group: int
    local_bytes: int
    largest_buffer: int
    alignment: int
    has_doubles: bool
    divides_exactly: bool
    caches_programs: bool
    """Whether the driver keeps its binaries itself, and asking for them would compile again."""
    features: tuple[Feature, ...] = ()
    largest_image: int = 0
    """In pixels, for an image over a buffer."""
    version: str = ""
    """Some updates of a driver change only this."""
    has_fma: bool = True
    """Otherwise the driver emulates `fma`, which is slow."""
    has_subnormals: bool = True
    """Otherwise arithmetic takes a float32 below 2^-126 for 0."""

    @property
    def is_pocl(self) -> bool:
        return self.is_cpu and self.driver.startswith(_POCL)

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset(feature.name for feature in self.features)

    @classmethod
    def of(cls, device: cl.Device) -> DeviceInfo:
        exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return cls(
            name=device.name.strip(),
            vendor=device.vendor.strip(),
            driver=f"{device.platform.name} {device.driver_version}".strip(),
            is_cpu=not device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR),
            compute_units=device.max_compute_units,
            largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            largest_buffer=device.max_mem_alloc_size,
            alignment=device.mem_base_addr_align // 8,
            has_doubles="cl_khr_fp64" in device.extensions.split(),
            divides_exactly=bool(device.single_fp_config & exact),
            caches_programs=device.platform.name == _POCL,
            features=features_of(
                device.name,
                device.extensions.split(),
                has_images=bool(device.image_support),
                is_gpu=bool(device.type & cl.device_type.GPU),
            ),
            largest_image=device.image_max_buffer_size if device.image_support else 0,
            version=f"{device.version.strip()}; {device.platform.version.strip()}",
            has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
            has_subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        )


@cache
def _first_process() -> int:
    return os.getpid()


def require_own_process() -> None:
    """Call this before the driver, whose threads a forked process would wait for in vain."""
    if os.getpid() != _first_process():
        raise DeviceFault(_FORKED)


@contextmanager
def driver_call(what: str) -> Iterator[None]:
    """Reports the driver's errors as the device's fault."""
    require_own_process()
    try:
        with ExitGuard():
            yield
    except cl.Error as error:
        raise DeviceFault(f"OpenCL could not {what}: {error}") from error


def optional_query(device: cl.Device, name: str) -> int:
    """0 if the driver's version of OpenCL has not got the query yet, or has dropped it."""
    try:
        return int(getattr(device, name))
    except (cl.Error, AttributeError):
        return 0


def _devices_of(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [d for d in platform.get_devices() if d.available and d.compiler_available]
    except cl.Error:  # One broken driver must not hide the others.
        return []


@cache
def _installed_devices() -> list[cl.Device]:
    require_own_process()
    try:
        # A driver that is registered twice, as in some containers, is listed twice.
        platforms = dict.fromkeys(cl.get_platforms())
        found = [device for platform in platforms for device in _devices_of(platform)]
    except cl.Error:
        return []
    # The version reads "OpenCL C <major>.<minor> ...".
    return [d for d in found if d.opencl_c_version.split()[2] >= "1.2" and d.endian_little]


def _knows_its_processor(device: cl.Device) -> bool:
    """PoCL's wheel offers a device on CPUs that its LLVM has never heard of, such as Zen 5."""
    if device.platform.name != _POCL or not device.driver_version.startswith("3.0"):
        return True
    try:
        cl.Program(cl.Context([device]), " ").build()
    except cl.Error as error:  # Any other fault is reported by the build that meets it.
        return "unknown target CPU" not in str(error)
    return True


def _code_refusal(device: cl.Device) -> str | None:
    """A CPU's driver generates code into this process, and may crash where that is forbidden.

    PoCL loads its kernels from files, which such policies allow.
    """
    if device.platform.name == _POCL or not DeviceInfo.of(device).is_cpu:
        return None
    reason = host.executable_memory_refusal()
    return reason and f"the driver {device.platform.name!r} generates code, and {reason}"


def _profile_refusal(device: cl.Device) -> str | None:
    """The embedded profile may leave out what every kernel relies on."""
    floats, is_full = cl.device_fp_config, device.profile.strip() == "FULL_PROFILE"
    needs = {
        "64-bit integers": is_full or "cles_khr_int64" in device.extensions.split(),
        "infinities and NaNs": device.single_fp_config & floats.INF_NAN,
        "rounding to nearest": device.single_fp_config & floats.ROUND_TO_NEAREST,
    }
    lacking = ", ".join(name for name, has in needs.items() if not has)
    return f"{device.name.strip()!r} lacks {lacking}, which the kernels need" if lacking else None


def _refusal(device: cl.Device) -> str | None:
    return _profile_refusal(device) or _code_refusal(device)


def require_usable(device: cl.Device) -> None:
    """Call this before the driver may compile: the process can lose that right at any time."""
    if reason := _refusal(device):
        raise DeviceFault(reason)


def has_gpu() -> bool:
    devices = _installed_devices() if os.getpid() == _first_process() else []
    return any(not DeviceInfo.of(device).is_cpu for device in devices)


@cache
def all_devices() -> dict[str, cl.Device]:
    """By their names, `gpu:N` and `cpu:N`; GPUs first."""
    usable = [d for d in _installed_devices() if _knows_its_processor(d) and not _refusal(d)]
    cpus = [device for device in usable if DeviceInfo.of(device).is_cpu]
    kinds = {"gpu": [device for device in usable if device not in cpus], "cpu": cpus}
    return {f"{kind}:{n}": x for kind, devices in kinds.items() for n, x in enumerate(devices)}


def unavailable_reason() -> str | None:
    if os.getpid() != _first_process():
        return _FORKED
    if all_devices():
        return None
    if not _installed_devices():
        return _NO_DRIVER
    return next(filter(None, map(_refusal, _installed_devices())), _OLD_POCL)


def resolve(name: str | None) -> str:
    """The full name of a device; by default, of the best."""
    if reason := unavailable_reason():
        raise InvalidArgument(reason)
    devices = all_devices()
    full = next(iter(devices)) if name is None else name if ":" in name else f"{name}:0"
    if full not in devices:
        known = ", ".join(f"{key} ({device.name.strip()})" for key, device in devices.items())
        raise InvalidArgument(f"there is no OpenCL device {name!r}; there are: {known}")
    return full
