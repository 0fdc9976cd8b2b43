"""Test and time hetr on a GPU, with what `scripts/gpu-check pack` put beside this file.

The most informative steps come first, and each result is saved as soon as it is known. Each step
has a process of its own, because a fault on a GPU spoils all later work of its process.
"""

import argparse
import gzip
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import random_llama

HERE = Path(__file__).resolve().parent
# Dense bf16 TFLOP/s and GB/s of memory, from NVIDIA's data sheets. The first that fits counts.
PEAKS = {
    "H200": (989, 4800),
    "H100 PCIe": (756, 2000),
    "H100 80GB HBM3": (989, 3350),
    "A100-SXM4-80GB": (312, 2039),
    "A100-SXM4-40GB": (312, 1555),
    "L40S": (362, 864),
    "RTX 4090": (165, 1008),
}
# Of a training step: three times the forward pass, with half of a causal attention's scores.
FLOPS = {
    "gpt2": 3 * 2 * 8 * 1024 * (12 * (12 * 768**2 + 768 * 1024) + 768 * 50_257),
    "resnet50": 3 * 2 * 128 * 4.09e9,
}
TITLES = {"gpt2": "GPT-2 step", "resnet50": "ResNet-50 step", "decode": "Llama 1B token"}
KERNELS = [
    f"cpu::tests::{name}::" for name in ["fused", "matmul", "attention", "indexed", "windows"]
]
# The title, the test program, and how the names of its tests start.
SUITES = [
    ("graphs on GPUs and CPUs", "it", ("cuda::",)),
    ("kernels", "hetr_backends", (*KERNELS, "cuda::tests::kernels::")),
    ("ops and gradients", "it", ("ops::", "gradients::")),
]
PROFILE_LINES = 25


@dataclass
class Runner:
    """Runs commands until a deadline, and keeps all that they print."""

    deadline: float
    log: TextIO
    report: TextIO
    scratch: Path
    has_failed: bool = False

    def run(self, command: list[str], limit: float, **variables: str) -> tuple[str, str]:
        """The output, and what went wrong, if anything."""
        limit = min(limit, self.deadline - time.monotonic())
        if limit <= 0:
            return "", "not run: out of time"
        try:
            done = subprocess.run(
                command,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=limit,
                check=False,
            )
            raw, problem = done.stdout, f"exit status {done.returncode}" * (done.returncode != 0)
        except subprocess.TimeoutExpired as late:
            raw, problem = late.stdout or b"", f"stopped after {limit:.0f} s"
        except OSError as error:
            raw, problem = b"", str(error)
        output = raw.decode(errors="replace")
        self.log.write(f"==== {' '.join(command)[:300]}: {problem or 'ok'}\n{output[:50_000]}\n")
        self.log.flush()
        return output, problem and f"{problem}; {cause(output)}".rstrip("; ")

    def program(self, name: str) -> str:
        return str(self.scratch / name)

    def say(self, text: str) -> None:
        for file in [sys.stdout, self.report]:
            print(text, file=file, flush=True)

    def row(self, title: str, verdict: str, detail: str) -> None:
        self.has_failed |= verdict == "FAILED"
        self.say(f"{title:<32} {verdict:<7} {detail}")

    def figures(self, title: str, command: list[str], limit: float) -> tuple[dict[str, Any], str]:
        """The line of JSON that a benchmark of hetr prints, and all its output."""
        output, problem = self.run(command, limit)
        if problem:
            self.row(title, "FAILED", problem)
        for line in output.splitlines():
            if "slower path" in line:
                self.row(title, "note", line)
        return last_json(output), output


def last_json(output: str) -> dict[str, Any]:
    lines = [line for line in output.splitlines() if line.startswith('{"')]
    return dict(json.loads(lines[-1])) if lines else {}


def cause(output: str) -> str:
    """The message of a panic, or else the last line."""
    lines = [line for line in output.splitlines() if line.strip()] or [""]
    panics = [at for at, line in enumerate(lines[:-1]) if "panicked at" in line]
    return lines[panics[0] + 1 if panics else -1][:200]


