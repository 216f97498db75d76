"""The second start of a model maps the session that the first has left in the cache."""

import gc
import logging
import os
import pickle
import stat
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mortise
from mortise.providers.simd.provider import SimdProvider
from mortise.runtime.stored import digests
from mortise.system import host
from tests.harness import OPENCL, SIMD, seeded, text_model
from tests.harness.storing import (
    EMBEDDING,
    IDS,
    TWO_STAGES,
    WEIGHTS,
    embedded,
    join,
    options_with,
    python,
    store,
)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Turns the cache of sessions on. It gives a function that lists them."""
    monkeypatch.setenv("MORTISE_CACHE_SESSIONS", "1")
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_AFTER_NS", 20_000_000)
    yield lambda: list(tmp_path.glob("cache/kernels/session-*.bin"))
    gc.collect()
    join("mortise-saver")


@pytest.fixture
def path(tmp_path):
    onnx.save(EMBEDDING, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def mapped(source, *arguments, **keywords):
    session = mortise.InferenceSession(source, *arguments, **keywords)
    assert session.get_compiled_model_path()
    return session


def compilations(session):
    return session.get_compile_counts()["compilations"]


MODELS = {
    "two stages": (TWO_STAGES, {"x": seeded(2, 3, 12, 12)}),
    "a fallback partition": (
        text_model(
            """(float[n, 40] x) => (y) {
                h = MatMul(x, w)  s = Cast<to = 8>(h)  f = Cast<to = 1>(s)  y = Relu(f) }""",
            w=WEIGHTS["w"],
        ),
        {"x": seeded(3, 40)},
    ),
    "a loop and sequences": (
        text_model(
            """(float[n] x, int64 trips) => (y) {
                empty = SequenceEmpty<dtype = 1>()
                last, items = Loop(trips, "", x, empty) <body = b (
                    int64 i, bool on, float[n] v, seq(float[n]) s
                ) => (bool again, float[n] next, seq(float[n]) more) {
                    again = Identity(on)  next = Sin(v)  more = SequenceInsert(s, next) }>
                y = ConcatFromSequence<axis = 0>(items) }"""
        ),
        {"x": seeded(4), "trips": np.array(3)},
    ),
    "bfloat16": (
        text_model("(float[n] x) => (y) { h = Cast<to = 16>(x)  y = Add(h, h) }"),
        {"x": seeded(9)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_mapped_session_has_the_same_bits_and_placement(provider, name):
    model, feeds = MODELS[name]
    source = model.SerializeToString()
    fresh = mortise.InferenceSession(source, providers=[provider])
    (wanted,), placement = fresh.run(None, feeds), fresh.get_placement()
    del fresh
    join("mortise-saver")
    session = mapped(source, providers=[provider])
    (found,) = session.run(None, feeds)
    assert (found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes())
    assert (compilations(session), session.get_placement()) == (0, placement)


def test_a_second_process_needs_neither_onnx_nor_llvm(path):
    program = """
        import sys, mortise, numpy as np
        session = mortise.InferenceSession(sys.argv[1], providers=["SimdExecutionProvider"])
        session.warm_up()
        (y,) = session.run(None, {"ids": np.arange(int(sys.argv[2]))})
        described = [(x.name, x.type) for x in session.get_inputs() + session.get_outputs()]
        print(y[:5].sum(axis=0)[7], described, session.get_inputs()[0].shape)
        print([name for name in ("onnx", "onnxruntime", "llvmlite") if name in sys.modules])
    """
    first, second = (python(program, path, n, check=True).stdout.splitlines() for n in (5, 33))
    assert float(second[0].split()[0]) == pytest.approx(embedded(IDS["ids"]).sum(axis=0)[7], 1e-4)
    assert first[0].split()[1:] == second[0].split()[1:]
    assert (first[1], second[1]) == ("['onnx', 'llvmlite']", "[]")


def test_a_mapped_session_keeps_its_checks_and_its_profile(path):
    store(path, IDS)
    session, ids = mapped(path), np.arange(700) * 7 % 50
    with pytest.raises(mortise.InvalidArgument, match="Gather 'lookup': an index is out of range"):
        session.run(None, {"ids": np.array([1, 50, 2])})
    with mortise.record(kernels=True) as recording:
        assert_allclose(session.run(None, {"ids": ids})[0], embedded(ids), rtol=1e-4)
    assert sum(event.flops for event in recording.events) == 2 * 700 * 40 * 72
    assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, IDS), session.run(None, IDS))


def test_new_sizes_compile_even_without_the_model_and_are_stored_too(provider, tmp_path):
    onnx.save(TWO_STAGES, path := tmp_path / "model.onnx")
    some, none = {"x": seeded(2, 3, 12, 12)}, {"x": np.zeros((2, 3, 12, 12), np.float32)}
    store(path, some, providers=[provider])
    session = mapped(path, providers=[provider])
    path.unlink()
    assert (session.run(None, none)[0].shape, compilations(session)) == ((0, 20), 1)
    del session
    join("mortise-saver")
    onnx.save(TWO_STAGES, path)
    session = mapped(path, providers=[provider])
    assert [len(session.run(None, feeds)[0]) > 0 for feeds in (some, none)] == [True, False]
    assert compilations(session) == 0


def test_opencl_builds_the_kernels_for_an_unaligned_tensor_when_one_comes():
    source = text_model("(float[n] x) => (y) { y = Neg(x) }").SerializeToString()
    store(source, {"x": seeded(8)}, providers=[OPENCL])
    session = mapped(source, providers=[OPENCL])
    whole = mortise.Tensor.from_numpy(seeded(9)).to("opencl", copy=True)
    (y,) = session.run(None, {"x": whole.sub_tensor([8], [1])})
    assert_array_equal(y, -seeded(9)[1:])
    assert compilations(session) == 1


def rewrite_keeping_size_and_time(path, content):
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_model_is_never_served_by_the_old_entry(path):
    time.sleep(0.05)  # Its digest is then remembered.
    store(path, IDS)
    old, weights = WEIGHTS["b"].tobytes(), WEIGHTS | {"b": -WEIGHTS["b"]}
    rewrite_keeping_size_and_time(path, path.read_bytes().replace(old, weights["b"].tobytes()))
    time.sleep(0.05)
    assert_allclose(store(path, IDS)[0][0], embedded(IDS["ids"], weights), rtol=1e-4)


def test_changed_external_data_is_noticed(tmp_path):
    model, path, data = onnx.ModelProto(), tmp_path / "model.onnx", tmp_path / "data"
    model.CopyFrom(EMBEDDING)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    time.sleep(0.05)
    store(path, IDS)
    mapped(path)
    old, weights = WEIGHTS["b"].tobytes(), WEIGHTS | {"b": -WEIGHTS["b"]}
    rewrite_keeping_size_and_time(data, data.read_bytes().replace(old, weights["b"].tobytes()))
    assert_allclose(store(path, IDS)[0][0], embedded(IDS["ids"], weights), rtol=1e-4)
    data.unlink()
    with pytest.raises(mortise.NoSuchFile):
        mortise.InferenceSession(path)


def test_models_that_differ_only_in_their_data_both_stay(tmp_path):
    paths = [tmp_path / name / "model.onnx" for name in "ab"]
    for factor, path in enumerate(paths):
        path.parent.mkdir()
        model = text_model("(float[n] x) => (y) { y = Mul(x, k) }", k=np.float32([factor]))
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
        store(path, feeds := {"x": np.ones(1, np.float32)})
    assert [mapped(path).run(None, feeds)[0].item() for path in paths] == [0, 1]


def test_an_unchanged_model_is_not_hashed_again(path, monkeypatch):
    time.sleep(0.05)
    store(path, IDS)
    monkeypatch.delattr(digests.Digester, "_digest")
    mapped(path)


def test_other_options_get_an_entry_of_their_own(path, entries):
    unfused, fixed, threads = (mortise.SessionOptions() for _ in range(3))
    unfused.graph_optimization_level = mortise.GraphOptimizationLevel.ORT_DISABLE_ALL
    fixed.add_free_dimension_override_by_name("n", 5)
    threads.intra_op_num_threads = 3
    for options in (None, unfused, fixed, threads):
        store(path, IDS, options=options)
    store(path, IDS, providers=[(SIMD, {"winograd": "off"})])
    assert len(entries()) == 4
    assert mapped(path, fixed).get_inputs()[0].shape == [5]


def test_any_damage_only_costs_a_compilation(path, entries):
    wanted = store(path, IDS)
    (entry,) = entries()
    whole = entry.read_bytes()
    table = whole.index(WEIGHTS["table"].tobytes())
    places = [0, table + 7, *range(len(whole) - 1, table + 30_000, -1999), len(whole) - 12]
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in places]
    for content in (*flipped, b"", whole[:9], whole[:-1], whole[:table]):
        entry.write_bytes(content)
        assert mortise.InferenceSession(path).get_compiled_model_path() is None
    assert_array_equal(store(path, IDS), wanted)
    assert_array_equal([mapped(path).run(None, IDS)], wanted)


def test_a_writer_that_is_killed_leaves_no_entry(path, entries, tmp_path):
    program = """
        import os, sys, mortise, numpy as np
        from mortise.runtime.stored import file
        file.write = lambda stream, *_: (stream.write(bytes(9999)), os.kill(os.getpid(), 9))
        mortise.InferenceSession(sys.argv[1]).run(None, {"ids": np.arange(5)})
    """
    assert (python(program, path).returncode, entries()) == (-9 if os.name == "posix" else 9, [])
    (left,) = tmp_path.glob("cache/kernels/*.part")
    os.utime(left, (0, 0))
    store(path, IDS)
    assert (len(entries()), left.exists()) == (1, False)


def test_racing_writers_leave_one_whole_entry(path, entries):
    program = """
        import sys, mortise, numpy as np
        mortise.InferenceSession(sys.argv[1]).run(None, {"ids": np.arange(5)})
    """
    with ThreadPoolExecutor() as threads:
        assert [x.stderr for x in threads.map(python, [program] * 3, [path] * 3)] == [""] * 3
    assert len(entries()) == 1
    assert_allclose(mapped(path).run(None, IDS)[0], embedded(IDS["ids"]), rtol=1e-4)


def test_the_first_result_does_not_wait_for_the_writing(path, entries):
    session = mortise.InferenceSession(path)
    session.run(None, IDS)
    assert not entries()
    join("mortise-saver")
    assert entries()


def test_a_mapped_session_is_freed_with_its_last_user(path):
    store(path, IDS)
    session = mapped(path)
    session.run(None, IDS), session.get_placement()
    placed = weakref.ref(session._runtime._placed)
    del session
    assert placed() is None


@pytest.mark.parametrize(("seed", "repeats"), [("", False), ("<seed = 3.0>", True)])
def test_random_numbers_repeat_only_with_a_seed(seed, repeats):
    model = text_model(f"(float[n] x) => (y) {{ y = RandomUniformLike{seed}(x) }}")
    source, feeds = model.SerializeToString(), {"x": seeded(20)}
    draws = [store(source, feeds)[0], *(mapped(source).run(None, feeds) for _ in range(2))]
    assert len({y.tobytes() for (y,) in draws}) == (1 if repeats else 3)


def test_a_move_after_a_fault_is_not_kept(path, entries, monkeypatch, caplog):
    def fail(*_):
        raise mortise.DeviceFault("it overheated")

    monkeypatch.setattr(SimdProvider, "build", fail)
    with caplog.at_level(logging.INFO, "mortise"), pytest.warns(mortise.ProviderWarning):
        store(path, IDS, providers=[SIMD])
    assert (entries(), "have moved" in caplog.text) == ([], True)


def test_weights_that_the_caller_supplies_are_not_kept(path, entries):
    options = options_with()
    options.add_initializer("b", mortise.OrtValue.ortvalue_from_numpy(-WEIGHTS["b"]))
    store(path, IDS, options=options)
    assert not entries()


def test_a_session_beyond_the_limit_is_not_kept(entries, monkeypatch):
    monkeypatch.setenv("MORTISE_CACHE_MB", "1")
    model = text_model("(float[n, 600] x) => (y) { y = MatMul(x, w) }", w=seeded(600, 600))
    store(model.SerializeToString(), {"x": seeded(2, 600)})
    assert not entries()


@pytest.mark.skipif(not host.writes_for_others(), reason="only root fills a cache for others")
def test_weights_are_no_more_readable_in_the_cache_than_in_the_model(path, entries):
    path.chmod(0o600)
    store(path, IDS)
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in entries()] == [0o600]
