"""Small changes to a model's attributes, shapes, types, values and wiring."""

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

from tests.harness import Case

_SMALL = (-3, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7)
_HUGE = (2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**32), -(2**63))
_FLOATS = (0.0, -1.0, 0.25, 1.0, 3.0, 1e30, float("inf"), float("nan"))
_LENGTHS = (0, 0, 1, 1, 2, 3, 4, 5, 17)
_DTYPES = (
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64, bool, ml_dtypes.int4),
    *(np.int8, np.uint8, np.int32, np.int64, np.uint64, ml_dtypes.float8_e4m3fn),
)
_WORDS = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "mode": "constant reflect edge wrap nearest linear cubic CRD DCR avg max circular",
    "padding_mode": "zeros border reflection",
    "coordinate_transformation_mode": "half_pixel align_corners asymmetric tf_crop_and_resize",
    "nearest_mode": "floor ceil round_prefer_ceil",
    "keep_aspect_ratio_policy": "not_larger not_smaller",
    "reduction": "none add mul max min sum mean",
    "direction": "LEFT RIGHT reverse bidirectional",
    "approximate": "tanh",
    "activations": "Relu Tanh Sigmoid Softsign",
    "equation": "bij,ik bij,ik->kk ...j,ik->...k bii,ik->b ij,jk->ik bij,ik->z -> b.j,ik->b",
}


class Mutant:
    """A case being changed. Inputs and initializers are plain arrays until it is finished."""

    def __init__(self, case, random):
        self.random = random
        self.model = onnx.ModelProto()
        self.model.CopyFrom(case.model)
        self.graph = self.model.graph
        constants = {x.name: numpy_helper.to_array(x) for x in self.graph.initializer}
        self.arrays, self.constants = case.feeds | constants, set(constants)
        self.is_static = False

    def finished(self):
        feeds = {name: x for name, x in self.arrays.items() if name not in self.constants}
        del self.graph.input[:], self.graph.initializer[:]
        for name, x in self.arrays.items():
            if name in self.constants:
                self.graph.initializer.append(numpy_helper.from_array(x, name))
            else:
                kind = helper.np_dtype_to_tensor_dtype(x.dtype)
                shape = x.shape if self.is_static else [None] * x.ndim
                self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return Case(self.model, feeds)

    def node(self):
        inner = [a.g for node in self.graph.node for a in node.attribute if a.g.node]
        return self.random.choice([node for graph in (self.graph, *inner) for node in graph.node])

    def array(self):
        return self.random.choice(list(self.arrays.items()))

    def integer(self):
        return self.random.choice(_HUGE if self.random.random() < 0.2 else _SMALL)

    def edited(self, values, new):
        """A list with one element replaced, added or dropped."""
        values, place = list(values), self.random.randint(0, len(values))
        action = self.random.choice(("replace", "replace", "replace", "add", "drop"))
        if action == "add" or not values:
            values.insert(place, new())
        elif action == "drop":
            del values[place - 1]
        else:
            values[place - 1] = new()
        return values


def _set_attribute(m):
    node = m.node()
    known = {a.name: a.type for a in node.attribute}
    if defs.has(node.op_type, version := m.model.opset_import[0].version):
        known |= {
            k: int(a.type) for k, a in defs.get_schema(node.op_type, version).attributes.items()
        }
    name, kind = m.random.choice(sorted(known.items()) or [("axis", AttributeProto.INT)])
    makers = {
        AttributeProto.INT: m.integer,
        AttributeProto.FLOAT: lambda: m.random.choice(_FLOATS),
        AttributeProto.STRING: lambda: m.random.choice([*_WORDS.get(name, "").split(), "?"]),
    }
    lists = dict(
        zip(
            (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS),
            makers,
            strict=True,
        )
    )
    if kind not in makers | lists or m.random.random() < 0.05:
        kind = m.random.choice([*makers, *lists])
    old = [a for a in node.attribute if a.name == name]
    if kind in makers:
        value = makers[kind]()
    else:
        new = makers[lists[kind]]
        is_list = old and old[0].type == kind
        value = m.edited(helper.get_attribute_value(old[0]) if is_list else [new()], new)
    for attribute in old:
        node.attribute.remove(attribute)
    node.attribute.append(helper.make_attribute(name, value, attr_type=kind))


def _drop_attribute(m):
    node = m.node()
    if node.attribute:
        del node.attribute[m.random.randrange(len(node.attribute))]


def _reshape_one(m):
    name, x = m.array()
    m.arrays[name] = np.resize(x, m.edited(x.shape, lambda: m.random.choice(_LENGTHS)))


def _change_a_length_everywhere(m):
    old, new = m.random.choice(m.array()[1].shape or (1,)), m.random.choice(_LENGTHS)
    for name, x in m.arrays.items():
        m.arrays[name] = np.resize(x, [new if length == old else length for length in x.shape])


def _retype(m):
    (chosen, like), dtype, everywhere = m.array(), m.random.choice(_DTYPES), m.random.random() < 0.6
    for name, x in m.arrays.items():
        if name == chosen or (everywhere and x.dtype == like.dtype):
            values = x.astype(np.float64)
            m.arrays[name] = (abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)


def _change_a_value(m):
    name, x = min(m.array(), m.array(), key=lambda pair: pair[1].size)  # Small ones steer.
    if x.size:
        value = m.integer() if x.dtype.kind in "iu" else m.random.choice(_FLOATS)
        m.arrays[name] = x = x.copy()
        x.reshape(-1)[m.random.randrange(x.size)] = np.array(value).astype(x.dtype)


def _rewire_inputs(m):
    names = ["", "undefined", *m.arrays, *m.arrays, *(y for n in m.graph.node for y in n.output)]
    node = m.node()
    node.input[:] = m.edited(node.input, lambda: m.random.choice(names))


def _rewire_outputs(m):
    node = m.node()
    node.output[:] = m.edited(node.output, lambda: m.random.choice(["", "extra", m.array()[0]]))
    if "extra" in node.output:
        m.graph.output.add(name="extra")


def _change_operator(m):
    m.node().op_type = m.random.choice(_OPERATORS)


def _change_opset(m):
    m.model.opset_import[0].version = m.random.randint(0, defs.onnx_opset_version() + 1)


def _make_constant(m):
    m.constants |= {name for name in m.arrays if m.random.random() < 0.7}


def _declare_lengths(m):
    m.is_static = True


# Nothing can judge what is random.
_UNJUDGED = ("Random", "Bernoulli", "Multinomial")
_OPERATORS = sorted(
    {s.name for s in defs.get_all_schemas() if not s.domain and not s.name.startswith(_UNJUDGED)}
)
_WEIGHTS = {
    _set_attribute: 8,
    _drop_attribute: 1,
    _reshape_one: 4,
    _change_a_length_everywhere: 2,
    _retype: 3,
    _change_a_value: 4,
    _rewire_inputs: 3,
    _rewire_outputs: 1,
    _change_operator: 2,
    _change_opset: 2,
    _make_constant: 2,
    _declare_lengths: 1,
}


def mutate(case, random):
    mutant = Mutant(case, random)
    with np.errstate(all="ignore"):
        for mutation in random.choices([*_WEIGHTS], [*_WEIGHTS.values()], k=random.randint(1, 3)):
            mutation(mutant)
    return mutant.finished()
