"""Checks that input past each stated limit is refused at once, and that ten times the input takes
about ten times the time and memory. Needs Linux, numpy and onnx, and a release build.

python check_limits.py HETR                      all cases
python check_limits.py HETR past-gguf grow-onnx  those whose names start so
python check_limits.py HETR NAME --keep FOLDER   leaves the inputs and commands there
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

from limits.growth import GROWTH
from limits.jobs import Job, Outcome, Runner
from limits.refusals import REFUSALS

MIB = 1 << 20
# What a refusal may cost, with the start of the process.
MOST_SECONDS, MOST_BYTES = 2.0, 512 * MIB
# What ten times the input may cost, with room for n log n and noise.
MOST_FACTOR = 15
# A usual run that costs less than this over an empty one counts as this, since the rest is noise.
LEAST_SECONDS, LEAST_BYTES = 0.02, 2 * MIB
# A large run is repeated only if it fails and is short.
TRIES, MOST_REPEATED_SECONDS = 3, 3
# These miss the bounds above. They are reported each time, but do not fail the run.
KNOWN_MISSES = {
    "past-onnx-lowered-ops": "the ops can only be counted as they are made",
    "grow-onnx-stages": "each stage lowers the earlier ones again; the limit of 256 bounds that",
    "grow-devices-tensor": "a plan counts the bytes on each link, and collectives use all links",
    "grow-serve-properties": "llguidance is quadratic in an object's properties",
}

Row = tuple[str, list[str]]


def prepare(folder: Path, make: Callable[[], Job]) -> Job:
    folder.mkdir(parents=True)
    os.chdir(folder)
    return make()


def refusal(name: str, runner: Runner, folder: Path) -> Row:
    make, status, message = REFUSALS[name]
    outcome = runner.run(prepare(folder, make), folder)
    checks = {
        f"it ended with {outcome}": outcome.status != status or message not in outcome.text,
        f"over {MOST_SECONDS} s": outcome.seconds > MOST_SECONDS,
        f"over {MOST_BYTES // MIB} MiB": outcome.bytes > MOST_BYTES,
    }
    row = f"{outcome.status:>9} {outcome.seconds:6.2f} s {outcome.bytes / MIB:5.0f} MiB"
    return row, [fault for fault, failed in checks.items() if failed]


def compare(usual: int, runs: list[list[Outcome]]) -> Row:
    """Takes the medians of the empty and usual runs, and the best of the large ones."""
    row, faults = f"{usual:>9}", []
    for field, least, unit, scale in (
        ("seconds", LEAST_SECONDS, "s", 1),
        ("bytes", LEAST_BYTES, "MiB", MIB),
    ):
        empty, middle, most = ([getattr(run, field) for run in own] for own in runs)
        small, large = (max(cost - median(empty), 0) for cost in (median(middle), min(most)))
        factor = large / max(small, least)
        row += f" {small / scale:7.2f} {large / scale:7.2f} {unit} {factor:5.1f}x"
        if factor > MOST_FACTOR:
            faults.append(f"{field} grow by over {MOST_FACTOR}x")
    return row, faults


def growth(name: str, runner: Runner, folder: Path) -> Row:
    make, usual = GROWTH[name]
    sizes = [1, usual, 10 * usual]
    jobs = [prepare(folder / str(size), partial(make, size)) for size in sizes]
    runs: list[list[Outcome]] = [[], [], []]
    for at in [0, 1] * TRIES + [2] * TRIES:
        runs[at].append(outcome := runner.run(jobs[at], folder / str(sizes[at])))
        if not jobs[at].is_done(outcome):
            spent = f"after {outcome.seconds:.1f} s and {outcome.bytes // MIB} MiB"
            return f"{usual:>9}", [f"at {sizes[at]}, {spent}, it ended with {outcome}"]
        if at == 2 and (outcome.seconds > MOST_REPEATED_SECONDS or not compare(usual, runs)[1]):
            break
    return compare(usual, runs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hetr", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=lambda path: Path(path).resolve())
    flags = parser.parse_args()
    hetr, starts = flags.hetr.resolve(), tuple(flags.names or [""])
    tables: list[tuple[Iterable[str], Callable[[str, Runner, Path], Row], str]] = [
        (REFUSALS, refusal, "   status CPU time    memory"),
        (GROWTH, growth, "    usual   usual     ten   factor   usual     ten     factor"),
    ]
    for start in starts:
        if not any(name.startswith(start) for name in [*REFUSALS, *GROWTH]):
            parser.error(f"no case starts with {start}")
    failed, missed, count = [], [], 0
    for table, check, heading in tables:
        names = [name for name in table if name.startswith(starts)]
        if names:
            print(f"{'':32}{heading}")
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                runner = Runner(hetr, cache=Path(scratch, "cache"))
                row, faults = check(name, runner, (flags.keep or Path(scratch)) / name)
            verdict = "FAILED: " + "; ".join(faults) if faults else "ok"
            if faults and name in KNOWN_MISSES and not any("ended with" in own for own in faults):
                verdict = f"MISSED: {KNOWN_MISSES[name]}"
                missed.append(name)
            elif faults:
                failed.append(name)
            print(f"{name:32}{row}  {verdict}", flush=True)
            count += 1
    print(f"{len(missed)} known misses; {len(failed)} of {count} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
