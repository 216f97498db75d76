"""Execution providers: the contract that they keep, and the registry that finds them."""

from mortise.compiler.weights import Weight
from mortise.providers import registry
from mortise.providers.contract import (
    Device,
    Executable,
    Option,
    Provider,
    Settings,
    raise_if_cancelled,
)
from mortise.providers.graph import Graph, Node
from mortise.providers.value_type import ValueType

__all__ = [
    "Device",
    "Executable",
    "Graph",
    "Node",
    "Option",
    "Provider",
    "Settings",
    "ValueType",
    "Weight",
    "raise_if_cancelled",
    "registry",
]
