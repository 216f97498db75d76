"""Lets a loop's body write each state's next value over the current one, where that is safe.

The next value often derives from the current one through *links* that keep most elements in their
places: a reshape, a scatter, or a concatenation with unmoved pieces. If the whole chain lies in the
state's memory, only the changed elements are written.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from mortise.compiler.ir.control_flow import RegionResult
from mortise.compiler.ir.movement import replaced
from mortise.compiler.ir.procedures import Scatter
from mortise.compiler.ir.scalar import Load
from mortise.compiler.ir.tensor import Form, Input, Tensor
from mortise.compiler.schedule.reshapes import plain_load, reshaped_source
from mortise.compiler.schedule.steps import Problem, StageIR, Step

_Work = Step | Problem
_IsOld = Callable[[Tensor], bool]


class _Link(NamedTuple):
    tensor: Tensor
    source: Tensor
    copies: list[Step]
    """The steps that would copy the source's elements onto themselves."""


def update_in_place(ir: StageIR, is_dense: Sequence[bool]) -> tuple[StageIR, dict[Tensor, int]]:
    """The changed body, and the tensors that lie in each state's memory.

    Input n and output n are state n's values, and only a dense state can be reshaped in place.
    """
    homes: dict[Tensor, int] = {}
    for number, dense in enumerate(is_dense):

        def is_state(x: Tensor, number: int = number) -> bool:
            return isinstance(x.form, Input) and x.form.number == number

        result = ir.outputs[number]
        chain = _chain(ir, result, is_state, dense, homes)
        if chain and (linked := _linked(ir, chain)):
            ir = linked
            homes |= {link.tensor: number for link in chain}
        elif _can_overwrite(ir, result, is_state):
            homes[result] = number
    return ir, homes


def _chain(
    ir: StageIR, result: Tensor, is_state: _IsOld, is_dense: bool, taken: Container[Tensor]
) -> list[_Link]:
    """The links from the state to the result, if there are such."""
    links: list[_Link] = []
    while link := _link(ir, links[0].source if links else result, is_dense):
        links.insert(0, link)
        source = link.source
        if is_state(source):
            return links
        is_placed = source in ir.outputs or source in ir.pieces or source in taken
        if is_placed or source.size != link.tensor.size:
            break
    return []


def _link(ir: StageIR, tensor: Tensor, is_dense: bool) -> _Link | None:
    makers = {work.output: work for work in ir.steps if isinstance(work, Step)}
    if step := makers.get(tensor):
        is_scatter = isinstance(step.anchor, Scatter)
        source = reshaped_source(step.operands[0] if is_scatter else step, is_dense)
        return None if source is None else _Link(tensor, source, [] if is_scatter else [step])
    copies: dict[Tensor, list[Step]] = {}
    for piece in _pieces(ir, tensor):
        _, axis, start = ir.pieces[piece]
        load = plain_load(makers[piece]) if piece in makers else None
        if load is not None and load.tensor.rank == tensor.rank:
            fits = replaced(load.tensor.shape, axis) == replaced(tensor.shape, axis)
            place = replaced(piece.position, axis, piece.position[axis] + start)
            if fits and load.tensor[place] is load:
                copies.setdefault(load.tensor, []).append(makers[piece])
    return next((_Link(tensor, *found) for found in copies.items()), None)


def _linked(ir: StageIR, chain: Sequence[_Link]) -> StageIR | None:
    """The body without the chain's copies, or None if it needs old and new elements at once."""
    dropped = {step.output for link in chain for step in link.copies}
    steps = [x for x in ir.steps if not (isinstance(x, Step) and x.output in dropped)]
    ir, older = replace(ir, steps=steps), set()
    for link in chain:
        older |= _with_pieces(ir, link.source)
        # A link that keeps its whole source at most appends to it.
        if all(step.output.size != link.source.size for step in link.copies):
            if (delayed := _delayed(ir, link.tensor, older.__contains__)) is None:
                return None
            ir = delayed
    return ir


