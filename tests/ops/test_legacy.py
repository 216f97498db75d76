"""Models before opset 7 follow the rules of their day, wherever their nodes run."""

import numpy as np
import pytest

import mortise
from tests.harness import OPENCL, SIMD, check, node_case, open_session, seeded, together

CPU, REFERENCE = "CPUExecutionProvider", "ReferenceExecutionProvider"
CUBE, ROW, SQUARE = abs(seeded(3, 3, 3)), abs(seeded(3)), seeded(3, 3, seed=1)
"""All their lengths are equal, so that NumPy's rule would give a result too."""

FUNCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Greater": np.greater,
    "Less": np.less,
    "Equal": np.equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}

anywhere = pytest.mark.parametrize("where", [SIMD, OPENCL, CPU, REFERENCE, "folded"])


def check_all(where, rows, opset):
    """Each row has an operator, its inputs, its attributes and its result."""
    constants = range(5) if where == "folded" else ()
    cases = [node_case(op, *xs, opset=opset, constants=constants, **a) for op, xs, a, _ in rows]
    provider = SIMD if where == "folded" else where
    check(provider, together(*cases), *(row[-1] for row in rows), fallback=where == CPU)


@anywhere
def test_the_second_input_lines_up_at_the_axis(where):
    rows = []
    for op, function in FUNCTIONS.items():
        a, b = CUBE, ROW
        if op in ("Equal", "And", "Or", "Xor"):
            a, b = a > 0.7, np.array([True, False, False])
        rows.append((op, (a, b), {"broadcast": 1, "axis": 1}, function(a, b[:, None])))
    rows += [
        ("Add", (CUBE, SQUARE), {"broadcast": 1, "axis": 0}, CUBE + SQUARE[..., None]),
        ("Add", (CUBE, SQUARE), {"broadcast": 1}, CUBE + SQUARE),
        ("Add", (CUBE, SQUARE[:1]), {"broadcast": 1, "axis": 0}, CUBE + SQUARE[0, :, None]),
        ("Add", (CUBE, SQUARE[:1, :1]), {"broadcast": 1, "axis": 2}, CUBE + SQUARE[0, 0]),
        ("Add", (CUBE, CUBE), {}, 2 * CUBE),
    ]
    check_all(where, rows, 6)


@anywhere
def test_slopes_go_with_channels_and_gemm_scales_its_bias(where):
    rows = [
        ("PRelu", (-CUBE, ROW), {}, -CUBE * ROW[:, None]),
        ("PRelu", (-CUBE, ROW[:1]), {}, -CUBE * ROW[0]),
        ("PRelu", (-CUBE, CUBE), {}, -CUBE * CUBE),
        ("PRelu", (-ROW, ROW), {}, -ROW * ROW),
        ("Gemm", (SQUARE, SQUARE, ROW), {"broadcast": 1, "beta": 2.0}, SQUARE @ SQUARE + 2 * ROW),
        ("Gemm", (SQUARE, SQUARE, SQUARE), {"beta": 2.0}, SQUARE @ SQUARE + 2 * SQUARE),
    ]
    check_all(where, rows, 6)


@pytest.mark.parametrize("where", [SIMD, CPU, REFERENCE, "folded"])
def test_the_attributes_and_inputs_of_opset_1(where):
    image, one = CUBE[None], np.ones(3, np.float32)
    normalised = (image - ROW[:, None, None]) / np.sqrt(1 + 1e-5) + 1
    rows = [
        ("Relu", (SQUARE,), {"consumed_inputs": [0]}, np.maximum(SQUARE, 0)),
        ("Concat", (SQUARE, SQUARE), {}, np.hstack([SQUARE, SQUARE])),
        ("Pad", (ROW,), {"paddings": [1, 2]}, np.pad(ROW, (1, 2))),
        ("Tile", (SQUARE, np.float32(2), np.float32(0)), {}, np.vstack([SQUARE, SQUARE])),
        ("Dropout", (ROW,), {"is_test": 1}, ROW),
        ("Upsample", (image,), {"height_scale": 2.0, "width_scale": 1.0}, image.repeat(2, 2)),
        (
            "BatchNormalization",
            (image, one, one, ROW, one),
            {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]},
            normalised.astype(np.float32),
        ),
    ]
    check_all(where, rows, 1)


def test_a_cast_that_names_its_type():
    check(SIMD, node_case("Cast", ROW, opset=5, to="DOUBLE"), ROW.astype(np.float64))


@pytest.mark.parametrize("provider", [SIMD, CPU])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Add", (CUBE, ROW), {}),
        ("Add", (ROW, CUBE), {"broadcast": 1}),
        ("Add", (CUBE, SQUARE), {"broadcast": 1, "axis": 2}),
        ("PRelu", (CUBE[:, :2], ROW), {}),
    ],
)
def test_what_only_numpys_rule_allows_is_refused(provider, op, inputs, attributes):
    case = node_case(op, *inputs, opset=6, **attributes)
    with pytest.raises(mortise.InvalidArgument, match=f"{op} 'node'.* the shape"):
        open_session(provider, case.model, fallback=True).run(None, case.feeds)
