import json
import math
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from models.agreement import Expectation, distance
from models.benchmark import synthetic
from models.benchmark.decoding import next_step
from models.benchmark.runtimes import Contender
from models.benchmark.speed import comparison
from models.benchmark.tables import Table
from models.benchmark.track import Subject, Track
from tests.harness import SIMD


def test_speed_is_judged_against_the_faster_peer_of_each_workload():
    peers = [Contender(name, "", 1) for name in ("onnxruntime", "OpenVINO")]
    races = {
        "first": {"Mortise": 1.0, "onnxruntime": 8.0, "OpenVINO": 9.0},
        "second": {"Mortise": 2.0, "onnxruntime": 4.0, "OpenVINO": 1.0},
        "failed": {"onnxruntime": 1.0},
    }
    table = Table("", "", [{"workload": name, **comparison(x, peers)} for name, x in races.items()])
    table.summarise("vs faster peer")
    assert table.findings == [
        "Speed vs faster peer: geometric mean 2.00 over 2 of 3, lowest 0.50 (second)."
    ]
    assert table.cells()[3] == ["failed", "-", "1000", "-", "-", "-"]


def test_a_nan_never_agrees():
    assert distance([np.array([np.nan])], [np.array([np.nan])]) == math.inf


def test_only_a_right_answer_is_timed(tmp_path):
    right = Subject.of_file(*synthetic.one_node(tmp_path))
    wrong = replace(right, expected=Expectation([right.expected.outputs[0] * 1.001], 1e-4))
    broken = replace(right, model=tmp_path / "absent.onnx")
    with closing(Track(Contender("Mortise", "mortise", 1, SIMD), 1, [], tmp_path)) as track:
        timed = []
        for subject in (right, wrong, broken):
            with track.line_up([track.ours], subject) as entrants:
                timed.append(list(track.race(entrants, subject.feeds)))
    assert timed == [["Mortise"], [], []]
    assert ["1.0e-03 off" in track.faults[0], "absent.onnx" in track.faults[1]] == [True, True]


def test_decoding_feeds_back_the_likeliest_token_and_the_cache():
    feeds = {
        "input_ids": np.array([[7, 8]]),
        "attention_mask": np.ones((1, 2), int),
        "position_ids": np.array([[0, 1]]),
        "past_key_values.0.key": np.zeros(0),
    }
    step = next_step(feeds, [np.array([[[9, 0, 0], [0, 0, 9]]]), np.ones(2)])
    assert [x.tolist() for x in step.values()] == [[[2]], [[1, 1, 1]], [[2]], [1, 1]]


@pytest.mark.catalog
def test_a_race_rewrites_its_own_sections_of_a_page(tmp_path):
    page, figures = tmp_path / "page.md", tmp_path / "figures.json"
    page.write_text("# Speed\n\n## Speed in fp32\n\nstale\n\n## Method\n\nkept\n")
    line = "-m models race silero-vad minilm-int8 --part fp32,start-up,latency --turns 3"
    subprocess.run(
        [sys.executable, *line.split(), "--write", page, "--json", figures],
        cwd=Path(__file__).parents[2],
        check=True,
    )
    speed, start_up, _ = json.loads(figures.read_text())["tables"]
    assert all(
        speed["rows"][0][f"{name} ms"] > 0 for name in ("Mortise", "onnxruntime", "OpenVINO")
    )
    assert [row["private MB"] < 40 for row in start_up["rows"]] == [True, True]
    text = page.read_text()
    assert ("stale" in text, "kept" in text, "| silero-vad |" in text) == (False, True, True)
    assert "silero-vad" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
