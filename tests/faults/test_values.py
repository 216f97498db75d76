"""Whatever the numbers, a kernel neither traps nor strays, and gives what NumPy would."""

import ctypes
import platform

import numpy as np
import pytest

import mortise
from tests.harness import Case, node_case, open_session, oracle, seeded, text_model
from tests.harness.guard_pages import guarded, run_guarded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIALS = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-45, -3e38, np.inf, -np.inf, np.nan])
IMAGE, MATRIX = seeded(1, 3, 5, 7), seeded(3, 5)


def guarded_runs(provider, model, *runs):
    """Each run's outputs or complaint, with pages that trap after, then before, every tensor."""
    session, outcomes = open_session(provider, model), []
    for feeds in runs:
        for at_end in (True, False):
            try:
                outcome = run_guarded(session, feeds, at_end=at_end)
            except mortise.InvalidArgument as error:
                outcome = str(error)
        outcomes.append(outcome)
    return outcomes


@pytest.fixture
def each(capped, provider):
    """`each(calls, **feeds)`: the result of each call, such as `Neg(x)`, from one model."""

    def each(calls, **feeds):
        types = {"float32": "float", "float64": "double"}
        inputs = ", ".join(
            f"{types.get(x.dtype.name, x.dtype)}{list(x.shape)} {name}" for name, x in feeds.items()
        )
        names = [f"y{number}" for number in range(len(calls))]
        body = " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
        model = text_model(f"({inputs}) => ({', '.join(names)}) {{ {body} }}", opset=17)
        return dict(zip(calls, capped(guarded_runs, provider, model, feeds)[0], strict=True))

    return each


def assert_like(found, wanted, *, signs=True):
    for call, values in wanted.items():
        np.testing.assert_allclose(found[call], values, 2e-6, 1e-44, err_msg=call)
        if signs:
            differs = (np.signbit(found[call]) != np.signbit(values)) & ~np.isnan(values)
            assert not differs.any(), f"{call} has the wrong sign at {np.argwhere(differs)}"


def test_functions_of_special_values(each):
    x = np.tile(SPECIALS, 3)
    wanted = {
        **{
            f"{name}(x)": getattr(np, name.lower())(x) for name in ("Abs", "Floor", "Ceil", "Round")
        },
        **{f"{name}(x)": getattr(np, name.lower())(x) for name in ("Sqrt", "Reciprocal", "Atan")},
        "Neg(x)": -x,
        "Sigmoid(x)": 1 / (1 + np.exp(-x)),
        "Softplus(x)": np.logaddexp(x, 0),
        "LeakyRelu<alpha = 2.0>(x)": np.where(x < 0, x * 2, x),
    }
    either_zero = {"Sign(x)": np.sign(x), "Relu(x)": np.maximum(x, 0)}
    found = each([*wanted, *either_zero], x=x)
    assert_like(found, wanted)
    assert_like(found, either_zero, signs=False)


def test_every_pair_of_special_values(each):
    a, b = SPECIALS[:, None], SPECIALS
    wanted = {"Add": a + b, "Sub": a - b, "Mul": a * b, "Div": a / b, "Pow": a**b}
    wanted |= {"Mod<fmod = 1>": np.fmod(a, b), "Equal": a == b, "GreaterOrEqual": a >= b}
    either_zero = {"Max": np.maximum(a, b), "Min": np.minimum(a, b)}
    results = each([f"{name}(a, b)" for name in wanted | either_zero], a=a, b=b)
    found = {call.removesuffix("(a, b)"): values for call, values in results.items()}
    assert_like(found, wanted)
    assert_like(found, either_zero, signs=False)


def test_a_special_value_reaches_its_own_row_and_no_other(each):
    x, w = np.tile(abs(seeded(37)), (10, 1)), abs(seeded(37, 3))
    x[range(9), [0, 17, 36] * 3] = np.repeat([np.nan, np.inf, -np.inf], 3)
    powers = np.exp(x - x.max(1, keepdims=True))
    wanted = {
        "ReduceMax<axes = [1], keepdims = 0>(x)": x.max(1),
        "ReduceMin<axes = [1], keepdims = 0>(x)": x.min(1),
        "ReduceMean<axes = [1], keepdims = 0>(x)": x.mean(1),
        "ArgMax<axis = 1, keepdims = 0>(x)": x.argmax(1),
        "Softmax(x)": powers / powers.sum(1, keepdims=True),
        "MatMul(x, w)": x @ w,
    }
    assert_like(each(wanted, x=x, w=w), wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32])
