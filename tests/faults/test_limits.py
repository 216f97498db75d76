"""What is past a limit is refused, by name, before it costs time or memory."""

import re

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from mortise.compiler.errors import DeviceFault, InvalidArgument, MortiseError, Unsupported
from tests.faults.capped import open_and_run
from tests.faults.observing import calls_to_first_result, sampled_past_32_bits
from tests.harness import SIMD, seeded, text_model

X = {"x": np.float32([1, 2])}
FILLED = "ConstantOfShape<value = float[1] {1}>(shape)"


def nested_loops(depth):
    model = text_model("(float[2] x, int64 once) => (y0) { }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="Loop", input=["once", "", "x"], output=[f"y{level}"])
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        for name in (f"i{level}", f"c{level}", f"a{level}"):
            graph.input.add(name=name)
        for name in (f"c{level}", f"y{level + 1}"):
            graph.output.add(name=name)
    graph.node.append(helper.make_node("Neg", ["x"], [f"y{depth}"]))
    return model.SerializeToString()


def test_nesting_depth(attempt):
    assert_array_equal(attempt(nested_loops(24), {**X, "once": 1})[0], [-1, -2])
    for depth in (25, 100):
        with pytest.raises(Unsupported, match="nested more than 24 deep"):
            attempt(nested_loops(depth))


def with_functions(count, body):
    header = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'
    functions = [f"{header} F{n} (a) => (b) {{ {body.format(n + 1)} }}" for n in range(count)]
    last = f"{header} F{count} (a) => (b) {{ b = Neg(a) }}"
    return text_model(f"(float[2] x) => (y) {{ y = local.F0(x) }} {' '.join(functions)} {last}")


def test_depth_of_calls(attempt):
    assert_array_equal(attempt(with_functions(63, "b = local.F{}(a)"), X)[0], [-1, -2])
    with pytest.raises(Unsupported, match="functions are nested more than 64 deep"):
        attempt(with_functions(2000, "b = local.F{}(a)"))


def test_functions_that_stand_for_a_trillion_nodes(attempt):
    with pytest.raises(Unsupported, match="nodes; the limit is 1,000,000"):
        attempt(with_functions(40, "h = local.F{0}(a) b = local.F{0}(h)"))


def test_rank(attempt):
    model = text_model("(float[2] x, int64[n] shape) => (y) { h = Reshape(x, shape) y = Neg(h) }")
    (y,) = attempt(model, {**X, "shape": [1] * 31 + [2]})
    assert_array_equal(y, -X["x"].reshape([1] * 31 + [2]), strict=True)
    for rank in (33, 100):
        with pytest.raises(InvalidArgument, match=f"Reshape 'h'.* {rank} axes; the limit is 32"):
            attempt(model, {**X, "shape": [1] * (rank - 1) + [2]})


def test_many_axes_whose_lengths_are_all_sums(attempt):
    model = text_model("(int8[1] x, int64[n] pads) => (y) { y = Pad(x, pads) }")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    x = np.full([1] * 17, 7, np.int8)
    (y,) = attempt(model, {"x": x, "pads": [1] * 17 + [0] * 17})
    assert_array_equal(y, np.pad(x, (1, 0)))


def test_a_shape_of_a_billion_lengths(attempt):
    nodes = "ones = ConstantOfShape<value = int64[1] {1}>(shape) y = Expand(x, ones)"
    with pytest.raises(InvalidArgument, match=r"Expand 'y'.* 1,000,000,000 sizes or axes"):
        attempt(text_model(f"(float[2] x) => (y) {{ {nodes} }}", shape=[10**9]), X)


VAST = [[10**6, 10**6], [2**62, 4], [2**32, 2**32], [2**63 - 1] * 2]


@pytest.mark.parametrize("result", ["Identity(h)", "ReduceSum(h)"])
def test_sizes_past_the_limit_are_refused_and_the_session_goes_on(capped, provider, result):
    model = text_model(f"(int64[2] shape) => (y) {{ h = {FILLED} y = {result} }}")
    runs = [{"shape": shape} for shape in [[2, 3], *VAST, [0, 2**62], [3, 2]]]
    first, *refused, last = capped(open_and_run, provider, model, *runs)
    assert first[0].sum() == last[0].sum() == 6
    for error in refused:
        assert isinstance(error, InvalidArgument)
        assert "ConstantOfShape 'h'" in str(error)
        assert "the limit is 549,755,813,888 elements" in str(error)


@pytest.mark.parametrize("shape", VAST)
def test_sizes_past_the_limit_among_constants(attempt, shape):
    nodes = f"h = {FILLED} total = ReduceSum(h) y = Add(x, total)"
    with pytest.raises(InvalidArgument, match=r"ConstantOfShape 'h'.*the limit is"):
        attempt(text_model(f"(float[2] x) => (y) {{ {nodes} }}", shape=shape), X)


def test_folding_does_not_grow_a_small_model_without_bound(attempt):
    doublings = " ".join(f"k{n + 1} = Concat<axis = 0>(k{n}, k{n})" for n in range(36))
    nodes = f"{doublings} count = Size(k36) y = Add(x, count)"
    (y,) = attempt(text_model(f"(int64 x) => (y) {{ {nodes} }}", k0=[1]), {"x": 1})
    assert y == 2**36 + 1


@pytest.mark.parametrize("result", ["Identity(h)", "MatMul(s, t)"], ids=["output", "working"])
def test_memory_that_is_not_there(capped, provider, result):
    nodes = f"h = {FILLED} s = Softmax<axis = 0>(h) t = Transpose(s) y = {result}"
    model = text_model(f"(int64[2] shape) => (y) {{ {nodes} }}")
    runs = [{"shape": shape} for shape in ([2, 4], [2, 10**11], [2, 8])]
    first, error, last = capped(open_and_run, provider, model, *runs)
    assert isinstance(error, MemoryError | DeviceFault)
    assert re.search(r"745\. GiB|[\d,]{15} bytes", str(error))
    assert last[0].sum() == 2 * first[0].sum() > 0


def test_a_sparse_initializer_that_cannot_be_made_dense(attempt):
    model = text_model("(float[2] x) => (y) { y = Add(x, w) }")
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    indices = helper.make_tensor("i", TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10**12]))
    with pytest.raises(Unsupported, match="the sparse tensor 'w'"):
        attempt(model)


