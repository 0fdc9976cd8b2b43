"""Test and time hetr on a GPU, with what `scripts/gpu-check pack` put beside this file.

The most informative steps come first, and each result is saved as soon as it is known. Each step
has a process of its own, because a fault on a GPU spoils all later work of its process.
"""

import argparse
import importlib.util
import json
import lzma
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
TITLES = {
    "gpt2": "GPT-2 step",
    "resnet50": "ResNet-50 step",
    "decode": "Llama 1B token",
    "blocks": "Q4_K_M token",
}
# The file of each decoding workload, what writes it, and a prompt of 128 tokens.
MODELS = {
    "decode": ("llama", random_llama.write, " ".join(f"t{token}" for token in range(128))),
    "blocks": ("llama.gguf", random_llama.write_gguf, "x" * 124),
}
# What wgpu should reach of CUDA's rate of decoding.
WGPU_TARGET = 0.5
KERNELS = ["fused", "matmul", "attention", "indexed", "windows", "paged", "quantized"]
# For each kind of device, the variable that has tests use it, and its back end's own tests.
BACK_ENDS = {
    "gpu": ("HETR_TEST_GPUS", "cuda::tests::kernels::"),
    "wgpu": ("HETR_TEST_WGPU", "wgpu::tests::"),
}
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


def device_test(runner: Runner, devices: list[str]) -> None:
    command = [runner.program("hetr"), "devices", "--devices", ",".join(devices), "--test"]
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


def time_hetr(runner: Runner, device: str, card: str) -> tuple[dict[str, float], list[str]]:
    """The milliseconds of each workload, and their profiles."""
    peaks = next((own for name, own in PEAKS.items() if name in card), None)
    titles = {workload: f"{title} on {device}" for workload, title in TITLES.items()}
    times, profiles = {}, []

    def note(workload: str, ms: float, amount: float, which: int) -> None:
        times[workload], rate = ms, amount / ms / [1e9, 1e6][which]
        share = f", {rate / peaks[which]:.0%} of the card's peak" if peaks else ""
        runner.row(
            titles[workload], "ok", f"{ms:.3f} ms, {rate:.0f} {['TFLOP/s', 'GB/s'][which]}{share}"
        )

    for workload, flops in FLOPS.items():
        command = [runner.program("train"), workload, "--devices", device, "--precision", "bf16"]
        figures, _ = runner.figures(titles[workload], command, 75)
        if not figures:
            continue
        note(workload, figures["step_ms"], flops, 0)
        first, last = (math.nan if loss is None else loss for loss in figures["losses"])
        runner.row(
            "  its loss falls",
            "ok" if last < first else "FAILED",
            f"from {first:.4f} to {last:.4f}",
        )
        _, output = runner.figures("  its profile", [*command, "--steps", "3", "--profile"], 30)
        table = [line for line in output.splitlines() if re.match("device|w?gpu:", line)]
        profiles.append("\n".join([f"\n{titles[workload]}", *table[:PROFILE_LINES]]))

    for workload, (name, write, prompt) in MODELS.items():
        model, trace = runner.scratch / name, runner.scratch / f"{workload}-{device}.json"
        command = [runner.program("hetr"), "generate", str(model), "--json", "--prompt", prompt]
        size, command = write(model), [*command, "--devices", device]
        figures, _ = runner.figures(titles[workload], [*command, "--max-tokens", "512"], 45)
        if figures:
            note(workload, figures["token_ms"], size, 1)
            runner.run([*command, "--max-tokens", "34", "--trace", str(trace)], 30)
        if trace.exists():
            events = json.loads(trace.read_text())["traceEvents"]
            profiles.append(f"\n{titles[workload]}\n{decoding_profile(events, 33)}")
    return times, profiles


def beside_cuda(runner: Runner, ours: dict[str, float], cuda: dict[str, float]) -> None:
    for workload in filter(cuda.__contains__, ours):
        ratio = cuda[workload] / ours[workload]
        verdict = "slower" if workload in MODELS and ratio < WGPU_TARGET else "ok"
        runner.row(f"{TITLES[workload]}, wgpu", verdict, f"{ratio:.2f} of CUDA's rate")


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
    return "\n".join(["       µs  count  kernel", *lines[:PROFILE_LINES]])


