"""Cases of encoders and support vector machines, and of dynamically quantised layers."""

from collections.abc import Iterator

import numpy as np

from models.benchmark.sweep.cases import Case, case, constant, indices, normal, uniform, weights

_BATCHES = 1, 1000


def _floats(count: int) -> str:
    return "[" + ",".join(f"{x:.4f}" for x in normal(count).values(count)) + "]"


def encoders() -> Iterator[Case]:
    for rows in _BATCHES:
        hot = f"y = ai.onnx.ml.OneHotEncoder<cats_int64s={list(range(30))}>(x)"
        yield from case(hot, x=indices(30, rows, 1))
        for step in (1, 1000):
            keys = f"keys_int64s={list(range(0, 200 * step, step))}, values_floats={_floats(200)}"
            yield from case(f"y = ai.onnx.ml.LabelEncoder<{keys}>(x)", x=indices(200 * step, rows))
        joined = "y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[20,5]>(a, b)"
        yield from case(joined, a=normal(rows, 20), b=normal(rows, 5))


def machines() -> Iterator[Case]:
    vectors = f"kernel_params=[0.05,0.0,3.0], support_vectors={_floats(300 * 20)}"
    regressor = f"n_supports=300, rho=[0.5], coefficients={_floats(300)}"
    classifier = (
        f"classlabels_ints=[0,1,2], vectors_per_class=[100,100,100], rho={_floats(3)}, "
        f"prob_a={_floats(3)}, prob_b={_floats(3)}, coefficients={_floats(600)}"
    )
    for rows in _BATCHES:
        for kernel in ("RBF", "POLY"):
            common, x = f'kernel_type="{kernel}", {vectors}', normal(rows, 20)
            yield from case(f"y = ai.onnx.ml.SVMRegressor<{common}, {regressor}>(x)", x=x)
            yield from case(f"y, y1 = ai.onnx.ml.SVMClassifier<{common}, {classifier}>(x)", x=x)


def quantised_layers() -> Iterator[Case]:
    scale, zero = np.float32(0.001).reshape(1), np.zeros(1, np.int8)
    # Only for a batch of one does onnxruntime's result not depend on its number of threads.
    for steps, units in ((20, 128), (1, 384)):
        yield from case(
            f"y = com.microsoft.DynamicQuantizeLSTM<hidden_size={units}>"
            '(x, w, w, "", "", "", "", "", s, z, s, z)',
            x=normal(steps, 1, units),
            w=constant(uniform(-60, 60, 1, units, 4 * units, dtype=np.int8)),
            s=scale,
            z=zero,
        )
    for tokens in (8, 128):
        yield from case(
            "q, step, z = DynamicQuantizeLinear(x) "
            'y = com.microsoft.QAttention<num_heads=12>(q, w, b, step, s, "", z)',
            x=normal(1, tokens, 384),
            w=constant(uniform(-60, 60, 384, 3 * 384, dtype=np.int8)),
            b=weights(3 * 384),
            s=scale,
        )
