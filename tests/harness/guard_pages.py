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


def run_guarded(session, feeds, *, at_end=True):
    """The outputs of a run on guarded inputs, which a second run repeats into guarded outputs."""
    feeds = {name: guarded(x, at_end=at_end) for name, x in feeds.items()}
    results = session.run(None, feeds)
    targets = [guarded(np.zeros_like(x), at_end=at_end, writable=True) for x in results]
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for output, x in zip(session.get_outputs(), targets, strict=True):
        binding.bind_output(output.name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    for output, first, second in zip(session.get_outputs(), results, targets, strict=True):
        assert first.tobytes() == second.tobytes(), f"{output.name} does not repeat"
    return results
