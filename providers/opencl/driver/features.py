"""What a device may offer beyond the core of OpenCL C 1.2, and how each vendor spells it.

Kernels call the same few functions on every device. A program begins with the definitions that
its kernels use, so a new spelling of a feature is one more entry here.
"""

from collections.abc import Collection
from typing import NamedTuple

SUB_GROUPS = "sub-groups"
"""`sub_group_width()`, `sub_group_place()` in the work-group, and `exchange(bits, lane_mask)`."""
INTEGER_DOT = "integer dot products"
"""`dot_bytes(unsigned_bytes, signed_bytes, sum)`."""
HALF_ARITHMETIC = "half arithmetic"
IMAGES = "images"


class Feature(NamedTuple):
    name: str
    marker: str
    """A kernel that uses the feature has this in its text."""
    source: str
    standard: str = "CL1.2"
    """The version of OpenCL C in which the driver declares its functions."""


def _sub_groups(width: str, place: str, exchange: str, standard: str = "CL1.2") -> Feature:
    source = f"""\
uint sub_group_width() {{ return {width}; }}
uint sub_group_place() {{ return {place}; }}
#define exchange(bits, mask) {exchange}
"""
    return Feature(SUB_GROUPS, "sub_group_", source, standard)


def _dot(body: str, standard: str = "CL1.2") -> Feature:
    source = f"int dot_bytes(uint a, uint b, int sum) {{ {body} }}\n"
    return Feature(INTEGER_DOT, "dot_bytes(", source, standard)


# The specification does not say which work-items form a sub-group, so kernels renumber them.
_PLACE = "get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id()"
_SHUFFLE_PTX = (
    '({ uint got; __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"'
    ' : "=r"(got) : "r"(bits), "r"(mask)); got; })'
)
_DOT_PTX = '__asm__("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); return sum;'
# AMD multiplies signed bytes, so `a` loses 128, and the second product gives that back.
_DOT_AMD = (
    "return __builtin_amdgcn_sdot4(a ^ 0x80808080, b, sum, false)"
    " - __builtin_amdgcn_sdot4(0x80808080, b, 0, false);"
)
_SHUFFLE_AMD = "__builtin_amdgcn_ds_bpermute((get_local_id(0) ^ (mask)) * 4, bits)"
_AMD_WITH_DOT = ("gfx906", "gfx908", "gfx90a", "gfx94", "gfx95", "gfx103")
_HALF = Feature(HALF_ARITHMETIC, "half_math", "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n")


def features_of(name: str, extensions: Collection[str], *, has_images: bool) -> tuple[Feature, ...]:
    """By the device's name and extensions. The self-test decides which of them really work."""
    found = []
    if "cl_intel_subgroups" in extensions:
        shuffle = "intel_sub_group_shuffle_xor(bits, mask)"
        found.append(_sub_groups("get_max_sub_group_size()", _PLACE, shuffle))
    elif "cl_khr_subgroup_shuffle" in extensions:
        shuffle = "sub_group_shuffle_xor(bits, mask)"
        found.append(_sub_groups("get_max_sub_group_size()", _PLACE, shuffle, "CL3.0"))
    elif "cl_nv_compiler_options" in extensions:
        found.append(_sub_groups("32", "get_local_id(0)", _SHUFFLE_PTX))
    elif "cl_amd_device_attribute_query" in extensions and name.startswith("gfx"):
        found.append(_sub_groups("32", "get_local_id(0)", _SHUFFLE_AMD))

    if "cl_khr_integer_dot_product" in extensions:
        found.append(_dot("return dot_4x8packed_us_int(a, b) + sum;", "CL3.0"))
    elif "cl_nv_compiler_options" in extensions:
        found.append(_dot(_DOT_PTX))
    elif "cl_amd_device_attribute_query" in extensions and name.startswith(_AMD_WITH_DOT):
        found.append(_dot(_DOT_AMD))

    # NVIDIA's driver builds half arithmetic without advertising it.
    if "cl_khr_fp16" in extensions or "cl_nv_compiler_options" in extensions:
        found.append(_HALF)
    if has_images:
        found.append(Feature(IMAGES, "image1d_buffer_t", ""))
    return tuple(found)