def _delayed(ir: StageIR, tensor: Tensor, is_old: _IsOld) -> StageIR | None:
    """The body in which the tensor's changes are written after the last read of old elements."""
    last_read = max(_times(ir, is_old), default=-1)
    slots: list[list[_Work]] = [[work] for work in ir.steps]
    pieces, writes = dict(ir.pieces), []
    for time, work in enumerate(ir.steps):
        if isinstance(work, Step) and work.output is tensor:
            # While it waits, other states may be overwritten too.
            stores, scatter = _scatter_in_place(work, is_old if time == last_read else _is_any)
            slots[time] = [*stores]
            writes.append(scatter)
    end = last_read
    for piece in _pieces(ir, tensor):
        if (times := _writing_times(ir, piece)) and min(times) <= last_read:
            twin = Tensor(piece.shape, piece.dtype, Form())
            pieces[twin], end = pieces.pop(piece), max(end, *times)
            writes.append(Step(twin, Load(piece, piece.position)))
    if writes and min(_times(ir, {tensor}.__contains__), default=end + 1) <= end:
        return None
    slots.insert(end + 1, [*writes])
    return replace(ir, steps=[work for slot in slots for work in slot], pieces=pieces)


def _is_any(tensor: Tensor) -> bool:
    return True


def _scatter_in_place(step: Step, is_old: _IsOld) -> tuple[list[Step], Step]:
    """The steps that store those of its operands which it would overwrite, and the scatter."""
    assert isinstance(step.anchor, Scatter)
    operands, stores = list(step.operands), []
    for number, operand in enumerate(operands[1:], 1):
        if any(is_old(load.tensor) for load in operand.loads):
            tensor = Tensor(operand.output.shape, operand.output.dtype, Form())
            stores.append(replace(operand, output=tensor))
            operands[number] = operand.rearranged(tensor.shape, tensor.__getitem__)
    in_place = replace(step.anchor, in_place=True)
    return stores, replace(step, anchor=in_place, operands=tuple(operands))


def _can_overwrite(ir: StageIR, result: Tensor, is_state: _IsOld) -> bool:
    """Whether the state is read for the last time before, or as, each element is replaced."""
    last_read = max(_times(ir, is_state), default=-1)
    first_write = min(_writing_times(ir, result), default=len(ir.steps))
    if last_read != first_write:
        return last_read < first_write
    step, own = ir.steps[last_read], (result.position, result.shape)
    if isinstance(step, Problem) or step.output is not result or step.anchor or step.reductions:
        return False
    return all((x.sizes, x.tensor.shape) == own for x in step.loads if is_state(x.tensor))


def _steps(work: _Work) -> Sequence[Step]:
    return work.steps if isinstance(work, Problem) else [work]


def _pieces(ir: StageIR, whole: Tensor) -> list[Tensor]:
    return [piece for piece, place in ir.pieces.items() if place.whole is whole]


def _with_pieces(ir: StageIR, whole: Tensor) -> set[Tensor]:
    return {whole}.union(*(_with_pieces(ir, piece) for piece in _pieces(ir, whole)))


def _times(ir: StageIR, is_wanted: _IsOld) -> list[int]:
    """The places in the body of the works that read such a tensor."""
    return [
        time
        for time, work in enumerate(ir.steps)
        if any(is_wanted(load.tensor) for step in _steps(work) for load in step.all_loads)
    ]


def _writing_times(ir: StageIR, tensor: Tensor) -> list[int]:
    own = _with_pieces(ir, tensor)
    results = (x for x in ir.each_step() if x.output in own and isinstance(x.anchor, RegionResult))
    own |= {load.tensor for step in results for load in step.all_loads}  # Their regions write them.
    return [n for n, work in enumerate(ir.steps) if any(x.output in own for x in _steps(work))]
