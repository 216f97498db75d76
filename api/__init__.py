"""Mortise runs ONNX models on kernels generated for the model and the machine."""

from mortise.adapters.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from mortise.adapters.session import InferenceSession, NodeArg, get_available_providers
from mortise.compiler.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    MortiseError,
    NoSuchFile,
    Unsupported,
)
from mortise.runtime.partitioning.placement import Edge, Partition, PlacedNode, Placement
from mortise.runtime.selection import ProviderWarning

__version__ = "0.1.0"

__all__ = [
    "Edge",
    "ExecutionMode",
    "Fail",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "MortiseError",
    "NoSuchFile",
    "NodeArg",
    "Partition",
    "PlacedNode",
    "Placement",
    "ProviderWarning",
    "RunOptions",
    "SessionOptions",
    "Unsupported",
    "get_available_providers",
]
