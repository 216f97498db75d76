import pytest

from mortise.providers.simd import provider
from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD


@pytest.fixture(params=host_targets())
def simd(request):
    """The provider, with each instruction set that this CPU has."""
    return SIMD, {"isa": request.param}


@pytest.fixture
def plans(monkeypatch):
    """The kernels of each program that gets built."""
    built, plan_launches = [], provider.plan_launches

    def recording(*arguments):
        plan = plan_launches(*arguments)
        built.append([launch.kernel for launch in plan.launches])
        return plan

    monkeypatch.setattr(provider, "plan_launches", recording)
    return built