def test_positions_past_32_bits(attempt):
    """The tensor of ten billion elements is never stored, but its positions are computed."""
    model = text_model(
        """(int64[n] x, int64[2] shape, int64[k] at) => (y) {
            rows = Expand(x, shape)
            flat = Reshape(rows, all)
            y = Gather(flat, at)
        }""",
        all=[-1],
    )
    at = np.array([0, 2**31 - 1, 2**31, 2**32 + 5, 10**10, -1])
    (y,) = attempt(model, {"x": np.arange(100_003), "shape": [10**5, 1], "at": at})
    assert_array_equal(y, at % 100_003)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_stored_tensor_past_32_bits_is_right_or_refused(capped, provider, side):
    try:
        found, expected = capped(sampled_past_32_bits, provider, side)
    except (MortiseError, MemoryError) as error:
        refusal = str(error)
    else:
        return assert_array_equal(found, expected)
    assert provider != SIMD, refusal
    assert "bytes" in refusal
    return None


def chain(link, count, **initializers):
    nodes = " ".join(link.replace("@", str(n)).replace("#", str(n + 1)) for n in range(count))
    return text_model(f"(float[n, 4] x0) => (x{count}) {{ {nodes} }}", **initializers)


@pytest.mark.parametrize("provider", [SIMD])
def test_sizes_that_depend_on_data_one_after_another(attempt):
    model = chain("k@ = Cast<to = 9>(x@) x# = Compress(x@, k@)", 201)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(Unsupported, match="Compress 'x201' follows more than 200 sizes"):
        attempt(model, {"x0": np.float32([1, 0, 2])})


@pytest.mark.parametrize(
    "link",
    [
        "a@ = MatMul(x@, w) b@ = Softmax(a@) s@ = Shape(x@) c@ = Reshape(b@, s@) x# = Add(x@, c@)",
        """s@ = Size(x@) c@ = Greater(s@, three)
        x# = If(c@) <then_branch = a () => (t) { t = Tanh(x@) },
                     else_branch = b () => (t) { t = Neg(x@) }>""",
    ],
    ids=["layers", "branches"],
)
def test_ten_times_the_nodes_are_ten_times_the_work(capped, provider, link):
    feeds, constants = {"x0": seeded(2, 4)}, {"w": seeded(4, 4), "three": np.int64(3)}
    _, few, many = (
        capped(calls_to_first_result, provider, chain(link, count, **constants), feeds)
        for count in (20, 20, 200)
    )
    assert many < 11 * few