def test_integer_division_never_traps(each, dtype):
    limits = np.iinfo(dtype)
    a = np.array([0, 1, -1, 7, limits.min, limits.max] * 4).astype(dtype)[:, None]
    b = a[a != 0]
    wanted = {"Mod(a, b)": a % b, "Mod<fmod = 1>(a, b)": np.fmod(a, b)}
    wanted["Div(a, b)"] = (a - np.fmod(a, b)) // b
    for call, values in each(wanted, a=a, b=b).items():
        np.testing.assert_array_equal(values, wanted[call], call)


def test_shifts_past_the_width_give_zero(each):
    a, b = np.uint32([[2**32 - 1], [5]]), np.uint32([0, 1, 31, 32, 33, 64, 2**32 - 1])
    calls = [f'BitShift<direction = "{side}">(a, b)' for side in ("LEFT", "RIGHT")]
    np.testing.assert_array_equal([*each(calls, a=a, b=b).values()], [a << b, a >> b])


def test_floats_become_integers_as_in_numpy_on_x86(each):
    x = np.float32([-0.0, -0.9, 2.9, 2**31 - 128, 2**31, -(2**33), 1e30, np.inf, np.nan])
    narrow, wide, flags = each([f"Cast<to = {code}>(x)" for code in (6, 7, 9)], x=x).values()
    assert narrow.tolist() == [0, 0, 2, 2**31 - 128, *[-(2**31)] * 5]
    assert wide.tolist() == [0, 0, 2, 2**31 - 128, 2**31, -(2**33), *[-(2**63)] * 3]
    assert flags.tolist() == [False, *[True] * 8]


def _name(case):
    return case.model.graph.node[0].op_type


@pytest.mark.parametrize(
    "case",
    [
        node_case("Gather", MATRIX, [1] * 19, axis=1),
        node_case("GatherElements", MATRIX, [[1] * 19], axis=1),
        node_case("GatherND", MATRIX, [[1, 1]] * 19),
        node_case("ScatterElements", MATRIX, [[1] * 19], seeded(1, 19), axis=1, reduction="max"),
        node_case("ScatterND", MATRIX, [[1]] * 19, seeded(19, 5)),
        node_case("MaxUnpool", seeded(1, 1, 2), [[[0, 1]]], kernel_shape=[2]),
        node_case("NegativeLogLikelihoodLoss", MATRIX, [1, 1, 1]),
        node_case("RoiAlign", IMAGE, np.float32([[0, 0, 2, 2]]), [0]),
        node_case("RotaryEmbedding", seeded(1, 2, 3, 4), *seeded(2, 5, 2), [[0, 1, 2]], opset=23),
    ],
    ids=_name,
)
def test_an_index_out_of_range_is_an_error_that_names_the_node(capped, provider, case):
    ((name, indices),) = ((key, x) for key, x in case.feeds.items() if x.dtype == np.int64)
    runs = []
    for index in (5, -6, 2**32, 2**63 - 1, -(2**63)):
        runs.append(case.feeds | {name: indices.copy()})
        runs[-1][name].flat[-1] = index
    *complaints, afterwards = capped(guarded_runs, provider, case.model, *runs, case.feeds)
    assert all(str(text).startswith(f"{_name(case)} 'node': ") for text in complaints), complaints
    assert np.isfinite(afterwards[0]).all()


