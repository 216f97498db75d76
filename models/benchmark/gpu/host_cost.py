"""What a run on a GPU costs the host."""

import time
from dataclasses import replace
from statistics import median
from unittest import mock

import pyopencl as cl

import mortise
from models import catalog, inputs
from models.benchmark.gpu.compilers import TARGETS
from models.benchmark.gpu.report import Workload
from models.benchmark.tables import Table
from models.benchmark.track import Track
from mortise.providers import registry
from mortise.providers.opencl.driver.context import OpenCLContext, open_device

_MODEL = "minilm-int8"
_LENGTHS = range(17, 200)


def host_cost(track: Track) -> Table:
    table = Table(
        "The host's part of a run on a GPU",
        f"The median CPU time of the calling thread, for {_MODEL} at each length from "
        f"{_LENGTHS[0]} to {_LENGTHS[-1]}: first when the length is new, and then again. Kernels "
        "are chosen as for an H100, and inputs and outputs are copied. The launches themselves "
        "are left out. They would add the same time to both, and so lower the ratio.",
    )
    if not track.wants(_MODEL):
        return table
    gpu = TARGETS["sm_90"].device
    context = OpenCLContext(open_device(None).queue, "opencl:described", may_share=False)
    context.info = replace(
        context.info, vendor=gpu.vendor, is_cpu=False, compute_units=gpu.compute_units
    )
    done = cl.UserEvent(context.cl_context)
    done.set_status(cl.command_execution_status.COMPLETE)

    def launch(*_: object) -> cl.Event:
        return done

    def milliseconds(feeds: inputs.Feeds) -> float:
        start = time.thread_time()
        session.run(None, feeds)
        return (time.thread_time() - start) * 1e3

    with (
        mock.patch.dict("os.environ", MORTISE_CHECK_DEVICES="0"),
        mock.patch.object(cl, "enqueue_nd_range_kernel", launch),
    ):
        providers = [(registry.OPENCL, {"device": context})]
        session = mortise.InferenceSession(catalog.fetch(_MODEL), providers=providers)
        session.run(None, inputs.tokens(1, _LENGTHS[0] - 1))
        runs = (inputs.tokens(1, length) for length in _LENGTHS)
        pairs = [(milliseconds(feeds), milliseconds(feeds)) for feeds in runs]
    new, repeated = map(median, zip(*pairs, strict=True))
    table.rows.append(
        {
            "launches on an H100": len(Workload(_MODEL).launches("sm_90")),
            "new length ms": new,
            "repeated ms": repeated,
            "ratio": new / repeated,
        }
    )
    return table