def time_pytorch(runner: Runner, mode: str, ours: dict[str, float]) -> None:
    if not importlib.util.find_spec("torch"):
        return runner.row(f"PyTorch {mode}", "skipped", "it is not installed")
    for workload in [*FLOPS, "decode"]:
        command = [str(HERE / "train_torch.py"), mode, workload, "cuda", "bf16"]
        if workload == "decode":
            command = [str(HERE / "decode_torch.py"), mode, json.dumps(random_llama.CONFIG), "cuda"]
        output, problem = runner.run([sys.executable, *command], 120 if mode == "compile" else 40)
        theirs, title = last_json(output).get("step_ms"), f"{TITLES[workload]}, torch {mode}"
        if theirs is None or workload not in ours:
            runner.row(title, "skipped", problem or f"{theirs} ms")
        else:
            ratio = theirs / ours[workload]
            runner.row(
                title,
                "ok" if ratio >= 1 else "slower",
                f"{theirs:.3f} ms; hetr is {ratio:.2f} times as fast",
            )


def split_graph(runner: Runner, gpus: list[str]) -> None:
    """The small GPT on several devices must learn as it does on one CPU."""
    placements = {"cpu:0": [], f"{gpus[0]},cpu:0,cpu:1": ["--shares", "6,1,1"]}
    if len(gpus) > 1:
        placements[",".join(gpus)] = ["--split", "data"]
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


def run_tests(runner: Runner, kind: str, count: int) -> None:
    variable, own = BACK_ENDS[kind]
    # The title, the test program, and how the names of its tests start.
    suites = [
        (f"{kind}: graphs with CPUs", "it", ("gpus::",)),
        (f"{kind}: kernels", "hetr_backends", (own, *(f"cpu::tests::{it}::" for it in KERNELS))),
        (f"{kind}: ops and gradients", "it", ("ops::", "gradients::")),
    ]

    def run(program: str, name: str) -> str:
        command = [runner.program(program), "--exact", name, "--include-ignored", "--nocapture"]
        variables = {variable: str(min(count, 4)), "HETR_TEST_EVERY": "3"}
        output, problem = runner.run(command, 120, **variables)
        if "needs two GPUs" in problem or problem.startswith(("not run", "stopped")):
            return "skipped"
        return problem or ("passed" if " 1 passed" in output else "there is no such test")

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        started = {}
        for title, program, starts in suites:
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
    steps = ["devices", "hetr", "wgpu", "eager", "split", "compile", "tests"]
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
        for packed in HERE.glob("*.xz"):
            (runner.scratch / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
            (runner.scratch / packed.stem).chmod(0o700)
        os.environ.setdefault("HETR_CACHE", scratch)
        found, _ = runner.run([runner.program("hetr"), "devices"], 60)
        lines = re.findall(r"^(w?gpu):(\d+) +(.*)", found, re.MULTILINE)
        real = [line for line in lines if not re.search("software|cannot be used", line[2])]
        runner.row("GPU", "ok" if real else "FAILED", "; ".join(line[2] for line in real) or "none")
        cards = {kind: [card for own, _, card in real if own == kind] for kind in BACK_ENDS}
        gpus = [f"{kind}:{number}" for kind, number, _ in real if int(number) < 2]
        if not cards["wgpu"]:
            runner.row("wgpu", "skipped", "no GPU has a driver for it")

        if "devices" in args.only:
            device_test(runner, ["cpu:0", *gpus])
        times, profiles = dict[str, float](), list[str]()
        if "hetr" in args.only and cards["gpu"]:
            times, profiles = time_hetr(runner, "gpu:0", cards["gpu"][0])
        if "wgpu" in args.only and cards["wgpu"]:
            ours, more = time_hetr(runner, "wgpu:0", cards["wgpu"][0])
            beside_cuda(runner, ours, times)
            profiles += more
        if "eager" in args.only and cards["gpu"]:
            time_pytorch(runner, "eager", times)
        if "split" in args.only and gpus:
            split_graph(runner, gpus)
        runner.say("\n".join(profiles) + "\n")
        if "compile" in args.only and cards["gpu"]:
            time_pytorch(runner, "compile", times)
        for kind in filter(cards.get, BACK_ENDS if "tests" in args.only else []):
            run_tests(runner, kind, len(cards[kind]))
        runner.say(f"\nIt took {time.monotonic() - start:.0f} s. {log.name} has all output.")
    return int(runner.has_failed)


if __name__ == "__main__":
    sys.exit(main())
