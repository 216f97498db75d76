"""onnxruntime's `set_seed`, for the random operators that have no seed of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mortise.compiler.lazy import LazyModule
from mortise.providers import Graph, Node, stock

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")

_SEED_TYPES = {
    **dict.fromkeys(("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"), float),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), float),
    "Dropout": int,
}
_FIRST_SEEDED_DROPOUT = 12
_EXACT_IN_FLOAT32 = 1 << 24

was_set = False


def set_seed(seed: int) -> None:
    """Sessions that are made afterwards repeat their random numbers. They are not onnxruntime's."""
    import onnxruntime

    global was_set
    onnxruntime.set_seed(seed)
    was_set = True


def unseeded_nodes(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.all_nodes()
        if node.op_type in _SEED_TYPES
        and not node.domain
        and (node.op_type != "Dropout" or node.opset >= _FIRST_SEEDED_DROPOUT)
        and not any(attribute.name == "seed" for attribute in node.proto.attribute)
    ]


def follow_onnxruntime(nodes: list[Node]) -> None:
    """Give each node a seed that depends on onnxruntime's, and on its place."""

    import random

    # The seed cannot be read, and may have been set through any name. A first draw stands for it.
    draw = onnx.helper.make_node("RandomUniform", [], ["y"], shape=[4])
    (numbers,) = stock.open_on_cpu(stock.small_model([draw], [], ["y"])).run(None, {})
    seeds = random.Random(numbers.tobytes())
    for node in nodes:
        seed = _SEED_TYPES[node.op_type](seeds.randrange(_EXACT_IN_FLOAT32))
        node.proto.attribute.append(onnx.helper.make_attribute("seed", seed))
