"""An allocator that knows what it has lent."""

import pyopencl as cl

from mortise.providers.tensors.host import aligned_bytes
from tests.harness.places import HOST
from tests.harness.running import open_session


class Ledger:
    def __init__(self, place):
        self.place, self.lent = place, {}

    def allocate(self, nbytes, alignment):
        if self.place is HOST:
            memory = aligned_bytes(nbytes, alignment)
            memory.fill(0xFF)
        else:
            memory = cl.Buffer(self.place.device.cl_context, cl.mem_flags.READ_WRITE, nbytes)
        self.lent[id(memory)] = nbytes
        return memory

    def free(self, memory):
        del self.lent[id(memory)]

    @property
    def nbytes(self):
        return sum(self.lent.values())

    def open(self, model):
        name, options = self.place.request
        return open_session((name, {**options, "allocator": self}), model)
