"""Trains the gpt workload in bf16 in hetr and under PyTorch's autocast, from the same weights on
the same batches, and compares the losses. Needs torch and safetensors.

python benches/loss_curve.py [PLACEMENT FLAG ...]
"""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benches/peers"))

from train_torch import Gpt, Size  # noqa: E402

STEPS, BATCH, RATE, SIZE = 50, 8, 5e-4, Size()
# Of the loss, at any step.
TOLERANCE = 0.002


def in_hetrs_names(model: Gpt) -> dict[str, Tensor]:
    heads = (SIZE.heads, -1)
    weights = {"embed.tokens.weight": model.tokens.weight, "embed.positions": model.positions}
    weights["head.out.weight"] = model.head.weight.T
    layers = {"head.norm": (model.norm.weight, model.norm.bias)}
    for at, block in enumerate(model.blocks):
        own = {
            "norm": (block.norm1.weight, block.norm1.bias),
            "attention.out": (block.out.weight.T.unflatten(0, heads), block.out.bias),
            "mlp.norm": (block.norm2.weight, block.norm2.bias),
            "mlp.up": (block.up.weight.T, block.up.bias),
            "mlp.down": (block.down.weight.T, block.down.bias),
        }
        for name, weight, bias in zip(
            "qkv", block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), strict=True
        ):
            own[f"attention.{name}"] = (weight.T.unflatten(1, heads), bias.unflatten(0, heads))
        layers |= {f"block{at}.{name}": pair for name, pair in own.items()}
    for name, (weight, bias) in layers.items():
        weights |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return {name: weight.detach().contiguous().clone() for name, weight in weights.items()}


def in_pytorch(start: Gpt, batches: Tensor, autocasts: bool) -> Tensor:
    model, losses = copy.deepcopy(start), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    for text in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            loss = F.cross_entropy(model(text[:, :-1]), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def in_hetr(files: list[str], precision: str) -> Tensor:
    command = ["cargo", "bench", "--quiet", "--bench", "loss_curve", "--", *files, *sys.argv[1:]]
    printed = subprocess.check_output([*command, "--precision", precision], cwd=ROOT)
    return torch.tensor([float(line) for line in printed.split()])


def main() -> None:
    torch.manual_seed(0)
    text = torch.tensor(list((ROOT / "LICENSE-APACHE").read_bytes())).unfold(0, SIZE.context + 1, 1)
    model, batches = Gpt(SIZE), text[torch.randint(len(text), (STEPS, BATCH))]
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.safetensors" for name in ["weights", "batches"]]
        save_file(in_hetrs_names(model), files[0])
        save_file({"text": batches}, files[1])
        ours = {precision: in_hetr(files, precision) for precision in ["bf16", "f32"]}
    theirs = {"bf16": in_pytorch(model, batches, True), "f32": in_pytorch(model, batches, False)}

    print("step  hetr bf16  autocast  hetr f32  PyTorch f32")
    for step in [0, *range(9, STEPS, 10)]:
        losses = [side[precision][step] for precision in ours for side in [ours, theirs]]
        print(f"{step + 1:>4}", *(f"{loss:>9.4f}" for loss in losses))
    pairs = {
        "hetr bf16 from autocast": (ours["bf16"], theirs["bf16"]),
        "hetr bf16 from hetr f32": (ours["bf16"], ours["f32"]),
        "autocast from PyTorch f32": (theirs["bf16"], theirs["f32"]),
        "hetr f32 from PyTorch f32": (ours["f32"], theirs["f32"]),
    }
    gaps = [float((a / b - 1).abs().max()) for a, b in pairs.values()]
    for name, gap in zip(pairs, gaps, strict=True):
        print(f"largest difference of {name}: {gap:.1e}")
    sys.exit(not gaps[0] <= TOLERANCE)


if __name__ == "__main__":
    main()
