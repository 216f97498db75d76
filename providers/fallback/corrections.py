"""The nodes on which `onnx.reference` is wrong. They are refused, or else interpreted by us."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from mortise.compiler.compilation import Compilation
from mortise.compiler.ir.interpreter import interpret
from mortise.compiler.ir.tensor import from_weight
from mortise.compiler.memo import memo_scope
from mortise.compiler.weights import Weight
from mortise.ops import legacy
from mortise.providers import lowering
from mortise.providers.graph import Graph, Node

_CELLS = ("RNN", "GRU", "LSTM")
"""The interpreter has no recurrence."""


def _before(opset: int) -> Callable[[Node], bool]:
    return lambda node: node.opset < opset


def _has(name: str, *values: object) -> Callable[[Node], bool]:
    return lambda node: node.attributes.get(name) in values


def _is_no_plain_cell(node: Node) -> bool:
    """`onnx.reference` ignores these attributes, and the sequence lengths."""
    ignored = ("clip", "activations", "input_forget")
    return any(map(node.attributes.get, ignored)) or any(node.inputs[4:5])


_IS_WRONG: Mapping[str, Callable[[Node], bool]] = {
    **dict.fromkeys(
        (*legacy.BROADCASTING, "PRelu", "Gemm", "Selu", "Tile", "Upsample", "Dropout"),
        _before(legacy.FIRST_MODERN),
    ),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _before(13)),
    **dict.fromkeys(_CELLS, _is_no_plain_cell),
    "AffineGrid": _has("align_corners", 1),
    "BatchNormalization": _before(6),
    "Concat": _before(4),
    "ConvTranspose": lambda node: node.attributes.get("group", 1) != 1,
    "DeformConv": lambda node: any(node.attributes.get("pads", ())),
    "GridSample": _has("mode", "cubic", "bicubic", "nearest"),
    "MaxPool": _has("auto_pad", "SAME_LOWER"),
    "RoiAlign": lambda node: node.opset < 16 or node.attributes.get("mode") == "max",
}


def _is_wrong(node: Node) -> bool:
    return not node.domain and node.op_type in _IS_WRONG and _IS_WRONG[node.op_type](node)


def refusal(node: Node, graph: Graph) -> str | None:
    """Why the node would come out wrong, and cannot be corrected."""
    for inner in graph.part([node], []).all_nodes():
        if not inner.domain and inner.op_type in ("Loop", "Scan"):
            return "onnx.reference stacks iterations wrongly, so the runtime runs the loop"
        if _is_wrong(inner) and inner is not node:
            return f"onnx.reference is wrong on {inner}, so the runtime runs the control flow"
    if _is_wrong(node) and (node.op_type in _CELLS or lowering.refusal(node, graph)):
        return f"onnx.reference gives wrong values for {node.op_type} with these attributes"
    return None


def operators_for(graph: Graph) -> list[type[OpRun]]:
    """For a `ReferenceEvaluator`'s `new_ops`. It knows an operator by the name of its class."""
    opsets = {node.op_type: node.opset for node in graph.nodes if _is_wrong(node)}
    return [type(name, (_Interpreted,), {"opset": opset}) for name, opset in opsets.items()]


class _Interpreted(OpRun):
    op_domain = ""
    op_schema = None
    opset: int

    def _load_attributes(self) -> None:
        """The base class would demand the attributes of the newest opset."""
        self.attributes_names_: set[str] = set()
        self.has_linked_attribute = self.has_subgraph = False

    @memo_scope()
    def _run(self, *inputs: Any) -> tuple[Any, ...]:
        node = Node(self.onnx_node, self.opset)
        given = zip(node.inputs, inputs, strict=True)
        values = {name: from_weight(Weight(np.asarray(x))) for name, x in given if name}
        with Compilation().active():
            return tuple(interpret(list(lowering.lower(node, values).values())))
