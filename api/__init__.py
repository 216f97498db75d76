"""Mortise runs ONNX models on kernels generated for the model and the machine.

Each name is imported when it is first used, so that importing the package costs nothing. Every
other public name of onnxruntime's, such as `capi` or `SparseTensor`, stands for onnxruntime's own.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mortise import _aliases

__version__ = "0.1.0"

_HOMES = {
    "adapters.binding": "IOBinding",
    "adapters.compiled_models": "compile_model",
    "adapters.environment": """
        disable_telemetry_events enable_telemetry_events get_all_providers get_available_providers
        get_device set_default_logger_severity set_default_logger_verbosity""",
    "adapters.metadata": "ModelMetadata NodeArg",
    "adapters.options": """
        ExecutionMode ExecutionOrder GraphOptimizationLevel RunOptions SessionOptions""",
    "adapters.recording": "Recording record",
    "adapters.seeds": "set_seed",
    "adapters.session": "InferenceSession",
    "adapters.standalone": "CompiledModel get_provider",
    "adapters.takeover": "install uninstall",
    "adapters.values": "OrtValue",
    "compiler.errors": """
        DeviceFault Fail InvalidArgument InvalidGraph InvalidProtobuf MortiseError NoSuchFile
        ProviderWarning Unsupported""",
    "providers.run_state": "Copy Event",
    "providers.tensors": "MemoryGroup NotShareable Tensor",
    "runtime.partitioning.placement": "Edge Partition PlacedNode Placement",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from mortise.adapters.binding import IOBinding as IOBinding
    from mortise.adapters.compiled_models import compile_model as compile_model
    from mortise.adapters.environment import disable_telemetry_events as disable_telemetry_events
    from mortise.adapters.environment import enable_telemetry_events as enable_telemetry_events
    from mortise.adapters.environment import get_all_providers as get_all_providers
    from mortise.adapters.environment import get_available_providers as get_available_providers
    from mortise.adapters.environment import get_device as get_device
    from mortise.adapters.environment import (
        set_default_logger_severity as set_default_logger_severity,
    )
    from mortise.adapters.environment import (
        set_default_logger_verbosity as set_default_logger_verbosity,
    )
    from mortise.adapters.metadata import ModelMetadata as ModelMetadata
    from mortise.adapters.metadata import NodeArg as NodeArg
    from mortise.adapters.options import ExecutionMode as ExecutionMode
    from mortise.adapters.options import ExecutionOrder as ExecutionOrder
    from mortise.adapters.options import GraphOptimizationLevel as GraphOptimizationLevel
    from mortise.adapters.options import RunOptions as RunOptions
    from mortise.adapters.options import SessionOptions as SessionOptions
    from mortise.adapters.recording import Recording as Recording
    from mortise.adapters.recording import record as record
    from mortise.adapters.seeds import set_seed as set_seed
    from mortise.adapters.session import InferenceSession as InferenceSession
    from mortise.adapters.standalone import CompiledModel as CompiledModel
    from mortise.adapters.standalone import get_provider as get_provider
    from mortise.adapters.takeover import install as install
    from mortise.adapters.takeover import uninstall as uninstall
    from mortise.adapters.values import OrtValue as OrtValue
    from mortise.compiler.errors import DeviceFault as DeviceFault
    from mortise.compiler.errors import Fail as Fail
    from mortise.compiler.errors import InvalidArgument as InvalidArgument
    from mortise.compiler.errors import InvalidGraph as InvalidGraph
    from mortise.compiler.errors import InvalidProtobuf as InvalidProtobuf
    from mortise.compiler.errors import MortiseError as MortiseError
    from mortise.compiler.errors import NoSuchFile as NoSuchFile
    from mortise.compiler.errors import ProviderWarning as ProviderWarning
    from mortise.compiler.errors import Unsupported as Unsupported
    from mortise.providers.run_state import Copy as Copy
    from mortise.providers.run_state import Event as Event
    from mortise.providers.tensors import MemoryGroup as MemoryGroup
    from mortise.providers.tensors import NotShareable as NotShareable
    from mortise.providers.tensors import Tensor as Tensor
    from mortise.runtime.partitioning.placement import Edge as Edge
    from mortise.runtime.partitioning.placement import Partition as Partition
    from mortise.runtime.partitioning.placement import PlacedNode as PlacedNode
    from mortise.runtime.partitioning.placement import Placement as Placement
else:
    __all__ = sorted(_HOME_OF)
    _aliases.register()

    def __getattr__(name):
        if name in _HOME_OF:
            value = getattr(import_module(f"mortise.{_HOME_OF[name]}"), name)
        else:
            value = _aliases.onnxruntime_attribute(name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__, *_aliases.onnxruntime_names()})
