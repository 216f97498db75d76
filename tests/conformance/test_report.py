import pytest

from mortise.cli.shared.markdown import write_section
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
def test_the_results_replace_only_their_own_section(tmp_path, page, expected):
    path = tmp_path / "page.md"
    path.write_text(page)
    write_section(path, "Results", ["new"])
    assert path.read_text() == expected


def test_known_failures_are_listed_once_for_the_setups_that_share_them():
    reasons = {
        ("simd", "test_shared"): 'no "kernel" \\ here',
        ("opencl", "test_shared"): 'no "kernel" \\ here',
        ("opencl", "test_single"): "wrong",
    }
    assert parse(render(reasons)) == reasons
    assert render(reasons).count("shared") == 1
