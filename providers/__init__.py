"""Execution providers: the contract that they keep, and the registry that finds them."""

from mortise.compiler.weights import Weight
from mortise.providers import registry
from mortise.providers.contract import Capabilities, Device, Executable, Option, Provider, Settings
from mortise.providers.graph import Graph, Node
from mortise.providers.run_state import raise_if_cancelled
from mortise.providers.tensors import Tensor
from mortise.providers.value_type import ValueType

__all__ = [
    "Capabilities",
    "Device",
    "Executable",
    "Graph",
    "Node",
    "Option",
    "Provider",
    "Settings",
    "Tensor",
    "ValueType",
    "Weight",
    "raise_if_cancelled",
    "registry",
]
