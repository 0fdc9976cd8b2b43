"""Trains a small ResNet on Fashion-MNIST with `hetr train` and with PyTorch, and compares accuracy.

python resnet.py HETR [FLAG ...]

Both start from the same weights, with the same recipe and order of samples. Needs torch, onnxscript
and Debian's dataset-fashion-mnist.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DATA = Path("/usr/share/datasets/fashion-mnist")
EPOCHS, BATCH, RATE = 2, 64, 1e-3
# The two draw other dropout masks. At a constant rate that moves one run's accuracy by more than
# the tolerance, so the rate decays to zero.
RUNS, TOLERANCE = 4, 0.005


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*(normed(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def normed(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def resnet() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *normed(1, 16, 3, 2), nn.ReLU(), Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10),
    )  # fmt: skip


def read(part: str) -> tuple[Tensor, Tensor]:
    def content(name: str, header: int) -> Tensor:
        data = gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return content("images-idx3", 16).view(-1, 1, 28, 28) / 255, content("labels-idx1", 8).long()


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).float().mean())


def with_pytorch(x: Tensor, y: Tensor) -> nn.Module:
    model = resnet()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    batches = torch.arange(len(x)).split(BATCH) * EPOCHS
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        scheduler.step()
    return model


def with_hetr(x: Tensor, y: Tensor, test: Tensor, folder: Path) -> tuple[nn.Module, Tensor]:
    """The module with the trained weights, and hetr's own logits for `test`."""

    def hetr(words: str) -> None:
        command = [str(Path(sys.argv[1]).resolve()), *words.split(), *sys.argv[2:]]
        subprocess.run(command, cwd=folder, check=True)

    torch.onnx.export(
        resnet(), (x[:2],), folder / "model.onnx", input_names=["x"], output_names=["logits"],
        dynamic_axes={"x": {0: "batch"}}, optimize=False, verbose=False,
    )  # fmt: skip
    np.savez(folder / "train.npz", x=x.numpy(), y=y.numpy())
    np.savez(folder / "test.npz", x=test.numpy())
    data = f"--data train.npz --label y --batch {BATCH} --epochs {EPOCHS} --no-shuffle"
    recipe = f"--loss cross-entropy --lr {RATE} --schedule linear"
    hetr(f"train model.onnx {data} {recipe} -o weights.npz")
    hetr("run model.onnx --weights weights.npz --inputs test.npz -o out.npz")

    model, weights = resnet(), np.load(folder / "weights.npz")
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.tensor(weights[name]))
    return model, torch.tensor(np.load(folder / "out.npz")["logits"])


def accuracies(x: Tensor, y: Tensor, test: Tensor, labels: Tensor) -> list[float]:
    """Of hetr, of its weights in the module, and of PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        trained, logits = with_hetr(x, y, test, Path(folder))
    modules = [trained, with_pytorch(x, y)]
    with torch.no_grad():
        outputs = [logits, *(model.eval()(test) for model in modules)]
    return [accuracy(output, labels) for output in outputs]


def main() -> None:
    (x, y), test, runs = read("train"), read("t10k"), []
    report = "hetr {:.4f}, its weights in the module {:.4f}, PyTorch {:.4f}"
    for seed in range(RUNS):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        runs.append(accuracies(x[order], y[order], *test))
        print(report.format(*runs[-1]), flush=True)
    own, loaded, expected = np.mean(runs, axis=0)
    print("mean:", report.format(own, loaded, expected))
    sys.exit(int(min(own, loaded) < expected - TOLERANCE))


if __name__ == "__main__":
    main()
