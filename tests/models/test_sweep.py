from types import SimpleNamespace

import numpy as np
import pytest

from models.benchmark.runtimes import Contender
from models.benchmark.sweep.race import all_cases, require_agreement, time_case
from tests.harness import SIMD


def test_each_case_has_a_row_of_its_own():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names) >= 400


def test_a_case_is_timed_in_both_runtimes():
    track = SimpleNamespace(ours=Contender("Mortise", "mortise", 1, SIMD, {}), turns=1)
    ours, theirs = time_case(all_cases()[0], track)
    assert min(ours, theirs) > 0


@pytest.mark.parametrize(
    "wrong", [np.float32([1, 2.001]), np.float64([1, 2]), np.float32([[1, 2]])], ids=repr
)
def test_a_result_that_differs_is_refused(wrong):
    require_agreement([np.float32([1, 2.00001])], [np.float32([1, 2])])
    with pytest.raises(AssertionError):
        require_agreement([wrong], [np.float32([1, 2])])
