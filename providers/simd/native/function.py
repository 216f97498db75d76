"""The builder's CPU dialect: native arguments, raw addresses, atomics and calls."""

from mortise.compiler.dtypes import BOOL, I32, I64, DType
from mortise.compiler.kernel.builder import Instruction, Int, KernelBuilder, Memory, Value
from mortise.providers.simd.native.target import Target


class NativeFunction(KernelBuilder):
    """A function of 64-bit integers and pointers that returns nothing."""

    has_scalar_library = True
    needs_loop_passes = True
    """A kernel that spends its time in a micro-kernel is as fast without LLVM's loop passes, and
    compiles in two thirds of the time."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.lanes = target.lanes
        self.has_half_conversion = target.converts_float16

    def has_masked_access(self, dtype: DType) -> bool:
        return self.target.isa == "avx512" or (self.target.isa == "avx2" and dtype.itemsize >= 4)

    def has_scale(self, lanes: int) -> bool:
        return self.target.isa == "avx512" and lanes == self.lanes

    def integer_argument(self) -> Value:
        argument = Value(self, I64, 1)
        self.arguments.append(argument)
        return argument

    def pointer_argument(self, dtype: DType) -> Memory:
        argument = Memory(self, dtype)
        self.arguments.append(argument)
        return argument

    def memory(self, address: Value, dtype: DType = I64) -> Memory:
        memory = Memory(self, dtype)
        self.record(Instruction("from_address", memory, (address,)))
        return memory

    def address(self, memory: Memory) -> Value:
        return self.compute("address", I64, 1, memory)

    def call(self, address: Value, *arguments: Int | Memory) -> None:
        operands = (x if isinstance(x, Memory) else self.value(x) for x in arguments)
        self.do("call", address, *operands)

    def call_for_int(self, address: Value, *arguments: Int | Memory) -> Value:
        """For a C function that returns an `int`."""
        operands = (x if isinstance(x, Memory) else self.value(x) for x in arguments)
        return self.compute("call", I32, 1, address, *operands).cast(I64)

    def prefetch(self, memory: Memory, level: int) -> None:
        self.do("prefetch", memory, detail=level)

    def hold(self, *values: Value) -> None:
        """Have the values in registers here, and let no load move across this point.

        Left to itself, LLVM may move all of an unrolled loop's loads to its top, and spill them.
        """
        self.do("hold", *values, detail={"avx512": "v", "neon": "w"}.get(self.target.isa, "x"))

    def opaque(self, x: Value) -> Value:
        """The same integer, of which LLVM knows nothing, and so derives no further counters."""
        return self.compute("opaque", I64, 1, x)

    def in_low_lanes(self, x: Value) -> Value:
        """A whole NEON vector that begins with `x`, as loading it leaves it. The rest is unknown.

        LLVM cannot see through it, and so does not turn a later choice of a lane into a broadcast.
        """
        return self.compute("in_low_lanes", x.dtype, self.lanes, x)

    def in_all_lanes(self, x: Value) -> Value:
        """A splat, in the form that costs a product least."""
        if self.target.is_x86:
            return x.splat(self.lanes)
        return self.in_low_lanes(x).shuffle([0] * self.lanes)

    def atomic_load(self, word: Memory) -> Value:
        return self.compute("atomic_load", I64, 1, word)

    def atomic_store(self, word: Memory, value: Int) -> None:
        self.do("atomic_store", word, self.value(value))

    def atomic_add(self, word: Memory, amount: Int) -> None:
        self.compute("atomic_add", I64, 1, word, self.value(amount))

    def compare_and_swap(self, word: Memory, old: Int, new: Int) -> Value:
        """Whether the word held `old`, and so now holds `new`."""
        return self.compute("compare_and_swap", BOOL, 1, word, self.value(old), self.value(new))

    def pause(self) -> None:
        """Tell the core that this is a waiting loop."""
        if self.target.is_x86:
            self.do("intrinsic", detail="llvm.x86.sse2.pause")
        else:
            self.do("intrinsic", self.value(15, I32), detail="llvm.aarch64.isb")
