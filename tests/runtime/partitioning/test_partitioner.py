import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from mortise.compiler.errors import Unsupported
from mortise.providers import Executable, Provider, registry
from mortise.providers.compiled.stage import Stage
from mortise.providers.fallback.inner_session import InnerSession
from tests.harness import SIMD, Case, open_session, oracle, text_model

CPU = "CPUExecutionProvider"
OPERATIONS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "BitwiseXor": np.bitwise_xor}


class InNumpy(Executable):
    def __init__(self, graph):
        self.graph = graph

    def run(self, inputs):
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            values[node.outputs[0]] = OPERATIONS[node.op_type](*(values[n] for n in node.inputs))
        return [values[name] for name in self.graph.outputs]


class ByLetter(Provider):
    """Takes the nodes that have its name among their letters."""

    def query(self, node, graph):
        return None if self.name in node.name.split("-")[0] else "not mine"

    def compile(self, graph):
        return InNumpy(graph)


@pytest.fixture(scope="module")
def lettered():
    for letter in "ABC":
        registry.add(type(letter, (ByLetter,), {"name": letter}))
    yield
    for letter in "ABC":
        registry.remove(letter)


@st.composite
def graphs(draw):
    """A model with its nodes in any order, and its outputs. Some nodes hide in a branch."""
    values = {"x": np.array([3, -7, 11]), "y": np.array([5, 2, -1])}
    nodes = []
    for number in range(draw(st.integers(1, 25))):
        operation, name = draw(st.sampled_from(list(OPERATIONS))), f"v{number}"
        inputs = [draw(st.sampled_from(list(values)[::-1])) for _ in range(2)]
        label = f"{draw(st.sampled_from(['A', 'B', 'C', 'AB', 'BC', 'ABC']))}-{number}"
        values[name] = OPERATIONS[operation](*map(values.get, inputs))
        node = helper.make_node(operation, inputs, [name], label)
        if draw(st.integers(0, 7)) == 7:
            node.output[0] = "t"
            body = helper.make_graph([node], "branch", [], [onnx.ValueInfoProto(name="t")])
            node = helper.make_node("If", ["c"], [name], then_branch=body, else_branch=body)
        nodes.append(node)
    outputs = list({name: 0, **dict.fromkeys(draw(st.lists(st.sampled_from(list(values)))))})
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [3]) for name in "xy"]
    inputs.append(helper.make_tensor_value_info("c", TensorProto.BOOL, []))
    declared = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(draw(st.permutations(nodes)), "random", inputs, declared)
    feeds = {"x": values["x"], "y": values["y"], "c": np.array(True)}
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
    return Case(model, feeds), [values[name] for name in outputs]


@pytest.mark.usefixtures("lettered")
@settings(max_examples=max(200, settings.default.max_examples))
@given(graphs(), st.permutations("ABC"), st.booleans())
def test_partitions_form_no_cycle_and_change_no_result(drawn, priority, fallback):
    case, expected = drawn
    session = open_session(list(priority), case.model, fallback=fallback)
    assert_array_equal(session.run(None, case.feeds), expected)
    placement, known = session.get_placement(), set(case.feeds)
    assert all(edge.source < edge.target for edge in placement.edges)
    for partition in placement.partitions:
        assert known.issuperset(partition.inputs)
        assert known.isdisjoint(partition.outputs)
        known.update(partition.outputs)
        for node in partition.nodes if partition.provider != "runtime" else ():
            passed_over = priority[: priority.index(partition.provider)]
            assert partition.provider in node.name
            assert set(node.reasons) == set(passed_over)
            assert fallback or not any(letter in node.name for letter in passed_over)


def owners(session):
    return [partition.provider for partition in session.get_placement().partitions]


@pytest.mark.usefixtures("lettered")
def test_parallel_branches_share_their_partitions():
    model = text_model(
        """(int64[3] x) => (y) {
            ["A-1"] a = Add(x, x)  ["B-1"] b = Add(a, a)  ["A-2"] c = Add(b, b)
            ["A-3"] d = Mul(x, x)  ["B-2"] e = Mul(d, d)  ["A-4"] y = Sub(e, c)
        }"""
    )
    assert owners(open_session(["A", "B"], model)) == ["A", "B", "A"]


HASHING = """(int32[n] x) => (y) {
    a = Add(x, x)
    h = com.microsoft.MurmurHash3<positive = 0>(a)
    y = Neg(h)
}"""


def test_a_foreign_node_runs_between_our_partitions_without_a_copy(monkeypatch):
    passed = []
    for kind in (Stage, InnerSession):

        def run(self, inputs, run=kind.run):
            outputs = run(self, inputs)
            passed.extend([*inputs, *outputs])
            return outputs

        monkeypatch.setattr(kind, "run", run)
    case = Case(text_model(HASHING), {"x": np.arange(1000, dtype=np.int32)})
    session = open_session(SIMD, case.model, fallback=True)
    assert_array_equal(session.run(None, case.feeds), oracle(case))
    assert owners(session) == [SIMD, CPU, SIMD]
    _, made, taken, hashed, taken_back, _ = (array.ctypes.data for array in passed)
    assert (made, hashed) == (taken, taken_back)
    placement = session.get_placement()
    assert [(edge.value, edge.kind) for edge in placement.edges] == [
        ("a", "direct"),
        ("h", "direct"),
    ]
    assert "MurmurHash3 of domain com.microsoft" in placement.partitions[1].nodes[0].reasons[SIMD]


def test_without_fallback_the_refusal_gives_the_reasons():
    with pytest.raises(Unsupported, match=f"MurmurHash3 'h': {SIMD}: there is no kernel"):
        open_session(SIMD, text_model(HASHING))


@pytest.mark.parametrize(("middle", "kept"), [("Neg(a)", False), ("MatMul(a, a)", True)])
def test_a_slight_island_is_handed_back_but_never_without_fallback(middle, kept):
    hashed = "com.microsoft.MurmurHash3<positive = 0>"
    model = text_model(f"(int32[2, 2] x) => (y) {{ a = {hashed}(x) b = {middle} y = {hashed}(b) }}")
    session = open_session(SIMD, model, fallback=True)
    assert owners(session) == ([CPU, SIMD, CPU] if kept else [CPU])
    assert kept or "cheap group" in session.get_placement().partitions[0].nodes[1].reasons[SIMD]
    assert owners(open_session([SIMD, CPU], model)) == [CPU, SIMD, CPU]
