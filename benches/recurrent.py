"""Times an LSTM in hetr, ONNX Runtime and PyTorch, which take turns, and compares their results.

python recurrent.py [--hetr PROGRAM] [--rounds N] [CELL,STEPS,BATCH,HIDDEN ...]

It needs torch, onnx and onnxruntime.
"""

import argparse
import copy
import json
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from compare import HETR

SHAPES = [(1, 32), (1, 128), (8, 64), (16, 256)]
CASES = [f"LSTM,{steps},{batch},{hidden}" for batch, hidden in SHAPES for steps in (3000, 20000)]
FEATURES, CLASSES, RATE, STEPS = 32, 4, 0.1, 4


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self, cell: str, hidden: int) -> None:
        super().__init__()
        self.layer = getattr(nn, cell)(FEATURES, hidden, batch_first=True)
        self.head = nn.Linear(hidden, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x)[0])


def best_ms(step: Callable[[], object]) -> float:
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    # Their threads spin for a while, on the cores that the next contender needs.
    time.sleep(0.3)
    return min(times) * 1e3


def race(case: str, hetr: str, rounds: int, folder: Path) -> None:
    cell, *sizes = case.split(",")
    steps, batch, hidden = map(int, sizes)
    torch.manual_seed(0)
    model, x = Tagger(cell, hidden), torch.randn(batch, steps, FEATURES)
    labels = (x[..., :CLASSES] + x[..., :CLASSES].roll(1, 1)).argmax(-1)
    axes = {"x": {0: "batch", 1: "time"}}
    file = folder / "model.onnx"
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(model, (x[:1, :5],), file, dynamo=False, do_constant_folding=False, **names)
    np.savez(folder / "x.npz", x=x.numpy())
    np.savez(folder / "data.npz", x=x.numpy(), t=labels.numpy())
    session = onnxruntime.InferenceSession(file)
    trained: list[nn.Module] = []

    def command(line: str) -> bytes:
        return subprocess.check_output([hetr, *line.split()], cwd=folder, stderr=subprocess.DEVNULL)

    def hetr_trains() -> float:
        (folder / "log").unlink(missing_ok=True)
        flags = f"--optimizer sgd --lr {RATE} --epochs {STEPS} --batch {batch} --log log"
        command(f"train model.onnx --data data.npz --label t --loss cross-entropy {flags} -o w.npz")
        lines = map(json.loads, (folder / "log").read_text().splitlines())
        return float(1e3 * batch / max(line["samples_per_second"] for line in lines))

    def torch_trains() -> float:
        trained[:] = [copy.deepcopy(model)]
        optimizer = torch.optim.SGD(trained[0].parameters(), RATE)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained[0](x).flatten(0, 1), labels.flatten()).backward()
            optimizer.step()

        return best_ms(step)

    bench = f"bench model.onnx --inputs x.npz --calls {STEPS} --json"
    contenders: dict[str, Callable[[], float]] = {
        "hetr": lambda: json.loads(command(bench))["best_ms"],
        "onnxruntime": lambda: best_ms(lambda: session.run(None, {"x": x.numpy()})),
        "torch": lambda: best_ms(torch.inference_mode()(lambda: model(x))),
        "hetr trains": hetr_trains,
        "torch trains": torch_trains,
    }
    laps = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    ms = {name: statistics.median(lap[name] for lap in laps) for name in contenders}

    command("run model.onnx --inputs x.npz -o y.npy")
    outputs = np.abs(np.load(folder / "y.npy") - session.run(None, {"x": x.numpy()})[0]).max()
    own, theirs = np.load(folder / "w.npz"), trained[0].state_dict()
    weights = max(np.abs(own[name] - theirs[name].numpy()).max() for name in theirs)
    running = min(ms["onnxruntime"], ms["torch"]) / ms["hetr"]
    training = ms["torch trains"] / ms["hetr trains"]
    times = ", ".join(f"{name} {took:.1f}" for name, took in ms.items())
    print(f"{case}: runs {running:.2f}, trains {training:.2f} times as fast as the best peer")
    print(f"  ms: {times}; outputs off by {outputs:.0e}, weights by {weights:.0e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--hetr", default=HETR)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            race(case, str(Path(args.hetr).resolve()), args.rounds, Path(folder))


if __name__ == "__main__":
    main()