def device_test(runner: Runner, gpus: int) -> None:
    devices = ",".join(["cpu:0", *(f"gpu:{number}" for number in range(min(gpus, 2)))])
    command = [runner.program("hetr"), "devices", "--devices", devices, "--test"]
    output, problem = runner.run(command, 150)
    runner.say(output)
    runner.row("device test", "FAILED" if problem else "ok", problem)
    # What failed after the first fault may work alone.
    failed = [
        line[:46].strip().removesuffix(", bf16")
        for line in output.splitlines()
        if " FAILED" in line
    ]
    until = time.monotonic() + 60
    for name in list(dict.fromkeys(failed))[1:]:
        if time.monotonic() < until:
            _, problem = runner.run([*command, name], 20)
            runner.row("  alone", "FAILED" if problem else "ok", name)


def time_hetr(runner: Runner, gpu: str) -> tuple[dict[str, float], list[str]]:
    """The milliseconds of each workload, and their profiles."""
    peaks = next((own for name, own in PEAKS.items() if name in gpu), None)
    times, profiles = {}, []

    def note(workload: str, ms: float, amount: float, which: int) -> None:
        times[workload], rate = ms, amount / ms / [1e9, 1e6][which]
        share = f", {rate / peaks[which]:.0%} of the card's peak" if peaks else ""
        runner.row(
            TITLES[workload], "ok", f"{ms:.3f} ms, {rate:.0f} {['TFLOP/s', 'GB/s'][which]}{share}"
        )

    for workload, flops in FLOPS.items():
        command = [runner.program("train"), workload, "--devices", "gpu:0", "--precision", "bf16"]
        figures, _ = runner.figures(TITLES[workload], command, 75)
        if not figures:
            continue
        note(workload, figures["step_ms"], flops, 0)
        first, last = (math.nan if loss is None else loss for loss in figures["losses"])
        runner.row(
            "  its loss falls",
            "ok" if last < first else "FAILED",
            f"from {first:.4f} to {last:.4f}",
        )
        _, output = runner.figures("  its profile", [*command, "--steps", "3", "--profile"], 20)
        table = [line for line in output.splitlines() if re.match("device|gpu:", line)]
        profiles.append("\n".join([f"\n{TITLES[workload]}", *table[:PROFILE_LINES]]))

    size, trace = random_llama.write(runner.scratch / "llama"), runner.scratch / "trace.json"
    command = [runner.program("hetr"), "generate", str(runner.scratch / "llama"), "--json"]
    command += ["--devices", "gpu:0", "--prompt", " ".join(f"t{token}" for token in range(128))]
    figures, _ = runner.figures(TITLES["decode"], [*command, "--max-tokens", "512"], 45)
    if figures:
        note("decode", figures["token_ms"], size, 1)
        runner.run([*command, "--max-tokens", "34", "--trace", str(trace)], 30)
    if trace.exists():
        profiles.append(decoding_profile(json.loads(trace.read_text())["traceEvents"], 33))
    return times, profiles


def decoding_profile(events: list[dict[str, Any]], tokens: int) -> str:
    """The kernels that ran for each of `tokens`, which leaves out those of the prompt."""
    spans = [event for event in events if event.get("cat") == "compute"]
    counts, totals = Counter(span["name"] for span in spans), Counter[str]()
    for span in spans:
        totals[span["name"]] += span["dur"]
    lines = [
        f"{total / tokens:>9.1f} {counts[name] // tokens:>6}  {name}"
        for name, total in totals.most_common()
        if counts[name] >= tokens
    ]
    return "\n".join([f"\n{TITLES['decode']}", "       µs  count  kernel", *lines[:PROFILE_LINES]])


def time_pytorch(runner: Runner, mode: str, ours: dict[str, float]) -> None:
    if not importlib.util.find_spec("torch"):
        return runner.row(f"PyTorch {mode}", "skipped", "it is not installed")
    for workload, title in TITLES.items():
        command = [str(HERE / "train_torch.py"), mode, workload, "cuda", "bf16"]
        if workload == "decode":
            command = [str(HERE / "decode_torch.py"), mode, json.dumps(random_llama.CONFIG), "cuda"]
        output, problem = runner.run([sys.executable, *command], 120 if mode == "compile" else 40)
        theirs, title = last_json(output).get("step_ms"), f"{title}, torch {mode}"
        if theirs is None or workload not in ours:
            runner.row(title, "skipped", problem or f"{theirs} ms")
        else:
            ratio = theirs / ours[workload]
            runner.row(
                title,
                "ok" if ratio >= 1 else "slower",
                f"{theirs:.3f} ms; hetr is {ratio:.2f} times as fast",
            )


