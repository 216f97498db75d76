import json
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

import mortise
from mortise.providers.opencl.kernels.configs import (
    StripConfig,
    TeamConfig,
    TileConfig,
    TransposeConfig,
)
from mortise.providers.opencl.kernels.loops import GridLoops
from mortise.providers.opencl.tuning import trials, tuner
from mortise.providers.opencl.tuning.candidates import candidates
from mortise.providers.opencl.tuning.files import MODES, TuningFile, read_heuristics
from mortise.providers.opencl.tuning.heuristics import LARGE, default_rules
from mortise.providers.opencl.tuning.rules import OPERATIONS, possible_rules
from tests.harness import OPENCL, Case, check, node_case, open_session, run_each, seeded, text_model
from tests.harness.places import SHARED

PRODUCT = text_model("(float[n, 12] x) => (y) { y = MatMul(x, w) }", w=seeded(12, 8))
VERSION_1 = """{"version": 1, "devices": [
 {"device": "Some GPU", "driver": "Some Platform 1.0", "precision": "fp32", "rules": [
  {"operation": "map", "when": {"outputs": [513, 1024]}, "mode": "rapid",
   "use": {"kernel": "square", "group": 128, "side": 16}},
  {"operation": "reduction", "when": {"outputs": [1, 9], "length": 384, "strided": 0, "passes": 3},
   "mode": "normal", "use": {"kernel": "teams", "group": 256, "team": 32, "held": 16}},
  {"operation": "product", "mode": "exhaustive",
   "when": {"rows": 49, "columns": 512, "length": 4608, "outputs": 25088, "strided": 1},
   "use": {"kernel": "tile", "rows": 64, "columns": 32, "depth": 16,
           "item_rows": 4, "item_columns": 2, "splits": 8}},
  {"operation": "depthwise", "when": {"outputs": 1, "width": 1, "length": 9}, "mode": "rapid",
   "use": {"kernel": "strip", "group": 64, "pixels": 2}},
  {"operation": "attention", "when": {"heads": 12, "rows": 197, "length": 197, "columns": 64},
   "mode": "rapid", "use": {"kernel": "tile", "rows": 32, "columns": 64, "depth": 16,
                            "item_rows": 2, "item_columns": 4, "splits": 1}}]}]}"""
"""As the first release wrote it. This text must never change."""


def gpu(vendor="NVIDIA Corporation", **changes):
    limits = {"compute_units": 132, "largest_group": 1024, "local_bytes": 48 << 10} | changes
    names = {"name": "Some GPU", "driver": "Some Platform 1.0", "vendor": vendor}
    return replace(SHARED.device.info, is_cpu=False, **names | limits)


def chosen(device, operation, **problem):
    return possible_rules(default_rules(device), operation, problem, device)[0].use


def kernels_of(options, rows):
    with mortise.record(kernels=True) as recording:
        check((OPENCL, options), Case(PRODUCT, {"x": seeded(rows, 12)}))
    return {event.kernel for event in recording.events}


