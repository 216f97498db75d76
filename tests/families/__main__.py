import argparse
import contextlib
import io
import tempfile
from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.families.decoding import error_of
from tests.families.exporting import FAMILIES, export
from tests.harness import SIMD

parser = argparse.ArgumentParser(prog="python -m tests.families")
parser.add_argument("families", nargs="*", default=FAMILIES, help=", ".join(FAMILIES))
parser.add_argument("--provider", default=SIMD)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    for family in arguments.families:
        for precision in ("fp32", "int4"):
            with contextlib.redirect_stdout(io.StringIO()):
                exported = export(family, precision, Path(folder))
            try:
                result = f"relative error {error_of(exported, arguments.provider):.0e}"
            except Fail as error:  # Our session has run by then.
                result = f"runs, but onnxruntime fails: {str(error).strip()[-40:]}"
            print(f"{family:16}{precision}  {result}", flush=True)
