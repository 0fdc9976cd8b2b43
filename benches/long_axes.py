"""Times the examples that split a long axis, on one device and on two, each with one thread."""

import argparse
import os
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / "examples"
WORKLOADS = [
    ["unet", "--size", "1024"],
    ["long_context", "--tokens", "8192", "--heads", "1"],
    ["long_context", "--tokens", "8192", "--heads", "2"],
    ["experts"],
]


def seconds(workload: list[str], devices: str) -> float:
    """The median step of one run, without the first."""
    flags = ["--steps", "6", "--threads", "1", "--memory", "8GiB", "--devices", devices]
    command = [str(EXAMPLES / workload[0]), *workload[1:], *flags]
    lines = subprocess.check_output(command, text=True).splitlines()
    steps = [float(line.split()[-2]) for line in lines if line.startswith("step ")]
    return statistics.median(steps[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-build", action="store_true")
    args = parser.parse_args()
    if not args.no_build:
        subprocess.run(["cargo", "build", "--release", "--examples"], cwd=ROOT, check=True)
    for workload in WORKLOADS:
        rounds = [
            (seconds(workload, "cpu:0"), seconds(workload, "cpu:0,cpu:1"))
            for _ in range(args.rounds)
        ]
        one, two = (statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = sorted(alone / split for alone, split in rounds)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{' '.join(workload):40} one {one:.3f} s  two {two:.3f} s  ratio {spread}")


if __name__ == "__main__":
    main()