def test_an_index_is_checked_inside_the_kernel_that_it_was_fused_into(capped, provider):
    model = text_model(
        "(int64[n] i) => (y) { [lookup] e = Gather(table, i) y = MatMul(e, w) }",
        table=MATRIX,
        w=seeded(5, 17),
    )
    complaint, (y,) = capped(guarded_runs, provider, model, *({"i": [0, n]} for n in (3, -1)))
    assert complaint.startswith("Gather 'lookup': an index is out of range")
    np.testing.assert_allclose(y, MATRIX[[0, -1]] @ seeded(5, 17), atol=1e-5)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (node_case("GridSample", IMAGE, seeded(1, 3, 4, 2), mode="cubic"), "x1"),
        (node_case("GridSample", IMAGE, seeded(1, 3, 4, 2), padding_mode="reflection"), "x1"),
        (node_case("RoiAlign", IMAGE, seeded(6, 4), [0] * 6, sampling_ratio=2), "x1"),
        (node_case("DeformConv", IMAGE, seeded(1, 3, 1, 1), seeded(1, 2, 5, 7)), "x2"),
    ],
    ids=["cubic", "reflection", "regions", "offsets"],
)
def test_wild_coordinates_stay_inside_the_image(capped, provider, case, name):
    wild = np.resize([*SPECIALS, np.float32(2**31)], case.feeds[name].shape)
    first, _, again = capped(
        guarded_runs, provider, case.model, case.feeds, case.feeds | {name: wild}, case.feeds
    )
    assert np.isfinite(first[0]).all()
    np.testing.assert_array_equal(first[0], again[0])


@pytest.mark.parametrize(
    "case",
    [
        node_case("Conv", IMAGE, seeded(17, 3, 3, 3), pads=[1] * 4, constants=[1]),
        node_case("Conv", IMAGE, seeded(3, 1, 3, 3), pads=[1] * 4, group=3, constants=[1]),
        node_case("MaxPool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        node_case("MatMul", seeded(7, 19), seeded(19, 33)),
        node_case("Transpose", seeded(19, 33)),
        node_case("Pad", IMAGE, [0, 0, 1, 2, 0, 0, 2, 1], constants=[1]),
        node_case("Attention", IMAGE, IMAGE, IMAGE, opset=23),
        node_case("CumSum", MATRIX, 0, constants=[1]),
        node_case("TopK", MATRIX, [2], outputs=2, constants=[1]),
        node_case("DFT", seeded(3, 6, 1)),
        node_case("GRU", seeded(2, 3, 5), seeded(1, 9, 5), seeded(1, 9, 3), hidden_size=3),
    ],
    ids=_name,
)
def test_no_kernel_touches_a_byte_beyond_its_tensors(capped, provider, case):
    (found,) = capped(guarded_runs, provider, case.model, case.feeds)
    for values, wanted in zip(found, oracle(case), strict=True):
        np.testing.assert_allclose(values, wanted, 1e-4, 1e-5)


def _read_past_the_end():
    x = guarded(MATRIX)
    return ctypes.string_at(x.ctypes.data + x.nbytes, 1)


def test_the_guard_pages_do_trap(capped):
    with pytest.raises(pytest.fail.Exception, match="died"):
        capped(_read_past_the_end)


def _modes_around_a_run(provider, case, rounding):
    def mode():
        """Whether subnormals survive, and which way a sum rounds in each direction."""
        tiny, one = np.float32(1e-38), np.float32(1)
        return bool(tiny / 4), bool(one + tiny > one), bool(one - tiny < one)

    library = ctypes.CDLL("libm.so.6")
    library.fesetround(rounding)
    try:
        before = mode()
        results = open_session(provider, case.model).run(None, case.feeds)
        return before, mode(), results
    finally:
        library.fesetround(0)


@pytest.mark.skipif(platform.system() != "Linux", reason="it sets the mode through glibc")
def test_the_callers_floating_point_mode_is_left_as_it_was(capped, provider):
    model = text_model("(float[n, n] x) => (y) { p = MatMul(x, x) y = Sigmoid(p) }")
    case = Case(model, {"x": seeded(200, 200) / 8})
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    for rounding, wanted in ((0, (True, False, False)), (upward, (True, True, False))):
        before, after, (y,) = capped(_modes_around_a_run, provider, case, rounding)
        assert before == after == wanted
        np.testing.assert_allclose(y, oracle(case)[0], 1e-4)
