"""Runs that report on more than their outputs. They are meant for a capped process."""

import cProfile
import dataclasses
import gc
import os
import pstats
import tempfile
from contextlib import ExitStack
from unittest import mock

import numpy as np

from mortise.compiler import cache
from mortise.providers import registry
from tests.faults.capped import open_and_run
from tests.harness import text_model


def sources_compiled(provider, model, feeds, cache_folder):
    """The outputs, and the text of all code that was looked up in the cache."""
    gc.collect()  # Kernels that are still loaded would not be looked up.
    with (
        mock.patch.dict(os.environ, MORTISE_CACHE_DIR=str(cache_folder)),
        mock.patch.object(cache, "key_of", wraps=cache.key_of) as key_of,
    ):
        (outputs,) = open_and_run(provider, model, feeds)
    return outputs, [part for call in key_of.call_args_list for part in call.args]


def builds_needed(provider, model, feeds, cache_folder, *, full_disk=False):
    """The outputs, and how many pieces of code were built because the cache lacked them."""
    gc.collect()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, MORTISE_CACHE_DIR=str(cache_folder)))
        write = stack.enter_context(mock.patch.object(cache, "write", wraps=cache.write))
        if provider == registry.OPENCL:  # PoCL has a cache of its own, and so would not use ours.
            context = registry.find(provider)().context
            info = dataclasses.replace(context.info, caches_programs=False)
            stack.enter_context(mock.patch.object(context, "info", info))
        if full_disk:
            stack.enter_context(mock.patch("tempfile.mkstemp", _on_full_disk(tempfile.mkstemp)))
        (outputs,) = open_and_run(provider, model, feeds)
    return outputs, write.call_count


def _on_full_disk(mkstemp):
    def make(*arguments, **keywords):
        handle, path = mkstemp(*arguments, **keywords)
        os.close(handle)
        return os.open("/dev/full", os.O_WRONLY), path

    return make


def calls_to_first_result(provider, model, feeds):
    """A measure of the work of loading and compiling that, unlike time, is the same every day."""
    with cProfile.Profile() as profile:
        (outputs,) = open_and_run(provider, model, feeds)
    if isinstance(outputs, Exception):
        raise outputs
    return pstats.Stats(profile).total_calls


def sampled_past_32_bits(provider, side):
    """Some elements from either side of 2^31 in a tensor of bytes, and what they should be."""
    rows, columns = 2**15 + 1, 2**16 + 1
    at = np.array([0, 2**31 - 1, 2**31, 2**31 + 70_000, rows * columns - 1])
    if side == "input":
        model = text_model(
            """(uint8[m, n] x) => (y) { h = BitwiseNot(x) y = ReduceMin<keepdims = 0>(h, one) }""",
            one=[1],
        )
        x = np.zeros((rows, columns), np.uint8)
        x[0, 5], x[-2, -1], x[-1, -1] = 1, 2, 3
        feeds, at, expected = {"x": x}, [0, 1, -2, -1], [254, 255, 253, 252]
    else:
        model = text_model("(uint8[m, 1] a, uint8[n] b) => (y) { y = BitwiseXor(a, b) }")
        a, b = (np.arange(count).astype(np.uint8) for count in (rows, columns))
        feeds, expected = {"a": a[:, None], "b": b}, a[at // columns] ^ b[at % columns]
    (outputs,) = open_and_run(provider, model, feeds)
    if isinstance(outputs, Exception):
        raise outputs
    return outputs[0].flat[at], expected
