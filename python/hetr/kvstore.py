"""A store of tensors by key, in this process or on parameter servers, like MXNet's KVStore.

A call takes one key or a list of keys. For each key it takes one value, or a list with one value
for each device. Values are NumPy arrays or PyTorch tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from . import _arrays, _hetr
from ._worker import Worker
from .errors import UsageError
from .placement import Path

__all__ = ["KVStore", "create", "serve"]

Key = int | str
Keys = Key | Sequence[Key]
Updater = Callable[[Key, Any, Any], None]
"""Gets a key, the sum that was pushed and the stored value, which it changes in place."""


def _paired(keys: Keys, values: Any) -> tuple[list[Key], list[list[Any]]]:
    """Each key with the values of its devices."""
    if isinstance(keys, int | str):
        keys, values = [keys], None if values is None else [values]
    if values is None:
        return list(keys), []
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise UsageError(f"{len(keys)} keys need a list of as many values")
    return list(keys), [list(own) if isinstance(own, list | tuple) else [own] for own in values]


def _plain(values: list[list[Any]]) -> list[list[Any]]:
    return [[_arrays.plain(value) for value in own] for own in values]


def _native(updater: Updater, as_tensors: Callable[[Key], bool]) -> Callable[..., Any]:
    def update(key: Key, *results: _hetr.Output) -> Any:
        pushed, stored = (_arrays.taken(result, as_tensors(key)) for result in results)
        updater(key, pushed, stored)
        return _arrays.plain(stored)

    return update


class KVStore:
    """A worker's store, from `create`. Every worker `init`s every key, and ends with `finish`.

    >>> import numpy as np
    >>> from hetr import kvstore
    >>> store = kvstore.create("local")
    >>> store.kind, store.rank, store.num_workers
    ('local', 0, 1)
    >>> store.init("w", np.zeros(2))
    >>> store.set_optimizer("sgd", lr=0.5, momentum=0.9)
    >>> store.push("w", [np.ones(2), np.ones(2)])  # the gradients of two devices
    >>> store.pull("w")
    array([-1., -1.])
    >>> store.save_optimizer_states("momentum.safetensors")
    >>> store.load_optimizer_states("momentum.safetensors")
    >>> store.set_learning_rate(0.1)
    >>> store.pushpull("w", np.zeros(2))  # only the momentum moves it
    array([-1.18, -1.18])
    >>> store.resume("w")
    2
    >>> store.barrier()
    >>> store.finish()

    With your own update rule, and compression:

    >>> store = kvstore.create("device")
    >>> store.set_compression("two-bit:0.5")
    >>> store.init(0, np.ones(2, np.float32))
    >>> def add(key, pushed, stored):
    ...     stored += pushed
    >>> store.set_updater(add)
    >>> store.pushpull(0, np.float32([0.7, 0.1]))
    array([1.5, 1. ], dtype=float32)
    >>> store.finish()
    """

    kind: str
    """The kind that `create` was given."""
    rank: int
    """This worker's rank, which is 0 in a local store."""
    num_workers: int
    """The number of workers."""

    def __init__(self, kind: str, staleness: int | None) -> None:
        self._worker = Worker()
        self._store = self._worker.call(_hetr.KvStore, kind, staleness)
        self.kind, self.rank, self.num_workers = self._store.place
        self._is_tensor: dict[Key, bool] = {}

    def init(self, key: Keys, value: Any) -> None:
        """Creates keys with the values of rank 0, and waits for all workers to do so."""
        keys, values = _paired(key, value)
        self._worker.call(self._store.push, keys, _plain(values), True)
        for own, devices in zip(keys, values, strict=True):
            self._is_tensor[own] = _arrays.is_tensor(devices[0])

    def push(self, key: Keys, value: Any) -> None:
        """Sums over devices and workers. The sum replaces the value, or goes to the optimizer."""
        keys, values = _paired(key, value)
        self._worker.call(self._store.push, keys, _plain(values), False)

    def pull(self, key: Keys, out: Any = None) -> Any:
        """Returns the value once this worker's pushes are applied, and copies it into any `out`."""
        return self.pushpull(key, None, out)

    def pushpull(self, key: Keys, value: Any, out: Any = None) -> Any:
        """`push` and `pull` in one round trip."""
        (keys, values), (_, outs) = _paired(key, value), _paired(key, out)
        results = self._worker.call(self._store.pushpull, keys, _plain(values))
        pulled = [
            _arrays.taken(result, self._is_tensor[own])
            for own, result in zip(keys, results, strict=True)
        ]
        for targets, result in zip(outs, pulled, strict=False):
            for target in targets:
                _arrays.overwrite(target, result)
        return pulled[0] if isinstance(key, int | str) else pulled

    def set_optimizer(
        self,
        name: Literal["sgd", "adam", "adamw"],
        lr: float,
        *,
        weight_decay: float | None = None,
        momentum: float = 0.0,
        nesterov: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        """Treats pushed sums as gradients, with the update rules and defaults of `torch.optim`."""
        if name != "sgd" and (momentum or nesterov):
            raise UsageError(f"{name} has no momentum; it has betas")
        decay = (0.01 if name == "adamw" else 0.0) if weight_decay is None else weight_decay
        numbers = [lr, decay, *([momentum] if name == "sgd" else [*betas, eps])]
        self._worker.call(self._store.set_optimizer, "nesterov" if nesterov else name, numbers)

    def set_updater(self, updater: Updater) -> None:
        """Makes a local store pass each pushed sum to `updater`. For servers, see `serve`."""
        self._worker.call(self._store.set_updater, _native(updater, self._is_tensor.__getitem__))

    def set_learning_rate(self, lr: float) -> None:
        """Sets the optimizer's learning rate for later pushes."""
        self._worker.call(self._store.set_learning_rate, lr)

    def set_compression(self, codec: str) -> None:
        """Compresses later f32 pushes with a codec such as `"two-bit:0.5"`."""
        self._worker.call(self._store.set_compression, codec)

    def save_optimizer_states(self, path: Path) -> None:
        """Writes the optimizer's state to a safetensors file."""
        self._worker.call(self._store.save_optimizer_states, path)

    def load_optimizer_states(self, path: Path) -> None:
        """Reads the optimizer's state from such a file, with any number of servers."""
        self._worker.call(self._store.load_optimizer_states, path)

    def resume(self, key: Keys) -> int:
        """Returns how many pushes this worker has made: the step to go on from after a restart."""
        return self._worker.call(self._store.resume, _paired(key, None)[0])

    def barrier(self) -> None:
        """Waits until every worker that has not finished has called it."""
        self._worker.call(self._store.barrier)

    def finish(self) -> None:
        """Says that this worker will push no more, and waits until all have said so."""
        self._worker.call(self._store.finish)


def create(kind: str = "local", staleness: int | None = None) -> KVStore:
    """Returns a store of the kind `local`, `device`, `dist_sync` or `dist_async`.

    The last two run under `hetr launch --servers N`. With `staleness`, an asynchronous pull waits
    until no worker is more than so many pushes behind.
    """
    return KVStore(kind, staleness)


def serve(updater: Updater | None = None) -> bool:
    """Runs a parameter server, if `hetr launch --own-servers` has started this process as one.

    It then returns True once the workers have left. Otherwise it returns False at once. `updater`
    gets NumPy arrays.

    >>> from hetr import kvstore
    >>> def descend(key, pushed, stored):
    ...     stored -= 0.1 * pushed
    >>> if not kvstore.serve(descend):
    ...     print("this process is a worker")
    this process is a worker
    """
    native = updater and _native(updater, lambda key: False)
    return Worker().call(_hetr.serve_store, native)
