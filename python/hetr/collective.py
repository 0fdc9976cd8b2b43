"""Collectives for a program that runs once per rank, as with BytePS or Horovod.

They take NumPy arrays or PyTorch tensors, and return the same kind. Calls are matched by name: the
nth call with a name on this rank is matched with the nth on the others. Start the program with
`hetr launch -n N -- python train.py`. The examples show a process on its own, a group of one.

>>> import numpy as np
>>> from hetr import collective
>>> collective.init()
>>> collective.rank(), collective.size(), collective.local_rank(), collective.local_size()
(0, 1, 0, 1)
>>> x = np.array([1.0, 2.0]) + collective.rank()
>>> collective.declare("mean", priority=1)
>>> collective.push_pull(x, "mean"), collective.broadcast(x, "first", root_rank=0)
(array([1., 2.]), array([1., 2.]))
>>> collective.all_gather(x, "all"), collective.reduce_scatter(x, "own", average=False)
(array([1., 2.]), array([1., 2.]))
>>> collective.all_to_all(x, "exchange", rows=[2])
(array([1., 2.]), [2])
>>> collective.barrier()
>>> collective.join()
0
>>> collective.shutdown()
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
    """Finishes the pending calls and leaves the group. It also runs at exit."""
    global _joined
    joined, _joined = _joined, None
    if joined and not joined[1].is_busy:
        joined[1].call(joined[0].close)


def rank() -> int:
    """This worker's rank, from 0."""
    return _group()[0].place[0]


def size() -> int:
    """The number of workers."""
    return _group()[0].place[1]


def local_rank() -> int:
    """This worker's rank among the workers on its host."""
    return _group()[0].place[2]


def local_size() -> int:
    """The number of workers on this worker's host."""
    return _group()[0].place[3]


def declare(name: str, priority: int = 0, compress: str = "none") -> None:
    """Gives the tensor `name` a priority (higher is sent first) and a codec, such as `"fp16"`.

    It is optional. All ranks must give the same codec.
    """
    group, worker = _group()
    worker.call(group.declare, name, priority, compress)


class Handle(Generic[Array]):
    """A call in progress, from `start_push_pull`.

    >>> import numpy as np
    >>> from hetr import collective
    >>> collective.init()
    >>> handle = collective.start_push_pull(np.array([1.0, 2.0]), "sum", average=False)
    >>> handle.wait(), handle.is_done()
    (array([1., 2.]), True)
    >>> collective.shutdown()
    """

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
        """Waits for the call to finish, and returns its result."""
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
    """All-reduce: returns the mean or the sum of all workers' tensors.

    The first call with a name fixes its dtype and shape.
    """
    return start_push_pull(tensor, name, average).wait()


def broadcast(tensor: Array, name: str, root_rank: int = 0) -> Array:
    """Returns the tensor of `root_rank`. The others pass one of its shape, which is not changed."""
    return Handle("broadcast", name, tensor, [root_rank]).wait()


def all_gather(tensor: Array, name: str) -> Array:
    """Returns all workers' tensors, concatenated along the first axis, whose lengths may differ."""
    return Handle("all_gather", name, tensor, []).wait()


def reduce_scatter(tensor: Array, name: str, average: bool = True) -> Array:
    """Returns this worker's share of the rows of the mean or the sum."""
    return Handle("reduce_scatter", name, tensor, [bool(average)]).wait()


def all_to_all(tensor: Array, name: str, rows: Sequence[int]) -> tuple[Array, list[int]]:
    """Sends `rows[i]` rows to worker `i`. Returns the rows received, and how many from each."""
    return Handle("all_to_all", name, tensor, rows)._wait()


def barrier() -> None:
    """Waits until all workers have called it."""
    group, worker = _group()
    worker.call(group.barrier)


def join() -> int:
    """Says that this worker has run out of data. Waits for all to join; returns the last's rank."""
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
    """Returns an optimizer that wraps this one, and steps on the mean of all workers' gradients.

    Gradients travel during the backward pass, and are averaged when it returns, so they can be
    clipped as usual. `step()` first averages any passes that are left over.

    Args:
        optimizer: Any optimizer of PyTorch's.
        named_parameters: The names for the gradients in error messages.
        compress: The codec for f32 gradients with at least 1,024 elements.
        backward_passes_per_step: Communicates only in every so many passes. As in BytePS, a
            worker's passes are summed, so divide the loss by this number to get their mean.

    >>> import torch
    >>> from hetr import collective
    >>> collective.init()
    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.RMSprop(model.parameters())
    >>> collective.broadcast_parameters(model.state_dict(), root_rank=0)
    >>> collective.broadcast_optimizer_state(optimizer, root_rank=0)
    >>> optimizer = collective.DistributedOptimizer(optimizer, model.named_parameters())
    >>> model(torch.tensor([3.0, 4.0])).sum().backward()
    >>> model.weight.grad  # the mean over all workers
    tensor([[3., 4.]])
    >>> optimizer.step()
    >>> collective.shutdown()
    """
    from ._torch.distributed import Averaging

    return Averaging(optimizer, named_parameters, compress, backward_passes_per_step)
