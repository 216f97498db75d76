"""Keeps the results of checks in the process, and in the disk cache."""

import json
import os
import threading
from collections.abc import Callable
from typing import Any

from mortise.compiler import cache
from mortise.compiler.release import release
from mortise.system import host

_known: dict[str, Any] = {}
checking = threading.RLock()
"""Threads that start sessions together wait for one check."""
host.hold_over_forks(checking, waits=False)


def are_checks_on() -> bool:
    return os.environ.get("MORTISE_CHECK_DEVICES") != "0"


def remembered(subject: object, find: Callable[[], Any], *, afresh: bool = False) -> Any:
    """What `find` gives, as JSON. It is found again for another `subject`, or another release."""
    key = cache.key_of("opencl-check", release(), repr(subject))
    with checking:
        if afresh or key not in _known:
            if afresh or (content := cache.read(key)) is None:
                cache.write(key, content := json.dumps(find()).encode())
            _known[key] = json.loads(content)
        return _known[key]
