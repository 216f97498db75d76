import os
import time

import pytest

from mortise.compiler.process import suited_to_compiling
from tests.harness.storing import python


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_fork_waits_for_a_compiler_that_logs():
    program = """
        import os, threading, time
        from mortise.compiler import cache
        from mortise.compiler.process import compiling
        import logging

        def work():
            with compiling:
                holds.set()
                time.sleep(0.3)
                cache.tell("info", "something")

        holds = threading.Event()
        threading.Thread(target=work).start()
        holds.wait()
        os.fork() or os._exit(0)
    """
    assert python(program, timeout=60).returncode == 0


def test_an_interrupt_in_a_finaliser_is_not_lost():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def compile_for_long():
        with suited_to_compiling():
            Interrupted()
            for _ in range(3000):
                time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        compile_for_long()
