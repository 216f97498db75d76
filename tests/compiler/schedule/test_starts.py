import numpy as np
import pytest
from numpy.testing import assert_allclose

from mortise.providers.opencl.table import LaunchTable
from mortise.providers.simd import provider as simd
from tests.harness import SIMD, run_each, seeded, text_model

W, U = seeded(8, 16) / 3, seeded(16, 16) / 4


def unrolled(steps, batch):
    lines = [
        f"""x{t} = Gather<axis = 1>(x, t{t})  a{t} = MatMul(x{t}, w)  b{t} = MatMul(h{t}, u)
        c{t} = Add(a{t}, b{t})  h{t + 1} = Tanh(c{t})  o{t} = Unsqueeze(h{t + 1}, one)"""
        for t in range(steps)
    ]
    outputs = ", ".join(f"o{t}" for t in range(steps))
    return text_model(
        f"""(float[{batch}, {steps}, 8] x, float[{batch}, 16] h0) => (y) {{
            {" ".join(lines)}  y = Concat<axis = 1>({outputs}) }}""",
        w=W,
        u=U,
        one=np.array([1]),
        **{f"t{t}": np.int64(t) for t in range(steps)},
    )


@pytest.mark.parametrize("batch", ["n", 3])
def test_the_steps_of_an_unrolled_rnn_share_their_kernels(provider, batch, monkeypatch):
    counts, program, dump = [], simd.SimdProgram, LaunchTable.dump
    if provider == SIMD:
        monkeypatch.setattr(
            simd, "SimdProgram", lambda x, host: counts.append(len(x.kernels)) or program(x, host)
        )
    else:
        monkeypatch.setattr(LaunchTable, "dump", lambda x: counts.append(len(x._names)) or dump(x))
    for steps in (8, 24):
        x, h, wanted = seeded(3, steps, 8), seeded(3, 16), []
        ((y,),) = run_each(provider, unrolled(steps, batch), {"x": x, "h0": h})
        for t in range(steps):
            wanted.append(h := np.tanh(x[:, t].astype(float) @ W + h @ U))
        assert_allclose(y, np.stack(wanted, 1), atol=1e-5)
    assert counts[0] == counts[-1]
