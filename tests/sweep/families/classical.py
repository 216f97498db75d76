"""Classical models and their features, and the norm of optimised image models."""

from functools import partial

import numpy as np
from onnx import numpy_helper

from models.seeded.trees import ensemble_attributes
from tests.sweep import recipe

ml_recipe = partial(recipe, domain="ai.onnx.ml")
_TRANSFORMS = "NONE", "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"


def _rows(draw, **settings):
    return draw.input("X", (draw.length(), draw.length(empty=False)), **settings).shape[1]


def _floats(draw, name, count, **settings):
    draw.attribute(name, [draw.values((count,), np.float32).tolist()], **settings)


def _draw_unclaimed(draw):
    """Now and then, an attribute that leaves the node to the fallback."""
    one = numpy_helper.from_array(np.ones(1))
    for name in draw.schema.attributes:
        for suffix, value in (("_as_tensor", one), ("_strings", ["a"]), ("_int64", 1)):
            if name.endswith(suffix):
                draw.attribute(name, [value], present=draw.chance(0.03))
    draw.attribute("imputed_value_int64s", [[1]], present=draw.chance(0.03))


@ml_recipe("Scaler", "Imputer", "Binarizer", "Normalizer")
def features(draw):
    count = draw.pick([1, _rows(draw)])
    for name in ("scale", "offset", "imputed_value_floats"):
        _floats(draw, name, count, present=True)
    draw.attribute("norm", ["MAX", "L1", "L2"], present=True)
    _draw_unclaimed(draw)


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
    draw.attribute("classlabels_ints", [[5, -2, 0, 9][:count]], present=True)
    draw.attribute("post_transform", _TRANSFORMS)
    _draw_unclaimed(draw)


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
    draw.attribute("classlabels_int64s", [[5, -2, 0, 9][: max(count, 2)]], present=True)
    draw.attribute("aggregate_function", ["SUM", "AVERAGE", "MIN"])
    draw.attribute("post_transform", _TRANSFORMS if is_classifier else _TRANSFORMS[:3])
    _floats(draw, "base_values", count)
    _floats(draw, "nodes_hitrates", nodes)
    _draw_unclaimed(draw)


@recipe("GroupNorm", domain="com.microsoft")
def group_norm(draw):
    channels = draw.attribute("groups", [1, 2, 3]) * draw.between(1, 4)
    shape = [draw.between(1, 2), draw.between(2, 5), draw.between(2, 5)]
    shape.insert(3 if draw.attribute("channels_last", [0, 1]) else 1, channels)
    draw.attribute("activation", [0, 1])
    draw.input("X", shape)
    draw.input("gamma", (channels,))
    draw.input("beta", (channels,))
