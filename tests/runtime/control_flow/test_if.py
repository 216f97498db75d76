import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mortise.compiler.errors import InvalidArgument, InvalidGraph
from tests.harness import SIMD, open_session, seeded, text_model

CPU = "CPUExecutionProvider"


def branching(inputs, condition, then="t = Neg(h)", otherwise="t = Add(h, h)", **initializers):
    """`y = 1 + (then if c else otherwise)`, of `h = Relu(x)`. Both branches use the same names."""
    return text_model(
        f"""(float[n] x {inputs}) => (y) {{
            h = Relu(x)
            {condition}
            r = If(c) <then_branch = a () => (t) {{ {then} }},
                       else_branch = b () => (t) {{ {otherwise} }}>
            y = Add(r, one)
        }}""",
        one=np.float32(1),
        **initializers,
    )


def expected(x, taken):
    return 1 + np.maximum(x, 0) * (-1 if taken else 2)


def owners(session):
    return [partition.provider for partition in session.get_placement().partitions]


def test_a_condition_on_an_integer_input_compiles_once_for_each_branch(provider, compilations):
    model = branching(", int64 rate", "c = Greater(rate, limit)", limit=np.int64(10))
    session = open_session(provider, model)
    assert owners(session) == [provider]
    assert session.get_placement().node_counts() == {provider: 6}
    for rate in range(2, 20):
        x = seeded(rate)
        (y,) = session.run(None, {"x": x, "rate": np.array(rate)})
        assert_allclose(y, expected(x, rate > 10), 1e-6)
    assert len(compilations) == 2


def test_a_condition_on_a_shape_may_change_the_rank(compilations):
    model = text_model(
        """(float[n, m] x) => (y) {
            columns = Shape<start = 1>(x)
            c = Equal(columns, one)
            r = If(c) <then_branch = a () => (t) { t = Squeeze(x, one) },
                       else_branch = b () => (t) { t = Identity(x) }>
            y = Neg(r)
        }""",
        one=[1],
    )
    session = open_session(SIMD, model)
    assert owners(session) == [SIMD]
    for shape, result in [((3, 1), (3,)), ((4, 2), (4, 2)), ((5, 1), (5,)), ((2, 7), (2, 7))]:
        x = seeded(*shape)
        assert_array_equal(session.run(None, {"x": x})[0], -x.reshape(result), strict=True)
    assert len(compilations) == 2


def test_a_condition_on_computed_data_compiles_what_follows_only_once(provider, compilations):
    session = open_session(provider, branching("", "s = ReduceSum(x) c = Greater(s, one)"))
    assert owners(session) == ([SIMD] if provider == SIMD else [provider, "runtime", provider])
    for length in range(2, 12):
        x = np.full(length, 0.2 + 1e-3, np.float32)
        assert_allclose(session.run(None, {"x": x})[0], expected(x, length >= 5), 1e-6)
    assert len(compilations) == (1 if provider == SIMD else 4)


@pytest.mark.parametrize("taken", [True, False])
def test_a_constant_condition_leaves_only_its_branch(taken):
    unrunnable = "v = com.microsoft.MurmurHash3(k) t = Cast<to = 1>(v)"
    branches = {"otherwise" if taken else "then": unrunnable}
    model = branching("", "c = Not(flag)", **branches, flag=not taken, k=np.int32([1]))
    session = open_session([SIMD, CPU], model)
    assert owners(session) == [SIMD]
    assert {node.op_type for node in session.get_placement().folded} == {"Not", "If"}
    x = seeded(5)
    assert_allclose(session.run(None, {"x": x})[0], expected(x, taken), 1e-6)


def test_a_branch_that_is_not_taken_may_be_impossible():
    session = open_session(SIMD, branching(", bool c", "", "t = Reshape(h, seven)", seven=[7]))
    x = seeded(5)
    with pytest.raises(InvalidArgument, match=r"Reshape .*\[5\].*\[7\]"):
        session.run(None, {"x": x, "c": np.array(True)})
    assert_allclose(session.run(None, {"x": x, "c": np.array(False)})[0], expected(x, False), 1e-6)


def test_nested_branches_with_constants_and_sizes_from_data():
    inner = """t = If(d) <then_branch = p () => (t) <float k = {3.0}> { t = Mul(h, k) },
                          else_branch = q () => (t) { m = Greater(h, one) t = Compress(h, m) }>"""
    session = open_session(SIMD, branching(", bool c, bool d", "", inner))
    assert owners(session) == [SIMD]
    x = np.float32([2, -1, 0.5, 4])
    for c, d, y in [(1, 1, [7, 1, 2.5, 13]), (1, 0, [3, 5]), (0, 1, [5, 1, 2, 9]), (1, 0, [3, 5])]:
        feeds = {"x": x, "c": np.array(bool(c)), "d": np.array(bool(d))}
        assert_array_equal(session.run(None, feeds)[0], y)


def test_a_condition_that_a_kernel_has_to_compute_from_integers():
    condition = "most = ReduceMax(ids) c = Greater(most, limit)"
    session = open_session(SIMD, branching(", int64[m] ids", condition, limit=np.int64(40)))
    x = seeded(3)
    for count in (30, 50, 35):
        (y,) = session.run(None, {"x": x, "ids": np.arange(count)})
        assert_allclose(y, expected(x, count > 41), 1e-6)


def test_many_independent_flags_do_not_multiply_the_compilations(compilations):
    count = 8
    nodes = "\n".join(
        f"""x{n + 1} = If(c{n}) <then_branch = a () => (t) {{ t = Neg(x{n}) }},
                                 else_branch = b () => (t) {{ t = Identity(x{n}) }}>"""
        for n in range(count)
    )
    flags = ", ".join(f"bool c{n}" for n in range(count))
    session = open_session(SIMD, text_model(f"(float[2] x0, {flags}) => (x{count}) {{ {nodes} }}"))
    x = seeded(2)
    for bits in range(1 << count):
        feeds = {f"c{n}": np.array(bool(bits >> n & 1)) for n in range(count)}
        assert_array_equal(session.run(None, {"x0": x, **feeds})[0], x * (-1) ** bits.bit_count())
    assert len(compilations) <= 2**4 + 2 * 4


def test_a_branch_is_partitioned_like_any_graph():
    then = "k = Cast<to = 6>(h) v = com.microsoft.MurmurHash3(k) t = Cast<to = 1>(v)"
    session = open_session([SIMD, CPU], branching(", bool c", "", then))
    assert owners(session) == [SIMD, "runtime", SIMD]
    bodies = session.get_placement().partitions[1].bodies
    assert [p.provider for p in bodies["then_branch"].partitions] == [SIMD, CPU, SIMD]
    assert [p.provider for p in bodies["else_branch"].partitions] == [SIMD]


@pytest.mark.parametrize("condition", ["", "s = Cast<to = 1>(b) c = Greater(s, one)"])
def test_a_condition_has_to_be_one_value(condition):
    name = "b" if condition else "c"
    session = open_session(SIMD, branching(f", bool[k] {name}", condition))
    with pytest.raises(InvalidArgument, match=r"If 'r': the condition has the shape \[2\]"):
        session.run(None, {"x": seeded(3), name: np.ones(2, bool)})


def test_branches_of_different_types_are_refused():
    with pytest.raises(InvalidGraph, match=r"If 'r'.* both tensor\(float\) and tensor\(int32\)"):
        open_session(SIMD, branching(", bool c", "", otherwise="t = Cast<to = 6>(h)"))
