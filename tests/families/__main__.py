import argparse
import contextlib
import io
import tempfile
from pathlib import Path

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
            error = error_of(exported, arguments.provider)
            print(f"{family:16}{precision}  relative error {error:.0e}", flush=True)
