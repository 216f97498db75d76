"""The catalog's real models, wholly on our own kernels, judged by onnxruntime."""

from functools import lru_cache

import numpy as np
import pytest

from models import catalog
from models.agreement import Expectation, expectation, onnxruntime_outputs
from models.benchmark.runtimes import Contender, open_model
from mortise.providers import registry
from tests.harness import OPENCL, SIMD

pytestmark = pytest.mark.catalog

expected_of = lru_cache(1)(lambda name: expectation(catalog.WORKLOADS[name]))


def open_alone(provider, workload, threads=2, **options):
    contender = Contender("Mortise", "mortise", threads, provider, options)
    return open_model(contender, catalog.fetch(catalog.WORKLOADS[workload].model))


@pytest.mark.parametrize("name", catalog.WORKLOADS)
def test_a_model_agrees_with_onnxruntime(name, provider):
    outputs = open_alone(provider, name)(catalog.WORKLOADS[name].feeds())
    assert expected_of(name).distance(outputs) <= expected_of(name).limit


@pytest.mark.parametrize("name", catalog.SERIES)
def test_new_shapes_are_right_and_compile_nothing(name, provider, monkeypatch):
    series = catalog.SERIES[name]
    workload = catalog.WORKLOADS[series.workload]
    run = open_alone(provider, series.workload)
    run(workload.feeds())

    builds, build = [], registry.find(provider).build
    monkeypatch.setattr(registry.find(provider), "build", lambda *a: builds.append(1) or build(*a))
    sizes = [x for x in series.draw(40) if min(x) > 1][: 6 if provider == SIMD else 2]
    for feeds in (series.feeds(*x) for x in sizes):
        expected = Expectation(onnxruntime_outputs(catalog.fetch(workload.model), feeds), 0)
        assert expected.distance(run(feeds)) <= workload.tolerance
    assert builds == []


@pytest.mark.parametrize("name", ["resnet50", "resnet50-int8", "distilbert", "smollm2-int4"])
def test_the_plan_for_many_threads_gives_the_same_bits(name):
    feeds = catalog.WORKLOADS[name].feeds()
    few, many = (open_alone(SIMD, name, threads)(feeds) for threads in (2, 12))
    for expected, found in zip(few, many, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_batch_after_a_first_run_of_one_token_is_right():
    series = catalog.SERIES["minilm"]
    run = open_alone(SIMD, series.workload)
    run(series.feeds(*series.smallest()))
    outputs = run(catalog.WORKLOADS[series.workload].feeds())
    assert expected_of(series.workload).distance(outputs) <= 1e-4


@pytest.mark.filterwarnings("ignore::mortise.ProviderWarning")  # This CPU may lack bf16.
@pytest.mark.parametrize("name", ["resnet50", "vit", "distilbert"])
def test_bf16_stays_close(name):
    outputs = open_alone(SIMD, name, precision="bf16")(catalog.WORKLOADS[name].feeds())
    assert expected_of(name).distance(outputs) <= 2e-2


@pytest.mark.parametrize("name", ["resnet50", "vit", "minilm-8x128", "distilbert"])
def test_fp16_stays_close(name):
    outputs = open_alone(OPENCL, name, precision="fp16")(catalog.WORKLOADS[name].feeds())
    assert 1e-5 < expected_of(name).distance(outputs) <= 2e-2


def test_the_detections_are_realistic_and_do_not_hang_on_rounding():
    model, feeds = catalog.fetch("detector"), catalog.WORKLOADS["detector"].feeds()
    _, scores, labels = onnxruntime_outputs(model, feeds)
    assert 10 <= len(scores) <= 60
    assert len(set(labels)) > 3
    assert -np.diff(scores).max() > 3e-5
