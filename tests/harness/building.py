from typing import NamedTuple

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser

OPSET = 22


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict


def seeded(*shape, dtype=np.float32, seed=0):
    """Normal values, or small integers, that depend only on the arguments."""
    random = np.random.default_rng([seed, *shape])
    kind = np.dtype(dtype).kind
    if kind in "iub":
        return random.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, shape).astype(dtype)
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def node_case(op_type, *inputs, constants=(), outputs=1, opset=OPSET, static=False, **attributes):
    """One node. The inputs numbered in `constants` are initializers, and None leaves one out.

    Every length is symbolic, unless `static` is set.
    """
    names = ["" if value is None else f"x{number}" for number, value in enumerate(inputs)]
    arrays = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    feeds = {name: array for name, array in arrays.items() if int(name[1:]) not in constants}
    results = [f"y{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", **attributes)],
        "case",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                array.shape if static else [None] * array.ndim,
            )
            for name, array in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    versions = {attributes.get("domain", ""): 1, "": opset}
    imports = [helper.make_opsetid(*pair) for pair in versions.items()]
    return Case(helper.make_model(graph, opset_imports=imports, ir_version=10), feeds)


def together(*cases):
    """Cases of the same opsets as one model, which is built once. Its outputs are theirs."""
    model, feeds = onnx.ModelProto(), {}
    model.CopyFrom(cases[0].model)
    model.graph.Clear()
    for number, case in enumerate(cases):
        model.graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"c{number}_"))
        feeds |= {f"c{number}_{name}": array for name, array in case.feeds.items()}
    return Case(model, feeds)


def text_model(graph, opset=OPSET, **initializers):
    """A model from ONNX's text syntax, such as `(float[n] x) => (y) { y = Relu(x) }`."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> case {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()
    )
    return model
