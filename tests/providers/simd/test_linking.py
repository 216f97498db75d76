"""A kernel works wherever the system puts it."""

import mmap
import multiprocessing

import numpy as np
from numpy.testing import assert_allclose

from mortise.providers.simd.native import jit
from mortise.providers.simd.native.memory import address_of
from tests.harness import SIMD, open_session, text_model

GAP = 5 << 30
"""More than any offset of x86-64 or AArch64 reaches."""


def reserved(nbytes):
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
    return np.frombuffer(pages, np.uint8)


def run_far_apart():
    """Constants and calls of libm, linked when only a single page is free near the libraries."""
    x = np.linspace(1, 2, 5)
    open_session(SIMD, text_model("(double[n] x) => (y) { y = Neg(x) }")).run(None, {"x": x})
    model = text_model("(double[n] x) => (y) { s = Sin(x) y = Mul(s, k) }", k=0.3)
    kept, link = [], jit.Code.__init__

    def link_beside_a_gap(code, image):
        near, gap = reserved(mmap.PAGESIZE), reserved(GAP)
        side = address_of(near) < address_of(gap)
        for nbytes in (mmap.PAGESIZE << n for n in (18, 12, 6, 0)):
            kept.append(reserved(nbytes))
            while (address_of(kept[-1]) < address_of(gap)) == side:
                kept.append(reserved(nbytes))
        kept.append(gap)
        del near  # All other free pages now lie on the gap's far side.
        link(code, image)

    jit.Code.__init__ = link_beside_a_gap
    assert_allclose(open_session(SIMD, model).run(None, {"x": x})[0], 0.3 * np.sin(x))
    assert kept


def test_code_reaches_its_constants_and_libm_across_a_large_array():
    # The linker would abort. A fork also works under emulation, where no new program can start.
    child = multiprocessing.get_context("fork").Process(target=run_far_apart)
    child.start()
    child.join()
    assert child.exitcode == 0
