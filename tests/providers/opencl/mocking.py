"""The test device, with the traits of others."""

from dataclasses import replace

from mortise.providers.opencl.driver.context import OpenCLContext
from tests.harness import OPENCL
from tests.harness.places import SHARED


def device(**traits):
    """A request for the provider, on a context of its own that claims these traits."""
    context = OpenCLContext(SHARED.device.queue, "opencl:limited")
    context.info = replace(context.info, **traits)
    return OPENCL, {"device": context}
