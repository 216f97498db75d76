"""Opens a model on each runtime. None is imported before it is asked for, so that a process's
start-up time and memory are those of its own runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from models.inputs import Feeds

Shapes = Mapping[str, tuple[int, ...]]
Runner = Callable[[Feeds], Sequence[Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    runtime: str
    threads: int
    provider: str = "CPUExecutionProvider"
    options: Mapping[str, Any] = field(default_factory=dict)
    may_fall_back: bool = False
    """Otherwise Mortise has to run every node on its own kernels."""

    @property
    def is_ours(self) -> bool:
        return self.runtime in ("mortise", "plugin")


def open_model(contender: Contender, model: Path, shapes: Shapes | None = None) -> Runner:
    """`shapes` promises the inputs' sizes, to a runtime that is faster for knowing them."""
    match contender.runtime:
        case "mortise":
            return _mortise(contender, model)
        case "onnxruntime" | "plugin":
            return _onnxruntime(contender, model)
        case "openvino":
            return _openvino(contender, model, shapes)
    return _pytorch(contender, model)


def _mortise(contender: Contender, model: Path) -> Runner:
    import mortise

    options = mortise.SessionOptions()
    options.intra_op_num_threads = contender.threads
    if not contender.may_fall_back:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = mortise.InferenceSession(model, options, [(contender.provider, contender.options)])
    return partial(session.run, None)


def _onnxruntime(contender: Contender, model: Path) -> Runner:
    import onnxruntime

    if contender.runtime == "plugin":
        _register_plugin()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = contender.threads
    options.log_severity_level = 3
    providers = [(contender.provider, dict(contender.options))]
    return partial(onnxruntime.InferenceSession(model, options, providers).run, None)


@cache
def _register_plugin() -> None:
    import onnxruntime

    from mortise.adapters import plugin

    onnxruntime.register_execution_provider_library("mortise", plugin.get_library_path())


def _openvino(contender: Contender, model: Path, shapes: Shapes | None) -> Runner:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    if shapes:
        network.reshape({name: list(shape) for name, shape in shapes.items() if shape})
    settings = {
        "INFERENCE_NUM_THREADS": contender.threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Unless it is told, it computes in bf16 wherever the CPU can.
        "INFERENCE_PRECISION_HINT": contender.options.get("precision", "f32"),
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()


_TORCH_TWINS = {
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
}


def _pytorch(contender: Contender, model: Path) -> Runner:
    """The eager module that the file was exported from; for any other file, a product with its
    one weight. As for Mortise, inputs start and results end in the host's memory."""
    import onnx
    import torch
    import transformers

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    device = contender.options["device"]
    if repository := _TORCH_TWINS.get(model.stem):
        module = transformers.AutoModelForImageClassification.from_pretrained(repository)
        module.eval().to(device)
    else:
        (stored,) = onnx.load(model).graph.initializer
        weight = torch.tensor(onnx.numpy_helper.to_array(stored), device=device)

    def run(feeds: Feeds) -> Sequence[Any]:
        (x,) = (torch.from_numpy(array).to(device) for array in feeds.values())
        return [(module(x).logits if repository else x @ weight).cpu().numpy()]

    return run
