"""A binding that is run again skips its analysis, and still notices every change."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mortise
from mortise.runtime.pipeline import Pipeline
from tests.harness import SIMD, open_session, text_model

MODEL = text_model("""(float[4] past, int64[n] at, float[n] x) => (float[4] present, float[n] y) {
    present = ScatterElements(past, at, x)  y = Neg(x) }""")


class Decoder:
    def __init__(self):
        self.session = open_session(SIMD, MODEL)
        self.binding = self.session.io_binding()
        self.memory = np.zeros(4, "f")
        self.cache = mortise.Tensor.from_numpy(self.memory)
        self.binding.bind_ortvalue_input("past", self.cache)
        self.binding.bind_ortvalue_output("present", self.cache)
        self.binding.bind_output("y")
        for place in range(3):
            self.step([place], np.float32([place + 1]))

    def step(self, places, x):
        self.binding.bind_cpu_input("at", np.array(places))
        self.binding.bind_cpu_input("x", x)
        self.session.run_with_iobinding(self.binding)
        return [value.numpy() for value in self.binding.get_outputs()]


def test_new_inputs_of_any_length_need_no_analysis():
    decoder = Decoder()
    with mock.patch.object(Pipeline, "run_bound", side_effect=AssertionError):
        present, y = decoder.step([0, 3], np.float32([7, 8]))
    assert_array_equal(present, [7, 2, 3, 8])
    assert_array_equal(y, [-7, -8])


def test_an_input_that_now_overlaps_the_cache_is_read_before_that_is_written():
    decoder = Decoder()
    present, y = decoder.step([1, 2], decoder.memory[:2])
    assert_array_equal(present, [1, 1, 2, 0])
    assert_array_equal(y, [-1, -2])


def test_another_past_is_copied_to_the_present():
    decoder = Decoder()
    decoder.binding.bind_cpu_input("past", np.full(4, 5, "f"))
    assert_array_equal(decoder.step([0], np.float32([1]))[0], [1, 5, 5, 5])


@pytest.mark.parametrize(("change", "cause"), [("map", "is mapped"), ("free", "has been freed")])
def test_a_cache_that_is_no_longer_ready_is_refused(change, cause):
    decoder = Decoder()
    held = getattr(decoder.cache, change)()
    with pytest.raises(mortise.InvalidArgument, match=cause):
        decoder.step([0], np.float32([1]))
    del held


def test_a_wrong_input_is_refused():
    with pytest.raises(mortise.InvalidArgument, match="input 'x'"):
        Decoder().step([0], np.float64([1]))
