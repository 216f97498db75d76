"""Mortise as an `onnx.backend`. The module itself can be passed wherever a backend is wanted.

Every function hands the keywords `providers`, `provider_options` and `sess_options` on to
`InferenceSession`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from mortise.adapters.session import InferenceSession
from mortise.compiler.errors import InvalidArgument
from mortise.providers import ValueType

__all__ = [
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_SESSION_KEYWORDS = ("providers", "provider_options", "sess_options")


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = [argument.name for argument in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs come in order, by name, or alone. Outputs can be taken by number or by name."""
        return self._outputs(*self.session.run(None, _by_name(self._inputs, inputs)))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX names only CPU and CUDA. A GPU is reached through `providers`."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InvalidArgument(f"the device is 'CPU', not {device!r}; pass providers=[...]")
        # ONNX's test runner sends keywords of its own this way too, such as `rtol`.
        settings = {key: kwargs[key] for key in _SESSION_KEYWORDS if key in kwargs}
        return PreparedModel(InferenceSession(model.SerializeToString(), **settings))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on tensors, at the keyword `opset_version` or else the newest opset."""
        named = _by_name([name for name in node.input if name], inputs)
        feeds = {name: np.asarray(value) for name, value in named.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(n, ValueType.tensor(x.dtype).proto) for n, x in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InvalidArgument(f"{len(values)} inputs came, but the model wants {list(names)}")
    return dict(zip(names, values, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
