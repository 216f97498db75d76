"""What a device may offer beyond the core of OpenCL C 1.2, and how each vendor spells it.

Kernels call the same few functions on every device. A program begins with the definitions that
its kernels use, so a new spelling of a feature is one more entry here.
"""

from collections.abc import Collection
from typing import NamedTuple

SUB_GROUPS = "sub-groups"
"""`sub_group_place()` in the work-group, and `exchange(bits, mask)`, which gives the bits of the
work-item whose place differs by that mask. The mask has to be below `sub_group_width()`."""
INTEGER_DOT = "integer dot products"
"""`dot_bytes(unsigned_bytes, signed_bytes, sum)`, and `dot_signed_bytes`."""
HALF_ARITHMETIC = "half arithmetic"
"""The type `half`, and `multiply_add_halves(a, b, c)` for it and its vectors."""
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


def _dot(mixed: str, signed: str, standard: str = "CL1.2") -> Feature:
    source = f"""\
int dot_bytes(uint a, uint b, int sum) {{ {mixed} }}
int dot_signed_bytes(uint a, uint b, int sum) {{ {signed} }}
"""
    return Feature(INTEGER_DOT, "_bytes(", source, standard)


def _halves(multiply_add: str) -> Feature:
    source = f"""\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define multiply_add_halves(a, b, c) ({multiply_add})
"""
    return Feature(HALF_ARITHMETIC, "multiply_add_halves(", source)


# The specification does not say which work-items form a sub-group, so kernels renumber them.
_PLACE = "get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id()"
_SHUFFLE_PTX = (
    '({ uint got; __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"'
    ' : "=r"(got) : "r"(bits), "r"(mask)); got; })'
)
_DOT_KHR = "return dot_4x8packed_{}s_int(a, b) + sum;"
_DOT_PTX = '__asm__("dp4a.{}32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); return sum;'
_DOT_AMD = "__builtin_amdgcn_sdot4({}, false)"
# AMD multiplies only signed bytes, so `a` loses 128, and the second product gives that back.
_MIXED_AMD = f"{_DOT_AMD.format('a ^ 0x80808080, b, sum')} - {_DOT_AMD.format('0x80808080, b, 0')}"
_SHUFFLE_AMD = "__builtin_amdgcn_ds_bpermute((get_local_id(0) ^ (mask)) * 4, bits)"
_AMD_WITH_DOT = ("gfx906", "gfx908", "gfx90a", "gfx94", "gfx95", "gfx103")


def features_of(
    name: str, extensions: Collection[str], *, has_images: bool, is_gpu: bool = True
) -> tuple[Feature, ...]:
    """By the device's name and extensions. The self-test decides which of them really work."""
    found = []
    if "cl_intel_subgroups" in extensions:
        # A GPU's compiler chooses 8, 16 or 32 too late to remove the branches for the others.
        width = "8" if is_gpu else "get_max_sub_group_size()"
        shuffle = "intel_sub_group_shuffle_xor(bits, mask)"
        found.append(_sub_groups(width, _PLACE, shuffle))
    elif "cl_khr_subgroup_shuffle" in extensions:
        shuffle = "sub_group_shuffle_xor(bits, mask)"
        found.append(_sub_groups("get_max_sub_group_size()", _PLACE, shuffle, "CL3.0"))
    elif "cl_nv_compiler_options" in extensions:
        found.append(_sub_groups("32", "get_local_id(0)", _SHUFFLE_PTX))
    elif "cl_amd_device_attribute_query" in extensions and name.startswith("gfx"):
        found.append(_sub_groups("32", "get_local_id(0)", _SHUFFLE_AMD))

    if "cl_khr_integer_dot_product" in extensions:
        found.append(_dot(_DOT_KHR.format("u"), _DOT_KHR.format("s"), "CL3.0"))
    elif "cl_nv_compiler_options" in extensions:
        found.append(_dot(_DOT_PTX.format("u"), _DOT_PTX.format("s")))
    elif "cl_amd_device_attribute_query" in extensions and name.startswith(_AMD_WITH_DOT):
        found.append(_dot(f"return {_MIXED_AMD};", f"return {_DOT_AMD.format('a, b, sum')};"))

    if "cl_khr_fp16" in extensions:
        found.append(_halves("fma(a, b, c)"))
    elif "cl_nv_compiler_options" in extensions:  # It has the operators, though it does not say so.
        found.append(_halves("(a) * (b) + (c)"))
    if has_images:
        found.append(Feature(IMAGES, "image1d_buffer_t", ""))
    return tuple(found)
