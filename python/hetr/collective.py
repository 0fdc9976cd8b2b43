"""Collectives for a program that runs once per rank, as with BytePS or Horovod.

They take NumPy's arrays and PyTorch's tensors, and return the same kind. Calls meet by name: the
nth call of a name on this rank meets the nth on the others.
"""

from __future__ import annotations

import atexit
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from . import _arrays, _hetr
from ._arrays import Array
from ._worker import Worker
from .errors import UsageError

if TYPE_CHECKING:
    import torch

    from ._torch.distributed import Averaging

__all__ = [
    "DistributedOptimizer",
    "Handle",
    "all_gather",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "declare",
    "init",
    "join",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "reduce_scatter",
    "shutdown",
    "size",
    "start_push_pull",
]

_joined: tuple[_hetr.Group, Worker] | None = None


def _group() -> tuple[_hetr.Group, Worker]:
    if _joined is None:
        raise UsageError("call hetr.collective.init() first")
    return _joined


def init() -> None:
    """Joins the ranks that `hetr launch` has started. A process on its own is a group of one."""
    global _joined
    if _joined is None:
        worker = Worker()
        _joined = worker.call(_hetr.Group), worker


@atexit.register
def shutdown() -> None:
    """Finishes the open calls and leaves the group. It happens at exit too."""
    global _joined
    joined, _joined = _joined, None
    if joined and not joined[1].is_busy:
        joined[1].call(joined[0].close)


def rank() -> int:
    """This worker's number, from 0."""
    return _group()[0].place[0]


def size() -> int:
    """The number of workers."""
    return _group()[0].place[1]


def local_rank() -> int:
    """Its number among the workers on its host."""
    return _group()[0].place[2]


def local_size() -> int:
    """The number of workers on its host."""
    return _group()[0].place[3]


def declare(name: str, priority: int = 0, compress: str = "none") -> None:
    """Gives the tensor called `name` a priority, and a codec that all ranks must share."""
    group, worker = _group()
    worker.call(group.declare, name, priority, compress)


class Handle(Generic[Array]):
    """A call under way."""

    def __init__(self, kind: str, name: str, tensor: Array, numbers: Sequence[int]) -> None:
        (self._group, self._worker), self._name, self._example = _group(), name, tensor
        start = self._group.start
        self._ticket = self._worker.call(start, kind, name, _arrays.plain(tensor), numbers)
        self._done: tuple[Array, list[int]] | None = None

    def is_done(self) -> bool:
        """Whether `wait` would return at once."""
        if self._ticket < 0:
            return True
        return self._worker.call(self._group.is_done, self._ticket)

    def wait(self) -> Array:
        """The result."""
        return self._wait()[0]

    def _wait(self) -> tuple[Array, list[int]]:
        if self._ticket >= 0:
            ticket, self._ticket = self._ticket, -1
            result, rows = self._worker.call(self._group.wait, self._name, ticket)
            self._done = _arrays.like(result, self._example), rows
        if self._done is None:
            raise UsageError(f"collective {self._name!r} has failed or was interrupted")
        return self._done


def start_push_pull(tensor: Array, name: str, average: bool = True) -> Handle[Array]:
    """Starts a `push_pull` of a copy of `tensor`, and returns at once."""
    return Handle("push_pull", name, tensor, [bool(average)])


def push_pull(tensor: Array, name: str, average: bool = True) -> Array:
    """The mean or the sum of all workers' tensors. A name's first use fixes its dtype and shape."""
    return start_push_pull(tensor, name, average).wait()


def broadcast(tensor: Array, name: str, root_rank: int = 0) -> Array:
    """The tensor of `root_rank`. The others pass one of the same shape, which is left as it is."""
    return Handle("broadcast", name, tensor, [root_rank]).wait()


def all_gather(tensor: Array, name: str) -> Array:
    """All workers' tensors, joined along the first axis, in which they may differ."""
    return Handle("all_gather", name, tensor, []).wait()


def reduce_scatter(tensor: Array, name: str, average: bool = True) -> Array:
    """This worker's rows of the mean or the sum."""
    return Handle("reduce_scatter", name, tensor, [bool(average)]).wait()


def all_to_all(tensor: Array, name: str, rows: Sequence[int]) -> tuple[Array, list[int]]:
    """Sends `rows[i]` rows to worker `i`. Returns those that came, and how many from each."""
    return Handle("all_to_all", name, tensor, rows)._wait()


def barrier() -> None:
    """Waits until all workers have called it."""
    group, worker = _group()
    worker.call(group.barrier)


def join() -> int:
    """Says that this worker has run out of data, and returns the last to say so once all have."""
    group, worker = _group()
    return worker.call(group.join)


def broadcast_parameters(
    parameters: Mapping[str, Any] | Iterable[tuple[str, Any]], root_rank: int = 0
) -> None:
    """Overwrites a `state_dict()`, `named_parameters()` or arrays with those of `root_rank`."""
    for name, tensor in sorted(dict(parameters).items()):
        # Collectives take no bools.
        own = _arrays.plain(tensor)
        if _arrays.is_tensor(own):
            import torch

            view = own.view(torch.uint8) if own.dtype == torch.bool else own
        else:
            view = own.view("u1") if own.dtype == bool else own
        _arrays.overwrite(tensor, broadcast(view, f"parameter {name}", root_rank).view(own.dtype))


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int = 0) -> None:
    """Gives `optimizer` the state and the settings that it has on `root_rank`."""
    from ._torch.distributed import broadcast_state

    broadcast_state(optimizer, root_rank)


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compress: str = "none",
    backward_passes_per_step: int = 1,
) -> Averaging:
    """Wraps any optimizer, so that it steps on the mean of all workers' gradients.

    Gradients travel during the backward pass, and are averaged when it returns, so they can be
    clipped as usual. The wrapper's `synchronize()` averages them at any other time.

    Args:
        optimizer: Any optimizer of PyTorch's.
        named_parameters: The names for the gradients in error messages.
        compress: The codec for f32 gradients with at least 1,024 elements.
        backward_passes_per_step: Communicates only in every so many passes. As in BytePS, a
            worker's passes are summed, so divide the loss by this number to get their mean.
    """
    from ._torch.distributed import Averaging

    return Averaging(optimizer, named_parameters, compress, backward_passes_per_step)
