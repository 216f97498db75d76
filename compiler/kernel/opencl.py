"""Prints a kernel as OpenCL C 1.2. All names are numbers, so no text from a model can get in.

A GPU's work-items are scalar, so each lane becomes a variable of its own. Lanes meet again only
in memory: the printer follows which power of two divides each offset, and uses one vector load or
store wherever that proves the alignment.
"""

import math
from collections.abc import Sequence

from mortise.compiler.dtypes import BOOL, F16, F32, F64, FLOATS, I32, U16, U32, U64, DType, Number
from mortise.compiler.kernel.builder import Instruction, KernelBuilder, Memory, Value, Variable

VECTOR_BYTES = 16
"""The widest load, and so the most alignment that is ever of use."""

HALF_SPACE = "half"
"""Global memory whose float32 elements are stored in 16 bits."""
IMAGE_SPACE = "image"
"""Constant floats in pixels of four. A pointer into it is the number of an element."""
PARKED_SPACE = "volatile private"

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
_OPERATORS |= {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_OVERFLOWING = frozenset({"add", "subtract", "multiply", "shift_left"})

HELPERS = """\
float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }
ushort to_half(float x) { ushort bits; vstore_half(x, 0, (half *)&bits); return bits; }
float held_to_half(float x) { return isinf(x) || isnan(x) ? x : clamp(x, -65504.0f, 65504.0f); }
"""
"""What kernels may call. A finite value stays finite as a half, or a mask would make NaNs."""


def render(kernel: KernelBuilder, name: str, group_size: int, *, unroll: bool) -> str:
    """`(sizes, first_size, error_flag, buffers...)`, with the buffers in the order of their use."""
    printer = _OpenCLPrinter(kernel.index_type, unroll)
    printer.block(kernel.prologue)
    printer.block(kernel.body)
    arguments = ["global const long *restrict sizes", "int first", "global uint *error_flag"]
    for number in range(printer.buffer_count):
        # Only what is never written is `restrict`, which would let stores pass a barrier.
        written = number in printer.written
        kind = f"global {'char *' if written else 'const char *restrict '}"
        arguments.append(
            f"{'read_only image1d_buffer_t ' if number in printer.images else kind}m{number}"
        )
    head = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * printer.has_doubles
    head.append(f"kernel __attribute__((reqd_work_group_size({group_size}, 1, 1)))")
    return "\n".join([*head, f"void {name}({', '.join(arguments)}) {{", *printer.lines, "}\n"])


def _type(dtype: DType) -> str:
    if dtype in FLOATS:
        return {F16: "half", F32: "float", F64: "double"}[dtype]
    return "bool" if dtype == BOOL else "u" * (dtype.kind == "u") + _INTEGER_NAMES[dtype.itemsize]


def _unsigned(dtype: DType) -> str:
    """The type in which C wraps round: narrower ones would be promoted to int."""
    return _type(U64 if dtype.itemsize == 8 else U32)


def _literal(number: Number, dtype: DType) -> str:
    if dtype == BOOL:
        return str(bool(number)).lower()
    if dtype not in FLOATS:
        if dtype == I32 and number > -(2**31):
            return f"({number})" if number < 0 else str(number)
        return f"(({_type(dtype)}){number % 2**64}UL)"
    if dtype == F16:
        return f"((half){_literal(number, F32)})"
    if math.isfinite(number):
        return f"({float(number).hex()}{'f' * (dtype == F32)})"
    return f"(({_type(dtype)}){'NAN' if math.isnan(number) else '-' * (number < 0) + 'INFINITY'})"


def _stored_type(memory: Memory) -> DType:
    return U16 if memory.space == HALF_SPACE else memory.dtype


def _space(memory: Memory) -> str:
    return "global" if memory.space == HALF_SPACE else memory.space


def _pointer_type(memory: Memory, lanes: int = 1) -> str:
    return f"{_space(memory)} {_type(_stored_type(memory))}{lanes if lanes > 1 else ''} *"


class _OpenCLPrinter:
    def __init__(self, index_type: DType, unroll: bool) -> None:
        self.lines: list[str] = []
        self.buffer_count = 0
        self.written: set[int] = set()
        self.images: set[int] = set()
        self.has_doubles = False
        self._index_type, self._unroll = index_type, unroll
        self._lanes: dict[int, list[str]] = {}
        self._multiples: dict[int, int] = {}
        """What is known to divide an integer, or a pointer's address."""
        self._from_data: set[int] = set()
        self._buffer_of: dict[int, int | None] = {}

    def block(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            parts = (instruction.result, *instruction.operands)
            self.has_doubles |= any(x is not None and x.dtype == F64 for x in parts)
            result = instruction.result
            if isinstance(result, Value) and any(map(self._is_data, instruction.operands)):
                self._from_data.add(result.number)
            method = getattr(self, f"_{instruction.operation}", self._arithmetic)
            texts = method(instruction, *instruction.operands)
            if texts is not None:
                self._define(result, texts)

    def _define(self, value: Value | Variable, texts: Sequence[str]) -> None:
        names = [f"v{value.number}" + f"_{n}" * (value.lanes > 1) for n in range(value.lanes)]
        self._lanes[value.number] = names
        pairs = (f"{name} = {text}" for name, text in zip(names, texts, strict=True))
        self.lines.append(f"{_type(value.dtype)} {', '.join(pairs)};")

    def _vector(self, value: Value, text: str) -> list[str]:
        self.lines.append(f"{_type(value.dtype)}{value.lanes} v{value.number} = {text};")
        return [f"v{value.number}.s{lane:x}" for lane in range(value.lanes)]

    def _of(self, x: Value | Variable) -> list[str]:
        if isinstance(x, Variable) or x.constant is None:
            return self._lanes[x.number]
        numbers = x.constant if isinstance(x.constant, tuple) else [x.constant] * x.lanes
        return [_literal(number, x.dtype) for number in numbers]

    def _one(self, x: Value) -> str:
        (text,) = self._of(x)
        return text

    def _is_data(self, x: object) -> bool:
        return isinstance(x, Memory) or getattr(x, "number", None) in self._from_data

    def _multiple(self, x: Value | Memory) -> int:
        if isinstance(x, Value) and isinstance(x.constant, int):
            return math.gcd(x.constant, VECTOR_BYTES)
        return self._multiples.get(x.number, 1)

    def _note_multiple(self, x: Value | Memory, multiple: int) -> None:
        self._multiples[x.number] = math.gcd(multiple, VECTOR_BYTES)

    # Arithmetic

    def _arithmetic(self, i: Instruction, *operands: Value) -> list[str]:
        if i.operation == "multiply":
            self._note_multiple(i.result, math.prod(map(self._multiple, operands)))
        elif i.operation in ("add", "subtract", "maximum", "minimum", "select"):
            self._note_multiple(i.result, min(map(self._multiple, operands[-2:])))
        if i.operation == "multiply_add" and i.result.dtype == F16 and i.result.lanes > 1:
            # GPUs compute two halves in one instruction, if they are written as a vector.
            kind = f"half{i.result.lanes}"
            a, b, c = (f"({kind})({', '.join(self._of(x))})" for x in operands)
            return self._vector(i.result, f"multiply_add_halves({a}, {b}, {c})")
        form = self._form(i.operation, [x.dtype for x in operands], i.result)
        if not operands:
            return [form]
        return [form.format(*lane) for lane in zip(*map(self._of, operands), strict=True)]

    def _form(self, operation: str, dtypes: Sequence[DType], result: Value) -> str:
        dtype = dtypes[-1] if dtypes else result.dtype
        is_float, unsigned = dtype in FLOATS, _unsigned(dtype)
        match operation:
            case "select":
                return "{0} ? {1} : {2}"
            case "cast":
                return f"({_type(result.dtype)}){{0}}"
            case "bitcast":
                return f"as_{_type(result.dtype)}({{0}})"
            case "multiply_add" if dtype == F16:
                return "multiply_add_halves({0}, {1}, {2})"
            case "multiply_add":
                return f"({unsigned})" * (not is_float) + "{0} * {1} + {2}"
            case "divide" if dtype == F32:
                return "quotient({0}, {1})"
            case "divide_unsigned":
                return f"({unsigned}){{0}} / ({unsigned}){{1}}"
            case "negate":
                return "-{0}" if is_float else f"-({unsigned}){{0}}"
            case "abs":
                return "fabs({0})" if is_float else f"{{0}} < 0 ? -({unsigned}){{0}} : {{0}}"
            case "maximum" | "minimum":
                beats = "{1} > {0}" if operation == "maximum" else "{1} < {0}"
                return beats + " || {1} != {1}" * is_float + " ? {1} : {0}"
            case "remainder" if is_float:
                return "fmod({0}, {1})"
        if operation not in _OPERATORS:
            return f"{operation}({', '.join(['{}'] * len(dtypes))})"
        # Data has to wrap round, and so have the terms of 64-bit offsets. 32-bit offsets are used
        # only where nothing overflows, and saying so lets compilers fold them.
        is_offset = dtype == self._index_type == I32 and not self._is_data(result)
        wraps = operation in _OVERFLOWING and not is_float and not is_offset
        return f"({unsigned})" * wraps + f"{{0}} {_OPERATORS[operation]} {{1}}"

    # Lanes

    def _splat(self, i: Instruction, x: Value) -> None:
        self._lanes[i.result.number] = self._of(x) * i.result.lanes

    def _shuffle(self, i: Instruction, a: Value, b: Value) -> None:
        both = self._of(a) + self._of(b)
        self._lanes[i.result.number] = [both[pick] for pick in i.detail]

    def _any(self, i: Instruction, x: Value) -> list[str]:
        return [" | ".join(self._of(x))]

    # What a kernel is given

    def _work_item(self, i: Instruction) -> list[str]:
        return [f"{i.detail}(0)"]

    def _size(self, i: Instruction) -> list[str]:
        place, multiple = i.detail
        self._note_multiple(i.result, multiple)
        return [f"sizes[first + {place}]"]

    def _buffer(self, i: Instruction) -> None:
        number, place, alignment = i.detail
        self.buffer_count = max(self.buffer_count, number + 1)
        if i.result.space == IMAGE_SPACE:
            self.images.add(number)
            self._point(i, "0", VECTOR_BYTES, number)
        else:
            self._point(i, f"m{number} + sizes[first + {place}]", alignment, number)

    def _fail_check(self, i: Instruction, number: Value, value: Value, bound: Value) -> None:
        # The number is negated, so that the earliest check wins and 0 can still mean none.
        own, found = f"-(uint){self._one(number)}", "((global long *)error_flag)"
        self.lines += [
            f"if (!atomic_max(error_flag, {own})) {{",
            f"error_flag[1] = {own};",
            f"{found}[1] = {self._one(value)}; {found}[2] = {self._one(bound)};",
            "}",
        ]

    # Memory

    def _declare(self, i: Instruction) -> None:
        self._from_data.add(i.result.number)
        self._define(i.result, ["0"] * i.result.lanes)

    def _get(self, i: Instruction, variable: Variable) -> list[str]:
        return self._of(variable)

    def _set(self, i: Instruction, variable: Variable, x: Value) -> None:
        pairs = zip(self._of(variable), self._of(x), strict=True)
        self.lines.append(" ".join(f"{name} = {text};" for name, text in pairs))

    def _array(self, i: Instruction) -> None:
        memory, name, is_aligned = i.result, f"v{i.result.number}", i.result.space != "private"
        aligned = f" __attribute__((aligned({VECTOR_BYTES})))" * is_aligned
        self.lines.append(f"{memory.space} {_type(memory.dtype)} {name}[{i.detail}]{aligned};")
        self._note_multiple(memory, VECTOR_BYTES if is_aligned else 1)

    def _point(self, i: Instruction, text: str, alignment: int, buffer: int | None) -> None:
        kind = "int " if i.result.space == IMAGE_SPACE else _pointer_type(i.result)
        self.lines.append(f"{kind}v{i.result.number} = ({kind})({text});")
        self._note_multiple(i.result, alignment)
        self._buffer_of[i.result.number] = buffer

    def _advance(self, i: Instruction, memory: Memory, offset: Value) -> None:
        step = self._multiple(offset) * _stored_type(memory).itemsize
        text = f"v{memory.number} + {self._one(offset)}"
        self._point(i, text, min(self._multiple(memory), step), self._buffer_of.get(memory.number))

    def _view(self, i: Instruction, memory: Memory) -> None:
        assert memory.space != HALF_SPACE
        buffer = self._buffer_of.get(memory.number)
        self._point(i, f"v{memory.number}", self._multiple(memory), buffer)

    def _is_vector(self, memory: Memory, lanes: int, mask: Value | None) -> bool:
        nbytes = lanes * _stored_type(memory).itemsize
        return mask is None and lanes in (2, 4, 8, 16) and self._multiple(memory) % nbytes == 0

    def _reads(self, memory: Memory, offsets: Sequence[object], mask: Value | None) -> list[str]:
        form = "v{1}[{0}]"
        if memory.space == HALF_SPACE:
            form = "vload_half(0, (global const half *)(v{1} + {0}))"
        if memory.space == IMAGE_SPACE:
            pixel = f"read_imagef(m{self._buffer_of[memory.number]}, (v{{1}} + (int){{0}}) >> 2)"
            form = f"shuffle({pixel}, (uint2)(v{{1}} + {{0}})).s0"
        texts = [form.format(offset, memory.number) for offset in offsets]
        if mask is None:
            return texts
        flags = self._of(mask) * (len(texts) // mask.lanes)
        return [f"{on} ? {text} : 0" for on, text in zip(flags, texts, strict=True)]

    def _load(self, i: Instruction, memory: Memory, mask: Value | None) -> list[str]:
        lanes, is_image = i.result.lanes, memory.space == IMAGE_SPACE
        if not self._is_vector(memory, lanes, mask) or (is_image and lanes != 4):
            return self._reads(memory, range(lanes), mask)
        text = f"*({_pointer_type(memory, lanes)})v{memory.number}"
        if memory.space == HALF_SPACE:
            text = f"vloada_half{lanes}(0, (global const half *)v{memory.number})"
        if is_image:
            text = f"read_imagef(m{self._buffer_of[memory.number]}, v{memory.number} >> 2)"
        return self._vector(i.result, text)

    def _gather(self, i: Instruction, memory: Memory, at: Value, mask: Value | None) -> list[str]:
        return self._reads(memory, self._of(at), mask)

    def _stored(self, memory: Memory, x: Value) -> list[str]:
        if (buffer := self._buffer_of.get(memory.number)) is not None:
            self.written.add(buffer)
        form = "held_to_half({})" if memory.space == HALF_SPACE else "{}"
        return [form.format(text) for text in self._of(x)]

    def _writes(self, memory: Memory, at: Sequence[object], x: Value, mask: Value | None) -> None:
        form = "v{1}[{0}] = {2};"
        if memory.space == HALF_SPACE:
            form = "vstore_half({2}, 0, (global half *)(v{1} + {0}));"
        flags = [""] * x.lanes if mask is None else [f"if ({on}) " for on in self._of(mask)]
        flags *= x.lanes // len(flags)
        for flag, offset, text in zip(flags, at, self._stored(memory, x), strict=True):
            self.lines.append(flag + form.format(offset, memory.number, text))

    def _store(self, i: Instruction, memory: Memory, x: Value, mask: Value | None) -> None:
        if not self._is_vector(memory, x.lanes, mask):
            self._writes(memory, range(x.lanes), x, mask)
            return
        vector = f"({_type(x.dtype)}{x.lanes})({', '.join(self._stored(memory, x))})"
        text = f"*({_pointer_type(memory, x.lanes)})v{memory.number} = {vector};"
        if memory.space == HALF_SPACE:
            text = f"vstorea_half{x.lanes}({vector}, 0, (global half *)v{memory.number});"
        self.lines.append(text)

    def _scatter(
        self, i: Instruction, memory: Memory, at: Value, x: Value, mask: Value | None
    ) -> None:
        self._writes(memory, self._of(at), x, mask)

    def _atomic_max(self, i: Instruction, memory: Memory, x: Value) -> None:
        self.lines.append(f"atomic_max(v{memory.number}, {self._stored(memory, x)[0]});")

    def _prefetch(self, i: Instruction, memory: Memory) -> None:
        """A GPU hides latency by switching between work-items."""

    # Control

    def _barrier(self, i: Instruction) -> None:
        self.lines.append(f"barrier({i.detail});")

    def _loop(self, i: Instruction, start: Value, stop: Value, step: Value) -> None:
        name = f"v{i.result.number}"
        self._lanes[i.result.number] = [name]
        self._note_multiple(i.result, min(self._multiple(start), self._multiple(step)))
        if i.detail and self._unroll:
            self.lines.append(f"#pragma {i.detail}")
        first, end, by = map(self._one, (start, stop, step))
        kind = _type(i.result.dtype)
        self._nested(f"for ({kind} {name} = {first}; {name} < {end}; {name} += {by})", i.blocks[0])

    def _forever(self, i: Instruction) -> None:
        self._nested("for (;;)", i.blocks[0])

    def _leave_if(self, i: Instruction, condition: Value) -> None:
        self.lines.append(f"if ({self._one(condition)}) break;")

    def _branch(self, i: Instruction, condition: Value) -> None:
        self._nested(f"if ({self._one(condition)})", i.blocks[0])
        if i.blocks[1]:
            self._nested("else", i.blocks[1])

    def _nested(self, head: str, block: list[Instruction]) -> None:
        self.lines.append(head + " {")
        self.block(block)
        self.lines.append("}")
