"""Data-parallel training in eager PyTorch, over the collectives."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import collective
from ..errors import UnsupportedError, UsageError

MIN_COMPRESSED = 1024
_numbers = itertools.count()


class Averaging(torch.optim.Optimizer):
    """The optimizer that `DistributedOptimizer` returns. Its groups and state are the inner's."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        named_parameters: Iterable[tuple[str, torch.Tensor]] | None,
        compress: str,
        passes_per_step: int,
    ) -> None:
        if passes_per_step < 1:
            raise UsageError("backward_passes_per_step must be at least 1")
        self.optimizer, self._compress, self._passes_per_step = optimizer, compress, passes_per_step
        self._given = {id(parameter): name for name, parameter in named_parameters or ()}
        self._prefix = f"optimizer {next(_numbers)}"
        self._names: dict[torch.Tensor, str] = {}
        self._started: dict[torch.Tensor, collective.Handle[torch.Tensor]] = {}
        self._passes, self._is_in_pass = 0, False
        self._watch()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def _watch(self) -> None:
        """Takes on the parameters that have come to need gradients."""
        parameters = (own for group in self.param_groups for own in group["params"])
        for position, parameter in enumerate(parameters):
            if parameter.requires_grad and parameter not in self._names:
                name = f"{self._prefix}, gradient of {self._given.get(id(parameter), position)}"
                is_large = parameter.dtype == torch.float32 and parameter.numel() >= MIN_COMPRESSED
                collective.declare(name, -position, self._compress if is_large else "none")
                self._names[parameter] = name
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._is_in_pass:
            self._is_in_pass, self._passes = True, self._passes + 1
            torch.autograd.Variable._execution_engine.queue_callback(self._on_pass)
        if self._passes >= self._passes_per_step:
            self._start(parameter)

    def _on_pass(self) -> None:
        self._is_in_pass = False
        if self._passes >= self._passes_per_step:
            self.synchronize()

    def _start(self, parameter: torch.Tensor) -> None:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if gradient.is_sparse:
            raise UnsupportedError(f"the {self._names[parameter]} is sparse")
        self._started[parameter] = collective.start_push_pull(gradient, self._names[parameter])

    def synchronize(self) -> None:
        """Averages the gradients now. One that only some workers have is zero on the others."""
        self._watch()
        has = torch.tensor([own.grad is not None for own in self._names], dtype=torch.int32)
        counts = collective.push_pull(has, f"{self._prefix}, {len(has)} gradients", average=False)
        for parameter, count in zip(self._names, counts.tolist(), strict=True):
            if count and parameter not in self._started:
                self._start(parameter)
        started, self._started, self._passes, self._is_in_pass = self._started, {}, 0, False
        self._is_averaged = True
        for parameter, handle in started.items():
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(handle.wait())

    _is_averaged = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps on the mean gradient."""
        if closure is None and (self._passes or not self._is_averaged):
            self.synchronize()
        loss = self.optimizer.step(closure)
        self._is_averaged = False
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._watch()


def broadcast_state(optimizer: torch.optim.Optimizer, root: int) -> None:
    """The other ranks may have no state yet, so it travels as a file would."""
    file, is_root = io.BytesIO(), collective.rank() == root
    if not 0 <= root < collective.size():
        raise UsageError(f"there is no rank {root}")
    torch.save(optimizer.state_dict() if is_root else None, file)
    own = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)[: None if is_root else 0]
    content = collective.all_gather(own, "optimizer state")
    if not is_root:
        saved = io.BytesIO(content.numpy().tobytes())
        optimizer.load_state_dict(torch.load(saved, map_location="cpu", weights_only=True))
