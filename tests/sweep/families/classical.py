"""Classical models and their features, and the norm of optimised image models."""

from functools import partial

import numpy as np

from models.seeded.trees import ensemble_attributes
from tests.harness.classical import SPLITS, numbered_ensemble
from tests.sweep import VALUES, known, lacks, recipe

ml_recipe = partial(recipe, domain="ai.onnx.ml")
_TRANSFORMS = "NONE", "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"
_LABELS = [5, -2, 0, 9]


def _rows(draw, **settings):
    return draw.input("X", (draw.length(), draw.length(empty=False)), **settings).shape[1]


def _floats(draw, name, count, **settings):
    draw.attribute(name, [draw.values((count,), np.float32).tolist()], **settings)


def _draw_strings(draw):
    """Now and then, an attribute that leaves the node to the fallback."""
    for name in draw.schema.attributes:
        if name.endswith("_strings"):
            draw.attribute(name, [["a"]], present=draw.chance(0.03))


@ml_recipe("Scaler", "Imputer", "Binarizer", "Normalizer")
def features(draw):
    count = draw.pick([1, _rows(draw)])
    is_float = draw.dtype("X").kind == "f"
    for name in ("scale", "offset", "imputed_value_floats"):
        _floats(draw, name, count, present=is_float or name != "imputed_value_floats")
    integers = draw.values((count,), np.int64).tolist()
    draw.attribute("imputed_value_int64s", [integers], present=not is_float)
    draw.attribute("norm", ["MAX", "L1", "L2"], present=True)


@ml_recipe("FeatureVectorizer")
def feature_vectorizer(draw):
    rows, count = draw.length(), draw.between(1, 3)
    for _ in range(count):
        draw.input("X", (rows, *draw.shape(int(rows != 1), 2, empty=False)))
    draw.attribute("inputdimensions", [[draw.between(1, 6) for _ in range(count)]], present=True)


@ml_recipe("OneHotEncoder")
def one_hot_encoder(draw):
    draw.input("X", draw.shape(), low=-2, high=3, edges=True)
    categories = draw.values((draw.between(1, 12),), np.int64, low=-2, high=3)
    draw.attribute("cats_int64s", [categories.tolist()], present=True)
    _draw_strings(draw)


@ml_recipe("LabelEncoder")
def label_encoder(draw):
    count, spread = draw.between(1, 30), draw.pick([1, 1, 3000, 0.25])
    keys = (draw.values((count,), np.int64) * spread).astype(draw.dtype("X"))
    if keys.dtype.kind == "f" and draw.chance(0.3):
        keys[-1] = draw.pick([np.nan, np.inf])
    draw.input("X", value=draw.generator.choice(np.r_[keys, keys[:5] + 1], draw.shape()))
    values = draw.values((count,), draw.dtype("Y"))
    for name, array in (("keys", keys), ("values", values)):
        suffix = {"float32": "floats", "int64": "int64s"}.get(array.dtype.name)
        is_tensor = draw.opset >= 4 and (suffix is None or draw.chance())
        value = array if is_tensor else array.tolist()
        draw.attribute(f"{name}_{'tensor' if is_tensor else suffix}", [value], present=True)
    draw.attribute("default_tensor", [values[:1] + 1], present=draw.chance(0.3))
    draw.attribute("default_int64", [7])
    draw.attribute("default_string", ["a"], present=draw.chance(0.1))
    _draw_strings(draw)


@ml_recipe("ArrayFeatureExtractor")
def feature_extractor(draw):
    x = draw.input("X", draw.shape(1, 3, empty=False))
    draw.input("Y", draw.shape(1, 2, empty=False), low=0, high=x.shape[-1] - 1)


@ml_recipe("LinearRegressor", "LinearClassifier")
def linear_model(draw):
    count, is_classifier = draw.between(1, 4), draw.op_type == "LinearClassifier"
    draw.dtype("Y", [np.int64])
    _floats(draw, "coefficients", count * _rows(draw), present=True)
    _floats(draw, "intercepts", count, present=is_classifier or None)
    draw.attribute("targets", [count], present=True)
    draw.attribute("classlabels_ints", [_LABELS[: max(count, 2)]], present=True)
    draw.attribute("post_transform", _TRANSFORMS)
    _draw_strings(draw)


