"""Where a policy forbids executable memory, the fallbacks run and the reason is given."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import mortise
from mortise.providers.opencl.driver import devices
from tests.faults import restricted
from tests.faults.capped import Capped
from tests.harness import OPENCL, SIMD, open_session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the policies are Linux's")

CPU, REASON = "CPUExecutionProvider", "the system forbids executable memory"


def in_a_new_process(function, policy):
    process = Capped()
    try:
        return process(function, policy)
    except restricted.NoSuchPolicyError:
        pytest.skip(f"this kernel has no {policy}")
    finally:
        process.close()


def test_simd_is_unavailable_and_says_why():
    (simd, opencl), warned = in_a_new_process(restricted.forbidden_from_the_start, "seccomp")
    assert simd[:2] == (-0.5, CPU)
    assert REASON in simd[2]
    assert REASON in warned[0]
    assert opencl[0] == -0.5


def test_loaded_kernels_go_on_and_new_ones_fall_back():
    (warm, cold, later), is_available = in_a_new_process(restricted.forbidden_midway, "mdwe")
    assert warm == (-0.5, SIMD, None)
    assert (cold[:2], later[:2]) == ((-0.25, CPU), (-0.125, CPU))
    assert REASON in cold[2]
    assert REASON in later[2]
    assert not is_available


@pytest.mark.skipif(not find_spec("mortise.adapters.plugin._entry"), reason="it was not built")
def test_the_plugin_leaves_the_model_to_onnxruntime():
    y, providers, warned = in_a_new_process(restricted.plugin_when_forbidden, "seccomp")
    assert (y, providers) == (-0.5, [CPU])
    assert REASON in warned


def test_a_cpu_driver_that_generates_code_is_not_asked_to_build(monkeypatch):
    session = open_session(OPENCL, restricted.leaky(0.375))
    monkeypatch.setattr(devices, "_POCL", "another driver's name")
    monkeypatch.setattr(devices.DeviceInfo, "of", lambda device: SimpleNamespace(is_cpu=True))
    monkeypatch.setattr(devices.host, "executable_memory_refusal", lambda: REASON)
    with pytest.raises(mortise.DeviceFault, match=f"generates code, and {REASON}"):
        session.run(None, restricted.X)
