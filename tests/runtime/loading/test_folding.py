import numpy as np
from numpy.testing import assert_array_equal

from tests.harness import SIMD, open_session, seeded, text_model


def folded(session):
    return [node.name for node in session.get_placement().folded]


def test_a_chain_of_constants_is_computed_while_loading():
    w, x = seeded(3, 2), seeded(2, 3)
    model = text_model(
        "(float[2, 3] x) => (y, k) { t = Transpose(w) k = Neg(t) y = Add(x, k) }", w=w
    )
    session = open_session(SIMD, model)
    assert folded(session) == ["t", "k"]
    assert session.get_placement().node_counts() == {SIMD: 1}
    for _ in range(2):
        y, k = session.run(None, {"x": x})
        assert_array_equal(y, x - w.T)
        assert_array_equal(k, -w.T)
        k[...] = 0


def test_a_result_much_larger_than_its_inputs_is_left_to_the_kernels():
    nodes = "few = Expand(k, small) many = Expand(k, large) y = Sum(x, few, many)"
    constants = {"k": np.float32(1), "small": [1000], "large": [1000, 1000]}
    session = open_session(SIMD, text_model(f"(float x) => (y) {{ {nodes} }}", **constants))
    assert folded(session) == ["few"]
    assert_array_equal(session.run(None, {"x": 1})[0], np.full((1000, 1000), 3))


def test_random_numbers_are_drawn_in_every_run():
    session = open_session(SIMD, text_model("() => (y) { y = RandomUniform<shape = [9]>() }"))
    assert not folded(session)
    assert not np.array_equal(session.run(None, {}), session.run(None, {}))


def test_onnxruntime_as_first_choice_gets_the_graph_as_it_is():
    model = text_model("(float x) => (y) { k = Neg(w) y = Add(x, k) }", w=np.float32(1))
    placement = open_session("CPUExecutionProvider", model).get_placement()
    assert placement.node_counts() == {"CPUExecutionProvider": 2}


def test_constants_whose_size_only_a_kernel_finds_are_left_to_the_run():
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.9], [5, 5, 6, 6]]])
    given = {"scores": np.float32([[[0.5, 0.9, 0.7]]]), "most": np.int64([3])}
    graph = "() => (y) { y = NonMaxSuppression(boxes, scores, most, overlap) }"
    model = text_model(graph, boxes=boxes, overlap=np.float32([0.5]), **given)
    assert_array_equal(open_session(SIMD, model).run(None, {})[0], [[0, 0, 1], [0, 0, 2]])