@ml_recipe("TreeEnsembleRegressor", "TreeEnsembleClassifier")
def tree_ensemble(draw):
    count, is_classifier = draw.between(1, 4), draw.op_type == "TreeEnsembleClassifier"
    sizes = draw.between(1, 20), draw.between(1, 30), _rows(draw, edges=True), count
    prefix = "class_" if is_classifier else "target_"
    lists = ensemble_attributes(prefix, *sizes, is_boosted=draw.chance())
    for name, values in lists.items():
        draw.attribute(name, [values], present=True)
    nodes = len(lists["nodes_modes"])
    draw.attribute("nodes_missing_value_tracks_true", [draw.generator.choice(2, nodes).tolist()])
    draw.attribute("n_targets", [count], present=True)
    draw.attribute("classlabels_int64s", [_LABELS[: max(count, 2)]], present=True)
    draw.attribute("aggregate_function", ["SUM", "AVERAGE", "MIN", "MAX"])
    draw.attribute("post_transform", _TRANSFORMS)
    _floats(draw, "base_values", count)
    _floats(draw, "nodes_hitrates", nodes)
    precision = np.float64 if draw.dtype("X") == np.float64 else np.float32
    for name in [*draw.case.attributes]:
        if f"{name}_as_tensor" in draw.schema.attributes and draw.chance(0.3):
            tensor = np.array(draw.case.attributes.pop(name), precision)
            draw.attribute(f"{name}_as_tensor", [tensor], present=True)
    _draw_strings(draw)


@ml_recipe("TreeEnsemble")
def numbered_tree_ensemble(draw):
    shape = draw.pick([draw.length(), 70]), draw.length(empty=False)
    x = draw.input("X", value=draw.generator.choice([*SPLITS, np.nan, 70, 1.5], shape))
    sizes = draw.between(1, 20), draw.between(1, 12), shape[1], draw.between(1, 4)
    lists = numbered_ensemble(draw.generator, x.dtype, *sizes)
    for name, values in lists.items():
        draw.attribute(name, [values], present=True)
    draw.attribute(
        "nodes_hitrates", [np.ones_like(lists["nodes_splits"])] * (x.dtype == np.float32)
    )
    draw.attribute("aggregate_function", range(4))
    draw.attribute("post_transform", [0, 0, *range(5)])


@ml_recipe("SVMRegressor", "SVMClassifier")
def support_vector_machine(draw):
    is_classifier, features = draw.op_type == "SVMClassifier", _rows(draw, low=-2, high=2)
    classes, has_vectors = draw.between(2, 4) if is_classifier else 1, draw.chance(0.85)
    counts = [draw.between(1, 9) for _ in range(classes)]
    pairs, total = max(classes * (classes - 1) // 2, 1), sum(counts)
    draw.attribute("vectors_per_class", [counts], present=has_vectors)
    draw.attribute("n_supports", [total], present=has_vectors)
    _floats(draw, "support_vectors", total * features, present=has_vectors)
    weights = max(classes - 1, 1) * total if has_vectors else classes * features
    _floats(draw, "coefficients", weights, present=True)
    _floats(draw, "rho", pairs, present=True)
    has_probabilities = draw.chance()
    for name in ("prob_a", "prob_b"):
        _floats(draw, name, pairs, present=has_probabilities)
    draw.attribute("kernel_type", ["LINEAR", "POLY", "RBF", "SIGMOID"])
    parameters = [0.2 / features, draw.pick([0.0, 1.0]), draw.pick([1.0, 2.0, 3.0, 5.0, 2.5])]
    draw.attribute("kernel_params", [parameters], present=True)
    draw.attribute("classlabels_ints", [_LABELS[:classes]], present=True)
    draw.attribute("post_transform", _TRANSFORMS if is_classifier else _TRANSFORMS[:3])
    _draw_strings(draw)


@recipe("GroupNorm", domain="com.microsoft")
def group_norm(draw):
    channels = draw.attribute("groups", [1, 2, 3]) * draw.between(1, 4)
    shape = [draw.between(1, 2), draw.between(2, 5), draw.between(2, 5)]
    shape.insert(3 if draw.attribute("channels_last", [0, 1]) else 1, channels)
    draw.attribute("activation", [0, 1])
    draw.input("X", shape)
    draw.input("gamma", (channels,))
    draw.input("beta", (channels,))


lacks(["TreeEnsemble"], "Input type is 1 and attribute type is 10", domain="ai.onnx.ml")
known(
    "SOFTMAX and LOGISTIC in `TreeEnsemble`",
    ["TreeEnsemble"],
    VALUES,
    lambda case: case.attribute("post_transform") in (1, 2),
    "onnxruntime exchanges the two numbers",
    domain="ai.onnx.ml",
)
known(
    "A fraction in a test for membership",
    ["TreeEnsemble"],
    VALUES,
    lambda case: (
        (case.inputs["X"] % 1 > 0).any(-1, keepdims=True) & (6 in case.attributes["nodes_modes"])
    ),
    "onnxruntime cuts it to an integer for some sets, and not for others",
    domain="ai.onnx.ml",
)
known(
    "PROBIT near one half",
    [
        *("LinearClassifier", "LinearRegressor", "SVMClassifier"),
        *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
    ],
    VALUES,
    lambda case: case.attribute("post_transform") in ("PROBIT", 4),
    "onnxruntime subtracts two nearly equal numbers in float32, and takes the root",
    domain="ai.onnx.ml",
    within=1e-3,
)
