"""Times `--split auto` beside each fixed strategy on two devices, and checks its predictions.

It needs two cores, and what scripts/with-hosts needs.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compare import HETR, INFERENCE, ROOT, TARGET, TRAINING, build, exported

PAIR = ["--devices", "cpu:0,cpu:1"]
FIXED = ["data", "tensor", "pipeline", "fsdp"]
# Rank N runs on core N.
PINNED = [HETR, "launch", "-n", "2", "--", "sh", "-c", 'exec taskset -c "$HETR_RANK" "$@"', "sh"]
HOSTS = [str(ROOT / "scripts" / "with-hosts"), "--rate", "1gbit", "2", HETR, "launch"]
STARTERS = {
    "equal": [],
    "slowed": PINNED,
    "hosts": [*HOSTS, "--hostfile", "/run/hostfile", "--interface", "eth0", "--"],
    "budget": [],
}
# The budget, as a part of what data parallelism needs.
BUDGET = 0.8
# A fixed strategy that is predicted to take this many times as long as auto is not run.
HOPELESS = 4
# How often auto and the best fixed strategy then take turns.
ROUNDS = 7

Command = list[str]


def last_line(command: Command) -> dict[str, Any] | None:
    """None if the plan does not fit the budget."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    if "over the budget" in done.stderr or "no placement fits" in done.stderr:
        return None
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    line: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return line


@contextlib.contextmanager
def machine(setting: str) -> Iterator[None]:
    """A fresh calibration and, to slow core 1 to a third, two loops that compete for it."""
    spin = ["taskset", "-c", "1", "sh", "-c", "while :; do :; done"]
    loops = [subprocess.Popen(spin) for _ in range(2 if setting == "slowed" else 0)]
    try:
        with tempfile.TemporaryDirectory(dir=TARGET) as cache:
            os.environ["HETR_CACHE"] = cache
            yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def compare(setting: str, workload: str, plan: Command, time: Command) -> list[float]:
    """Prints a row, and returns the error of each prediction."""
    starter, limit = STARTERS[setting], ["--threads", "1"]
    flags = {way: [*PAIR, "--split", way] for way in ["auto", *FIXED]}
    flags["one device"] = ["--devices", "cpu:0"]
    if setting == "budget" and (data := last_line([*plan, *flags["data"], *limit])):
        limit += ["--memory", str(int(BUDGET * max(it["peak_bytes"] for it in data["devices"])))]
    tried = {way: last_line([*starter, *plan, *it, *limit]) for way, it in flags.items()}
    plans = {way: it for way, it in tried.items() if it}
    if "auto" not in plans:
        print(f"| {setting} | {workload} | nothing fits; of the fixed, {list(plans)} do |")
        return []

    def measure(way: str) -> float:
        return float((last_line([*starter, *time, *flags[way], *limit]) or {})["step_ms"])

    predicted = {way: it["predicted_ms"] for way, it in plans.items()}
    measured = {way: measure(way) for way in plans if predicted[way] < HOPELESS * predicted["auto"]}
    best = min(set(measured) - {"auto"}, key=measured.__getitem__, default="auto")
    for way in ["auto", best] * ROUNDS:
        measured[way] = min(measured[way], measure(way))
    auto = measured["auto"]
    fixed = f"{best} | {measured[best]:.1f} | {measured[best] / auto:.2f}"
    cells = [plans["auto"]["strategy"], f"{predicted['auto']:.1f}", f"{auto:.1f}"]
    print(f"| {setting} | {workload} |", *(f"{it} |" for it in cells), end=" ")
    print("none fits | | |" if best == "auto" else f"{fixed} |", flush=True)
    if (setting, workload) == ("slowed", "gpt"):
        print(
            f"an equal split of the data over auto: {measured['data'] / auto:.2f}", file=sys.stderr
        )
    return [abs(predicted[way] / it - 1) for way, it in measured.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=STARTERS, default=list(STARTERS))
    parser.add_argument("--workloads", nargs="+", default=[*TRAINING, *INFERENCE])
    parser.add_argument("--models", type=Path, default=TARGET / "onnx-models", help="ONNX exports")
    args = parser.parse_args()
    train, commands, errors = build()["train"], {}, []
    for workload in args.workloads:
        if workload in TRAINING:
            steps = "7" if workload == "gpt" else "30"
            commands[workload] = [train, workload, "--plan"], [train, workload, "--steps", steps]
        else:
            folder = exported(workload, args.models)
            call = [str(folder / "model.onnx"), "--inputs", str(folder / "inputs-0.npz"), "--json"]
            commands[workload] = [HETR, "plan", *call], [HETR, "bench", *call, "--calls", "5"]
    print(
        "| Setting | Workload | Chosen | Predicted, ms | Measured, ms | Best fixed | ms | / auto |"
    )
    for setting in args.settings:
        with machine(setting):
            for workload, (plan, time) in commands.items():
                errors += compare(setting, workload, plan, time)
    print(f"\nthe median error of {len(errors)} predictions: {statistics.median(errors):.0%}")


if __name__ == "__main__":
    main()
