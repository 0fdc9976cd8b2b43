"""Run the tests and benchmarks that `scripts/gpu-check pack` put beside this file, on a GPU.

Each test has a process of its own, because a fault on a GPU spoils all later work of its process.
"""

import argparse
import gzip
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

HERE = Path(__file__).resolve().parent
KERNELS = [f"cpu::tests::{name}::" for name in ["fused", "matmul", "attention", "indexed"]]
# The title, the test program, and how the names of its tests start.
SUITES = [
    ("kernels", "hetr_backends", (*KERNELS, "cuda::tests::kernels::")),
    ("graphs on GPUs and CPUs", "it", ("cuda::",)),
    ("ops", "it", ("ops::",)),
    ("gradients", "it", ("gradients::",)),
]
PLACEMENTS = "cuda::any_mix_of_cpus_and_gpus_gives_the_reference_answer::threads"
WORKLOADS = ["mlp", "cnn", "gpt"]
# The part of the time limit that the tests may take.
TESTS_SHARE = 0.55

Row = tuple[str, str, str]


@dataclass
class Runner:
    """Runs commands until a deadline, and logs the output of those that fail."""

    deadline: float
    log: TextIO
    scratch: Path

    def unpack(self, name: str) -> str:
        """The path of a program, which is packed to keep the folder small."""
        path = self.scratch / name
        if not path.exists():
            path.write_bytes(gzip.decompress((HERE / f"{name}.gz").read_bytes()))
            path.chmod(0o700)
        return str(path)

    def run(self, command: list[str], env: dict[str, str], limit: float) -> tuple[str, str]:
        """The output, and what went wrong, if anything."""
        limit = min(limit, self.deadline - time.monotonic())
        if limit <= 0:
            return "", "not run: out of time"
        try:
            done = subprocess.run(command, env=env, capture_output=True, timeout=limit, check=False)
            out, err = done.stdout, done.stderr
            problem = f"exit status {done.returncode}" if done.returncode else ""
        except subprocess.TimeoutExpired as late:
            out, err, problem = late.stdout or b"", late.stderr or b"", f"over {limit:.0f} s"
        except OSError as error:
            out, err, problem = b"", b"", str(error)
        printed = err.decode(errors="replace")
        if problem:
            self.log.write(f"==== {' '.join(command)}: {problem}\n{printed[:20_000]}\n")
            self.log.flush()
            return "", f"{problem}; {cause(printed)}".rstrip("; ")
        return out.decode(errors="replace") + printed, ""


def cause(printed: str) -> str:
    """The message of a panic, or else the last line."""
    lines = [line for line in printed.splitlines() if line.strip()] or [""]
    panics = [at for at, line in enumerate(lines[:-1]) if "panicked at" in line]
    return lines[panics[0] + 1 if panics else -1][:160]


def library_path() -> str:
    """The user's, then the libraries that come with PyTorch, then the toolkit's."""
    wheels = importlib.util.find_spec("nvidia")
    roots = list(wheels.submodule_search_locations or []) if wheels else []
    folders = [str(lib) for root in roots for lib in sorted(Path(root).glob("*/lib"))]
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    return ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders, toolkit]))


def find_gpus(runner: Runner) -> tuple[list[str], str]:
    """Their names as PyTorch has them, and why there are none."""
    script = (
        "import torch; torch.cuda.init()\n"
        "for i in range(torch.cuda.device_count()): print('gpu:', torch.cuda.get_device_name(i))"
    )
    output, problem = runner.run([sys.executable, "-c", script], dict(os.environ), 60)
    return [line[5:] for line in output.splitlines() if line.startswith("gpu: ")], problem


