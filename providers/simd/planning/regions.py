"""Plans loops and branches: their bodies' launches, with jumps around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mortise.compiler.dtypes import DType
from mortise.compiler.ir.control_flow import Body, Branches, Loop, RegionResult
from mortise.compiler.ir.scalar import Const, Load
from mortise.compiler.ir.tensor import Form, Tensor
from mortise.compiler.schedule.layout import Binding, Layout, View
from mortise.compiler.schedule.states import update_in_place
from mortise.compiler.schedule.steps import StageIR, Step, has_work
from mortise.compiler.sizes.indexing import Shape, dense_strides
from mortise.providers.simd.kernels.jumps import Jump, NextIteration
from mortise.providers.simd.planning.plan import SimdLaunch, SimdPlan


@dataclass(frozen=True)
class RegionPlanner:
    plan: SimdPlan
    ir: StageIR
    run_passes: Callable[[Body], StageIR]
    plan_steps: Callable[[SimdPlan, StageIR], None]

    def plan_branches(self, step: Step, form: Branches) -> None:
        condition, *captures = step.operands
        inputs = list(map(self._view, captures))
        results = self._results(step, [(x.shape, x.dtype) for x in form.bodies[0].outputs])
        sides = []
        for ir in map(self.run_passes, form.bodies):
            layout = Layout.of_body(ir, inputs, dict(zip(ir.outputs, results, strict=True)))
            sides.append(self._planned(ir, layout).launches)
        first, second = sides
        self.plan.launch(lambda bind: Jump(len(first) + 1, bind(condition.body)), step.origins)
        self.plan.launches += first
        self.plan.launch(lambda bind: Jump(len(second)), step.origins)
        self.plan.launches += second

    def plan_loop(self, step: Step, form: Loop) -> None:
        plan, (limit, *operands) = self.plan, step.operands
        firsts, captures = operands[: len(form.capacities)], operands[len(form.capacities) :]
        kinds = [(x, first.output.dtype) for x, first in zip(form.capacities, firsts, strict=True)]
        states = self._results(step, kinds)
        for first, view in zip(firsts, states, strict=True):
            _store(plan, first, view)
        inputs = [*states, *map(self._view, captures)]

        ir = self.run_passes(form.bodies[0])
        is_dense = [
            view.strides == dense_strides(first.output.shape) == dense_strides(last.shape)
            for view, first, last in zip(states, firsts, ir.outputs, strict=False)
        ]
        ir, homes = update_in_place(ir, is_dense)
        placed = {x: _reshaped(states[n], x, ir.outputs[n]) for x, n in homes.items()}
        *nexts, flag = ir.outputs
        goes_on = flag[()]
        if isinstance(goes_on, Const):
            ir = replace(ir, steps=[x for x in ir.steps if getattr(x, "output", 0) is not flag])
        body = self._planned(ir, Layout.of_body(ir, inputs, placed))
        for tensor, view in zip(nexts, states, strict=True):
            if tensor not in homes:
                _store(body, Step(tensor, Load(tensor, tensor.position), step.origins), view)

        bind, length = Binding(plan.layout), len(body.launches)
        if not isinstance(goes_on, Const):
            goes_on = bind.read(body.layout.place(flag).buffer, flag.dtype, 0)
        most, count = bind(limit.body), bind.element(step.output, ())
        checks = len(bind.check_messages)
        grows = form.capacities != tuple(first.output.shape for first in firsts)
        end = NextIteration(length, form.iteration, most, goes_on, count, checks, form.room, grows)
        start = Jump(length, restarts=form.iteration)
        # What outlasts an iteration has to stay alive from the first one to the last.
        lasting = [*bind.buffers, *(view.buffer for view in inputs)]
        plan.launches.append(SimdLaunch(start, [], [], step.origins, keeps_alive=lasting))
        plan.launches += (replace(x, repeats=x.repeats * form.room) for x in body.launches)
        messages = [*bind.check_messages, form.name, form.name]
        plan.launches += [
            SimdLaunch(
                end,
                bind.buffers,
                messages,
                step.origins,
                keeps_alive=lasting,
                starts=bind.starts.values,
            )
        ]

    def _planned(self, ir: StageIR, layout: Layout) -> SimdPlan:
        body = SimdPlan(layout, self.plan.target, self.plan.slabs, self.plan.options)
        self.plan_steps(body, ir)
        return body

    def _view(self, operand: Step) -> View:
        """Of the operand's elements, which are stored first if need be."""
        load, own = operand.body, operand.output
        if isinstance(load, Load) and (load.sizes, load.tensor.shape) == (own.position, own.shape):
            return self.plan.layout.place(load.tensor)
        view = self.plan.layout.place(Tensor(own.shape, own.dtype, Form()))
        _store(self.plan, operand, view)
        return view

    def _results(self, step: Step, kinds: Sequence[tuple[Shape, DType]]) -> list[View]:
        """Where each result lies, whether or not anything reads it."""
        tensors = [Tensor(shape, dtype, Form()) for shape, dtype in kinds]
        for other in self.ir.each_step():
            if isinstance(other.anchor, RegionResult) and other.operands[0].body is Load(
                step.output
            ):
                tensors[other.anchor.number] = other.output
        return [self.plan.layout.place(tensor) for tensor in tensors]


def _store(plan: SimdPlan, step: Step, view: View) -> None:
    if 0 not in step.output.shape:
        tensor = Tensor(step.output.shape, step.output.dtype, Form())
        plan.layout.lay(tensor, view)
        with plan.only_if(has_work(step)):
            plan.compute(replace(step, output=tensor))


def _reshaped(state: View, tensor: Tensor, last: Tensor) -> View:
    """The state's memory for a tensor on the way to its next value, which is `last`."""
    return (
        state if tensor.shape == last.shape else replace(state, strides=dense_strides(tensor.shape))
    )
