"""Memory between guard bytes, which show a stray write, and make a stray read a NaN."""

import os

import numpy as np

import mortise
from mortise.providers.tensors import HOST
from mortise.providers.tensors.devices import context_of

GUARD = 0 if "OCLGRIND_DATA_RACES" in os.environ else 512
"""Enough to keep what lies between aligned. Oclgrind checks every access, and guards would only
hide an overrun from it."""
_POISON = 0xFF


class Guards:
    """Makes tensors on a device, and serves as a provider's allocator."""

    def __init__(self, device):
        self.context = context_of(device)
        self._blocks = []

    def _block(self, nbytes):
        whole = self.context.allocate(nbytes + 2 * GUARD)
        self.context.write(whole, np.full(whole.nbytes, _POISON, np.uint8))
        self._blocks.append(whole)
        return self.context.share(whole, GUARD, nbytes)

    def empty(self, like):
        return mortise.Tensor._over(self._block(like.nbytes), like.dtype, like.shape)

    def tensor(self, values):
        tensor = self.empty(values)
        tensor.write(values)
        return tensor

    def allocate(self, nbytes, alignment):
        block = self._block(nbytes)
        if self.context is HOST:
            return block.host
        return block.handle.get_sub_region(GUARD, nbytes) if GUARD else block.handle

    def free(self, memory):
        pass

    def check(self):
        for whole in self._blocks:
            memory, wait = self.context.read(whole)
            wait()
            for side, guard in (
                ("before", memory[:GUARD]),
                ("after", memory[len(memory) - GUARD :]),
            ):
                size = whole.nbytes - 2 * GUARD
                assert (guard == _POISON).all(), f"a kernel wrote {side} a tensor of {size} bytes"


def each_arena_slot_apart(workspace, arena_slots):
    """Stands in for `Workspace.arrange`, so that intermediate tensors get guards too."""
    return list(arena_slots), [(number, 0) for number in range(len(arena_slots))]
