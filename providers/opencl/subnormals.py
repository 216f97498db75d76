"""What a device cannot run if its arithmetic takes a float32 below 2^-126 for 0.

Subnormal data only loses a negligible amount there. It is different where a model counts on such
a number not being 0, and divides by it or takes its logarithm.
"""

import numpy as np

from mortise.compiler.dtypes import BF16, E8M0, F32
from mortise.providers.graph import Graph, Node


def subnormal_scalar(graph: Graph) -> str | None:
    """The name of such a constant. What is computed from it may reach any of the nodes."""
    for name, weight in graph.constants.items():
        is_scalar = weight.size == 1 and weight.dtype in (F32, BF16)
        if is_scalar and 0 < abs(float(weight.array().item())) < np.finfo(F32).tiny:
            return name
    return None


def divides_by_a_subnormal(node: Node, graph: Graph) -> bool:
    """A block of zeros gets the least scale, and in float8e8m0 that is 2^-127."""
    return node.op_type == "QuantizeLinear" and graph.types[node.inputs[1]].dtype == E8M0
