"""Nodes of ai.onnx.ml, and seeded attributes for them."""

import numpy as np
from onnx import numpy_helper

from tests.harness import node_case, seeded

SPLITS = -np.inf, -1, -0.0, 0, 0.5, 1, 2, np.inf


def ml_case(name, *inputs, version=1, **attributes):
    """An attribute that is an array becomes a tensor."""
    arrays = {key: x for key, x in attributes.items() if isinstance(x, np.ndarray)}
    attributes |= {key: numpy_helper.from_array(x) for key, x in arrays.items()}
    outputs = 1 + name.endswith("Classifier")
    case = node_case(name, *inputs, domain="ai.onnx.ml", outputs=outputs, **attributes)
    next(x for x in case.model.opset_import if x.domain).version = version
    return case


def svm_attributes(features, counts, *, kernel="RBF", probabilities=False):
    """With the number of each class's support vectors, or one number for a regressor."""
    classes, total = len(counts), sum(counts)
    pairs = max(classes * (classes - 1) // 2, 1)
    sizes = {
        "support_vectors": total * features,
        "coefficients": total * max(classes - 1, 1),
        **dict.fromkeys(("rho", "prob_a", "prob_b") if probabilities else ("rho",), pairs),
    }
    found = {name: seeded(size, seed=n).tolist() for n, (name, size) in enumerate(sizes.items())}
    found |= {"kernel_type": kernel, "kernel_params": [0.5 / features, 0.5, 3.0]}
    if classes == 1:
        return found | {"n_supports": total}
    return found | {"vectors_per_class": counts, "classlabels_ints": range(9, 9 - classes, -1)}


def numbered_ensemble(random, dtype, trees, branches, features, targets):
    """The attributes of a `TreeEnsemble` with every kind of test.

    Each tree's branches are in depth-first order, in which the reference reads their sets.
    """
    children, count = [], trees * branches

    def grow(size):
        if not size:
            return None
        node, left = len(children), int(random.integers(size))
        children.append(None)
        children[node] = grow(left), grow(size - 1 - left)
        return node

    roots = [grow(branches) for _ in range(trees)]
    leaves = iter(range(count + trees))
    is_leaf = np.equal(np.array(children, object), None).astype(int)
    numbers = np.array([[next(leaves) if x is None else x for x in pair] for pair in children])
    modes = random.integers(0, 7, count)
    members = [
        x for _ in range((modes == 6).sum()) for x in (*random.choice([-1, 1, 2, 3, 70], 3), np.nan)
    ]
    tensors = {
        "nodes_modes": modes.astype(np.uint8),
        "nodes_splits": random.choice(SPLITS, count).astype(dtype),
        "leaf_weights": (random.random(count + trees) / trees).astype(dtype),
        **({"membership_values": np.array(members, dtype)} if members else {}),
    }
    return {
        "n_targets": targets,
        "tree_roots": roots,
        "nodes_featureids": random.integers(0, features, count).tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, count).tolist(),
        "nodes_truenodeids": numbers[:, 0].tolist(),
        "nodes_falsenodeids": numbers[:, 1].tolist(),
        "nodes_trueleafs": is_leaf[:, 0].tolist(),
        "nodes_falseleafs": is_leaf[:, 1].tolist(),
        "leaf_targetids": random.integers(0, targets, count + trees).tolist(),
        **tensors,
    }
