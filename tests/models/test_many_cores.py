import onnx
import pytest

from models.benchmark.many_cores import simulate
from tests.harness import seeded, text_model


@pytest.mark.parametrize("workers", [1, 16])
def test_the_simulation_shares_out_tasks_and_charges_for_the_handover(tmp_path, workers):
    model = text_model("(float[n, 256] x) => (y) { y = MatMul(x, w) }", w=seeded(256, 256))
    onnx.save(model, path := tmp_path / "model.onnx")
    ((launch,),) = simulate(path, {"x": seeded(512, 256)}, [workers], handover=100)
    assert launch.tasks >= workers
    assert launch.span == pytest.approx(launch.work) if workers == 1 else launch.span > 400
