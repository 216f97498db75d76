"""The self-test and the ranking of devices."""

import sys
from dataclasses import replace

import pyopencl as cl
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.compiler import cache
from mortise.providers import registry
from mortise.providers.opencl import table
from mortise.providers.opencl.checks import isolation, memory, ranking, running, self_test
from mortise.providers.opencl.checks.self_test import Check
from mortise.providers.opencl.driver import devices
from mortise.providers.opencl.driver.features import INTEGER_DOT, SUB_GROUPS, Feature, features_of
from mortise.providers.opencl.kernels.configs import StripConfig, TeamConfig
from mortise.providers.opencl.tuning.files import TuningFile, TuningResult
from mortise.providers.opencl.tuning.rules import Rule
from mortise.providers.opencl.tuning.trials import Trials
from mortise.system import host
from tests.harness import OPENCL, SIMD, node_case, open_session, oracle, seeded
from tests.harness.places import SHARED
from tests.providers.opencl.mocking import device

RUN = "mortise.providers.opencl.checks.running:failures"
MAP = Check("map", TeamConfig(64), "map")
SOFTMAX = node_case("Softmax", seeded(3, 40), static=True)
FEATURES = tuple(Feature(name, "unused", "") for name in (SUB_GROUPS, INTEGER_DOT))


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path):
    monkeypatch.setenv("MORTISE_CHECK_DEVICES", "1")
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(memory, "_known", {})
    cache.tell.cache_clear()
    ranking.timings.cache_clear()
    yield
    ranking.timings.cache_clear()


@pytest.fixture
def driver(monkeypatch):
    """`driver(fault)` makes each check end as `fault(check, features)` says. It lists the calls."""

    def install(fault):
        calls = []

        def call(process, function, info, checks):
            calls.append(checks)
            return [fault(check, info.feature_names) for check in checks]

        monkeypatch.setattr(isolation.DeviceProcess, "call", call)
        return calls

    return install


def crash():
    raise isolation.Failed("the driver crashed")


def group_sizes(monkeypatch, request, case):
    sizes, enqueue = set(), cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: sizes.add(*a[3]) or enqueue(*a))
    found = open_session(request, case.model).run(None, case.feeds)[0]
    assert_allclose(found, oracle(case)[0], 1e-5)
    return sizes


def test_a_sound_device_is_tested_once_and_a_new_driver_again(driver, monkeypatch):
    calls = driver(lambda check, features: None)
    request = device(features=FEATURES)
    for _ in range(2):
        open_session(request, SOFTMAX.model)
    monkeypatch.setattr(memory, "_known", {})  # As in the next process.
    open_session(device(features=FEATURES), SOFTMAX.model)
    assert len(calls) == 1
    assert request[1]["device"].info.features == FEATURES
    open_session(device(features=FEATURES, version="later"), SOFTMAX.model)
    assert len(calls) == 2


@pytest.mark.parametrize("fail", [lambda: "wrong", crash], ids=["wrong", "crash"])
def test_a_variant_that_fails_gives_way_to_one_that_has_passed(driver, monkeypatch, caplog, fail):
    calls = driver(lambda x, _: fail() if (x.probe, x.config.group) == ("reduction", 64) else None)
    request = device(is_cpu=True, features=FEATURES)
    assert group_sizes(monkeypatch, request, SOFTMAX) == {16}
    assert any(Check("reduction", TeamConfig(16), "reduction") in checks for checks in calls)
    assert request[1]["device"].info.features == FEATURES
    assert "will do without: reduction teams group=64 team=1" in caplog.text


@pytest.mark.parametrize("fail", [lambda: "wrong", crash], ids=["wrong", "crash"])
def test_a_feature_that_fails_is_dropped_and_no_variant_with_it(driver, fail):
    driver(lambda x, has: fail() if x.probe == "int8 product" and INTEGER_DOT in has else None)
    context = device(features=FEATURES)[1]["device"]
    assert not any(self_test.admit(context).variants.values())
    assert context.info.feature_names == {SUB_GROUPS}


