"""Control flow inside Simd's launch table. onnxruntime gives the expected values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mortise
from mortise.compiler.errors import InvalidArgument
from tests.harness import SIMD, Case, open_session, seeded, text_model
from tests.harness.running import oracle, run_each

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "end": [2**63 - 1],
    "unit": np.int64(1),
    "three": np.int64(3),
    "half": np.float32(0.5),
    "big": np.float32(500),
    "yes": True,
    "w": seeded(8, 8) / 3,
}


def loop(body, *, state="x", results="y", outputs="b", condition="yes", before=""):
    """A loop over `a`, which begins as `state`. The body may read `x`, and may set `more`."""
    more = "" if "more =" in body else "more = Identity(c)"
    text = f"""(int64 trips, float[n, 8] x) => ({results}) {{ {before}
        {results} = Loop(trips, {condition}, {state})
            <body = step (int64 i, bool c, float[?, ?] a) => (bool more, {outputs}) {{
                at = Unsqueeze(i, zero)  {body}  {more} }}> }}"""
    return text_model(text, **CONSTANTS)


def is_native(session):
    return {x.provider for x in session.get_placement().partitions} == {SIMD}


def check_runs(model, *sizes, native=True):
    runs = [{"trips": np.array(trips), "x": seeded(n, 8)} for trips, n in sizes]
    for feeds, results in zip(runs, run_each(SIMD, model, *runs), strict=True):
        for found, wanted in zip(results, oracle(Case(model, feeds)), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert_allclose(found, wanted, 1e-4, 1e-5)
    session = open_session(SIMD, model)
    for feeds in runs:
        session.run(None, feeds)
    assert is_native(session) == native, str(session.get_placement())
    return session


def bytes_moved(session, trips, n):
    with mortise.record(kernels=True) as recording:
        session.run(None, {"trips": np.array(trips), "x": seeded(n, 8)})
    return sum(event.nbytes for event in recording.events)


ROW = "last = Sub(at, one)  old = Gather(a, last)  turned = MatMul(old, w)  row = Tanh(turned)"

WHOLE_STATES = {
    "elementwise": "b = Mul(a, half)",
    "product": "p = MatMul(a, w)  b = Tanh(p)",
    "softmax": "p = Softmax(a)  b = Add(p, a)",
    "rotated": "p = Slice(a, one, end)  q = Slice(a, zero, one)  b = Concat<axis = 0>(p, q)",
    "reversed": "back = Neg(one)  never = Neg(end)  b = Slice(a, back, never, zero, back)",
    "captured": "b = Identity(x)",
    "constant": "shape = Shape(a)  b = ConstantOfShape(shape)",
    "scanned": "b = CumSum(a, unit)",
    "row of the input": "next = Add(at, one)  row = Slice(x, at, next)  b = Add(a, row)",
    "prefix": """next = Add(at, one)  rows = Slice(x, zero, next)  p = Softmax<axis = 0>(rows)
        q = MatMul(p, w)  m = ReduceMax(q, zero)  b = Add(a, m)""",
    "branch on the iteration": """odd = Mod(i, three)  flag = Cast<to = 9>(odd)
        b = If(flag) <then_branch = p () => (t) { t = Add(a, x) },
                      else_branch = q () => (e) { e = MatMul(a, w) }>""",
    "branch on data": """top = ReduceMax<keepdims = 0>(a)  flag = Less(top, half)
        b = If(flag) <then_branch = p () => (t) { t = Exp(a) },
                      else_branch = q () => (e) { e = Mul(a, half) }>""",
    "branch that moves elements": """flag = Less(i, three)  back = Neg(one)  never = Neg(end)
        b = If(flag) <then_branch = p () => (t) { t = Slice(a, back, never, zero, back) },
                      else_branch = q () => (e) { e = Neg(a) }>""",
    "nested, and reading the outer state": """b = Loop(three, c, x)
        <body = inner (int64 j, bool d, u) => (bool d, v) { m = Mul(u, half)  v = Sub(m, a) }>""",
    "nested": """b = Loop(i, c, a) <body = inner (int64 j, bool d, u) => (bool d, v) {
        sum = Add(i, j)  f = Cast<to = 1>(sum)  m = Mul(u, half)  v = Add(m, f) }>""",
}


@pytest.mark.parametrize("name", WHOLE_STATES)
def test_a_state_that_is_rewritten(name):
    check_runs(loop(WHOLE_STATES[name]), (5, 6), (1, 3), (0, 4), (40, 40))


ROW_UPDATES = {
    "ScatterND": "place = Unsqueeze(at, zero)  b = ScatterND(a, place, row)",
    "ScatterElements": """shape = Shape(row)  place = Expand(at, shape)
        b = ScatterElements(a, place, row)""",
    "Concat": """next = Add(at, one)  p = Slice(a, zero, at)  q = Slice(a, next, end)
        b = Concat<axis = 0>(p, row, q)""",
    "two scatters": """place = Unsqueeze(at, zero)  p = ScatterND(a, place, row)
        first = Unsqueeze(zero, zero)  b = ScatterND<reduction = "add">(p, first, row)""",
    "through a reshape": """shape = Shape(a)  p = Unsqueeze(a, one)  r = Unsqueeze(row, one)
        place = Unsqueeze(at, zero)  q = ScatterND(p, place, r)  b = Reshape(q, shape)""",
}


@pytest.mark.parametrize("name", ROW_UPDATES)
def test_setting_a_row_does_not_copy_the_others(name):
    session = check_runs(loop(f"{ROW}  {ROW_UPDATES[name]}"), (5, 6), (3, 3), (40, 40))
    with mortise.record(kernels=True) as recording:
        session.run(None, {"trips": np.array(100), "x": seeded(1000, 8)})
    copies = [x.nbytes for x in recording.events if x.kernel == "VectorLoops"]
    assert sum(copies) < 10 * seeded(1000, 8).nbytes


@pytest.mark.parametrize("name", ROW_UPDATES)
@pytest.mark.parametrize("read", ["a", "b"])
def test_a_state_may_be_read_after_its_update(name, read):
    body = f"{ROW}  {ROW_UPDATES[name]}  s = ReduceSum({read}, zero)"
    check_runs(loop(body, results="y, sums", outputs="b, s"), (5, 6), (9, 9))


GROWTHS = {
    "append": "b = Concat<axis = 0>(a, row)",
    "append two": "b = Concat<axis = 0>(a, row, x)",
    "prepend": "b = Concat<axis = 0>(row, a)",
    "append and scale": "p = Concat<axis = 0>(a, row)  b = Mul(p, half)",
}


@pytest.mark.parametrize("name", GROWTHS)
@pytest.mark.parametrize("stop", ["", "s = Size(b)  f = Cast<to = 1>(s)  more = Less(f, big)"])
def test_a_state_that_grows(name, stop):
    body = f"m = ReduceMean(a, zero)  row = MatMul(m, w)  {GROWTHS[name]}  {stop}"
    check_runs(loop(body), (5, 2), (1, 1), (0, 3), (90, 2))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_state_that_begins_empty(axis):
    before = f"axis = Constant<value_ints = [{axis}]>()  none = Slice(x, zero, zero, axis)"
    body = f"f = Cast<to = 1>(i)  piece = Add(x, f)  b = Concat<axis = {axis}>(a, piece)"
    check_runs(loop(body, state="none", before=before), (4, 2), (0, 2), (33, 5))


def test_a_state_that_shrinks():
    check_runs(loop("p = Slice(a, one, end)  b = Neg(p)"), (3, 7), (5, 5))


def test_appending_does_not_copy_what_is_there():
    session = check_runs(loop("row = Slice(x, zero, one)  b = Concat<axis = 0>(a, row)"), (3, 2))
    assert bytes_moved(session, 100, 1000) < 10 * seeded(1000, 8).nbytes


def test_states_that_swap_places():
    model = text_model(
        """(int64 trips, float[n, 8] x) => (p, q, r) { other = Neg(x)  third = Exp(x)
            p, q, r = Loop(trips, , x, other, third)
                <body = step (int64 i, bool c, a, b, d) => (c, b, sum, a) { sum = Add(a, d) }> }"""
    )
    check_runs(model, (1, 2), (2, 2), (7, 30))


def test_a_delayed_update_keeps_the_values_that_it_was_given():
    model = text_model(
        """(int64 trips, float[n, 8] x) => (p, q, r) { first = Slice(x, zero, one)
            p, q, r = Loop(trips, , first, x) <body = step (int64 i, bool c, h, a) => (c, g, b, s) {
                place = Unsqueeze(i, both)  b = ScatterND(a, place, h)  g = Add(h, h)
                s = ReduceSum(a, zero) }> }""",
        both=[0, 1],
        zero=[0],
        one=[1],
    )
    check_runs(model, (4, 5))


@pytest.mark.parametrize("trips", [1000, 2**63 - 1])
def test_a_stack_outgrows_its_first_memory(trips):
    body = """p = Abs(a)  b = Add(p, half)  top = ReduceMax<keepdims = 0>(b)  more = Less(top, big)
        s = ReduceSum(b, zero)"""
    check_runs(
        loop(body, results="y, sums", outputs="b, s"), (trips, 3), (2, 3), (0, 3), (trips, 1)
    )


def test_work_that_does_not_change_is_done_once():
    model = loop("p = MatMul(x, w)  q = Exp(p)  b = Add(a, q)")
    session = check_runs(model, (3, 4))
    with mortise.record(kernels=True) as recording:
        session.run(None, {"trips": np.array(50), "x": seeded(4, 8)})
    assert sum(event.flops for event in recording.events) == 2 * 4 * 8 * 8


def test_a_check_is_not_hoisted_out_of_a_loop_that_never_runs():
    before = "top = ReduceMax<keepdims = 0>(x)  go = Less(big, top)  far = Cast<to = 7>(big)"
    check_runs(loop("row = Gather(x, far)  b = Add(a, row)", before=before, condition="go"), (3, 4))


def test_a_failed_check_ends_an_endless_loop():
    session = open_session(SIMD, loop("row = Gather(x, i)  b = Add(a, row)"))
    with pytest.raises(InvalidArgument, match=r"Gather 'row'.*out of range"):
        session.run(None, {"trips": np.array(2**62), "x": seeded(4, 8)})
    assert is_native(session)


@pytest.mark.parametrize(
    "body",
    [
        "far = Add(at, two)  rows = Slice(x, at, far)  m = ReduceSum(rows, zero)  b = Add(a, m)",
        "b = Concat<axis = 0>(a, a)",
        "p = Greater(a, half)  q = NonZero(p)  s = Size(q)  f = Cast<to = 1>(s)  b = Sub(a, f)",
    ],
    ids=["a slice that is clamped at the end", "doubling", "a size from data"],
)
def test_the_runtime_takes_a_loop_whose_iterations_differ(body):
    session = check_runs(loop(body), (4, 4), (3, 5), native=False)
    reasons = [n.reasons for x in session.get_placement().partitions for n in x.nodes]
    assert any("cannot compile" in found.get(SIMD, "") for found in reasons)


def test_each_iteration_draws_other_random_numbers():
    model = loop("b = Identity(a)  r = RandomUniformLike(a)", results="y, all", outputs="b, r")
    session = open_session(SIMD, model)
    feeds = {"trips": np.array(6), "x": seeded(1, 8)}
    drawn = np.concatenate([session.run(None, feeds)[1] for _ in range(2)])
    assert len(np.unique(drawn)) == drawn.size
    assert is_native(session)


def test_threads_share_the_launches_of_a_body():
    model, feeds = loop(WHOLE_STATES["product"]), {"trips": np.array(30), "x": seeded(20_000, 8)}
    one, several = (open_session(SIMD, model, threads=n).run(None, feeds)[0] for n in (1, 3))
    assert one.tobytes() == several.tobytes()
    assert_allclose(one, oracle(Case(model, feeds))[0], 1e-3, 1e-5)
