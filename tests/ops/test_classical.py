"""The operators of ai.onnx.ml, which onnxruntime judges."""

from functools import partial
from statistics import NormalDist

import numpy as np
import pytest

import mortise
from models.seeded.trees import ensemble_attributes
from mortise.providers.simd.native.target import host_targets
from tests.harness import SIMD, check, open_session, oracle, seeded
from tests.harness.classical import SPLITS, ml_case, numbered_ensemble, svm_attributes
from tests.ops.checking import by_reference, check_each, refused

TESTS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
SPECIAL = np.float32([-np.inf, -1, -0.0, 0, 0.5, 1, np.inf])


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
        ml_case(
            "Imputer",
            np.int64([[0, 5], [5, 2**60]]),
            imputed_value_int64s=[-1, -2],
            replaced_value_int64=5,
        ),
        ml_case("Scaler", np.float64([1e8 + 1, 1e8 + 2.5]), offset=[1e8], scale=[2.0]),
        ml_case("FeatureVectorizer", x, x[:, :1], x.reshape(4, 3, 1), inputdimensions=[2, 3, 3]),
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
        ml_case("LinearClassifier", np.float64(x[4:]), **classes, post_transform="SOFTMAX_ZERO"),
        ml_case(
            "LinearClassifier", seeded(9, 15), **weights, intercepts=[0.5], classlabels_ints=[4, 2]
        ),
        ml_case("LinearRegressor", x[4:], **weights, targets=3, post_transform="LOGISTIC"),
    )


def test_probit_is_the_quantile_of_the_normal_distribution(provider):
    p = np.float32([[0.01], [0.2], [0.4999], [0.5], [0.7], [0.975]])
    case = ml_case("LinearRegressor", p, coefficients=[1.0], post_transform="PROBIT")
    quantiles = np.float32([[NormalDist().inv_cdf(x)] for x in p.ravel().tolist()])
    check(provider, case, quantiles, rtol=2e-3, atol=0)
    ends = ml_case(
        "LinearRegressor",
        np.float32([[0], [0.1], [1], [2]]),
        coefficients=[1.0],
        post_transform="PROBIT",
    )
    check(provider, ends)


def test_one_hot_encoder(provider):
    x = np.float32([[np.nan, 0.5], [-1.5, 7], [np.inf, 3]])
    check_each(
        provider,
        ml_case("OneHotEncoder", x, cats_int64s=[7, 0, -1, 7]),
        ml_case("OneHotEncoder", np.int64([2**40, 3, 3]), cats_int64s=[3, 2**40], zeros=0),
    )
    unknown = ml_case("OneHotEncoder", np.int64([3, 4]), cats_int64s=[3], zeros=0)
    refused(unknown, "none of its categories", provider)


@pytest.mark.parametrize("version", [2, 4])
def test_label_encoder_with_close_and_scattered_keys(provider, version):
    encoder = partial(ml_case, "LabelEncoder", version=version)
    x, far = np.float32([np.nan, -0.0, 1, 1.5, -np.inf, 3, 4, 1e30]), seeded(1000) * 1e12
    keys = np.int64(far).tolist()
    check_each(
        provider,
        encoder(x, keys_floats=[3.0, 0, 1, 1], values_int64s=[5, 6, 7, 8]),
        encoder(x, keys_floats=[np.nan, 0, 1.5, -np.inf], values_floats=[5.0, 6, 7, 8]),
        encoder(
            np.int64([-3, 2**32 + 2, 2, 0]),
            keys_int64s=[2, -3],
            values_floats=[1.0, 2],
            default_float=9.0,
        ),
        encoder(
            np.int64([keys, np.add(keys, 1)]),
            keys_int64s=keys,
            values_int64s=range(1000),
            default_int64=-5,
        ),
    )


