import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import mortise
from tests.harness import check, node_case, run, together
from tests.ops.test_quantisation import codes

GGUF_SIZES = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}


def test_random_blocks_decode_as_in_the_reference(provider):
    cases = []
    for name, (elements, nbytes) in GGUF_SIZES.items():
        x = codes(6, nbytes, dtype=np.uint8)
        if "fp4" in name:
            x[:, 0] = [2, 3, 127, 128, 254, 255]
        settings = {"format": f"gguf:{name}", "shape": [3, 2 * elements], "output_dtype": 1}
        cases.append(node_case("DequantizePacked", x.ravel(), opset=29, **settings))
    case = together(*cases)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(case.model).run(None, case.feeds)
    check(provider, case, *expected, rtol=1e-6, atol=0)


def test_groups_are_packed_across_words_and_come_back(provider):
    cases, expected = [], []
    for radix, size, dtype in [(8, 1, np.uint8), (3, 5, np.uint32), (255, 7, np.uint8)]:
        x = codes(23, 2, dtype=np.uint8) % radix
        width, groups = (radix**size - 1).bit_length(), -(-len(x) // size)
        nbytes = -(-groups * width // (8 * dtype().itemsize)) * dtype().itemsize
        streams = [
            sum(int(code) * radix ** (n % size) << n // size * width for n, code in enumerate(line))
            for line in x.T
        ]
        words = np.stack([np.frombuffer(n.to_bytes(nbytes, "little"), dtype) for n in streams], 1)
        settings = {"radix": radix, "group_size": size, "axis": 0, "opset": 29}
        cases.append(node_case("Pack", x, output_type=2 if dtype is np.uint8 else 12, **settings))
        cases.append(node_case("Unpack", words, np.int64(len(x)), **settings))
        expected += [words, x]
    check(provider, together(*cases), *expected)


def test_a_count_that_does_not_fit_the_words_is_named(provider):
    case = node_case("Unpack", np.zeros(2, np.uint8), np.int64(9), bits=3, opset=29)
    with pytest.raises(mortise.InvalidArgument, match=r"packed input has the shape \[2\], not \[4"):
        run(provider, case)
