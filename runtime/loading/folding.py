"""Computes the nodes whose inputs are all constant, once, with the loop IR's interpreter."""

from collections import Counter
from dataclasses import replace

import numpy as np

from mortise.compiler.compilation import Compilation
from mortise.compiler.errors import TooLarge
from mortise.compiler.ir.interpreter import interpret, largest_grid
from mortise.compiler.ir.shape_tensors import NeedsData
from mortise.compiler.ir.tensor import Constant, from_weight
from mortise.compiler.memo import memo_scope
from mortise.providers import Graph, Node, Weight, lowering
from mortise.providers.failures import is_compile_failure
from mortise.runtime.loading.graphs import needed_nodes
from mortise.runtime.loading.types import is_plain_if

_MOST_NEW_BYTES = 1 << 20
"""A result may be this much larger than its inputs. Beyond that, recomputing beats storing."""
_MOST_NEW_ELEMENTS = 1 << 22
"""The same for the interpreter's working arrays, which hold every term of a sum at once."""


@memo_scope()
def fold_constants(graph: Graph) -> tuple[Graph, list[Node]]:
    """The graph that is left, and the nodes that are gone from it.

    An `If` whose condition is constant gives way to its branch.
    """
    graph = graph.with_inner_values()
    uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.needs)])
    constants = {name: weight for name, weight in graph.constants.items() if uses[name]}
    kept: list[Node] = []
    folded: list[Node] = []
    pending = graph.nodes[::-1]
    while pending:
        node = pending.pop()
        results = None
        if (condition := _constant_condition(node, graph, constants)) is not None:
            branch = node.branch(condition)
            pending += reversed(branch)
            needed = [name for inner in branch for name in inner.needs]
            uses.update(needed)
            results = {name: graph.constants[name] for name in needed if name in graph.constants}
        elif all(name in constants for name in node.needs) and lowering.is_foldable(node, graph):
            results = _fold(node, constants)
        (kept if results is None else folded).append(node)
        if results is not None:
            constants |= results
            uses.subtract(node.needs)
            for name in (*node.needs, *results):
                if not uses[name]:  # At once, so that a chain does not hold all of its links.
                    constants.pop(name, None)
    return replace(graph, nodes=needed_nodes(kept, graph.outputs), constants=constants), folded


def _constant_condition(node: Node, graph: Graph, constants: dict[str, Weight]) -> bool | None:
    weight = constants.get(node.inputs[0]) if is_plain_if(node, graph) else None
    return bool(weight.array().item()) if weight and weight.size == 1 else None


def _fold(node: Node, constants: dict[str, Weight]) -> dict[str, Weight] | None:
    weights = [constants[name] for name in node.needs]
    inputs = dict(zip(node.needs, map(from_weight, weights), strict=True))
    try:
        with Compilation().active():
            tensors = lowering.lower(node, inputs)
            results = list(tensors.values())
            if largest_grid(results) > sum(w.size for w in weights) + _MOST_NEW_ELEMENTS:
                return None
            nbytes = sum(x.size * x.dtype.itemsize for x in results)
            assert isinstance(nbytes, int)
            if nbytes > sum(w.nbytes for w in weights) + _MOST_NEW_BYTES:
                return None
            arrays = interpret(results)
    except NeedsData:
        return None  # Its size depends on what only a kernel computes.
    except Exception as error:
        if not (isinstance(error, TooLarge | MemoryError) or is_compile_failure(error)):
            raise
        return None  # A run that gets there hands it on, or fails. Perhaps none ever does.
    return {
        name: x.form.weight if isinstance(x.form, Constant) else Weight(np.array(array, order="C"))
        for (name, x), array in zip(tensors.items(), arrays, strict=True)
    }
