"""Builds a wheel with the plugin's library: `python -m tests.install.wheels SYSTEM FOLDER`.

The library uses no symbol of Python's, so MinGW can build the one for Windows.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def call(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def build(system, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        left_out = shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "*.so", "*.pyd")
        shutil.copytree(ROOT, work / "source", ignore=left_out)
        call(sys.executable, "-m", "build", "-qq", "--wheel", "--outdir", work, work / "source")
        (wheel,) = work.glob("*.whl")
        return Path(shutil.copy(for_windows(wheel) if system == "windows" else wheel, folder))


def for_windows(wheel):
    work = wheel.parent
    call(sys.executable, "-m", "wheel", "unpack", wheel, "--dest", work / "unpacked")
    (content,) = (work / "unpacked").iterdir()
    (library,) = content.rglob("_entry*.so")
    library.unlink()
    source = ROOT / "adapters" / "plugin" / "_entry.c"
    call(
        "x86_64-w64-mingw32-gcc",
        "-shared",
        "-O2",
        "-s",
        source,
        "-o",
        library.parent / "_entry.pyd",
    )
    call(sys.executable, "-m", "wheel", "pack", content, "--dest-dir", work)
    call(sys.executable, "-m", "wheel", "tags", "--platform-tag", "win_amd64", "--remove", wheel)
    (found,) = work.glob("*win_amd64.whl")
    return found


if __name__ == "__main__":
    print(build(*sys.argv[1:]))
