"""The loop IR as text, for `MORTISE_DUMP`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from mortise.compiler.dump import DumpFolder
from mortise.compiler.ir.rewriting import fields_of
from mortise.compiler.ir.scalar import Const, Expr, Load, Result, walk
from mortise.compiler.ir.tensor import Constant, Form, Map, Tensor, ancestry
from mortise.compiler.problems.gemm import GemmProblem
from mortise.compiler.schedule.steps import Problem, StageIR, Step


class IRPrinter:
    """A tensor keeps its name, such as `%3`, from one pass to the next."""

    def __init__(self, dump: DumpFolder) -> None:
        self._dump, self._latest = dump, ""
        self._numbers: dict[int, int] = {}

    def write(self, name: str, ir: StageIR) -> None:
        """A pass that changed nothing gets no file."""
        if self._dump and (text := self._text(ir)) != self._latest:
            self._dump.write(f"passes/{name}.txt", text)
            self._latest = text

    def _text(self, ir: StageIR) -> str:
        self._temporaries = count()
        if ir.steps:
            lines = [line for step in ir.steps for line in self._work(step)]
        else:
            lines = [line for tensor in ancestry(ir.outputs) for line in self._tensor(tensor)]
        for piece, (whole, axis, start) in ir.pieces.items():
            lines.append(f"{self._name(piece)} lies in {self._name(whole)} at {start}, axis {axis}")
        return "\n".join([*lines, f"return {self._value(tuple(ir.outputs))}", ""])

    def _name(self, tensor: Tensor) -> str:
        return f"%{self._numbers.setdefault(tensor.serial, len(self._numbers))}"

    def _header(self, tensor: Tensor, text: str, origins: Sequence[str]) -> str:
        comment = f"  # {', '.join(dict.fromkeys(filter(None, origins)))}" * any(origins)
        return f"{self._name(tensor)}: {tensor.dtype}{list(tensor.shape)} = {text}{comment}"

    def _tensor(self, tensor: Tensor) -> Iterator[str]:
        yield self._header(tensor, self._form(tensor.form, "body"), tensor.origin.splitlines())
        if (body := getattr(tensor.form, "body", None)) is not None:
            yield from self._assignment(f"{list(tensor.position)}", body)

    def _form(self, form: Form, hidden: str) -> str:
        if isinstance(form, Constant):
            return (
                f"Constant {float(form.weight.array().item()):.8g}"
                if form.weight.size == 1
                else "Constant"
            )
        shown = {} if isinstance(form, Map) else fields_of(form)  # A map's body says it all.
        parts = [f"{name}={self._value(x)}" for name, x in shown.items() if name != hidden]
        return type(form).__name__ + f"({', '.join(parts)})" * bool(parts)

    def _value(self, value: object) -> str:
        if type(value) is tuple:
            return f"[{', '.join(map(self._value, value))}]"
        return self._name(value) if isinstance(value, Tensor) else repr(value)

    def _work(self, work: Step | Problem) -> Iterator[str]:
        if isinstance(work, Problem):
            sizes = ""
            if isinstance(work, GemmProblem):
                sizes = f" batch={work.batch.extent} rows={work.row.extent} columns={work.widths}"
                sizes += f" taps={list(work.tap_shape)}" * bool(work.tap_shape)
                sizes += f" depth={work.depth}"
            yield type(work).__name__ + sizes
            yield from (f"    {line}" for step in work.steps for line in self._work(step))
            return
        kind = self._form(work.anchor, "operands") if work.anchor else "loops"
        yield self._header(work.output, kind, work.origins)
        for number, operand in enumerate(work.operands):
            left = f"operand{number}{list(operand.output.position)}"
            yield from self._assignment(left, operand.body)
        for number, (combine, body, divisor) in enumerate(work.reductions):
            mean = f" / {divisor}" * (divisor != 1)
            yield from self._assignment(f"result{number}: {combine}{list(work.inner)}{mean}", body)
        yield from self._assignment(f"{list(work.output.position)}", work.body)

    def _assignment(self, left: str, root: Expr) -> Iterator[str]:
        """An operation whose value is used twice gets a line of its own."""
        exprs, texts = walk(root), dict[Expr, str]()
        uses = Counter(operand for expr in exprs for operand in expr.operands)
        for expr in exprs:
            texts[expr] = self._operation(expr, [texts[operand] for operand in expr.operands])
            if uses[expr] > 1 and expr.operands:
                name = f"t{next(self._temporaries)}"
                yield f"    {name} = {texts[expr]}"
                texts[expr] = name
        yield f"    {left} = {texts[root]}"

    def _operation(self, expr: Expr, operands: Sequence[str]) -> str:
        match expr:
            case Const():
                return f"{expr.value:.8g}" if isinstance(expr.value, float) else str(expr.value)
            case Load():
                return f"{self._name(expr.tensor)}{list(expr.sizes)}"
            case Result():
                return f"result{expr.number}"
        to = [str(expr.dtype)] * (expr.operation in ("cast", "bitcast"))
        return f"{expr.operation}({', '.join([*operands, *map(str, expr.sizes), *to])})"
