"""Puts constants on the device, once for all the sessions and variants that use them."""

from collections.abc import Callable, Hashable

import numpy as np

from mortise.compiler.dtypes import Array
from mortise.compiler.schedule.layout import Buffer, PreparedBuffer, WeightBuffer
from mortise.compiler.weights import Weight
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.tensors import Allocator, Block
from mortise.providers.tensors.host import bytes_of

PRECISIONS = ("fp32", "fp16", "fp16-arithmetic")


class Uploads:
    def __init__(self, context: OpenCLContext, allocator: Allocator | None, precision: str) -> None:
        self.context, self.allocator, self.precision = context, allocator, precision
        self.stores_fp16 = precision != "fp32"
        self.multiplies_fp16 = precision == "fp16-arithmetic"

    def of(self, weight: Weight, key: Hashable, values: Callable[[], Array]) -> Block:
        """`values` is the weight in the form that `key` names."""

        def upload() -> Block:
            data = bytes_of(np.ascontiguousarray(values()))
            block = self.context.allocate(len(data), self.allocator)
            self.context.write(block, data)
            return block

        owner = None if self.allocator is None else id(self.allocator)
        return weight.derived((self.context, owner, key), upload)

    def block_of(self, buffer: Buffer) -> Block | None:
        """Where a buffer lies, if it is a constant."""
        if isinstance(buffer, WeightBuffer):
            return self.of(buffer.weight, None, buffer.weight.array)
        return buffer.memory if isinstance(buffer, PreparedBuffer) else None
