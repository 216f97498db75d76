"""Runs that report on more than their outputs. They are meant for a capped process."""

import gc
import os
import tempfile
from contextlib import ExitStack
from unittest import mock

from mortise.compiler import cache
from tests.faults.capped import open_and_run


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
    built, fetch = [], cache.fetch

    def counting(key, build):
        return fetch(key, lambda: built.append(key) or build())

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, MORTISE_CACHE_DIR=str(cache_folder)))
        stack.enter_context(mock.patch.object(cache, "fetch", counting))
        if full_disk:
            stack.enter_context(mock.patch("tempfile.mkstemp", _on_full_disk(tempfile.mkstemp)))
        (outputs,) = open_and_run(provider, model, feeds)
    return outputs, len(built)


def _on_full_disk(mkstemp):
    def make(*arguments, **keywords):
        handle, path = mkstemp(*arguments, **keywords)
        os.close(handle)
        return os.open("/dev/full", os.O_WRONLY), path

    return make
