"""The cases of ONNX's suite that are known to fail, and the setups that the suite runs in.

`python -m tests.conformance.known` runs the suite and writes the list anew.
"""

import json
import textwrap
import tomllib
from collections import defaultdict
from pathlib import Path

from mortise.adapters.conformance.cases import Setup, load_cases
from mortise.adapters.conformance.workers import run_cases
from mortise.cli.shared.options import short_name
from mortise.providers.host import usable_cores
from tests.harness import OUR_PROVIDERS, SIMD

FILE = Path(__file__).with_name("known_failures.toml")
HEADER = """\
# Written by `python -m tests.conformance.known`. Each section names setups, and holds
# reason = cases. A case that is listed has to fail, and any other has to pass.
"""

SETUPS = {
    **{short_name(name).lower(): Setup([(name, {})], fallback=False) for name in OUR_PROVIDERS},
    "fallbacks": Setup([(SIMD, {})], fallback=True),
}


def parse(text):
    """The reasons, by (setup, case)."""
    return {
        (setup, f"test_{name}"): reason
        for setups, section in tomllib.loads(text).items()
        for reason, names in section.items()
        for name in names.split()
        for setup in setups.split()
    }


def render(reasons):
    sharers = defaultdict(list)
    for (setup, name), reason in reasons.items():
        sharers[reason, name].append(setup)
    sections = defaultdict(lambda: defaultdict(list))
    for (reason, name), setups in sorted(sharers.items()):
        sections[" ".join(setups)][reason].append(name.removeprefix("test_"))
    text = HEADER
    for setups, section in sorted(sections.items()):
        text += f'\n["{setups}"]\n'
        for reason, names in section.items():
            lines = textwrap.indent(
                textwrap.fill(" ".join(names), 94, break_long_words=False), "  "
            )
            text += f'{json.dumps(reason, ensure_ascii=False)} = """\n{lines}"""\n'
    return text


def record():
    cases = load_cases()
    reasons = {}
    for name, setup in SETUPS.items():
        outcomes = list(run_cases(cases, setup, usable_cores()))
        reasons |= {(name, x.name): why for x, why in zip(cases, outcomes, strict=True) if why}
        print(f"{name}: {outcomes.count(None)} of {len(cases)} pass", flush=True)
    FILE.write_text(render(reasons), "utf-8")


if __name__ == "__main__":
    record()
