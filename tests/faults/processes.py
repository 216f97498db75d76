"""What a process does to its sessions. Each function is meant for a capped process."""

import gc
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mortise
from tests.harness import SIMD, open_session, seeded, text_model

W = seeded(64, 64) / 8
LAYER = text_model(
    """(float[b, n, 64] x) => (y, total) {
        a = MatMul(x, w)  y = Softmax(a)  total = ReduceSum<keepdims = 0>(a) }""",
    w=W,
)
ENDLESS = {
    "products": text_model(
        "(float[n, n] x) => (y60) { y0 = Relu(x) "
        + " ".join(f"y{n + 1} = MatMul(y{n}, x)" for n in range(60))
        + "}"
    ),
    "rows": text_model(
        """(float[n, n] x) => (y) {
            column = Reshape(x, tall)  row = Reshape(x, wide)
            pairs = Mul(column, row)  waves = Sin(pairs)  y = ReduceMax(waves, across) }""",
        tall=[-1, 1],
        wide=[1, -1],
        across=[1],
    ),
    "loop": text_model(
        """(float[n, n] x) => (y) { n = Size(x)  trips = Mul(n, n)
            y = Loop(trips, , x) <body = b (int64 i, bool c, float[n, n] v) => (bool d, w) {
                d = Identity(c)  w = Neg(v) }> }"""
    ),
}
"""Each takes no time for a side of 2, and minutes for a side of `LONG_SIDE`."""
LONG_SIDE = {"products": 4096, "rows": 720, "loop": 256}


def is_right(session, x):
    scores = np.exp(x @ W)
    return np.allclose(session.run(["y"], {"x": x})[0], scores / scores.sum(-1)[..., None], 1e-3)


def wrong_answers_of_threads(provider, sessions):
    """Eight threads start at once on sessions that have compiled nothing yet."""
    start = threading.Barrier(8)
    shared = open_session(provider, LAYER)

    def work(number):
        start.wait()
        session = shared if sessions == "one" else open_session(provider, LAYER)
        shapes = [(2 + number, 2 + turn * 37 % 90, 64) for turn in range(25)]
        return sum(not is_right(session, seeded(*shape)) for shape in shapes)

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(work, range(8)))


def distinct_results(provider):
    """Over runs, sessions, numbers of threads, and what was run first."""
    x, found = seeded(7, 301, 64), set()
    for threads, first in [(1, x), (2, x), (5, seeded(2, 2, 64))]:
        session = open_session(provider, LAYER, threads=threads)
        session.run(None, {"x": first})
        found |= {b"".join(y.tobytes() for y in session.run(None, {"x": x})) for _ in range(10)}
    return len(found)


def outcomes_of_forks(provider, fallback):
    """What children make of an old session and a new one, while the parent is busy with the old."""
    session, x = open_session(provider, LAYER, fallback=fallback), seeded(8, 200, 64)
    session.run_async(None, {"x": x}).result()
    done, outcomes = threading.Event(), set()

    def keep_busy():
        while not done.is_set():
            session.run(None, {"x": x})

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        busy = pool.submit(keep_busy)
        for _ in range(3):
            reading, writing = os.pipe()
            if (child := os.fork()) == 0:
                signal.alarm(50)
                try:
                    session.run_async(None, {"x": x}).result()
                    new = open_session(provider, LAYER, fallback=fallback)
                    os.write(writing, repr(is_right(session, x) and is_right(new, x)).encode())
                except Exception as error:
                    os.write(writing, repr(error).encode())
                finally:
                    os._exit(0)
            os.close(writing)
            with open(reading) as pipe:
                outcomes.add(pipe.read())
            os.waitpid(child, 0)
        done.set()
        busy.result()
    return outcomes, is_right(session, x)


def interrupted(provider, model, way):
    """The error, the processor time from the request until then, and whether the session lives."""
    session, options = open_session(provider, ENDLESS[model]), mortise.RunOptions()
    small = {"x": np.eye(2, dtype=np.float32)}
    (before,) = session.run(None, small)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    long = {"x": np.zeros((LONG_SIDE[model],) * 2, np.float32)}
    ended, asked = threading.Event(), []

    def interrupt():
        begun = time.process_time()
        while time.process_time() - begun < 0.3:
            time.sleep(0.01)
        asked.append(time.process_time())
        options.terminate = way == "terminate"
        while way == "ctrl-c":  # Python drops one that arrives in a finaliser, so press again.
            os.kill(os.getpid(), signal.SIGINT)
            if ended.wait(15):
                break

    for _ in range(3):  # At first a driver may be compiling, which nothing can end.
        options.terminate = False
        ended.clear()
        (thread := threading.Thread(target=interrupt)).start()
        try:
            session.run(None, long, options)
        except (KeyboardInterrupt, mortise.Fail) as error:
            kind, delay = type(error), time.process_time() - asked[-1]
        ended.set()
        thread.join()
        if len(asked) > 1 and delay < cores_at_work(provider):
            break
    return kind, delay, np.array_equal(session.run(None, small)[0], before)


def _resident_bytes():
    while gc.collect():
        pass
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth(work, warm_up, count):
    for number in range(warm_up):
        work(number)
    before = _resident_bytes()
    for number in range(warm_up, warm_up + count):
        work(number)
    return _resident_bytes() - before


def growth_over_shapes(provider, count):
    session, values = open_session(provider, LAYER), seeded(50 * 50 * 64)
    shapes = np.random.default_rng(0).permutation([*np.ndindex(49, 49)]) + 2

    def run(number):
        b, n = shapes[number] if number else (50, 50)
        session.run(None, {"x": values[: b * n * 64].reshape(b, n, 64)})

    return _growth(run, 200, count)


def growth_over_sessions(provider, count, programs):
    """Each session has 64 KB of weights of its own, and one of that many different programs."""

    def run(number):
        model = text_model(
            "(float[n, 128] x) => (y) { a = MatMul(x, w)  y = Mul(a, k) }",
            w=seeded(128, 128, seed=number),
            k=np.float32(2 + number % programs),
        )
        open_session(provider, model).run(None, {"x": seeded(4, 128)})

    return _growth(run, 30, count)


def cores_at_work(provider):
    """So many seconds of processor time make one on the clock. A driver takes every core."""
    return 2 if provider == SIMD else os.cpu_count()
