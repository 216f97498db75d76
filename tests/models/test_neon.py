"""The estimates for Arm, for the widest tile of each main micro-kernel."""

import shutil

import pytest

from models.benchmark import neon

pytestmark = pytest.mark.skipif(not shutil.which(neon.MCA), reason="it needs Debian's llvm-19")
WIDEST = {title.replace("`", ""): tiles[-1] for title, tiles in neon.kernels()}


@pytest.mark.parametrize(
    ("name", "core"), [("fma", "N1"), ("smull", "N1"), ("sdot", "N1"), ("usmmla", "V2")]
)
def test_a_tile_comes_near_the_peak(name, core):
    assert 0.9 <= neon.share_of_peak(WIDEST[name], core) <= 1


@pytest.mark.parametrize(
    ("matrix", "dot"),
    [
        ("usmmla", "usdot"),
        ("smmla, 4-bit weights in blocks of 32", "sdot, 4-bit weights in blocks of 32"),
    ],
)
def test_a_matrix_instruction_does_not_slow_down_a_single_row(matrix, dot):
    with_matrix, with_dot = (neon.products_per_cycle(WIDEST[x], 1, "V2") for x in (matrix, dot))
    assert round(with_matrix) >= round(with_dot)