def test_a_file_of_version_1_stays_readable(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(VERSION_1)
    results = TuningFile(path, gpu(), "fp32").read()
    assert [result.rule.use for result in results] == [
        *(TransposeConfig(128, 16), TeamConfig(256, 32, 16), TileConfig(64, 32, 16, 4, 2, 8)),
        *(StripConfig(64, 2), TileConfig(32, 64, 16, 2, 4)),
    ]
    assert results[0].rule.when == {"outputs": (513, 1024)}
    assert [r.mode for r in TuningFile(path, gpu(driver="newer"), "fp32").read()] == ["off"] * 5
    assert TuningFile(path, gpu(name="Another GPU"), "fp32").read() == []
    assert TuningFile(path, gpu(), "fp16").read() == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (VERSION_1[:300], "line 5"),
        ("[]", "list indices"),
        ("[" * 100_000, "recursion"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "it has version 2"),
        (VERSION_1.replace('"driver"', '"pilot"'), "'driver' is missing"),
        (VERSION_1.replace('"strip"', '"tile"'), "'tile' is no kernel for depthwise"),
        (VERSION_1.replace('"group": 128', '"group": "1); evil("'), "not a power of two"),
        (VERSION_1.replace('"item_rows": 4', '"item_rows": 128'), "cannot outgrow"),
        (VERSION_1.replace("[513, 1024]", "[9, 1]"), "nor a range"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, text, cause):
    path = tmp_path / "damaged.json"
    path.write_text(text)
    with pytest.raises(mortise.InvalidArgument, match=f"damaged.json.*{cause}"):
        open_session((OPENCL, {"tuning": "rapid", "tuning_file": path}), PRODUCT)
    assert path.read_text() == text


def test_a_missing_file_is_an_error_unless_the_tuner_will_write_it(tmp_path):
    with pytest.raises(mortise.NoSuchFile, match=r"absent\.json"):
        open_session((OPENCL, {"tuning_file": tmp_path / "absent.json"}), PRODUCT)


def test_the_winner_is_kept_for_like_sizes_and_used_without_tuning(tmp_path, monkeypatch, capsys):
    path, tile, timed = tmp_path / "tuning.json", TileConfig(8, 8, 4, 2, 2), trials.Trials.time
    path.write_text(VERSION_1)
    monkeypatch.setattr(tuner, "candidates", lambda *_: [tile, TeamConfig(32)])
    monkeypatch.setattr(trials.Trials, "time", lambda t, c: timed(t, c) + 1e12 * (c != tile))
    runs = [{"x": seeded(rows, 12)} for rows in (5, 7)]
    options = {"device": SHARED.device, "tuning_file": path}
    run_each((OPENCL, options | {"tuning": "normal"}), PRODUCT, *runs)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tuning 1/1: product rows=5 columns=8 length=12")
    assert line.endswith("best of 3 tried")
    others, own = json.loads(path.read_text())["devices"]
    assert others == json.loads(VERSION_1)["devices"][0]
    assert (own["device"], own["rules"][0]["when"]["rows"]) == (SHARED.device.info.name, [5, 8])
    assert kernels_of(options, 8) == {"TiledGemm"}
    assert kernels_of(options, 2) == {"GridLoops"}
    assert kernels_of(options | {"tuning": "rapid"}, 6) == {"TiledGemm"}
    assert capsys.readouterr().err == ""


def test_a_fast_variant_with_a_wrong_result_is_passed_over(tmp_path, monkeypatch, capsys):
    emit, path = GridLoops.emit, tmp_path / "tuning.json"
    monkeypatch.setattr(
        GridLoops, "emit", lambda loops, k: loops.config.group == 8 or emit(loops, k)
    )
    monkeypatch.setattr(tuner, "candidates", lambda *_: [TeamConfig(8)])
    check((OPENCL, {"tuning": "rapid", "tuning_file": path}), node_case("Neg", seeded(9)))
    assert "1 wrong" in capsys.readouterr().err
    assert json.loads(path.read_text())["devices"][0]["rules"][0]["use"]["group"] != 8


def test_each_mode_tries_more_than_the_last():
    problem = {"rows": 196, "columns": 256, "length": 1024, "outputs": 196 * 256, "passes": 2}
    problem["strided"] = 1
    for operation in OPERATIONS:
        rapid, normal, all_ = (set(candidates(m, operation, problem, gpu())) for m in MODES[1:])
        assert set() < rapid < normal < all_


def test_heuristics_go_by_vendor_shape_and_limits():
    def product(device, rows, columns, length):
        sizes = {"rows": rows, "columns": columns, "length": length, "outputs": rows * columns}
        return chosen(device, "product", strided=1, **sizes)

    assert product(gpu(), 4096, 4096, 4096) == LARGE
    assert product(gpu("ARM"), 4096, 4096, 4096).group == 64
    assert product(gpu(largest_group=128), 4096, 4096, 4096).group <= 128
    assert product(gpu(), 49, 512, 4608).splits > 1
    assert isinstance(product(gpu(), 1, 4096, 4096), TeamConfig)
    assert chosen(gpu(), "reduction", outputs=197, length=768, strided=0, passes=3).held > 1


def test_a_users_heuristics_apply_to_their_vendor(tmp_path):
    path, use = tmp_path / "rules.json", {"kernel": "teams", "group": 32}
    rule = {"vendor": "nvidia", "operation": "map", "when": {"outputs": [9, None]}, "use": use}
    path.write_text(json.dumps({"version": 1, "rules": [rule]}))
    (found,) = read_heuristics(path, gpu())
    assert (found.use, found.covers({"outputs": 10**9})) == (TeamConfig(32), True)
    assert read_heuristics(path, gpu("Intel")) == []


def test_the_command_writes_a_tuning_file(tmp_path):
    onnx.save(node_case("Neg", seeded(9), static=True).model, tmp_path / "model.onnx")
    command = [sys.executable, "-m", "mortise", "tune", "model.onnx", "--mode", "rapid"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "tuning 1/1: map outputs=9" in finished.stderr
    (device,) = json.loads((tmp_path / "mortise-tuning.json").read_text())["devices"]
    assert device["rules"][0]["when"] == {"outputs": 9, "strided": 0}
