"""Runs that report on more than their outputs. They are meant for a capped process."""

import gc
import os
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
