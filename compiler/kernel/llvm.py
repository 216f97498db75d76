"""Prints a kernel as LLVM IR. All names are numbers, so no text from a model can get in."""

import struct
from functools import cache
from typing import Any

from mortise.compiler.dtypes import BF16, BOOL, F32, F64, FLOATS, DType, Number
from mortise.compiler.kernel.builder import Instruction, KernelBuilder, Memory, Value, Variable

ENTRY = "kernel"

# The instruction for floats, signed and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "divide_unsigned": ("", "udiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "rint", "trunc")}
_INTRINSICS |= {"multiply_add": "fmuladd", "abs": "fabs"}


def render(kernel: KernelBuilder, attributes: str) -> str:
    printer = _LlvmPrinter()
    printer.block(kernel.prologue)
    printer.block(kernel.body)
    arguments = ", ".join(map(_typed, kernel.arguments))
    head = f"define void @{ENTRY}({arguments}) nounwind {attributes} {{\nentry:"
    tail = 'ret void\n}\n!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
    return "\n".join([*printer.declarations, head, *printer.lines, tail])


def _kind(dtype: DType) -> int:
    return 0 if dtype in FLOATS else 1 if dtype.kind == "i" else 2


@cache
def _element(dtype: DType) -> str:
    if dtype in FLOATS:
        return {BF16: "bfloat", F32: "float", F64: "double"}[dtype]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(x: Value | Variable | Memory) -> str:
    return "ptr" if isinstance(x, Memory) else _vector_of(x.dtype, x.lanes)


@cache
def _vector_of(dtype: DType, lanes: int) -> str:
    return _vector(_element(dtype), lanes)


def _suffix(x: Value) -> str:
    element = f"f{8 * x.dtype.itemsize}" if x.dtype in FLOATS else _element(x.dtype)
    return element if x.lanes == 1 else f"v{x.lanes}{element}"


def _literal(number: Number, dtype: DType) -> str:
    if dtype in FLOATS:
        return "0x" + struct.pack(">d", number).hex()
    return str(number).lower()


def _name(x: Value | Variable | Memory) -> str:
    if not isinstance(x, Value) or x.constant is None:
        return f"%v{x.number}"
    element = _element(x.dtype)
    if isinstance(x.constant, tuple):
        return f"<{', '.join(f'{element} {_literal(n, x.dtype)}' for n in x.constant)}>"
    literal = _literal(x.constant, x.dtype)
    return literal if x.lanes == 1 else f"splat ({element} {literal})"


def _typed(x: Value | Variable | Memory) -> str:
    return f"{_type(x)} {_name(x)}"


def _mask(mask: Value | None, lanes: int) -> str:
    return f"<{lanes} x i1> splat (i1 true)" if mask is None else _typed(mask)


