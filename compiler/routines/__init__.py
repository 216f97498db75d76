"""The kernels of the loop IR's procedures, written once for all providers."""

from collections.abc import Callable
from typing import Any

from mortise.compiler.ir.procedures import Scan, Scatter, Sort
from mortise.compiler.routines.machine import Machine, Routine
from mortise.compiler.routines.scan import plan_scan
from mortise.compiler.routines.scatter import plan_scatter
from mortise.compiler.routines.sort import plan_sort
from mortise.compiler.routines.team import Team
from mortise.compiler.schedule.steps import Step

__all__ = ["Machine", "Routine", "Team", "plan_procedure"]

_PLANNERS: dict[type, Callable[[Machine, Step, Any], None]] = {
    Scan: plan_scan,
    Scatter: plan_scatter,
    Sort: plan_sort,
}


def plan_procedure(machine: Machine, step: Step) -> None:
    """Launch all that a step needs whose anchor is a `Procedure`."""
    _PLANNERS[type(step.anchor)](machine, step, step.anchor)
