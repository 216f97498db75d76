import pytest

from mortise.adapters.conformance.report import with_results
from tests.conformance.known import parse, render


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("", "## Results\n\nnew\n"),
        ("# Title\n", "# Title\n\n## Results\n\nnew\n"),
        ("## Results\nold\n", "## Results\n\nnew\n"),
        ("A\n\n## Results\n\nold\n\n## Next\n\nB\n", "A\n\n## Results\n\nnew\n\n## Next\n\nB\n"),
    ],
)
def test_the_results_replace_only_their_own_section(page, expected):
    assert with_results(page, "new") == expected


def test_known_failures_are_listed_once_for_the_setups_that_share_them():
    reasons = {
        ("simd", "test_shared"): 'no "kernel" \\ here',
        ("opencl", "test_shared"): 'no "kernel" \\ here',
        ("opencl", "test_single"): "wrong",
    }
    assert parse(render(reasons)) == reasons
    assert render(reasons).count("shared") == 1
