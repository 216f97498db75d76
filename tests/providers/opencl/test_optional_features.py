"""Shows that `make test-intel` reaches the features that PoCL lacks, in each spelling it has."""

from dataclasses import replace

import pytest
from numpy.testing import assert_allclose

from mortise.providers.opencl.driver import features
from mortise.providers.opencl.driver.context import open_device
from mortise.providers.opencl.kernels.configs import TeamConfig
from mortise.providers.opencl.tuning.heuristics import ATTENTION
from tests.harness import Case, oracle, run_each, seeded, text_model

pytestmark = pytest.mark.intel


def test_the_driver_has_every_feature():
    assert open_device(None).info.feature_names == {
        features.SUB_GROUPS,
        features.INTEGER_DOT,
        features.HALF_ARITHMETIC,
        features.IMAGES,
    }


@pytest.mark.parametrize("extension", ["cl_intel_subgroups", "cl_khr_subgroup_shuffle"])
def test_teams_of_any_size_combine_by_shuffles(forced, monkeypatch, tmp_path, extension):
    context = open_device(None)
    only = features.features_of("", [extension], has_images=False)
    monkeypatch.setattr(context, "info", replace(context.info, features=only))
    monkeypatch.setenv("MORTISE_DUMP", str(tmp_path))
    model = text_model(
        """(float[1, 1, n, 20] q, float[3, m] x) => (y, normal) {
            y = Attention(q, q, q)  normal = LogSoftmax(x) }""",
        opset=23,
    )
    feeds = {"q": seeded(1, 1, 70, 20), "x": seeded(3, 300)}
    for team in (2, 128):
        request = forced(attention=ATTENTION, reduction=TeamConfig(128, team))
        wanted = oracle(Case(model, feeds))
        for found, expected in zip(run_each(request, model, feeds)[0], wanted, strict=True):
            assert_allclose(found, expected, 1e-4, 1e-5)
    assert all("shuffle_xor" in path.read_text() for path in tmp_path.rglob("*Attention.cl"))
    assert any(tmp_path.rglob("*Attention.cl"))