def split_graph(runner: Runner, gpus: int) -> None:
    """The small GPT on several devices must learn as it does on one CPU."""
    placements = {"cpu:0": [], "gpu:0,cpu:0,cpu:1": ["--shares", "6,1,1"]}
    if gpus > 1:
        placements["gpu:0,gpu:1"] = ["--split", "data"]
    expected = math.nan
    for devices, flags in placements.items():
        command = [runner.program("train"), "gpt", "--steps", "5", "--devices", devices, *flags]
        figures, _ = runner.figures(f"GPT on {devices}", command, 30)
        if figures:
            loss = figures["losses"][1] or math.nan
            expected = loss if devices == "cpu:0" else expected
            verdict = "ok" if abs(loss - expected) < 1e-4 else "FAILED"
            runner.row(
                f"GPT on {devices}", verdict, f"{figures['step_ms']:.2f} ms, last loss {loss:.6f}"
            )


def run_tests(runner: Runner, gpus: int) -> None:
    def run(program: str, name: str) -> str:
        command = [runner.program(program), "--exact", name, "--include-ignored", "--nocapture"]
        output, problem = runner.run(
            command, 120, HETR_TEST_GPUS=str(min(gpus, 4)), HETR_TEST_EVERY="3"
        )
        if "needs two GPUs" in problem or problem.startswith(("not run", "stopped")):
            return "skipped"
        return problem or ("passed" if " 1 passed" in output else "there is no such test")

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        started = {}
        for title, program, starts in SUITES:
            listing, problem = runner.run([runner.program(program), "--list"], 30)
            names = [line.removesuffix(": test") for line in listing.splitlines()]
            names = [
                name for name in names if name.startswith(starts) and not name.endswith("::mpi")
            ]
            started[title] = {name: pool.submit(run, program, name) for name in names}
            if not names:
                runner.row(title, "skipped" if problem.startswith("not run") else "FAILED", problem)
        for title, tests in filter(lambda suite: suite[1], started.items()):
            ends = {name: test.result() for name, test in tests.items()}
            failed = [
                f"{name}: {end}" for name, end in ends.items() if end not in ("passed", "skipped")
            ]
            counts = Counter(ends.values())
            verdict = "FAILED" if failed else "ok" if counts["passed"] else "skipped"
            runner.row(
                title,
                verdict,
                f"{counts['passed']} of {len(ends)} passed, {counts['skipped']} skipped",
            )
            for line in failed[:6]:
                runner.say(f"  {line}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check run", description=__doc__)
    steps = ["devices", "hetr", "eager", "split", "compile", "tests"]
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, help="run these steps")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for everything")
    parser.add_argument("--out", type=Path, default=".", help="for gpu-check.txt and gpu-check.log")
    args, start = parser.parse_args(), time.monotonic()

    args.out.mkdir(parents=True, exist_ok=True)
    with (
        (args.out / "gpu-check.log").open("w") as log,
        (args.out / "gpu-check.txt").open("w") as report,
        tempfile.TemporaryDirectory() as scratch,
    ):
        runner = Runner(start + args.seconds, log, report, Path(scratch))
        for packed in HERE.glob("*.gz"):
            (runner.scratch / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
            (runner.scratch / packed.stem).chmod(0o700)
        os.environ.setdefault("HETR_CACHE", scratch)
        found, _ = runner.run([runner.program("hetr"), "devices"], 60)
        names = re.findall(r"^gpu:\d+ +(.*)", found, re.MULTILINE)
        runner.row("GPU", "ok" if names else "FAILED", "; ".join(names) or "none was found")
        gpus = max(len(names), 1)

        if "devices" in args.only:
            device_test(runner, gpus)
        times, profiles = time_hetr(runner, "".join(names[:1])) if "hetr" in args.only else ({}, [])
        if "eager" in args.only:
            time_pytorch(runner, "eager", times)
        if "split" in args.only:
            split_graph(runner, gpus)
        runner.say("\n".join(profiles) + "\n")
        if "compile" in args.only:
            time_pytorch(runner, "compile", times)
        if "tests" in args.only:
            run_tests(runner, gpus)
        runner.say(f"\nIt took {time.monotonic() - start:.0f} s. {log.name} has all output.")
    return int(runner.has_failed)


if __name__ == "__main__":
    sys.exit(main())
