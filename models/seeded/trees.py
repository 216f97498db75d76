"""Seeded tree ensembles, spelled as the exporters of scikit-learn, XGBoost and LightGBM do."""

from collections import defaultdict
from collections.abc import Callable
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, parser

FEATURES = 40


def ensemble_attributes(
    prefix: str, trees: int, leaves: int, features: int, targets: int, *, is_boosted: bool = False
) -> dict[str, list[Any]]:
    """For normally distributed features. `prefix` is `class_` or `target_`.

    A forest's trees are lopsided, and their leaves hold a share of each target's probability.
    Boosted trees are balanced, and each adds a margin to one target.
    """
    random, lists = np.random.default_rng(0), defaultdict(list)

    def append(prefix: str, **values: object) -> None:
        for name, value in values.items():
            lists[prefix + name].append(value)

    def grow(tree: int, node: int, count: int) -> None:
        left = count // 2 if is_boosted or count == 1 else int(random.integers(1, count))
        append("nodes_", treeids=tree, nodeids=node, modes="BRANCH_LEQ" if left else "LEAF")
        append("nodes_", featureids=int(random.integers(features)), values=random.normal() / 2)
        append("nodes_", truenodeids=node + 1 if left else 0)
        append("nodes_", falsenodeids=node + 2 * left if left else 0)
        if left:
            grow(tree, node + 1, left)
            grow(tree, node + 2 * left, count - left)
            return
        for target in [tree % targets] if is_boosted else range(targets):
            weight = random.normal() / 4 if is_boosted else random.random() / trees
            append(prefix, treeids=tree, nodeids=node, ids=target, weights=weight)

    for tree in range(trees):
        grow(tree, 0, leaves)
    return dict(lists)


def classifier(
    trees: int, leaves: int, classes: int, *, is_boosted: bool
) -> Callable[[Path], None]:
    """The recipe of a model whose input `X` has `FEATURES` columns."""

    def recipe(target: Path) -> None:
        lists = ensemble_attributes(
            "class_", trees, leaves, FEATURES, classes, is_boosted=is_boosted
        )
        given = {"classlabels_int64s": range(classes), **lists}
        transform = "SOFTMAX" if is_boosted else "NONE"
        model = parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>
            trees (float[n,{FEATURES}] X) => (int64[n] label, float[n,{classes}] probabilities) {{
                label, probabilities =
                    ai.onnx.ml.TreeEnsembleClassifier<post_transform="{transform}">(X)
            }}""")
        model.graph.node[0].attribute.extend(starmap(helper.make_attribute, given.items()))
        onnx.save(model, target)

    return recipe
