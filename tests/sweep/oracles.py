"""What our results are compared with: onnxruntime's, or `onnx.reference`'s for newer opsets."""

import ctypes
import faulthandler
import os
import re
import signal
import warnings
from functools import cache
from multiprocessing import Pipe
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.harness import node_case, oracle
from tests.sweep import schemas
from tests.sweep.registry import declarations

_SECONDS = 2
_MISSING_FEATURE = r"NOT_IMPLEMENTED|is not a registered function/op"


class Opinion(NamedTuple):
    """Results, a refusal, or neither."""

    results: list | None = None
    refuses: bool = False
    message: str = ""


def _to_ort_value(x):
    """Through bytes, because onnxruntime takes no array of the narrow types."""
    proto = numpy_helper.from_array(x)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(x.shape), proto.data_type)
    if proto.raw_data:
        ctypes.memmove(value.data_ptr(), proto.raw_data, len(proto.raw_data))
    return value


def _to_array(value):
    size = value.tensor_size_in_bytes()
    raw = ctypes.string_at(value.data_ptr(), size) if size else b""
    proto = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return numpy_helper.to_array(proto)


def _of_onnxruntime(case):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    feeds = {name: _to_ort_value(x) for name, x in case.feeds.items()}
    model = case.model().SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        values = session.run_with_ort_values(None, feeds)
    except Exception as error:
        patterns = _MISSING_FEATURE, *declarations().missing_features.get(case.operator, ())
        is_missing = any(re.search(pattern, str(error)) for pattern in patterns)
        return Opinion(None, not is_missing, str(error).strip())
    if not all(value.has_value() for value in values):
        return Opinion(message="onnxruntime leaves an output unset")
    return Opinion(list(map(_to_array, values)))


def _of_reference(case):
    """It checks too little for its view of a spoiled case, or its errors, to mean anything."""
    if case.spoiled:
        return Opinion(message="onnxruntime lacks the opset")
    try:
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(case.model()).run(None, case.feeds)
    except Exception as error:
        return Opinion(message=f"onnx.reference: {error}")
    return Opinion(list(map(np.asarray, results)))


@cache
def warm_up():
    """Does onnxruntime's slow first steps once, ahead of the forks."""
    onnxruntime.set_default_logger_severity(4)
    oracle(node_case("Abs", np.float32(1)))


class _Child:
    """On bad input onnxruntime may hang, crash, or damage the heap, so it has its own process."""

    def __init__(self):
        warm_up()
        self._pipe, theirs = Pipe()
        self._id = os.fork()  # `multiprocessing` lets no daemon have children.
        if not self._id:
            try:
                self._pipe.close()
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    @staticmethod
    def _serve(pipe):
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        while True:
            case = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            signal.alarm(_SECONDS * 20)
            answer = _of_onnxruntime(case)
            signal.alarm(0)
            pipe.send(answer)

    def ask(self, case):
        """None if the process has ended."""
        try:
            self._pipe.send(case)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return None

    def close(self):
        os.kill(self._id, signal.SIGKILL)
        os.waitpid(self._id, 0)
        self._pipe.close()


_children = {}
"""By the process that started each."""


def opinion(case):
    is_known = case.operator in schemas.of_onnxruntime()
    if not is_known or case.opset > schemas.newest_opset_of_onnxruntime():
        return _of_reference(case)
    child = _children.pop(os.getpid(), None) or _Child()
    answer = child.ask(case)
    is_suspect = case.spoiled or not all(x.size for x in case.arrays)
    if answer is None or (is_suspect and answer.results is not None):
        child.close()
    else:
        _children[os.getpid()] = child
    return answer or Opinion(message="onnxruntime crashes or hangs")
