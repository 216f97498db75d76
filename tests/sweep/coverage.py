"""Finds the parts of an operator's schemas that no case gets compared on."""

from collections import defaultdict

from mortise.ops import table
from tests.harness import SIMD
from tests.sweep import judging, schemas
from tests.sweep.drawing import draw_case
from tests.sweep.registry import qualified

_SEEDS = 400
_TRIES = 25
"""So many cases with a part may go unjudged before it counts as never compared."""

WITHOUT_ORACLE = {
    "com.microsoft.BiasSplitGelu": ["the operator"],
    "com.microsoft.GemmFastGelu": ["input bias", "the operator"],
    "com.microsoft.GroupNorm": [
        *(f"attribute {name}" for name in ("activation", "channels_last", "epsilon", "groups")),
        "the operator",
    ],
    "com.microsoft.GroupQueryAttention": ["input k_norm_weight", "input q_norm_weight"],
    "com.microsoft.QLinearReduceMean": [
        "attribute axes",
        "attribute keepdims",
        "input data_zero_point",
        "input reduced_zero_point",
        "the operator",
    ],
    "ai.onnx.preview.FlexAttention": ["attribute prob_mod", "attribute score_mod"],
}
"""onnxruntime has no CPU kernel for these. `tests/ops` compares those of com.microsoft with their
definitions, and ONNX's own suite has the subgraphs of FlexAttention."""


def claimed_operators():
    """Those with a lowering, and those that ONNX defines by a function body of tensors."""
    found = {qualified(*key) for key in table._table}
    for name, history in schemas.of_onnx().items():
        has_body = history[-1].has_function or history[-1].has_context_dependent_function
        if has_body and all(schemas.versions(name)[-1][0].dtypes.values()):
            found.add(name)
    return found


def _parts_of_schema(schema):
    parts = {f"attribute {name}" for name in schema.attributes}
    parts |= {f"input {x.name}" for x in schema.inputs if x.optional}
    return {*parts, *(f"output {x.name}" for x in schema.outputs if x.optional)}


def _parts_of_case(case):
    parts = {"the operator", *(f"attribute {name}" for name in case.attributes)}
    return {*parts, *(f"input {x}" for x in case.inputs), *(f"output {x}" for x in case.outputs)}


def uncompared(operator):
    """The parts that are never drawn, or that we claim though no case with them agrees."""
    wanted, verdicts = {"the operator"}, defaultdict(list)
    wanted.update(*(_parts_of_schema(schema) for schema, _ in schemas.versions(operator)))
    for seed in range(_SEEDS):
        case = draw_case(operator, seed)
        parts = {part for part in _parts_of_case(case) & wanted if len(verdicts[part]) < _TRIES}
        if parts and not case.spoiled and all(x.size for x in case.arrays):
            verdict, _ = judging.judge(SIMD, case)
            wanted -= _parts_of_case(case) if verdict == "agreed" else set()
            for part in parts:
                verdicts[part].append(verdict)
        if not wanted:
            break
    return sorted(part for part in wanted if set(verdicts[part]) != {"unclaimed"})
