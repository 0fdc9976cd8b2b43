"""The `hetr` command."""

import os
import signal
import sys

from . import _hetr


def main() -> int:
    """Runs the command line."""
    # The command handles signals as if there were no interpreter.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # `pip install --user` does not put the script in the interpreter's own folder.
    if __name__ != "__main__":
        _hetr.set_command(os.path.abspath(sys.argv[0]))
    return _hetr.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
