import numpy as np

from tests.harness import node_case, open_session, seeded


def test_determinants_follow_numpy(provider):
    session = open_session(provider, node_case("Det", seeded(1, 2, 2)).model)
    swap, singular, unknown = [[0, 2], [3, 0]], [[0, 1], [0, 2]], [[0, 1], [np.nan, 2]]
    (found,) = session.run(None, {"x0": np.float32([swap, singular, unknown])})
    np.testing.assert_array_equal(found, [-6, 0, np.nan])
    for shape in [(2, 1, 1), (5, 3, 3), (2, 17, 17), (1, 40, 40), (2, 0, 0), (0, 2, 2)]:
        x = seeded(*shape)
        np.testing.assert_allclose(session.run(None, {"x0": x})[0], np.linalg.det(x), 1e-4)
