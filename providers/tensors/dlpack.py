"""DLPack by way of NumPy, which takes no bare capsules and lacks bfloat16 and the 8-bit floats.

Such types pass through NumPy as unsigned integers, by a change of the type code in the capsule.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from mortise.compiler.arrays import Array
from mortise.compiler.lazy import LazyModule
from mortise.providers.tensors.host import BorrowedMemory, address_of

if TYPE_CHECKING:
    import ml_dtypes
else:
    ml_dtypes = LazyModule("ml_dtypes")

CPU, OPENCL = 1, 4
"""DLPack's numbers for devices."""

_UNSIGNED = 1
_TYPES = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
"""By DLPack's code and the number of bits, the names in ml_dtypes."""
_CODES = {name: code for (code, _), name in _TYPES.items()}

_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_TENSOR_OFFSETS = {_PLAIN: 0, _VERSIONED: 32}
"""In the versioned form, a version, a context, a deleter and flags come before the `DLTensor`."""
_DEVICE_OFFSET, _TYPE_OFFSET = 8, 20
"""A `DLTensor` has the data pointer, the device, the rank, and then the type's code and width."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _CapsuleHolder:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def device_of(source: Any) -> int:
    if _is_capsule(source) and _name_of(source) in _TENSOR_OFFSETS:
        return ctypes.c_int32.from_address(_tensor_in(source) + _DEVICE_OFFSET).value
    return int(source.__dlpack_device__()[0]) if hasattr(source, "__dlpack_device__") else CPU


def import_array(source: Any) -> Array:
    """From an object with `__dlpack__`, or from a capsule, which is used up."""
    capsule = _capsule_of(source)
    is_plain, element = _name_of(capsule) == _PLAIN, _element_type(capsule)
    code, dtype = element[0], _TYPES.get((element[0], element[1]))
    if dtype is not None:
        element[0] = _UNSIGNED
    try:
        array = np.from_dlpack(_CapsuleHolder(capsule))
    except BaseException:
        element[0] = code
        raise
    if is_plain and array.size and array.flags.c_contiguous:
        # This form has no flag for read-only memory, and NumPy alone takes that to mean read-only.
        memory = np.asarray(BorrowedMemory(address_of(array), array.nbytes, array))
        array = memory.view(array.dtype).reshape(array.shape)
    return array if dtype is None else array.view(getattr(ml_dtypes, dtype))


def export_array(array: Array, **arguments: Any) -> Any:
    code = _CODES.get(array.dtype.type.__name__)
    if code is None:
        return array.__dlpack__(**arguments)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**arguments)
    _element_type(capsule)[0] = code
    return capsule


def _is_capsule(source: object) -> bool:
    return type(source).__name__ == "PyCapsule"


def _capsule_of(source: Any) -> Any:
    if _is_capsule(source):
        return source
    if not hasattr(source, "__dlpack__"):
        raise BufferError("it has no __dlpack__, and is no DLPack capsule")
    try:
        return source.__dlpack__(max_version=(1, 0))
    except TypeError:  # The producer is older than DLPack 1.0.
        return source.__dlpack__()


def _element_type(capsule: object) -> ctypes.Array[ctypes.c_uint8]:
    """The code and the number of bits, in the capsule's own memory."""
    return (ctypes.c_uint8 * 2).from_address(_tensor_in(capsule) + _TYPE_OFFSET)


def _tensor_in(capsule: object) -> int:
    name = _name_of(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("the capsule has been used already, or is not DLPack's")
    return int(_pointer_of(capsule, name)) + _TENSOR_OFFSETS[name]
