"""Compares single nodes with onnxruntime, over everything that their schemas allow.

    python -m tests.sweep Gather com.microsoft.Attention --count 200    # or a family's name
    python -m tests.sweep Gather --first 17 --count 1 --print           # one case, in full

The schema gives a case its opset, element types, optional inputs and outputs, and the attributes
that are flags or floats. Inputs are fed or constant, and their sizes static or symbolic. One case
in seven is then spoiled: it gets a wrong length, rank, axis or index. `judging` lists the verdicts.

A module under `families/` is found by itself. It gives each of its operators a recipe, which says
only what the schema cannot, and declares the differences that we keep:

    from tests.sweep import VALUES, known, lacks, recipe

    @recipe("Gather")                     # several names are fine, and so is `domain=`
    def gather(draw):
        shape = draw.shape(1, 3)          # a rank from 1 to 3; some lengths are 1, a few are 0
        axis = draw.attribute("axis", range(-len(shape), len(shape)))   # or its default
        draw.input("data", shape, edges=True)
        draw.input("indices", draw.shape(0, 2), low=-shape[axis], high=shape[axis] - 1)

    known(
        "Gather of a scalar",             # word for word in docs/differences.md
        ["Gather"],
        VALUES,                           # or WE_REFUSE, or THEY_REFUSE
        lambda case: case.inputs["data"].ndim == 0,
        "onnxruntime reads outside the tensor",
    )
    lacks(["Gather"], "only supports rank")   # this error of onnxruntime's is a missing feature

`drawing.Draw` has all that a recipe can ask for, and `cases.NodeCase` all that a predicate can see.
"""

from tests.sweep.registry import THEY_REFUSE, VALUES, WE_REFUSE, known, lacks, recipe

__all__ = ["THEY_REFUSE", "VALUES", "WE_REFUSE", "known", "lacks", "recipe"]
