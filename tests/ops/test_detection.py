import numpy as np
import pytest

import mortise
from tests.harness import Case, check, node_case, open_session, oracle, run, seeded


def proposals(images, classes, count, limit, overlap=0.3, floor=-0.5):
    # Rounded scores tie often, and the lower number has to win.
    scores = np.round(seeded(images, classes, count) * 2) / 2
    return seeded(images, count, 4), scores, [limit], *np.float32([[overlap], [floor]])


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_at_every_size(provider, centred):
    model = node_case("NonMaxSuppression", *proposals(1, 1, 1, 1), center_point_box=centred).model
    session = open_session(provider, model)
    for sizes in [(2, 3, 37, 5), (1, 1, 1, 9), (1, 2, 300, 2**63 - 1), (1, 2, 16, 3, 0.5, 9.0)]:
        feeds = node_case("NonMaxSuppression", *proposals(*sizes)).feeds
        np.testing.assert_array_equal(session.run(None, feeds)[0], oracle(Case(model, feeds))[0])


def test_without_a_limit_nothing_is_chosen(provider):
    case = node_case("NonMaxSuppression", *proposals(1, 2, 5, 3)[:2])
    check(provider, case, np.zeros((0, 3), np.int64))


def test_an_impossible_overlap_is_an_error(provider):
    with pytest.raises(mortise.InvalidArgument, match="iou_threshold has to be between 0 and 1"):
        run(provider, node_case("NonMaxSuppression", *proposals(1, 2, 5, 3, overlap=1.5)))
