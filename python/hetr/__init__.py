"""Trains and runs an unchanged PyTorch model on any mix of CPUs and GPUs.

Start with `train_step` or `compile`. The modules `onnx`, `collective`, `kvstore` and `federated`
also work on NumPy arrays and need no PyTorch. Neither does `language`, which runs language models.
"""

from __future__ import annotations

import os
import sysconfig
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

_hetr.set_command(os.path.join(sysconfig.get_path("scripts"), "hetr"))


def compile(module: torch.nn.Module, **placement: Unpack[Placement]) -> Compiled:
    """Returns a callable that runs the forward pass of `module` on the given devices.

    Each new set of input shapes is compiled on first use. The results have no gradients.

    >>> import hetr, torch
    >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    >>> with hetr.compile(model, devices="cpu:0,cpu:1", split="data") as fast:
    ...     torch.allclose(fast(x), model(x), atol=1e-5)
    True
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
            module does not take. Without it, the output is the loss or has one as `loss`.
        accumulate: Makes one update from the mean gradient of this many calls.
        clip_norm: Clips the gradients as `torch.nn.utils.clip_grad_norm_` does.
        clip_value: Then clips them as `torch.nn.utils.clip_grad_value_` does.

    >>> import hetr, torch
    >>> model, loss = torch.nn.Linear(1, 1), torch.nn.MSELoss()
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> x = torch.tensor([[-1.0], [1.0]])
    >>> with hetr.train_step(model, optimizer, loss, devices="cpu:0,cpu:1", split="data") as step:
    ...     losses = [step(x, 3 * x + 1) for _ in range(20)]
    >>> round(model.weight.item(), 3), round(model.bias.item(), 3)
    (3.0, 1.0)
    """
    from .pytorch import TrainStep

    return TrainStep(module, optimizer, loss, accumulate, clip_norm, clip_value, placement)


def rank() -> int:
    """This process's rank under `hetr launch`, torchrun, mpirun or srun, and otherwise 0."""
    return _hetr.place()[0]


def ranks() -> int:
    """The number of ranks in this process's job, or 1 without a launcher.

    >>> import hetr
    >>> hetr.rank(), hetr.ranks()
    (0, 1)
    """
    return _hetr.place()[1]
