"""The operators of ai.onnx.ml, which onnxruntime judges."""

import numpy as np
import pytest

import mortise
from models.seeded.trees import ensemble_attributes
from tests.harness import SIMD, check, node_case, open_session, oracle, seeded
from tests.ops.checking import check_each, refused

TESTS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
SPECIAL = np.float32([-np.inf, -1, -0.0, 0, 0.5, 1, np.inf])


def ml_case(name, *inputs, **attributes):
    outputs = 1 + name.endswith("Classifier")
    return node_case(name, *inputs, domain="ai.onnx.ml", outputs=outputs, **attributes)


def forest_case(x, kind, targets, *, trees=11, is_boosted=False, **attributes):
    prefix = {"Regressor": "target_", "Classifier": "class_"}[kind]
    lists = ensemble_attributes(prefix, trees, 9, 6, targets, is_boosted=is_boosted)
    return ml_case(f"TreeEnsemble{kind}", x, **(lists | attributes))


def test_features_are_prepared(provider):
    x = np.float32([[1, -2, 3], [0, 0, 0], [-4, -1, -2], [np.nan, 2, 0]])
    check_each(
        provider,
        ml_case("Scaler", x, offset=[1.0, 2, 3], scale=[2.0, 0.5, -1]),
        ml_case("Scaler", np.int64([5, 7]), offset=[1.0], scale=[0.25]),
        ml_case("Imputer", x, imputed_value_floats=[7.0, 8, 9], replaced_value_float=np.nan),
        ml_case("Imputer", x, imputed_value_floats=[7.0], replaced_value_float=0.0),
        ml_case("Binarizer", x[:3], threshold=1.0),
        *(ml_case("Normalizer", y, norm=n) for n in ("MAX", "L1", "L2") for y in (x, x[0])),
        *(ml_case("ArrayFeatureExtractor", y, [[2], [0]]) for y in (x, x[0], x[None])),
    )


def test_linear_models(provider):
    x, weights = seeded(40, 5), {"coefficients": seeded(15).tolist()}
    x[3, 1], x[4] = np.nan, 0
    classes = {**weights, "intercepts": [0.0, 1, 1], "classlabels_ints": [7, -3, 2]}
    check_each(
        provider,
        ml_case("LinearRegressor", x, **weights, targets=3, intercepts=[1.0, 2, 3]),
        ml_case("LinearRegressor", seeded(15), **weights),
        ml_case("LinearClassifier", x, **classes),
        ml_case("LinearClassifier", x[4:], **classes, post_transform="LOGISTIC"),
        ml_case("LinearClassifier", x[4:], **classes, post_transform="SOFTMAX"),
    )


@pytest.mark.parametrize("tests", [TESTS, TESTS[:1], TESTS[5:]], ids=len)
def test_every_kind_of_branch_on_ties_infinities_and_nan(provider, tests):
    random, lists = np.random.default_rng(0), ensemble_attributes("target_", 11, 9, 6, 2)
    count = len(lists["nodes_modes"])
    lists |= {
        "nodes_modes": [x if x == "LEAF" else random.choice(tests) for x in lists["nodes_modes"]],
        "nodes_values": random.choice(SPECIAL, count).tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, count).tolist(),
    }
    x = random.choice(np.float32([*SPECIAL, np.nan, 1e-45, 0.49999997]), (300, 6))
    check(provider, ml_case("TreeEnsembleRegressor", x, n_targets=2, **lists))


def test_forests_and_boosted_trees(provider):
    x, two, three = seeded(70, 6), *({"classlabels_int64s": [4, 9, -1][:n]} for n in (2, 3))
    boosted = {"is_boosted": True, "trees": 12}
    check_each(
        provider,
        forest_case(x[:1], "Regressor", 1, n_targets=1, base_values=[2.0]),
        forest_case(x[:67], "Regressor", 1, n_targets=1, trees=1),
        forest_case(x[:67], "Regressor", 2, n_targets=2, trees=3, is_boosted=True),
        forest_case(x[:0], "Regressor", 1, n_targets=1),
        forest_case(x, "Regressor", 3, n_targets=3, aggregate_function="AVERAGE"),
        forest_case(x, "Regressor", 3, n_targets=4, **boosted),
        forest_case(x, "Classifier", 1, **two),
        forest_case(x, "Classifier", 1, **two, **boosted),
        forest_case(x, "Classifier", 1, **two, **boosted, post_transform="LOGISTIC"),
        forest_case(x, "Classifier", 1, **two, **boosted, base_values=[0.3]),
        forest_case(np.int64(x), "Classifier", 3, **three),
        forest_case(x, "Classifier", 3, **three, **boosted, base_values=[0.1, 0.2, -0.3]),
        forest_case(x, "Classifier", 3, **three, **boosted, post_transform="SOFTMAX"),
    )


def test_too_few_features_are_an_error():
    refused(forest_case(seeded(2, 5), "Regressor", 1, n_targets=1), "need 6 features, not 5")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "does not exist"),
        ({"nodes_nodeids": [0, 1, 1]}, "one number"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_values": [0.0]}, "one length"),
        ({"target_ids": [0, 1]}, "target does not exist"),
    ],
)
def test_a_damaged_tree_is_not_taken(changes, reason):
    lists = ensemble_attributes("target_", 1, 2, 1, 1) | changes
    case = ml_case("TreeEnsembleRegressor", seeded(2, 1), n_targets=1, **lists)
    with pytest.raises(mortise.MortiseError, match=reason):
        open_session(SIMD, case.model)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Classifier", {"classlabels_int64s": [0, 1]}),
        ("Regressor", {"n_targets": 3, "base_values": [10.0, 20, 30]}),
    ],
)
def test_other_spellings_are_left_to_the_fallback(kind, attributes):
    case = forest_case(seeded(9, 6), kind, 2, **attributes)
    session = mortise.InferenceSession(case.model.SerializeToString())
    for ours, theirs in zip(session.run(None, case.feeds), oracle(case), strict=True):
        np.testing.assert_array_equal(ours, theirs)
