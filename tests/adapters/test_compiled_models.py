"""Files from `compile_model`, which a session uses only where the caller names them."""

import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.providers.simd.native.target import choose_target, host_targets
from mortise.runtime.stored import recipe
from tests.harness import SIMD, seeded
from tests.harness.running import native_log
from tests.harness.storing import EMBEDDING, IDS, TWO_STAGES, embedded, options_with, python

FOREIGN = "neon" if choose_target(None).is_x86 else "avx2"


@pytest.fixture
def path(tmp_path):
    onnx.save(EMBEDDING, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def file(path):
    mortise.compile_model(path, path.with_suffix(".mortise"), providers=[SIMD])
    return path.with_suffix(".mortise")


def requiring(file, model, provider=SIMD, **entries):
    options = options_with(compiled_model=file, require_compiled_model=1, **entries)
    return mortise.InferenceSession(model, options, [provider])


def test_a_named_file_runs_without_compiling(provider, path, tmp_path):
    mortise.compile_model(path, file := tmp_path / "x", {"n": 4}, {"n": 0}, providers=[provider])
    session = requiring(file, path.read_bytes(), provider, disable_cpu_ep_fallback=1)
    for ids in (np.arange(0), np.arange(9)):
        assert_allclose(session.run(None, {"ids": ids})[0], embedded(ids), rtol=1e-4)
    assert session.get_compile_counts()["compilations"] == 0
    assert session.get_compiled_model_path() == str(file)


def test_a_file_beside_the_model_is_ignored(path, file, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert mortise.InferenceSession(path, providers=[SIMD]).get_compiled_model_path() is None


def test_an_unchanged_program_finds_its_file_in_the_folder_by_content(path, file, monkeypatch):
    (file.parent / "another.mortise").write_text("not ours")
    renamed = file.rename(file.with_name("renamed.mortise"))
    monkeypatch.setenv("MORTISE_COMPILED_DIR", str(file.parent))
    program = """
        import sys, mortise, onnxruntime
        mortise.install(['SimdExecutionProvider'])
        session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
        print(session.get_compiled_model_path())
    """
    finished = python(program, path)
    assert (finished.stdout.strip(), native_log(finished.stderr)) == (str(renamed), "")


def change_model(path, file, monkeypatch):
    model = onnx.load(path)
    model.doc_string = "trained for longer"
    onnx.save(model, path)


def flip(path, file, monkeypatch):
    content = bytearray(file.read_bytes())
    content[70_000] ^= 1
    file.write_bytes(content)


PROBLEMS = {
    "the model has changed": change_model,
    "is damaged$|is damaged \\(": flip,
    "cut short": lambda path, file, _: file.write_bytes(file.read_bytes()[:-100]),
    "no compiled model": lambda path, file, _: file.write_bytes(path.read_bytes()),
    "no such file": lambda path, file, _: file.unlink(),
    "and this is 9.0": lambda *given: given[2].setattr(recipe, "release", lambda: "9.0"),
    f"isa '{FOREIGN}'": lambda path, file, _: mortise.compile_model(
        path, file, targets=[FOREIGN], providers=[SIMD]
    ),
    "winograd 'off'": lambda path, file, _: mortise.compile_model(
        path, file, providers=[(SIMD, {"winograd": "off"})]
    ),
}


@pytest.mark.parametrize("reason", PROBLEMS)
def test_a_file_that_does_not_serve_is_a_warning_or_an_error(path, file, monkeypatch, reason):
    PROBLEMS[reason](path, file, monkeypatch)
    with pytest.warns(mortise.ProviderWarning, match=reason):
        session = mortise.InferenceSession(path, options_with(compiled_model=file), [SIMD])
    assert_allclose(session.run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)
    with pytest.raises(mortise.Fail, match=reason):
        requiring(file, path)


def test_a_stale_file_in_the_folder_is_logged(path, file, monkeypatch, caplog):
    change_model(path, file, monkeypatch)
    monkeypatch.setenv("MORTISE_COMPILED_DIR", str(file.parent))
    assert mortise.InferenceSession(path, providers=[SIMD]).get_compiled_model_path() is None
    assert "the model has changed" in caplog.text


def test_code_with_an_extension_that_the_cpu_lacks_is_refused(path, file, monkeypatch):
    host = choose_target(None)
    poorer = type(host)(**vars(host) | {"features": frozenset(sorted(host.features)[1:])})
    monkeypatch.setitem(host_targets(), host.isa, poorer)
    with pytest.raises(mortise.Fail, match=f"needs a CPU with {min(host.features)}"):
        requiring(file, path)


def test_each_cpu_finds_its_part_with_all_stages(tmp_path):
    source, feeds = TWO_STAGES.SerializeToString(), {"x": seeded(2, 3, 12, 12)}
    targets = [FOREIGN, *host_targets()]
    mortise.compile_model(source, tmp_path / "x", feeds, targets=targets, providers=[SIMD])
    for isa in host_targets():
        session = requiring(tmp_path / "x", source, provider := (SIMD, {"isa": isa}))
        fresh = mortise.InferenceSession(source, providers=[provider])
        assert_array_equal(session.run(None, feeds), fresh.run(None, feeds))
        assert session.get_compile_counts()["compilations"] == 0


def test_a_session_outlives_the_replacement_of_its_file(path, file):
    session = requiring(file, path)
    mortise.compile_model(TWO_STAGES.SerializeToString(), file, providers=[SIMD])
    assert_allclose(session.run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)


def test_wrong_arguments_lose_nothing(path, file):
    before = path.read_bytes(), file.read_bytes()
    with pytest.raises(mortise.InvalidArgument, match="is no compiled model, so it is kept"):
        mortise.compile_model(path, path)
    with pytest.raises(mortise.InvalidArgument, match=r"avx512-vnni.*unlike"):
        mortise.compile_model(path, file, targets=["pentium"])
    with pytest.raises(mortise.InvalidArgument, match="out of range"):
        mortise.compile_model(path, file, {"ids": np.array([99])})
    with pytest.raises(mortise.Fail, match="cannot write"):
        mortise.compile_model(path, path.parent / "absent" / "x")
    assert (path.read_bytes(), file.read_bytes()) == before
    assert len(list(path.parent.iterdir())) == 2


def test_a_session_that_onnxruntime_would_run_has_no_compiled_model(path, file, tmp_path):
    options = options_with(compiled_model=file, require_compiled_model=1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    with pytest.raises(mortise.Fail, match="require_compiled_model is set"):
        mortise.InferenceSession(path, options)


def test_a_pickled_session_finds_the_file_again(path, file):
    assert pickle.loads(pickle.dumps(requiring(file, path))).get_compiled_model_path() == str(file)
