"""Times fine-tuning from Python beside PyTorch, and compares LoRA's loss curve with PEFT's.

It needs the hetr package, Transformers and PEFT. Each side runs in a process of its own, in turns.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import hetr

SIDES = ("hetr", "pytorch", "torch.compile")


def eager(model: Any, optimizer: torch.optim.Optimizer) -> Callable[..., torch.Tensor]:
    def step(**batch: torch.Tensor) -> torch.Tensor:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def distilbert(side: str, rows: int, tokens: int, steps: int) -> dict[str, float]:
    """With dropout, and a padding mask."""
    torch.manual_seed(0)
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (rows, 1))
    batch = {
        "input_ids": torch.randint(1000, 30000, (rows, tokens)) * mask,
        "attention_mask": mask.long(),
        "labels": torch.randint(2, (rows,)),
    }
    step: Callable[..., torch.Tensor]
    if side == "hetr":
        step = hetr.train_step(model, optimizer)
    else:
        step = eager(torch.compile(model) if side == "torch.compile" else model, optimizer)
    times = []
    for _ in range(steps + 2):
        start = time.perf_counter()
        step(**batch).item()
        times.append(1e3 * (time.perf_counter() - start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"first_ms": times[0], "step_ms": statistics.median(times[2:]), "peak_mib": peak}


def compare(arguments: argparse.Namespace) -> None:
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in arguments.sides}
    for _ in range(arguments.rounds):
        for side, found in runs.items():
            # An empty cache, as on the first day.
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
                command = [sys.executable, *sys.argv, "--side", side]
                output = subprocess.check_output(command, env=environment)
            found.append(json.loads(output))
    for side, found in runs.items():
        medians = {key: round(statistics.median(run[key] for run in found)) for key in found[0]}
        print(json.dumps({"workload": "distilbert", "peer": side} | medians))


def overhead() -> None:
    """What whole calls of tiny models take beyond the native call that is inside each."""
    x = torch.ones(1, 1)
    for count in (1, 100, 500):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(count)))
        step = hetr.train_step(model, torch.optim.AdamW(model.parameters()))
        for name, call in (("compile", hetr.compile(model)), ("train_step", step)):
            call(x), call(x)
            program = call._runner.latest
            assert program
            settings = step._runner.update.settings(program) if call is step else []  # type: ignore[union-attr]
            added = []
            for _ in range(1000):
                start = time.perf_counter()
                call(x)
                middle = time.perf_counter()
                program.native.run([x], settings)
                added.append((middle - start) - (time.perf_counter() - middle))
            median = round(1e6 * statistics.median(added))
            print(json.dumps({"workload": name, "parameters": 2 * count, "added_us": median}))


def lora(steps: int, devices: str | None) -> None:
    """On the project's own licence texts."""
    import peft

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (Path(__file__).parents[1] / "LICENSE-APACHE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    batches = ids[: len(ids) // 256 * 256].view(-1, 2, 128)
    curves, times = {}, {}
    for side in SIDES[:2]:
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8)).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        step = (
            hetr.train_step(model, optimizer, devices=devices)
            if side == "hetr"
            else eager(model, optimizer)
        )
        curve, own = [], []
        for number in range(steps):
            batch, start = batches[number % len(batches)], time.perf_counter()
            curve.append(step(input_ids=batch, labels=batch).item())
            own.append(1e3 * (time.perf_counter() - start))
        curves[side], times[side] = curve, round(statistics.median(own))
    gap = max(abs(a - b) for a, b in zip(*curves.values(), strict=True))
    ends = {side: [round(curve[0], 4), round(curve[-1], 4)] for side, curve in curves.items()}
    print(json.dumps({"workload": "lora", "losses": ends, "largest_gap": gap, "step_ms": times}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["distilbert", "overhead", "lora"])
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--devices")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.side:
        print(
            json.dumps(
                distilbert(arguments.side, arguments.rows, arguments.tokens, arguments.steps)
            )
        )
    elif arguments.workload == "distilbert":
        compare(arguments)
    elif arguments.workload == "overhead":
        overhead()
    else:
        lora(arguments.steps, arguments.devices)


if __name__ == "__main__":
    main()
