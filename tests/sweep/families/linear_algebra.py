"""Matrix products, Einstein sums and the determinant."""

from tests.sweep import VALUES, known, lacks, recipe
from tests.sweep.families.reducing import OVERFLOW, has_huge_values


@recipe("MatMul")
def matmul(draw):
    batch, (rows, depth, columns) = draw.shape(0, 2), draw.shape(3, 3)
    for name, matrix in {"A": (rows, depth), "B": (depth, columns)}.items():
        shape = (depth,) if draw.chance(0.2) else (*draw.broadcastable(batch), *matrix)
        draw.input(name, shape, edges=True)


@recipe("Gemm")
def gemm(draw):
    rows, depth, columns = draw.shape(3, 3)
    for name, matrix in {"A": (rows, depth), "B": (depth, columns)}.items():
        shape = matrix[::-1] if draw.attribute(f"trans{name}", [0, 1]) else matrix
        batch = draw.shape(0, 2) if name == "A" and draw.opset >= 29 else ()
        draw.input(name, (*batch, *shape), edges=True)
    draw.input("C", draw.broadcastable((rows, columns)), edges=True)
    for name in ("alpha", "beta"):
        draw.attribute(name, [-2.0, 0.0, 0.5, 1.0, 1.0])


@recipe("GroupedMatMul")
def grouped_matmul(draw):
    rows, depth, columns, choices = draw.shape(4, 4)
    groups, is_transposed = draw.length(empty=False), draw.attribute("transB", [0, 1])
    draw.input("input", (rows, depth))
    draw.input("weights", (groups, columns, depth) if is_transposed else (groups, depth, columns))
    draw.input("group_indices", (rows, choices), low=0, high=groups - 1)
    draw.input("bias", (groups, columns))


@recipe("Einsum")
def einsum(draw):
    lengths = {letter: min(draw.length(), 5) for letter in "abcAZ"}
    batch, terms = draw.shape(0, 2) if draw.chance(0.4) else None, []
    for _ in range(draw.pick([1, 2, 2, 2, 3])):
        term = draw.random.sample(list(lengths), draw.between(0, 3))
        term += term[: draw.chance(0.15)]
        shape = [1 if term.count(x) == 1 and draw.chance(0.05) else lengths[x] for x in term]
        if batch is not None and draw.chance(0.8):
            at = draw.pick([0, draw.between(0, len(term))])
            term.insert(at, "...")
            shape[at:at] = draw.broadcastable(batch) if draw.chance(0.3) else batch
        terms.append(term)
        draw.input("Inputs", shape)
    equation = draw.pick([",", ", "]).join(map("".join, terms))
    if draw.chance(0.7):
        labels = sorted({label for term in terms for label in term})
        kept = [x for x in labels if draw.chance(0.95 if x == "..." else 0.5)]
        equation += "->" + "".join(draw.random.sample(kept, len(kept)))
    draw.attribute("equation", [equation])


@recipe("Det")
def determinant(draw):
    order = min(draw.length(), 5)
    draw.input("X", (*draw.shape(0, 2), order, order))


known(OVERFLOW, ["MatMul", "Gemm"], VALUES, has_huge_values, "the order of the terms decides it")
lacks(["Einsum"], "output subscript does not contain an ellipsis")
lacks(["Einsum"], "The only subscript labels allowed")  # Capitals, in an equation without "->".
