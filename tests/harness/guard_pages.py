"""Arrays beside pages that cannot be touched, so that a stray access ends the process."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(values, *, at_end=True, writable=False):
    """A copy whose last byte, or else whose first, borders on such a page."""
    values, page = np.asarray(values), mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + (room - values.nbytes if at_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    assert _protect(memory.ctypes.data, memory.nbytes, 0) == 0
    assert _protect(memory.ctypes.data + page, room, access) == 0
    return array
