"""Tensor handles, and the contexts whose memory they lie in."""

from mortise.providers.tensors.context import Allocator, Block, Context, NotShareable
from mortise.providers.tensors.groups import MemoryGroup
from mortise.providers.tensors.host import HOST
from mortise.providers.tensors.mapping import TensorMapping
from mortise.providers.tensors.tensor import Tensor

__all__ = [
    "HOST",
    "Allocator",
    "Block",
    "Context",
    "MemoryGroup",
    "NotShareable",
    "Tensor",
    "TensorMapping",
]
