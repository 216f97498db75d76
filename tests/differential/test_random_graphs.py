"""The quick mode. Every setup is held to the same values, and so to every other."""

import subprocess
import sys

import pytest

from tests.differential.comparison import random_graph
from tests.harness import SIMD
from tests.harness.setups import SETUPS


@pytest.mark.parametrize("name", SETUPS)
def test_random_graphs_give_numpys_values(name):
    count = (24 if name == "simd" else 6) if SETUPS[name].provider == SIMD else 2
    options = ["--count", str(count), "--setups", name]
    done = subprocess.run(
        [sys.executable, "-m", "tests.differential", *options], capture_output=True, text=True
    )
    assert done.stdout == f"{count} tried: {count} right\n", done.stdout + done.stderr


def test_a_seed_always_gives_the_same_graph():
    first, second = (graph.model(outputs) for graph, outputs in map(random_graph, (7, 7)))
    assert first == second