def test_the_variants_of_a_heuristics_file_are_tested_too(driver, forced, monkeypatch):
    driver(lambda check, _: "wrong" if check.config == TeamConfig(32, 2) else None)
    request = forced(reduction=TeamConfig(32, 2), options=device(is_cpu=True)[1])
    assert group_sizes(monkeypatch, request, SOFTMAX) == {64}


def test_a_variant_that_only_tuning_would_choose_is_barred_too(driver, monkeypatch, tmp_path):
    calls = driver(lambda check, _: "wrong" if check.config.kernel == "registers" else None)
    context = device(is_cpu=False, vendor="NVIDIA")[1]["device"]
    self_test.admit(context)
    (faulty,) = {x.config for checks in calls for x in checks if x.config.kernel == "registers"}
    file = TuningFile(tmp_path / "tuning.json", context.info, "fp32")
    file.add(TuningResult(Rule("product", faulty), "off"))
    used, timed = [], []
    product = node_case("MatMul", seeded(128, 128), seeded(128, 128), static=True)

    def note(launches, _):
        used.extend(entries[0].choice.config for ((_, entries),) in launches._choices)
        raise KeyboardInterrupt  # Nothing has to be built.

    monkeypatch.setattr(table.LaunchTable, "programs_for", note)
    monkeypatch.setattr(Trials, "time", lambda _, config: timed.append(config) or 1.0)
    for options in ({"tuning_file": file.path}, {"tuning": "rapid"}):
        session = open_session((OPENCL, {"device": context, **options}), product.model)
        with pytest.raises(KeyboardInterrupt):
            session.run(None, product.feeds)
    assert used
    assert timed
    assert faulty not in [*used, *timed]


def test_an_operation_without_a_sound_variant_goes_to_the_next_provider(driver):
    driver(lambda check, _: "wrong" if check.operation == "reduction" else None)
    session = open_session([device(), SIMD], SOFTMAX.model, fallback=True)
    with pytest.warns(mortise.ProviderWarning):
        session.run(None, SOFTMAX.feeds)
    reason = session.get_placement().partitions[0].nodes[0].reasons[OPENCL]
    assert "failed its self-test: wrong" in reason


def test_a_device_that_gets_everything_wrong_is_given_up_at_once(driver):
    calls = driver(lambda check, _: crash())
    with pytest.warns(mortise.ProviderWarning, match="simplest self-test: the driver crashed"):
        assert open_session([device(), SIMD], SOFTMAX.model).get_providers() == [SIMD]
    assert len(calls) == 2


def test_a_test_that_was_cut_short_is_not_remembered(driver):
    def interrupt(check, features):
        raise isolation.Inconclusive("memory is too short")

    driver(interrupt)
    with pytest.warns(mortise.ProviderWarning, match="memory is too short"):
        open_session([device(), SIMD], SOFTMAX.model)
    driver(lambda check, _: None)
    assert open_session([device(), SIMD], SOFTMAX.model).get_providers() == [OPENCL, SIMD]


def test_a_compiler_that_crashes_takes_only_its_own_process_along():
    info = replace(SHARED.device.info, features=(Feature("", "", "#pragma clang __debug crash\n"),))
    with (
        isolation.DeviceProcess(SHARED.device.queue.device) as process,
        pytest.raises(isolation.Failed, match="crashed or hung"),
    ):
        process.call(RUN, info, [MAP])


def test_no_check_is_made_here_once_another_process_has_crashed(monkeypatch):
    outcomes = iter([True, False])
    monkeypatch.setattr(isolation.DeviceProcess, "_start", lambda _: next(outcomes))
    monkeypatch.setattr(isolation, "_reply", lambda *_: isolation.Failed("the driver crashed"))
    with isolation.DeviceProcess(SHARED.device.queue.device) as process:
        for error in (isolation.Failed, isolation.Inconclusive):
            with pytest.raises(error):
                process.call(RUN, SHARED.device.info, [MAP])