def test_label_encoder_with_tensors(provider):
    tensors = {"keys_tensor": np.int16([9, -4]), "values_tensor": np.float64([0.1, 0.2])}
    case = ml_case(
        "LabelEncoder", np.int16([[-4, 9, 0]]), version=4, **tensors, default_tensor=np.float64([7])
    )
    check(provider, case, np.float64([[0.2, 0.1, 7]]), rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(provider, kernel):
    x, machine = seeded(37, 5, seed=9), partial(svm_attributes, 5, kernel=kernel)
    check_each(
        provider,
        ml_case("SVMRegressor", x, **machine([20])),
        ml_case("SVMRegressor", x, **machine([20]), one_class=1),
        ml_case("SVMClassifier", x, **machine([7, 20])),
        ml_case("SVMClassifier", np.float64(x), **machine([7, 1, 20, 3])),
    )


@pytest.mark.parametrize("counts", [[7, 20], [7, 1, 20, 3, 5]], ids=len)
def test_pairwise_probabilities_are_coupled(provider, counts):
    attributes = svm_attributes(5, counts, probabilities=True)
    rows = seeded(37, 5, seed=9)
    check_each(provider, *(ml_case("SVMClassifier", rows[:n], **attributes) for n in (0, 37)))


def test_machines_without_support_vectors_are_linear(provider):
    given = {"coefficients": seeded(15).tolist(), "rho": [0.5], "kernel_params": [0.0] * 3}
    check_each(
        provider,
        ml_case("SVMRegressor", seeded(4, 15), **given),
        ml_case("SVMClassifier", seeded(9, 5), **given, classlabels_ints=[3, 1, 2]),
    )


def test_near_neighbours_far_from_the_origin_keep_their_distance(provider):
    given = {"support_vectors": [1e5, 2e5], "coefficients": [1.0], "rho": [0.0], "n_supports": 1}
    x = np.float32([[1e5 + 1, 2e5 - 1]])
    case = ml_case("SVMRegressor", x, **given, kernel_type="RBF", kernel_params=[0.5, 0, 0])
    check(provider, case, np.float32([[np.exp(-1)]]))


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
    # Two rows are walked, and many are swept.
    rows = x, x[:2], np.float64(x) - 1e-300
    check_each(provider, *(ml_case("TreeEnsembleRegressor", y, n_targets=2, **lists) for y in rows))


def test_float64_thresholds_keep_their_digits(provider):
    lists = ensemble_attributes("target_", 1, 2, 1, 1)
    del lists["nodes_values"], lists["target_weights"]
    tensors = {
        "nodes_values_as_tensor": np.float64([0.1, 0, 0]),
        "target_weights_as_tensor": np.float64([1e9 + 1, 1e9 + 2]),
        "base_values_as_tensor": np.float64([-1e9]),
    }
    x = np.float64([[0.1], [np.nextafter(0.1, 1)]])
    case = ml_case("TreeEnsembleRegressor", x, version=3, n_targets=1, **lists, **tensors)
    check(provider, case, np.float32([[1], [2]]))


@pytest.mark.parametrize("isa", host_targets())
@pytest.mark.parametrize("leaves", [20, 2000])
def test_small_and_large_trees_in_blocks_on_every_instruction_set(isa, leaves):
    lists = ensemble_attributes("target_", 3, leaves, 6, 2)
    case = ml_case("TreeEnsembleRegressor", seeded(170, 6), n_targets=2, **lists)
    check((SIMD, {"isa": isa}), case, threads=2)


def numbered_case(x, trees=9, targets=3, **attributes):
    lists = numbered_ensemble(np.random.default_rng(0), x.dtype, trees, 10, x.shape[1], targets)
    return ml_case("TreeEnsemble", x, version=5, **(lists | attributes))


def test_numbered_trees_with_sets(provider):
    x = np.random.default_rng(1).choice([*SPLITS, np.nan, 3, 70], (70, 4))
    check_each(
        provider,
        *(numbered_case(np.float32(x), aggregate_function=n) for n in range(4)),
        numbered_case(x, trees=2, aggregate_function=3),
        numbered_case(x[:1]),
    )
    fractions = numbered_case(np.float16(x + 0.5), trees=1), numbered_case(x / 2)
    check_each(provider, *map(by_reference, fractions))


def test_numbered_transforms_are_those_of_the_specification(provider):
    x = seeded(5, 4).round()
    powers = np.exp(*oracle(numbered_case(x)))
    check_each(
        provider,
        (numbered_case(x, post_transform=1), powers / powers.sum(1, keepdims=True)),
        (numbered_case(x, post_transform=2), powers / (1 + powers)),
    )


def test_trees_may_share_branches_and_sets_may_be_empty(provider):
    """Branch 1 is a root, and also the child of the roots 0 and 2."""
    lists = {
        "n_targets": 2,
        "tree_roots": [2, 1, 0],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": np.uint8([0, 6, 6]),
        "nodes_splits": np.float32([1, 0, 0]),
        "membership_values": np.float32([0, 2.5, np.nan, np.nan]),
        "nodes_missing_value_tracks_true": [0, 0, 1],
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 1],
        "nodes_falseleafs": [1, 1, 0],
        "leaf_targetids": [0, 1, 1],
        "leaf_weights": np.float32([1, 10, 100]),
    }
    x = np.float32([[0], [1], [2.5], [np.inf], [np.nan]] * 9)
    wanted = np.float32([[3, 0], [0, 30], [2, 100], [0, 120], [0, 210]] * 9)
    check(provider, ml_case("TreeEnsemble", x, version=5, **lists), wanted)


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
        forest_case(x, "Regressor", 3, n_targets=4, **boosted, aggregate_function="MIN"),
        forest_case(
            x[:3], "Regressor", 2, n_targets=2, aggregate_function="MAX", base_values=[1.0, 2]
        ),
        forest_case(x, "Regressor", 3, n_targets=4, **boosted, post_transform="SOFTMAX_ZERO"),
        forest_case(np.float64(x), "Classifier", 3, **three),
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


