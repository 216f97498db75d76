"""Whatever happens to the cache of compiled code only costs time."""

import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mortise.compiler import cache
from tests.faults.capped import Capped
from tests.faults.observing import builds_needed
from tests.harness import seeded, text_model

MODEL = text_model("(float[n] x) => (y) { h = Abs(x) y = Max(h, k) }", k=np.float32(0.75))
FEEDS = {"x": seeded(50)}


def run_with_cache(capped, provider, folder, **keywords):
    (y,), built = capped(builds_needed, provider, MODEL, FEEDS, folder, **keywords)
    assert_array_equal(y, np.maximum(abs(FEEDS["x"]), 0.75))
    return built


def entries(folder):
    return list((folder / "kernels").glob("*.bin"))


def test_a_damaged_entry_is_rebuilt(capped, provider, tmp_path):
    assert run_with_cache(capped, provider, tmp_path)
    assert not run_with_cache(capped, provider, tmp_path)
    for damage in (
        lambda code: code[: len(code) // 2],
        lambda code: code[:-200] + bytes([code[-200] ^ 1]) + code[-199:],
        lambda code: b"",
    ):
        for entry in entries(tmp_path):
            entry.write_bytes(damage(entry.read_bytes()))
        assert run_with_cache(capped, provider, tmp_path)
        assert not run_with_cache(capped, provider, tmp_path)


def test_a_cache_that_cannot_be_written(capped, provider, tmp_path):
    (tmp_path / "file").touch()
    assert run_with_cache(capped, provider, tmp_path / "file" / "cache")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_leaves_no_partial_entry(capped, provider, tmp_path):
    assert run_with_cache(capped, provider, tmp_path, full_disk=True)
    assert (tmp_path / "kernels").is_dir()
    assert not entries(tmp_path)


def test_processes_share_the_cache(capped, provider, tmp_path):
    other = Capped()
    try:
        with ThreadPoolExecutor() as threads:
            assert sum(
                threads.map(lambda p: run_with_cache(p, provider, tmp_path), [capped, other])
            )
        assert not run_with_cache(other, provider, tmp_path)
        assert not run_with_cache(capped, provider, tmp_path)
    finally:
        other.close()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MORTISE_CACHE_DIR", str(tmp_path))
    return tmp_path


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it has to give files to other users")


@pytest.mark.parametrize(("user", "modes"), [(1000, [0o700, 0o600]), (0, [0o755, 0o644])])
def test_only_a_cache_that_root_fills_can_be_read_by_others(folder, monkeypatch, user, modes):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    umask = os.umask(0)
    try:
        cache.fetch("a", lambda: b"code")
    finally:
        os.umask(umask)
    paths = [folder / "kernels", *entries(folder)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == modes


def test_an_entry_that_others_could_have_written_is_not_used(folder, caplog):
    cache.fetch("a", lambda: b"first")
    entries(folder)[0].chmod(0o666)
    assert cache.fetch("a", lambda: b"second") == b"second"
    assert cache.fetch("a", lambda: b"third") == b"second"
    (message,) = caplog.messages
    assert f"{folder / 'kernels'} are not used: other users can write to one" in message


@needs_root
def test_another_users_entry_is_not_used(folder, caplog):
    cache.fetch("a", lambda: b"first")
    os.chown(entries(folder)[0], 1000, 1000)
    assert cache.fetch("a", lambda: b"second") == b"second"
    assert "belongs to the user 1000" in caplog.text


@needs_root
@pytest.mark.parametrize(("mode", "expected"), [(None, b"root's"), (0o777, b"own")])
def test_roots_cache_serves_other_users_unless_they_can_change_it(monkeypatch, mode, expected):
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        monkeypatch.setenv("MORTISE_CACHE_DIR", name)
        cache.fetch("a", lambda: b"root's")
        if mode:
            cache.folder().chmod(mode)
        os.seteuid(65534)
        try:
            found = [cache.fetch(key, lambda: b"own") for key in "ab"]
        finally:
            os.seteuid(0)
    assert found == [expected, b"own"]


@pytest.mark.parametrize(("limit", "kept"), [("0", 0), ("plenty", 1)])
def test_a_limit_of_zero_keeps_nothing_and_a_wrong_one_is_reported(
    folder, monkeypatch, caplog, limit, kept
):
    monkeypatch.setenv("MORTISE_CACHE_MB", limit)
    assert cache.fetch("a", lambda: b"code") == b"code"
    assert (len(entries(folder)), caplog.text.count("MORTISE_CACHE_MB is 'plenty'")) == (kept, kept)


def test_an_entry_is_not_used_under_another_key_nor_waited_for(folder):
    cache.fetch("a", lambda: b"first")
    entries(folder)[0].rename(folder / "kernels" / "b.bin")
    assert cache.fetch("b", lambda: b"second") == b"second"
    os.mkfifo(folder / "kernels" / "c.bin")
    assert cache.fetch("c", lambda: b"third") == b"third"


def test_the_cache_is_bounded_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("MORTISE_CACHE_MB", "1")
    cache.fetch("favourite", lambda: b"original")
    for number in range(200):
        cache.fetch(str(number), lambda n=number: bytes(n % 7 * 30_000))
        os.utime(folder / "kernels" / f"{number}.bin", (number, number))
        if number == 0:
            os.utime(folder / "kernels" / "favourite.bin", (0, 0))
        assert cache.fetch("favourite", lambda: b"rebuilt") == b"original"
        assert sum(entry.stat().st_size for entry in entries(folder)) <= 1 << 20
    assert sum(entry.stat().st_size for entry in entries(folder)) > 1 << 19
