"""Trains and runs an unchanged PyTorch model on any mix of CPUs and GPUs.

    step = hetr.train_step(model, optimizer, devices="gpu:0,gpu:1,cpu:0")
    for batch in loader:
        loss = step(**batch)

`collective`, `kvstore`, `federated` and `onnx` work on NumPy's arrays too, and need no PyTorch.
Neither does `language`, which runs language models from their files.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _hetr, collective, federated, kvstore, language, onnx
from .errors import (
    Error,
    LaunchError,
    OutOfRangeError,
    PerformanceWarning,
    UnsupportedError,
    UsageError,
)
from .placement import Placement, Plan

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from typing_extensions import Unpack

    from .pytorch import Compiled, TrainStep

__all__ = [
    "Error",
    "LaunchError",
    "OutOfRangeError",
    "PerformanceWarning",
    "Placement",
    "Plan",
    "UnsupportedError",
    "UsageError",
    "collective",
    "compile",
    "federated",
    "kvstore",
    "language",
    "onnx",
    "rank",
    "ranks",
    "train_step",
]
__version__: str = _hetr.VERSION


def compile(module: torch.nn.Module, **placement: Unpack[Placement]) -> Compiled:
    """Returns something that is called like `module`, and runs on the given devices.

    Each new set of input shapes is compiled on first use. The results have no gradients.
    """
    from .pytorch import Compiled

    return Compiled(module, placement)


def train_step(
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[..., torch.Tensor] | None = None,
    *,
    accumulate: int = 1,
    clip_norm: float | None = None,
    clip_value: float | None = None,
    **placement: Unpack[Placement],
) -> TrainStep:
    """Returns `step(**batch)`, which runs forward, backward and update, and returns the loss.

    Args:
        module: The model, on the CPU. Its parameters always read as their trained values.
        optimizer: An SGD, Adam or AdamW. Its settings are read anew at each step.
        loss: Gets the module's output, and then the items of the batch that it names or that the
            module does not take. Without it, the output's `loss` is used.
        accumulate: Makes one update from the mean gradient of this many calls.
        clip_norm: Clips the gradients as `torch.nn.utils.clip_grad_norm_` does.
        clip_value: Then clips them as `torch.nn.utils.clip_grad_value_` does.
    """
    from .pytorch import TrainStep

    return TrainStep(module, optimizer, loss, accumulate, clip_norm, clip_value, placement)


def rank() -> int:
    """This process's rank, if `hetr launch`, mpirun or srun has started it, and otherwise 0."""
    return _hetr.place()[0]


def ranks() -> int:
    """How many ranks were started with this one, or 1."""
    return _hetr.place()[1]