class _LlvmPrinter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._count = 0
        self._exits: list[str] = []

    def block(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            method = getattr(self, f"_{instruction.operation}", self._arithmetic)
            text = method(instruction, *instruction.operands)
            if text is not None:
                result = instruction.result
                self.lines.append(text if result is None else f"{_name(result)} = {text}")

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def temporary(self, text: str) -> str:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {text}")
        return name

    def call(self, returns: str, function: str, *arguments: str) -> str:
        types = [a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments]
        self.declarations[f"declare {returns} @{function}({', '.join(types)})"] = None
        return f"call {returns} @{function}({', '.join(arguments)})"

    # Arithmetic

    def _arithmetic(self, i: Instruction, *operands: Value) -> str:
        x = operands[0]
        if i.operation in _BINARY:
            name = _BINARY[i.operation][_kind(x.dtype)]
            assert name, f"no {i.operation} for {x.dtype}"
            return f"{name} {_typed(x)}, {_name(operands[1])}"
        if i.operation in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[i.operation]}.{_suffix(x)}"
            return self.call(_type(x), name, *map(_typed, operands))
        return self._from_c_library(i.operation, operands)

    def _from_c_library(self, function: str, operands: tuple[Value, ...]) -> str:
        x = operands[0]
        element, name = _element(x.dtype), function + "f" * (x.dtype == F32)
        if x.lanes == 1:
            return self.call(element, name, *map(_typed, operands))
        result = "poison"
        for lane in range(x.lanes):
            picked = [self.temporary(f"extractelement {_typed(y)}, i32 {lane}") for y in operands]
            one = self.temporary(self.call(element, name, *(f"{element} {p}" for p in picked)))
            text = f"insertelement {_type(x)} {result}, {element} {one}, i32 {lane}"
            result = self.temporary(text)
        return f"freeze {_type(x)} {result}"

    def _divide_unsigned(self, i: Instruction, a: Value, b: Value) -> str:
        if a.lanes == 1 or b.constant is not None:
            return self._arithmetic(i, a, b)
        # No CPU divides vectors of integers. These are positions, which doubles hold exactly.
        doubles = _vector("double", a.lanes)
        top, bottom = (self.temporary(f"sitofp {_typed(x)} to {doubles}") for x in (a, b))
        quotient = self.temporary(f"fdiv {doubles} {top}, {bottom}")
        whole = self.temporary(f"fptosi {doubles} {quotient} to {_type(a)}")
        return f"freeze {_type(a)} {whole}"

    def _negate(self, i: Instruction, x: Value) -> str:
        if x.dtype in FLOATS:
            return f"fneg {_typed(x)}"
        return f"sub {_type(x)} zeroinitializer, {_name(x)}"

    def _abs(self, i: Instruction, x: Value) -> str:
        if x.dtype in FLOATS:
            return self._arithmetic(i, x)
        if x.dtype.kind != "i":
            return f"freeze {_typed(x)}"
        return self.call(_type(x), f"llvm.abs.{_suffix(x)}", _typed(x), "i1 false")

    def _maximum(self, i: Instruction, a: Value, b: Value) -> str:
        greatest = i.operation == "maximum"
        if a.dtype not in FLOATS:
            name = ("s" if a.dtype.kind == "i" else "u") + ("max" if greatest else "min")
            return self.call(_type(a), f"llvm.{name}.{_suffix(a)}", _typed(a), _typed(b))
        if a.constant is not None:
            a, b = b, a
        # One instruction on x86, which keeps a NaN in `a`. A constant `b` needs nothing more.
        flags = _vector("i1", a.lanes)
        take_b = self.temporary(f"fcmp {'ogt' if greatest else 'olt'} {_typed(b)}, {_name(a)}")
        chosen = f"select {flags} {take_b}, {_typed(b)}, {_typed(a)}"
        if b.constant is not None and b.constant == b.constant:
            return chosen
        plain = self.temporary(chosen)
        b_is_nan = self.temporary(f"fcmp uno {_typed(b)}, {_name(b)}")
        return f"select {flags} {b_is_nan}, {_typed(b)}, {_type(a)} {plain}"

    _minimum = _maximum

    def _select(self, i: Instruction, *operands: Value) -> str:
        return f"select {', '.join(map(_typed, operands))}"

    def _cast(self, i: Instruction, x: Value) -> str:
        old, new = x.dtype, i.result.dtype
        growth = new.itemsize - (0 if old == BOOL else old.itemsize)
        if old in FLOATS and new in FLOATS:
            name = "fpext" if growth > 0 else "fptrunc"
        elif old in FLOATS:
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif new in FLOATS:
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif growth > 0:
            name = "sext" if old.kind == "i" else "zext"
        else:
            name = "trunc" if growth else "bitcast"
        return f"{name} {_typed(x)} to {_type(i.result)}"

    def _bitcast(self, i: Instruction, x: Value) -> str:
        return f"bitcast {_typed(x)} to {_type(i.result)}"

    def _from_half(self, i: Instruction, x: Value) -> str:
        kind = _vector("half", x.lanes)
        half = self.temporary(f"bitcast {_typed(x)} to {kind}")
        return f"fpext {kind} {half} to {_vector('float', x.lanes)}"

    def _to_half(self, i: Instruction, x: Value) -> str:
        kind = _vector("half", x.lanes)
        half = self.temporary(f"fptrunc {_typed(x)} to {kind}")
        return f"bitcast {kind} {half} to {_vector('i16', x.lanes)}"

    def _scale(self, i: Instruction, x: Value, power: Value, keep: Value) -> str:
        name, zeros = "llvm.x86.avx512.mask.scalef.ps.512", f"{_type(x)} zeroinitializer"
        mask = self.temporary(f"bitcast {_typed(keep)} to i16")
        return self.call(_type(x), name, _typed(x), _typed(power), zeros, f"i16 {mask}", "i32 4")

    def _hold(self, i: Instruction, *values: Value) -> str:
        constraints = ",".join([i.detail] * len(values) + ["~{memory}"])
        return f'call void asm sideeffect "", "{constraints}"({", ".join(map(_typed, values))})'

    def _opaque(self, i: Instruction, x: Value) -> str:
        return f'call {_type(x)} asm "", "=r,0"({_typed(x)})'

    def _in_low_lanes(self, i: Instruction, x: Value) -> str:
        kind, lanes = _type(i.result), i.result.lanes
        if x.lanes == 1:
            wide = self.temporary(f"insertelement {kind} poison, {_typed(x)}, i32 0")
        else:
            picks = ", ".join(f"i32 {n if n < x.lanes else 'poison'}" for n in range(lanes))
            wide = self.temporary(
                f"shufflevector {_typed(x)}, {_type(x)} poison, <{lanes} x i32> <{picks}>"
            )
        return f'call {kind} asm "", "=w,0"({kind} {wide})'

    # Lanes

    def _splat(self, i: Instruction, x: Value) -> str:
        kind, lanes = _type(i.result), i.result.lanes
        one = self.temporary(f"insertelement {kind} poison, {_typed(x)}, i32 0")
        return f"shufflevector {kind} {one}, {kind} poison, <{lanes} x i32> zeroinitializer"

    def _shuffle(self, i: Instruction, a: Value, b: Value) -> str:
        if len(i.detail) == 1:
            return f"extractelement {_typed(a)}, i32 {i.detail[0]}"
        picks = ", ".join(f"i32 {pick}" for pick in i.detail)
        return f"shufflevector {_typed(a)}, {_typed(b)}, <{len(i.detail)} x i32> <{picks}>"

    def _any(self, i: Instruction, x: Value) -> str:
        return self.call("i1", f"llvm.vector.reduce.or.{_suffix(x)}", _typed(x))

    # Memory

    def _declare(self, i: Instruction) -> str:
        return f"alloca {_type(i.result)}"

    def _get(self, i: Instruction, variable: Variable) -> str:
        return f"load {_type(variable)}, ptr {_name(variable)}"

    def _set(self, i: Instruction, variable: Variable, x: Value) -> str:
        return f"store {_typed(x)}, ptr {_name(variable)}"

    def _advance(self, i: Instruction, memory: Memory, offset: Value) -> str:
        return f"getelementptr {_element(memory.dtype)}, {_typed(memory)}, {_typed(offset)}"

    def _view(self, i: Instruction, memory: Memory) -> str:
        return f"getelementptr i8, {_typed(memory)}, i64 0"

    def _from_address(self, i: Instruction, address: Value) -> str:
        return f"inttoptr {_typed(address)} to ptr"

    def _address(self, i: Instruction, memory: Memory) -> str:
        return f"ptrtoint {_typed(memory)} to i64"

    def _load(self, i: Instruction, memory: Memory, mask: Value | None) -> str:
        kind = _type(i.result)
        if mask is None:
            return f"load {kind}, {_typed(memory)}, align {memory.dtype.itemsize}"
        name = f"llvm.masked.load.{_suffix(i.result)}.p0"
        pointer = f"ptr align {memory.dtype.itemsize} {_name(memory)}"
        return self.call(kind, name, pointer, _typed(mask), f"{kind} zeroinitializer")

    def _store(self, i: Instruction, memory: Memory, x: Value, mask: Value | None) -> str:
        if mask is None:
            return f"store {_typed(x)}, {_typed(memory)}, align {memory.dtype.itemsize}"
        pointer = f"ptr align {memory.dtype.itemsize} {_name(memory)}"
        name = f"llvm.masked.store.{_suffix(x)}.p0"
        return self.call("void", name, _typed(x), pointer, _typed(mask))

    def _pointers(self, i: Instruction, memory: Memory, offsets: Value) -> str:
        pointers = self.temporary(self._advance(i, memory, offsets))
        return f"<{offsets.lanes} x ptr> align {memory.dtype.itemsize} {pointers}"

    def _gather(self, i: Instruction, memory: Memory, offsets: Value, mask: Value | None) -> str:
        kind, lanes = _type(i.result), offsets.lanes
        name = f"llvm.masked.gather.{_suffix(i.result)}.v{lanes}p0"
        pointers = self._pointers(i, memory, offsets)
        return self.call(kind, name, pointers, _mask(mask, lanes), f"{kind} zeroinitializer")

    def _scatter(
        self, i: Instruction, memory: Memory, offsets: Value, x: Value, mask: Value | None
    ) -> str:
        name = f"llvm.masked.scatter.{_suffix(x)}.v{x.lanes}p0"
        pointers = self._pointers(i, memory, offsets)
        return self.call("void", name, _typed(x), pointers, _mask(mask, x.lanes))

    def _prefetch(self, i: Instruction, memory: Memory) -> str:
        hints = ("i32 0", f"i32 {4 - i.detail}", "i32 1")  # To read, into that cache level, data.
        return self.call("void", "llvm.prefetch.p0", _typed(memory), *hints)

    # Threads and calls

    def _atomic_load(self, i: Instruction, memory: Memory) -> str:
        return f"load atomic i64, {_typed(memory)} acquire, align 8"

    def _atomic_store(self, i: Instruction, memory: Memory, x: Value) -> str:
        return f"store atomic {_typed(x)}, {_typed(memory)} release, align 8"

    def _atomic_add(self, i: Instruction, memory: Memory, x: Value) -> str:
        return f"atomicrmw add {_typed(memory)}, {_typed(x)} acq_rel"

    def _compare_and_swap(self, i: Instruction, memory: Memory, old: Value, new: Value) -> str:
        swap = f"cmpxchg {_typed(memory)}, {_typed(old)}, {_typed(new)} acq_rel acquire"
        return f"extractvalue {{i64, i1}} {self.temporary(swap)}, 1"

    def _intrinsic(self, i: Instruction, *operands: Value) -> str:
        returns = "void" if i.result is None else _type(i.result)
        return self.call(returns, i.detail, *map(_typed, operands))

    def _call(self, i: Instruction, address: Value, *arguments: Any) -> str:
        function = self.temporary(self._from_address(i, address))
        kind = "void" if i.result is None else "i32"
        return f"call {kind} {function}({', '.join(map(_typed, arguments))})"

    # Control

    def _loop(self, i: Instruction, start: Value, stop: Value, step: Value) -> None:
        before, body, again, after = (self.fresh() for _ in range(4))
        counter, following = _name(i.result), f"%{self.fresh()}"
        entered = self.temporary(f"icmp slt {_typed(start)}, {_name(stop)}")
        self.lines += [
            f"br i1 {entered}, label %{before}, label %{after}\n{before}:\nbr label %{body}",
            f"{body}:\n{counter} = phi i64 [{_name(start)}, %{before}], [{following}, %{again}]",
        ]
        self._loop_body(i, after)
        self.lines.append(f"br label %{again}\n{again}:")
        self.lines.append(f"{following} = add nsw i64 {counter}, {_name(step)}")
        more = self.temporary(f"icmp slt i64 {following}, {_name(stop)}")
        self.lines.append(f"br i1 {more}, label %{body}, label %{after}, !llvm.loop !0\n{after}:")

    def _forever(self, i: Instruction) -> None:
        body, after = self.fresh(), self.fresh()
        self.lines.append(f"br label %{body}\n{body}:")
        self._loop_body(i, after)
        self.lines.append(f"br label %{body}\n{after}:")

    def _loop_body(self, i: Instruction, after: str) -> None:
        self._exits.append(after)
        self.block(i.blocks[0])
        self._exits.pop()

    def _leave_if(self, i: Instruction, condition: Value) -> None:
        out, onward = self._exits[-1], self.fresh()
        self.lines.append(f"br {_typed(condition)}, label %{out}, label %{onward}\n{onward}:")

    def _branch(self, i: Instruction, condition: Value) -> None:
        sides, after = (self.fresh(), self.fresh()), self.fresh()
        self.lines.append(f"br {_typed(condition)}, label %{sides[0]}, label %{sides[1]}")
        for label, block in zip(sides, i.blocks, strict=True):
            self.lines.append(f"{label}:")
            self.block(block)
            self.lines.append(f"br label %{after}")
        self.lines.append(f"{after}:")