def run_tests(runner: Runner, env: dict[str, str], jobs: int, seeds: int) -> list[Row]:
    def run(program: str, name: str, extra: dict[str, str]) -> str:
        command = [runner.unpack(program), "--exact", name, "--include-ignored", "--nocapture"]
        output, problem = runner.run(command, env | extra, 240)
        if "needs two GPUs" in problem or "needs a system without CUDA" in problem:
            return "skipped"
        return problem or ("passed" if " 1 passed" in output else "there is no such test")

    rows: list[Row] = []
    with ThreadPoolExecutor(jobs) as pool:
        started = {}
        for title, program, starts in SUITES:
            listing, problem = runner.run([runner.unpack(program), "--list"], env, 30)
            names = [line.removesuffix(": test") for line in listing.splitlines()]
            names = [it for it in names if it.startswith(starts) and not it.endswith("::mpi")]
            started[title] = {it: pool.submit(run, program, it, {}) for it in names}
            if not names:
                rows.append((title, "FAILED", problem or "no tests"))
        spans = [
            f"{first}..{min(first + 25, 100 + seeds)}" for first in range(100, 100 + seeds, 25)
        ]
        started[f"{seeds} more random placements"] = {
            f"HETR_SEEDS={it}": pool.submit(run, "it", PLACEMENTS, {"HETR_SEEDS": it})
            for it in spans
        }
        for title, tests in filter(lambda suite: suite[1], started.items()):
            ends = {name: test.result() for name, test in tests.items()}
            failed = {name: end for name, end in ends.items() if end not in ("passed", "skipped")}
            passed, skipped = (list(ends.values()).count(it) for it in ("passed", "skipped"))
            counts = f"{passed} of {len(ends)} passed" + f", {skipped} skipped" * (skipped > 0)
            rows.append((title, "FAILED" if failed else "ok", counts))
            rows += [("", "", f"{name}: {end}") for name, end in list(failed.items())[:4]]
    return rows


def run_benchmarks(runner: Runner, env: dict[str, str]) -> list[Row]:
    def step_ms(command: list[str], env: dict[str, str]) -> float | str:
        output, problem = runner.run(command, env, 45)
        lines = [line for line in output.splitlines() if line.startswith('{"workload"')]
        return float(json.loads(lines[-1])["step_ms"]) if lines else problem or "no result"

    rows: list[Row] = []
    for precision, flags in [("f32", []), ("tf32", ["--tf32"])]:
        for workload in WORKLOADS:
            ours = step_ms([runner.unpack("train"), workload, "--devices", "gpu:0", *flags], env)
            peer = [sys.executable, str(HERE / "train_torch.py"), "eager", workload, "cuda"]
            theirs = step_ms([*peer, precision], dict(os.environ))
            shown = [it if isinstance(it, str) else f"{it:.3f} ms" for it in (ours, theirs)]
            verdict, detail = "FAILED", f"hetr {shown[0]}, PyTorch eager {shown[1]}"
            if isinstance(ours, float) and isinstance(theirs, float):
                verdict = "ok" if ours <= theirs else "slower"
                detail += f": {theirs / ours:.2f} times as fast"
            rows.append((f"{workload} step, {precision}", verdict, detail))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check run", description=__doc__)
    parser.add_argument("--seconds", type=float, default=450, help="the limit for everything")
    parser.add_argument("--seeds", type=int, default=400, help="further random placements")
    parser.add_argument("--log", type=Path, default="gpu-check.log", help="for all of each failure")
    args, start = parser.parse_args(), time.monotonic()

    with args.log.open("w") as log, tempfile.TemporaryDirectory() as scratch:
        runner = Runner(start + TESTS_SHARE * args.seconds, log, Path(scratch))
        # A program cannot start while a process forked meanwhile has it open for writing.
        for _, program, _ in SUITES:
            runner.unpack(program)
        gpus, problem = find_gpus(runner)
        rows = [("GPU", "ok", ", ".join(gpus)) if gpus else ("GPU", "FAILED", problem or "none")]
        env = os.environ | {
            "LD_LIBRARY_PATH": library_path(),
            "HETR_TEST_GPUS": str(min(max(len(gpus), 1), 4)),
            "HETR_CACHE": scratch,
            "RUST_BACKTRACE": "0",
        }
        rows += run_tests(runner, env, min(os.cpu_count() or 1, 8), args.seeds)
        runner.deadline = start + args.seconds
        rows += run_benchmarks(runner, env)

    width = max(len(title) for title, _, _ in rows)
    for title, verdict, detail in rows:
        print(f"{title:<{width}}  {verdict:<6}  {detail}")
    print(f"\nIt took {time.monotonic() - start:.0f} s. Failures are in full in {args.log}.")
    return int(any(verdict == "FAILED" for _, verdict, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
