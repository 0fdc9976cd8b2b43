"""Times jobs on two nodes: against the prediction at three speeds of link, and with and without
encryption.

It needs two cores, and what scripts/with-hosts needs.
"""

import argparse
import contextlib
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from auto import Command, last_line
from compare import HETR, ROOT, TARGET, build, exported

RATES = ["10mbit", "1gbit", "unshaped"]
SPLITS = ["auto", "data", "tensor", "pipeline"]
WORKLOADS = ["mlp", "cnn", "gpt", "minilm", "resnet50"]
NODES = ["--nodes", "host1:7000,host2:7000"]
# A run takes about this long, and a plan that is predicted to take longer is not run.
RUN_MS, MAX_CALL_MS = 1000, 1500


def figures(command: Command) -> dict[str, Any]:
    return last_line(command) or sys.exit(f"{' '.join(command)} does not fit the nodes")


@contextlib.contextmanager
def nodes(cache: Path) -> Iterator[None]:
    """One on each of two hosts, with a core of its own. They encrypt unless the client says so."""
    started = []
    for core, host in enumerate(["host1", "host2"]):
        holder = Path(f"/run/{host}.pid").read_text().strip()
        command = ["nsenter", "-t", holder, "-n", "-u", "-m", "taskset", "-c", str(core), HETR]
        command += ["node", "--listen", "0.0.0.0:7000", "--trusted-network"]
        started.append(
            subprocess.Popen(command, env=os.environ | {"HETR_CACHE": str(cache / host)})
        )
    try:
        yield
    finally:
        for node in started:
            node.terminate()
            node.wait()


class Workload:
    def __init__(self, name: str, train: str, models: Path) -> None:
        self.name = name
        if name in ("mlp", "cnn", "gpt"):
            self.planning, self.timing = [train, name, "--plan"], [train, name, "--steps"]
        else:
            folder = models / name
            call = [str(folder / "model.onnx"), "--inputs", str(folder / "inputs-0.npz"), "--json"]
            self.planning, self.timing = [HETR, "plan", *call], [HETR, "bench", *call, "--calls"]

    def plan(self, split: str) -> dict[str, Any]:
        return figures([*self.planning, *NODES, "--split", split])

    def time(self, split: str, predicted: float, *flags: str) -> float:
        calls = str(min(300, max(3, round(RUN_MS / predicted))))
        return float(figures([*self.timing, calls, *NODES, "--split", split, *flags])["step_ms"])


def predictions(rate: str, workloads: list[Workload], rounds: int) -> None:
    """Each round calibrates anew, since the speed of a shared machine drifts."""
    laps: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for workload in workloads * rounds:
        shutil.rmtree(Path(os.environ["HETR_CACHE"]) / "calibration", ignore_errors=True)
        for split in SPLITS:
            if (predicted := workload.plan(split)["predicted_ms"]) <= MAX_CALL_MS:
                lap = predicted, workload.time(split, predicted)
                laps.setdefault((workload.name, split), []).append(lap)
    errors = []
    for (name, split), pairs in laps.items():
        predicted, measured = (statistics.median(times) for times in zip(*pairs, strict=True))
        errors.append(abs(predicted / measured - 1))
        cells = f"{predicted:.1f} | {measured:.1f} | {predicted / measured - 1:+.0%}"
        print(f"| {rate} | {name} | {split} | {cells} |", flush=True)
    within = f"{sum(error <= 0.2 for error in errors)} of {len(errors)} within 20%"
    print(f"{rate}: {within}; median {statistics.median(errors):.0%}, worst {max(errors):.0%}")


def encryption(rate: str, workloads: list[Workload], rounds: int) -> None:
    for workload in workloads:
        for split in ["data", "tensor"]:
            predicted = workload.plan(split)["predicted_ms"]
            laps = [
                [workload.time(split, predicted, *flags) for flags in ([], ["--trusted-network"])]
                for _ in range(rounds)
            ]
            encrypted, clear = (statistics.median(times) for times in zip(*laps, strict=True))
            cost = statistics.median(own / other for own, other in laps) - 1
            cells = f"{clear:.1f} | {encrypted:.1f} | {cost:+.1%}"
            print(f"| {rate} | {workload.name} | {split} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["predictions", "encryption"])
    parser.add_argument("--rates", nargs="+", choices=RATES, default=RATES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", type=Path, default=TARGET / "onnx-models", help="ONNX exports")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        train = build()["train"]
        for name in set(args.workloads) & {"minilm", "resnet50"}:
            exported(name, args.models)
        for rate in args.rates:
            hosts = [str(ROOT / "scripts" / "with-hosts"), *["--rate", rate] * (rate != "unshaped")]
            subprocess.check_call([*hosts, "3", sys.executable, *sys.argv, "--inside", rate, train])
        return

    rate, train = args.inside
    workloads = [Workload(name, train, args.models) for name in args.workloads]
    if rate == "10mbit":
        # Their weights would take minutes to send.
        workloads = [workload for workload in workloads if workload.name in ("mlp", "cnn", "gpt")]
    with tempfile.TemporaryDirectory(dir=TARGET) as cache:
        os.environ.update(HETR_CACHE=cache, HETR_CLUSTER_KEY=secrets.token_hex(16))
        with nodes(Path(cache)):
            if args.only != "encryption":
                print("| Link | Workload | Split | Predicted, ms | Measured, ms | Error |")
                predictions(rate, workloads, args.rounds)
            if args.only != "predictions" and rate == "1gbit":
                print("| Link | Workload | Split | In the clear, ms | Encrypted, ms | Cost |")
                encryption(rate, workloads, 2 * args.rounds + 1)


if __name__ == "__main__":
    main()
