import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mortise.compiler.errors import InvalidArgument, InvalidGraph
from tests.harness import SIMD, Case, check, open_session, seeded, text_model

DOUBLING = """(int64 trips, bool go, float[2] x, float limit) => (y, history) {
    y, history = Loop(trips, go, x) <body = step (int64 i, bool c, float[2] a)
                                              => (bool more, float[2] b, float[2] seen) {
        b = Add(a, a)
        seen = Identity(a)
        most = ReduceMax<keepdims = 0>(b)
        more = Less(most, limit)
    }>
}"""


def test_a_loop_ends_by_its_count_or_its_condition(provider, compilations):
    session = open_session(provider, text_model(DOUBLING))
    x = np.float32([1, -3])
    for trips, go, limit, count in [
        *[(3, True, 1e9, 3), (50, True, 20, 5), (1, True, 0, 1)],
        *[(0, True, 20, 0), (-4, True, 20, 0), (9, False, 20, 0)],
    ]:
        feeds = {"trips": trips, "go": go, "x": x, "limit": limit}
        y, history = session.run(None, feeds)
        assert_array_equal(y, x * 2**count)
        assert_array_equal(history, np.outer(2 ** np.arange(count), x))
        assert history.dtype == np.float32
        assert not np.shares_memory(y, x)
    assert len(compilations) <= (5 if provider == SIMD else 1)
    assert session.get_placement().node_counts() == {provider: 5 if provider == SIMD else 4}


def test_shapes_that_follow_the_iteration_compile_nothing_more(provider, compilations):
    model = text_model(
        """(int64 trips, float[n] x, int64[m] ends) => (y) {
            y = Loop(trips, , x) <body = step (int64 i, bool c, float[k] a) => (more, b) {
                more = Identity(c)
                place = Unsqueeze(i, zero)
                end = Gather(ends, place)
                piece = Slice(x, place, end)
                b = Concat<axis = 0>(a, piece)
            }>
        }""",
        zero=[0],
    )
    session = open_session(provider, model)
    x, ends = seeded(60), np.arange(40) + 2 + np.arange(40) % 3
    (y,) = session.run(None, {"trips": 40, "x": x, "ends": ends})
    assert_array_equal(y, np.concatenate([x, *(x[i:end] for i, end in enumerate(ends))]))
    assert len(compilations) <= 4


def test_an_if_on_the_iteration_and_a_loop_within_a_loop(compilations):
    model = text_model(
        """(int64 trips, int64 x) => (y) {
            y = Loop(trips, , x) <body = outer (int64 i, bool c, int64 a) => (c, b) {
                late = Greater(i, five)
                start = If(late) <then_branch = p () => (t) { t = Add(a, five) },
                                  else_branch = q () => (t) { t = Identity(a) }>
                b = Loop(i, , start) <body = inner (int64 j, bool c, int64 a) => (c, b) {
                    b = Add(a, j)
                }>
            }>
        }""",
        five=np.int64(5),
    )
    (y,) = open_session(SIMD, model).run(None, {"trips": 30, "x": 0})
    assert y == sum(5 * (i > 5) + sum(range(i)) for i in range(30))
    assert len(compilations) <= 4


def test_iterations_of_different_shapes_cannot_be_stacked():
    model = text_model(
        """(int64 trips, float[n] x) => (y, all) {
            y, all = Loop(trips, , x) <body = step (int64 i, bool c, float[k] a) => (c, b, a) {
                b = Concat<axis = 0>(a, a)
            }>
        }"""
    )
    with pytest.raises(InvalidArgument, match="Loop 'y' cannot stack"):
        open_session(SIMD, model).run(None, {"trips": 2, "x": seeded(2)})


def test_a_carried_value_may_not_change_its_type():
    model = text_model(
        """(int64 trips, double[n] x) => (y) {
            y = Loop(trips, , x) <body = step (i, c, a) => (c, b) { b = Cast<to = 2>(a) }>
        }"""
    )
    with pytest.raises(InvalidGraph, match=r"carried value is both tensor\(double\)"):
        open_session(SIMD, model)


def test_scan_along_any_axis_in_either_direction(provider, compilations):
    model = text_model(
        """(float[k] start, float[k, n] xs, float[n, k] ys) => (last, sums, products) {
            last, sums, products = Scan(start, xs, ys) <
                num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = step (float[k] a, float[k] x, float[k] y) => (b, s, p) {
                    b = Add(a, x)
                    s = Identity(b)
                    p = Mul(x, y)
                }>
        }"""
    )
    session = open_session(provider, model)
    for k, n in [(3, 7), (5, 2), (2, 40)]:
        start, xs, ys = seeded(k), seeded(k, n), seeded(n, k)
        last, sums, products = session.run(None, {"start": start, "xs": xs, "ys": ys})
        running = start[:, None] + xs[:, ::-1].cumsum(1)
        assert_allclose(sums, running, 1e-4, 1e-5)
        assert_array_equal(last, sums[:, -1])
        assert_array_equal(products, xs.T * ys[::-1])
    assert len(compilations) == 1
    with pytest.raises(InvalidArgument, match=r"lengths \[2, 3\]"):
        session.run(None, {"start": seeded(4), "xs": seeded(4, 2), "ys": seeded(3, 4)})


def test_scan_of_opset_8_has_rows_of_their_own_lengths():
    model = text_model(
        """(int64[2] lengths, float[2, 1] start, float[2, 3, 1] xs) => (last, sums) {
            last, sums = Scan(lengths, start, xs) <num_scan_inputs = 1,
                body = step (float[1] a, float[1] x) => (float[1] b, float[1] s) {
                    b = Add(a, x)
                    s = Identity(b)
                }>
        }""",
        opset=8,
    )
    feeds = {
        "lengths": np.array([3, 1]),
        "start": np.float32([[0], [10]]),
        "xs": np.arange(1, 7, dtype=np.float32).reshape(2, 3, 1),
    }
    sums = np.float32([[1, 3, 6], [14, 0, 0]])[..., None]
    check(SIMD, Case(model, feeds), np.float32([[6], [14]]), sums)


@pytest.mark.parametrize("provider", [SIMD, "ReferenceExecutionProvider"])
@pytest.mark.parametrize("declared", ["[2, 3]", "[n, 3]"])
@pytest.mark.parametrize(
    "body",
    [
        "out = Neg(turned)",
        "out = Reshape(x, flat)",
        """out = Loop(trips, yes) <body = c (int64 j, bool on) => (bool more, inner) {
            more = Identity(on)  inner = Neg(x) }>""",
    ],
    ids=["captured", "constant shape", "nested"],
)
def test_a_loop_of_no_trips_has_onnxruntimes_shape(provider, declared, body):
    model = text_model(
        f"""(float{declared} x, int64 trips) => (y) {{ turned = Transpose(x)
            y = Loop(trips, yes) <body = b (int64 i, bool go) => (bool again, out) {{
                again = Identity(go)  {body} }}> }}""",
        yes=True,
        flat=[6],
    )
    check(provider, Case(model, {"x": seeded(2, 3), "trips": np.array(0)}))


def test_a_scan_of_no_steps_keeps_its_other_lengths():
    """onnxruntime fails on it."""
    model = text_model("""(float[a, b, c] x) => (y) {
        y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
                 body = step (v) => (w) { w = Transpose(v) }>(x) }""")
    check(SIMD, Case(model, {"x": seeded(2, 0, 4)}), np.zeros((4, 2, 0), np.float32))
