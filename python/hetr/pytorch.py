"""The objects that `hetr.compile` and `hetr.train_step` return."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ._torch.optimizer import Update
from ._torch.runner import Runner
from .errors import UsageError
from .placement import Placement, Plan

__all__ = ["Compiled", "TrainStep"]

Self = TypeVar("Self", bound="_OnDevices")


class _OnDevices:
    module: torch.nn.Module
    """The module that it runs."""
    _runner: Runner

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
        self.module = module

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, without running it. With none, that of the last call."""
        return self._runner.plan(args, kwargs)

    def fetch(self) -> None:
        """Copies all weights to the host now, rather than each when it is first read."""
        with self._runner.weights.lock:
            self._runner.weights.fetch()

    def close(self) -> None:
        """Fetches the weights, and stops the devices. Leaving a `with` block does so too."""
        self._runner.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Compiled(_OnDevices):
    """A module's forward pass on hetr's devices, from `hetr.compile`.

    Any other attribute is the module's, so a method such as `generate` runs in PyTorch.

    >>> import hetr, torch
    >>> fast, x = hetr.compile(torch.nn.Dropout(0.5)), torch.ones(100)
    >>> fast = fast.eval()
    >>> fast(x).unique()
    tensor([1.])
    >>> fast.train().forward(x).unique()
    tensor([0., 2.])
    >>> fast.module.training, fast.plan().strategy
    (True, 'cpu:0 alone')
    >>> fast.fetch()
    >>> fast.close()
    """

    def __init__(self, module: torch.nn.Module, placement: Placement) -> None:
        super().__init__(module)
        self._runner = Runner(module, [("", module)], placement)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the module would, without gradients."""
        return self._runner(args, kwargs)[0]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same as calling it."""
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def train(self, mode: bool = True) -> Compiled:
        """Sets the module's mode, which calls always follow."""
        self.module.train(mode)
        return self

    def eval(self) -> Compiled:
        """The same as `train(False)`."""
        return self.train(False)


class TrainStep(_OnDevices):
    """Forward, backward and update as one plan on hetr's devices, from `hetr.train_step`.

    >>> import hetr, torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> weight = torch.nn.init.zeros_(model.weight)
    >>> optimizer = torch.optim.SGD([weight], lr=1.0)
    >>> step = hetr.train_step(model, optimizer, torch.sum, accumulate=2, clip_norm=1.0)
    >>> x = torch.tensor([[3.0, 4.0]])
    >>> step(100 * x)
    tensor(0.)
    >>> step.zero_grad()  # forget that batch
    >>> step(x), step(x)  # the second call updates
    (tensor(0.), tensor(0.))
    >>> step.gradient_norm, step.plan().strategy
    (tensor(5.), 'cpu:0 alone')
    >>> step.fetch()
    >>> step.module.weight.detach()
    tensor([[-0.6000, -0.8000]])
    >>> step.close()
    """

    gradient_norm: torch.Tensor | None
    """With `clip_norm`, the norm of the last update's gradients before they were clipped."""

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[..., torch.Tensor] | None,
        accumulate: int,
        clip_norm: float | None,
        clip_value: float | None,
        placement: Placement,
    ) -> None:
        super().__init__(module)
        self.gradient_norm = None
        modules = [("", module), *([("loss", loss)] if isinstance(loss, torch.nn.Module) else [])]
        self._update = update = Update(optimizer, accumulate, clip_norm, clip_value)
        self._runner = Runner(_objective(module, loss), modules, placement, update)

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Takes a step on a batch, and returns its loss. A refused call changes nothing."""
        loss, others = self._runner(args, kwargs)
        if others:
            self.gradient_norm = others[0]
        return loss

    def zero_grad(self) -> None:
        """Drops the gradients that have accumulated since the last update."""
        with self._runner.weights.lock:
            self._update.discard(self._runner)


def _objective(module: torch.nn.Module, loss: Callable[..., Any] | None) -> Callable[..., Any]:
    def objective(*args: Any, **kwargs: Any) -> torch.Tensor:
        if loss is not None:
            value = _apply(module, loss, args, kwargs)
        else:
            value = module(*args, **kwargs)
            value = (
                value.get("loss") if isinstance(value, Mapping) else getattr(value, "loss", value)
            )
        if (
            not isinstance(value, torch.Tensor)
            or value.numel() != 1
            or not value.is_floating_point()
        ):
            found = (
                f"{value.dtype}{list(value.shape)}"
                if isinstance(value, torch.Tensor)
                else type(value).__name__
            )
            hint = "" if loss else "; pass the model its labels, or `train_step` a `loss`"
            raise UsageError(f"the loss must be one float, not {found}{hint}")
        return value.reshape(())

    return objective


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return list(inspect.signature(target).parameters.values())
    except ValueError:
        # A builtin such as `torch.mean` has none.
        return []


def _apply(
    module: torch.nn.Module, loss: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Divides a batch between the module and the loss, by what their signatures ask for."""
    own, theirs = _parameters(module), _parameters(loss)
    is_open = [any(x.kind is x.VAR_KEYWORD for x in all) for all in (own, theirs)]
    names = [{x.name for x in all} for all in (own, theirs[1:])]
    for_module = {
        key: x
        for key, x in kwargs.items()
        if key in names[0] or (is_open[0] and key not in names[1])
    }
    for_loss = {key: x for key, x in kwargs.items() if key in names[1] or is_open[1]}
    positional = [x for key, x in kwargs.items() if key not in for_module and key not in for_loss]

    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [
        x for x in theirs[1:] if x.kind in kinds and x.default is x.empty and x.name not in for_loss
    ]
    cut = len(args) - (len(needed) - len(positional))
    if not 0 <= cut <= len(args) or (args and cut == 0 and not for_module):
        wanted = [x.name for x in needed] or "nothing"
        raise UsageError(
            f"after the output, the loss takes {wanted}; that does not fit a batch of "
            f"{len(args)} positional arguments and the keys {list(kwargs)}"
        )
    return loss(module(*args[:cut], **for_module), *args[cut:], *positional, **for_loss)
