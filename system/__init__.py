"""All that depends on the operating system. `host` is this machine's `System`."""

import sys

from mortise.system.interface import System


def _of_this_machine() -> System:
    platform: str = sys.platform
    if platform == "win32":
        from mortise.system.windows import Windows

        return Windows()
    if platform == "darwin":
        from mortise.system.macos import MacOS

        return MacOS()
    from mortise.system.linux import Linux
    from mortise.system.posix import Posix

    return Linux() if platform == "linux" else Posix()


host = _of_this_machine()
