"""One node with its inputs, and the model that holds it."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.sweep.registry import qualified
from tests.sweep.schemas import Schema


@dataclass
class NodeCase:
    schema: Schema
    opset: int
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    """Those present, by the schema's names. A variadic one is `name`, `name.1` and so on."""
    attributes: dict = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    """An empty name leaves one out."""
    constants: set[str] = field(default_factory=set)
    static: bool = False
    spoiled: str = ""
    """The input or attribute that was changed after the recipe, most likely for the worse."""
    is_random: bool = False
    """Only the types and shapes of the results can be compared."""

    @property
    def operator(self):
        return qualified(self.schema.domain, self.schema.op_type)

    @property
    def arrays(self):
        """The inputs that are present, in the node's order."""
        return [self.inputs[name] for name in self.input_names if name]

    @property
    def input_names(self):
        names = []
        for parameter in self.schema.inputs:
            given = [name for name in self.inputs if name.partition(".")[0] == parameter.name]
            names += given or [""]
        while names and not names[-1]:
            names.pop()
        return names

    @property
    def feeds(self):
        return {name: x for name, x in self.inputs.items() if name not in self.constants}

    def attribute(self, name, default=None):
        """Its value, or else the schema's default, or else `default`."""
        formal = self.schema.attributes.get(name)
        implied = default if formal is None or formal.default is None else formal.default
        return self.attributes.get(name, implied)

    def model(self):
        schema, results = self.schema, [name and f"{name}_out" for name in self.outputs]
        node = helper.make_node(
            schema.op_type, self.input_names, results, "node", None, schema.domain
        )
        for name, value in self.attributes.items():
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            kind = schema.attributes[name].type
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                x.shape if self.static else [None] * x.ndim,
            )
            for name, x in self.feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results if name]
        weights = [numpy_helper.from_array(self.inputs[x], x) for x in sorted(self.constants)]
        imports = [helper.make_opsetid(*x) for x in {"": 22, schema.domain: self.opset}.items()]
        graph = helper.make_graph([node], "case", inputs, outputs, weights)
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def __str__(self):
        def shown(name, x):
            values = f" {x.ravel().tolist()}" if 0 < x.size <= 6 and x.dtype.kind in "iub" else ""
            return (
                f"{name}: {'constant ' * (name in self.constants)}{x.dtype}{list(x.shape)}{values}"
            )

        given = [shown(name, self.inputs[name]) for name in self.input_names if name]
        given += [f"{name}={value!r}" for name, value in self.attributes.items()]
        notes = [f"opset {self.opset}", "static" if self.static else "symbolic"]
        notes += [f"spoiled {self.spoiled}"] * bool(self.spoiled)
        call = f"{self.operator}({', '.join(given)})"
        return f"{','.join(self.outputs)} = {call}; {', '.join(notes)}"
