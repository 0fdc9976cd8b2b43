"""The `hetr` command."""

import os
import signal
import sys
import sysconfig

from . import _hetr


def main(command: str | None = None) -> int:
    """Runs the command line. `command` is the file by which `hetr launch` starts hetr again."""
    # The command handles signals as if there were no interpreter.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _hetr.main(os.path.abspath(command or sys.argv[0]), sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main(os.path.join(sysconfig.get_path("scripts"), "hetr")))
