import copy
import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[2]
COMMAND = os.path.join(sysconfig.get_path("scripts"), "hetr")
TWO = "cpu:0,cpu:1"
# Weights are lent to the first, and away on the others.
PLACEMENTS = [{}, dict(devices=TWO, split="fsdp"), dict(devices=TWO, split="pipeline")]


def split_of(placement):
    return placement.get("split", "one")


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def twins(make=mlp):
    """One for hetr, and one for eager PyTorch."""
    model = make()
    return model, copy.deepcopy(model)


def batch(rows=6):
    return torch.randn(rows, 8), torch.randint(3, (rows,))


def eager_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


class Lambda(nn.Module):
    """`function` gets the module, whose attributes are `parts`, and then the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def start(folder, source, *before, **options):
    """Starts a script, after the words of a launcher."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path} | options.pop("env", {})
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([*before, sys.executable, script], cwd=folder, env=environment, **pipes)


def finish(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def launch(folder, source, *flags):
    return finish(start(folder, source, COMMAND, "launch", *flags, "--"))
