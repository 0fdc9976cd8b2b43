"""Compares `hetr train` on exported models with PyTorch, and its .onnx output with ONNX Runtime.

Needs torch, onnxscript and onnxruntime.

python check_training.py HETR [FLAG ...]
"""

import copy
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

STEPS, BATCH, TOLERANCE = 10, 6, 1e-4
RULES = {"sgd": (torch.optim.SGD, 0.1), "adamw": (torch.optim.AdamW, 1e-3)}


class Block(nn.Module):
    """A key's bias has no gradient but rounding, which AdamW would magnify, so there is none."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def build(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    rows = STEPS * BATCH
    if name == "cnn":
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, stride=2, groups=2), nn.ReLU(),
            nn.Flatten(), nn.Linear(16 * 3 * 3, 10),
        )  # fmt: skip
        return model, torch.randn(rows, 3, 16, 16), torch.randint(10, (rows,))
    model = nn.Sequential(nn.Embedding(50, 32), Block(), Block(), nn.Linear(32, 50))
    return model, torch.randint(50, (rows, 12)), torch.randint(50, (rows, 12))


def export(model: nn.Module, x: Tensor, path: Path, dynamo: bool, optimize: bool = False) -> None:
    torch.onnx.export(
        model, (x[:2],), path, input_names=["x"], output_names=["output"], verbose=False,
        dynamic_axes={"x": {0: "batch"}}, dynamo=dynamo, optimize=optimize,
        do_constant_folding=False, training=torch.onnx.TrainingMode.PRESERVE,
    )  # fmt: skip


class Hetr:
    def __init__(self, command: list[str], folder: Path) -> None:
        self.command, self.folder = command, folder

    def __call__(self, line: str) -> None:
        words = [str(Path(self.command[0]).resolve()), *line.split(), *self.command[1:]]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL, cwd=self.folder)

    def train(self, flags: str) -> None:
        self(f"train model.onnx --data data.npz --label y --loss cross-entropy {flags}")


def relative(actual: ArrayLike, expected: ArrayLike) -> float:
    """The largest difference, as a part of the largest expected value unless that is zero."""
    error = abs(np.asarray(actual) - np.asarray(expected)).max() / (np.abs(expected).max() or 1)
    return math.inf if np.isnan(error) else float(error)  # `max` would pass over a NaN.


def weight_difference(model: nn.Module, path: Path) -> float:
    trained = np.load(path)
    return max(relative(trained[name], w.detach().numpy()) for name, w in model.named_parameters())


def entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def plain(name: str, rule: str, dynamo: bool, hetr: Hetr) -> float:
    """Ten steps at a constant rate."""
    model, x, y = build(name)
    export(model, x, hetr.folder / "model.onnx", dynamo)
    np.savez(hetr.folder / "data.npz", x=x.numpy(), y=y.numpy())
    make, rate = RULES[rule]
    flags = f"--optimizer {rule} --lr {rate} --batch {BATCH} --steps {STEPS} --no-shuffle"
    hetr.train(f"{flags} -o weights.npz")

    optimizer = make(model.parameters(), rate)
    for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimizer.zero_grad()
        entropy(model, inputs, labels).backward()
        optimizer.step()
    return weight_difference(model, hetr.folder / "weights.npz")


def controlled(name: str, schedule: str, dynamo: bool, hetr: Hetr) -> float:
    """All the controls at once, against batches of 15 in PyTorch. The last has 5 and 3 samples."""
    model, x, y = build(name)
    y[torch.rand(y.shape) < 0.3] = -100
    y[5:10] = -100
    export(model, x, hetr.folder / "model.onnx", dynamo)
    np.savez(hetr.folder / "data.npz", x=x.numpy(), y=y.numpy())
    hetr.train(
        f"--optimizer sgd --lr 0.5 --warm-up 3 --schedule {schedule} --clip-norm 0.7 --batch 5 "
        "--accumulate 3 --epochs 4 --hold-out 0.12 --keep-best --only *weight --no-shuffle "
        "--log log.jsonl --report-every 1 -o weights.npz"
    )

    def factor(step: int) -> float:
        progress = (step - 3) / (16 - 3)
        decayed = 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return (step + 1) / 3 if step < 3 else decayed

    weights = [w for key, w in model.named_parameters() if key.endswith("weight")]
    optimizer = torch.optim.SGD(weights, 0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    steps, epochs = [], []
    for _ in range(4):
        for inputs, labels in zip(x[:53].split(15), y[:53].split(15), strict=True):
            optimizer.zero_grad()
            (loss := entropy(model, inputs, labels)).backward()
            norm = nn.utils.clip_grad_norm_(weights, 0.7)
            steps.append([loss.item(), norm.item(), scheduler.get_last_lr()[0]])
            optimizer.step()
            scheduler.step()
        epochs.append((entropy(model, x[53:], y[53:]).item(), copy.deepcopy(model)))

    log = [json.loads(line) for line in (hetr.folder / "log.jsonl").read_text().splitlines()]
    log = [line for line in log if line["rank"] == 0]
    logged = [
        [line["metrics"]["loss"], line["gradient_norm"], line["learning_rate"]]
        for line in log
        if line["kind"] == "steps"
    ]
    validated = [line["validation"]["loss"] for line in log if line["kind"] == "epoch"]
    _, best = min(epochs, key=lambda epoch: epoch[0])
    return max(
        weight_difference(best, hetr.folder / "weights.npz"),
        relative(logged, steps),
        relative(validated, [loss for loss, _ in epochs]),
    )


def written(dynamo: bool, optimize: bool, hetr: Hetr) -> float:
    """A model in training mode, with equal weights, against `hetr run --weights`."""
    # The older exporter fails on dropout of channels.
    channels = nn.Dropout2d(0.2) if dynamo else nn.Identity()
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.BatchNorm2d(8), channels, nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(8 * 7 * 7, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(0.3),
        nn.LayerNorm(16), nn.Linear(16, 10),
    )  # fmt: skip
    _, x, y = build("cnn")
    export(model, x, hetr.folder / "model.onnx", dynamo, optimize)
    np.savez(hetr.folder / "data.npz", x=x.numpy(), y=y.numpy())
    for output in ["weights.npz", "tuned.onnx"]:
        hetr.train(f"--lr 0.01 --batch {BATCH} --steps {STEPS} -o {output}")
    hetr("run model.onnx --inputs data.npz --weights weights.npz -o out.npz")
    session = onnxruntime.InferenceSession(hetr.folder / "tuned.onnx")
    (actual,) = session.run(None, {"x": x.numpy()})
    return relative(actual, np.load(hetr.folder / "out.npz")["output"])


def main() -> None:
    checks: dict[str, Callable[[Hetr], float]] = {}
    for dynamo, exporter in [(False, "old exporter"), (True, "new exporter")]:
        for name, schedule in [("cnn", "linear"), ("transformer", "cosine")]:
            for rule in RULES:
                checks[f"{name}, {rule}, {exporter}"] = partial(plain, name, rule, dynamo)
            checks[f"{name}, controls, {exporter}"] = partial(controlled, name, schedule, dynamo)
        checks[f"written, {exporter}"] = partial(written, dynamo, False)
    checks["written, new exporter, optimized"] = partial(written, True, True)

    worst = 0.0
    for title, check in checks.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            found = check(Hetr(sys.argv[1:], Path(folder)))
        print(f"{title}: {found:.1e}")
        worst = max(worst, found)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
