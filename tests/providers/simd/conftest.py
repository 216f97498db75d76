from dataclasses import replace

import pytest

from mortise.providers.simd.native.caches import Caches
from mortise.providers.simd.native.target import host_targets
from mortise.providers.simd.planning import planner
from tests.harness import SIMD


@pytest.fixture(autouse=True)
def usual_caches(monkeypatch):
    """The sizes in these tests reach each kernel's paths with the same caches on every machine."""
    for isa, target in host_targets().items():
        monkeypatch.setitem(host_targets(), isa, replace(target, caches=Caches()))


@pytest.fixture(params=host_targets())
def simd(request):
    """The provider, with each instruction set that this CPU has."""
    return SIMD, {"isa": request.param}


@pytest.fixture
def plans(monkeypatch):
    """The kernels of each program that gets built."""
    built, plan_launches = [], planner.plan_launches

    def recording(*arguments):
        launches = plan_launches(*arguments)
        built.append([launch.kernel for launch in launches])
        return launches

    monkeypatch.setattr(planner, "plan_launches", recording)
    return built