def svm_case(**changes):
    return ml_case("SVMClassifier", seeded(2, 5), **(svm_attributes(5, [2, 3, 4]) | changes))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (svm_case(support_vectors=[1.0] * 10), "10 support_vectors do not make 9 rows"),
        (svm_case(coefficients=[1.0] * 9), "9 coefficients"),
        (svm_case(vectors_per_class=[10, -1, 0]), "negative"),
        (svm_case(vectors_per_class=[4, 5]), "does not have 3 numbers"),
        (svm_case(rho=[1.0]), "need 3 values"),
        (svm_case(prob_a=[1.0] * 3), "differ in length"),
        (svm_case(kernel_params=[1.0]), "gamma, coef0 and degree"),
        (svm_case(rho=1.0), "rho has to be FLOATS"),
        (svm_case(kernel_type="CUBIC"), "no kernel 'CUBIC'"),
        (numbered_case(seeded(2, 4), tree_roots=[900]), "root does not exist"),
        (numbered_case(seeded(2, 4), nodes_truenodeids=[900] * 90), "node that does not exist"),
        (
            numbered_case(seeded(2, 4), nodes_trueleafs=[0] * 90, nodes_truenodeids=[0] * 90),
            "cycle",
        ),
        (numbered_case(seeded(2, 4), membership_values=np.float32([1])), "end in NaN"),
        (numbered_case(seeded(2, 4), aggregate_function=4), "aggregate_function=4"),
        (numbered_case(seeded(2, 4), n_targets=2), "target does not exist"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_malformed_attributes_are_named(case, reason):
    with pytest.raises(mortise.MortiseError, match=reason):
        open_session(SIMD, case.model)


def test_an_svm_needs_its_number_of_features():
    refused(ml_case("SVMRegressor", seeded(2, 4), **svm_attributes(5, [3])), "5 features, not 4")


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
