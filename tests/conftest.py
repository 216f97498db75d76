import os
import sys
from dataclasses import replace

import pytest
from hypothesis import settings

import mortise
from mortise.providers import registry
from mortise.providers.compiled.trace import Tracer
from tests.harness import OUR_PROVIDERS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MORTISE_VERIFY"] = "1"
os.environ["MORTISE_CACHE_SESSIONS"] = "0"  # Tests watch the compiler, so it has to run.
os.environ["MORTISE_CHECK_DEVICES"] = "0"  # The self-test would bar what tests have to see fail.

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=3000, deadline=None, database=None)
settings.load_profile("quick")


def needs_opencl():
    """On Linux a missing driver is a failure, since `make test` installs one."""
    if sys.platform != "linux" and registry.unavailable_reason(registry.OPENCL):
        pytest.skip("there is no OpenCL driver")


def pytest_addoption(parser):
    parser.addoption("--gpu-rules", metavar="VENDOR", help="choose kernels as for its GPUs")


@pytest.fixture(autouse=True, scope="session")
def gpu_rules(pytestconfig):
    """With a single compute unit, small tests reach the tiles for large problems too."""
    with pytest.MonkeyPatch.context() as patch:
        if vendor := pytestconfig.getoption("--gpu-rules"):
            from mortise.providers.opencl.tuning import tuner

            def rules(device, usual=tuner.default_rules):
                return usual(replace(device, vendor=vendor, is_cpu=False, compute_units=1))

            patch.setattr(tuner, "default_rules", rules)
        yield


MANY_PROGRAMS = (
    "tests/ops/",
    "tests/compiler/kernel/",
    "tests/faults/test_values.py",
    "tests/providers/test_recompiling.py",
    "tests/providers/opencl/test_kernels.py",
    "tests/providers/opencl/test_optional_features.py",
    "tests/providers/opencl/test_quantised_kernels.py",
)
"""PoCL takes minutes to build the programs of their OpenCL tests, and Intel's driver less."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(MANY_PROGRAMS) and "opencl" in item.nodeid.lower():
            item.add_marker(pytest.mark.intel)


def pytest_runtest_setup(item):
    if "opencl" in item.nodeid.lower() or item.get_closest_marker("opencl"):
        needs_opencl()
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("it needs a POSIX system")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except mortise.MortiseError as error:
        if "no OpenCL driver was found" in str(error):
            needs_opencl()
        raise


@pytest.fixture(
    params=OUR_PROVIDERS, ids=lambda name: name.removesuffix("ExecutionProvider").lower()
)
def provider(request):
    """Each provider that generates its own kernels."""
    return request.param


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one whenever a stage is lowered for new inputs."""
    seen, trace = [], Tracer.usual
    monkeypatch.setattr(Tracer, "usual", lambda *given: seen.append(None) or trace(*given))
    return seen
