import numpy as np
import pytest

import mortise
from tests.harness import check, node_case, run, seeded
from tests.ops.checking import refused


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("...ij,j...->i...", [(2, 1, 3, 4), (4, 1, 5)]),
        ("iij,jk,k", [(3, 3, 4), (4, 5), (5,)]),
        ("aB,ca", [(2, 3), (4, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_follows_numpy(provider, equation, shapes):
    operands = [seeded(*shape) for shape in shapes]
    case = node_case("Einsum", *operands, equation=equation)
    check(provider, case, np.einsum(equation, *operands))


@pytest.mark.parametrize(
    ("equation", "message"),
    [("ijk->i", "rank 2"), ("ij->k", "output letter"), ("ii", "diagonal"), ("i$", "valid term")],
)
def test_a_wrong_equation_is_explained(provider, equation, message):
    with pytest.raises(mortise.MortiseError, match=message):
        run(provider, node_case("Einsum", seeded(2, 3), equation=equation))


def test_ellipses_of_different_ranks_are_refused():
    case = node_case("Einsum", seeded(2, 3, 4), seeded(3, 4), equation="...i,...i")
    refused(case, "equally many axes")
