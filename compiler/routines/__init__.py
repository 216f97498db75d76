"""The kernels of the loop IR's procedures, written once for all providers."""

from collections.abc import Callable
from typing import Any

from mortise.compiler.ir.fourier import Fourier
from mortise.compiler.ir.linear_attention import LinearAttention
from mortise.compiler.ir.procedures import (
    Determinant,
    PairwiseCoupling,
    PrefixScan,
    Scatter,
    Sort,
    Suppression,
    TreeEnsemble,
    TruePositions,
)
from mortise.compiler.ir.recurrence import QuantisedRecurrence, Recurrence
from mortise.compiler.routines.compaction import plan_true_positions
from mortise.compiler.routines.coupling import plan_coupling
from mortise.compiler.routines.determinant import plan_determinant
from mortise.compiler.routines.fourier import plan_fourier
from mortise.compiler.routines.linear_attention import plan_linear_attention
from mortise.compiler.routines.planner import Routine, RoutinePlanner
from mortise.compiler.routines.quantised_recurrence import plan_quantised_recurrence
from mortise.compiler.routines.recurrence import plan_recurrence
from mortise.compiler.routines.scan import plan_scan
from mortise.compiler.routines.scatter import plan_scatter
from mortise.compiler.routines.sort import plan_sort
from mortise.compiler.routines.suppression import plan_suppression
from mortise.compiler.routines.trees import plan_trees
from mortise.compiler.routines.work_group import WorkGroup
from mortise.compiler.schedule.steps import Step

__all__ = ["Routine", "RoutinePlanner", "WorkGroup", "plan_procedure"]

_PLANNERS: dict[type, Callable[[RoutinePlanner, Step, Any], None]] = {
    Determinant: plan_determinant,
    Fourier: plan_fourier,
    LinearAttention: plan_linear_attention,
    PairwiseCoupling: plan_coupling,
    QuantisedRecurrence: plan_quantised_recurrence,
    Recurrence: plan_recurrence,
    PrefixScan: plan_scan,
    Scatter: plan_scatter,
    Sort: plan_sort,
    TruePositions: plan_true_positions,
    Suppression: plan_suppression,
    TreeEnsemble: plan_trees,
}


def plan_procedure(planner: RoutinePlanner, step: Step) -> None:
    """Launch all that a step needs whose anchor is a `Procedure`."""
    _PLANNERS[type(step.anchor)](planner, step, step.anchor)