def test_without_another_python_wrong_values_are_still_found(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    checks = [MAP, Check("depthwise", StripConfig(64, 1), "depthwise")]
    info = replace(
        SHARED.device.info, features=(Feature("", "", "#undef floor\n#define floor(x) 0\n"),)
    )
    with isolation.DeviceProcess(SHARED.device.queue.device) as process:
        assert process.call(RUN, info, checks) == ["the map in fp32 was wrong", None]


@pytest.mark.parametrize("vendor", ["NVIDIA", "QUALCOMM"])
def test_the_probes_reach_each_variant_and_feature(monkeypatch, vendor):
    """The kernels are written, but nothing is built."""
    features = features_of("", ["cl_nv_compiler_options"], has_images=vendor != "NVIDIA")
    traits = {"is_cpu": False, "vendor": vendor, "features": features, "largest_image": 1 << 16}
    context, chosen, sources = device(**traits)[1]["device"], set(), []

    def note(launches, _):
        chosen.update(entries[0].choice[::2] for ((_, entries),) in launches._choices)
        sources.extend(launches._names)
        raise StopIteration

    monkeypatch.setattr(table.LaunchTable, "programs_for", note)
    checks = self_test.checks_for(context.info, self_test._built_in(context.info), {})
    for precision in {check.precision for check in checks}:
        with pytest.raises(StopIteration):
            running.failures(context, [check for check in checks if check.precision == precision])
    assert chosen >= {check[:2] for check in checks}
    markers = [x.marker for x in features] + ["dot_signed_bytes("] * (vendor == "NVIDIA")
    assert [marker for marker in markers if marker not in "".join(sources)] == []


@pytest.fixture
def gpus(monkeypatch):
    """`gpus(a=seconds, ...)` stands for GPUs of those names beside a Simd that takes one second."""

    def install(**seconds):
        real, calls = SHARED.device.info, []

        def call(process, function, info, given):
            if function == RUN:
                return ["wrong" if info.name == "faulty" else None] * len(given)
            calls.append(info.name)
            return seconds[info.name], 1.0

        listed = {f"gpu:{number}": name for number, name in enumerate(seconds)}
        monkeypatch.setattr(devices, "all_devices", lambda: listed)
        monkeypatch.setattr(devices, "has_gpu", lambda: True)
        monkeypatch.setattr(devices.DeviceInfo, "of", lambda name: replace(real, name=name))
        monkeypatch.setattr(isolation.DeviceProcess, "call", call)
        monkeypatch.setattr(type(host), "may_have_a_gpu", lambda _: True)
        return calls

    return install


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.9, False), (3.0, False)])
def test_a_gpu_is_the_default_only_if_it_is_clearly_faster(gpus, seconds, wins):
    gpus(only=seconds)
    assert registry.defaults() == [OPENCL] * wins + [SIMD]
    assert registry.available()[0] == registry.defaults()[0]


def test_the_fastest_gpu_is_chosen_and_remembered(gpus, monkeypatch):
    calls = gpus(integrated=2.0, discrete=0.1)
    assert ranking.best_gpu() == "gpu:1"
    monkeypatch.setattr(memory, "_known", {})
    ranking.timings.cache_clear()
    assert (ranking.best_gpu(), registry.defaults()) == ("gpu:1", [OPENCL, SIMD])
    assert calls == ["integrated", "discrete"]


def test_the_only_gpu_is_not_timed_for_a_caller_who_asks_for_it(gpus):
    calls = gpus(only=3.0)
    assert (ranking.best_gpu(), calls) == (None, [])


def test_a_fast_gpu_that_fails_the_self_test_is_passed_over(gpus):
    gpus(faulty=0.1, sound=0.5)
    assert ranking.best_gpu() == "gpu:1"


def test_a_gpu_that_crashes_is_not_the_default(gpus, monkeypatch):
    gpus(only=0.1)
    monkeypatch.setattr(isolation.DeviceProcess, "call", lambda *_: crash())
    assert registry.defaults() == [SIMD]


def test_the_workload_gives_numpys_values_on_both_providers(monkeypatch):
    monkeypatch.setattr(running, "_LAYERS", 2)
    monkeypatch.setattr(running, "_TIMING_S", 0)
    assert all(0 < x < 10 for x in running.timings(device()[1]["device"], self_test.Verdict()))


@pytest.mark.soak
def test_this_device_passes_the_whole_self_test():
    verdict = self_test.verdict_on(SHARED.device.queue.device, SHARED.device.info)
    assert verdict.variants
    assert (verdict.failure, verdict.failures) == (None, [])
