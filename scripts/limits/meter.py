"""Runs a command within limits, passes SIGTERM on to it, and writes its status and cost to a file.

Linux counts a parent's memory towards its child's peak, so the parent must be as small as this.

python meter.py FILE COMMAND...
"""

import os
import resource
import signal
import sys

MOST_BYTES, MOST_CPU_SECONDS, MOST_WALL_SECONDS = 6 << 30, 15, 120


def main(report: str, *command: str) -> None:
    child = os.fork()
    if child == 0:
        # Unlike RLIMIT_AS, this leaves out mapped files.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS + 1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(MOST_WALL_SECONDS)
        os.execv(command[0], command)
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    # Until it is reaped, its id cannot go to another process.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _, status, usage = os.wait4(child, 0)
    with open(report, "w") as file:
        seconds = usage.ru_utime + usage.ru_stime
        print(os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss * 1024, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
