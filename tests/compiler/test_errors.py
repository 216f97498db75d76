import copy
import pickle
import subprocess
import sys
import traceback

import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

import mortise
from mortise.compiler.errors import TooLarge, catchable_as

CAUGHT_BY = {
    mortise.InvalidArgument: (native.InvalidArgument, ValueError),
    TooLarge: (native.InvalidArgument, mortise.InvalidArgument),
    mortise.NotShareable: (native.InvalidArgument, mortise.InvalidArgument),
    mortise.NoSuchFile: (native.NoSuchFile, FileNotFoundError),
    mortise.InvalidProtobuf: (native.InvalidProtobuf,),
    mortise.InvalidGraph: (native.InvalidGraph,),
    mortise.Unsupported: (native.NotImplemented, NotImplementedError),
    mortise.Fail: (native.Fail, RuntimeError),
    mortise.DeviceFault: (native.EPFail, native.Fail, mortise.Fail),
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("kind", CAUGHT_BY)
@pytest.mark.parametrize("passed_on", [lambda error: error, copy.copy, copy.deepcopy, pickled])
def test_each_documented_class_catches_an_error_and_its_copies(kind, passed_on):
    error = kind("why")
    error.add_note("where")
    error = passed_on(error)
    assert (error.args, error.__notes__) == (("why",), ["where"])
    for base in (kind, mortise.MortiseError, *CAUGHT_BY[kind]):
        with pytest.raises(base):
            raise error
    assert isinstance(error, native.Fail) == (native.Fail in CAUGHT_BY[kind])


def test_raising_changes_no_class():
    mortise.Fail("why")
    assert mortise.Fail.__bases__ == (mortise.MortiseError, RuntimeError)


def test_the_type_of_an_error_stands_for_the_public_class():
    error = mortise.Fail("why")
    assert {mortise.Fail: 500, mortise.InvalidArgument: 400}[type(error)] == 500
    assert type(error) not in (mortise.DeviceFault, native.Fail)
    assert pickled(type(error)) is mortise.Fail  # PyTorch's data loaders send the class.
    assert traceback.format_exception_only(error) == ["mortise.compiler.errors.Fail: why\n"]


def test_an_error_can_have_a_further_base():
    error = catchable_as(type(mortise.InvalidGraph("")), native.Fail)("why")
    assert all(
        isinstance(error, x) for x in (mortise.InvalidGraph, native.InvalidGraph, native.Fail)
    )
    assert not isinstance(mortise.InvalidGraph(""), native.Fail)


def test_onnxruntime_is_not_imported_but_may_be_imported_later():
    program = """if True:
        import sys, mortise
        assert type(mortise.Fail("early")) is mortise.Fail
        assert "onnxruntime" not in sys.modules
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        assert isinstance(mortise.Fail("late"), Fail)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
