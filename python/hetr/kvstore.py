"""A store of tensors by key, in this process or on parameter servers, as MXNet's KVStore.

A call takes one key or a list of them, and for each key one array or a list with one for each
device. Arrays may be NumPy's or PyTorch's.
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
    """A worker's store, from `create`. Every worker `init`s every key, and ends with `finish`."""

    kind: str
    """The kind that `create` was given."""
    rank: int
    """This worker's rank, which is 0 in a local store."""
    num_workers: int
    """How many workers there are."""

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
        """The value once this worker's pushes have been applied. It is copied into `out` too."""
        return self.pushpull(key, None, out)

    def pushpull(self, key: Keys, value: Any, out: Any = None) -> Any:
        """`push` and `pull` in one trip."""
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
        """Has the store treat sums as gradients, by PyTorch's rules and with its defaults."""
        if name != "sgd" and (momentum or nesterov):
            raise UsageError(f"{name} has no momentum; it has betas")
        decay = (0.01 if name == "adamw" else 0.0) if weight_decay is None else weight_decay
        numbers = [lr, decay, *([momentum] if name == "sgd" else [*betas, eps])]
        self._worker.call(self._store.set_optimizer, "nesterov" if nesterov else name, numbers)

    def set_updater(self, updater: Updater) -> None:
        """Has a local store give sums to `updater`. For servers, see `serve`."""
        self._worker.call(self._store.set_updater, _native(updater, self._is_tensor.__getitem__))

    def set_learning_rate(self, lr: float) -> None:
        """Replaces the optimizer's rate for later pushes."""
        self._worker.call(self._store.set_learning_rate, lr)

    def set_compression(self, codec: str) -> None:
        """Compresses later f32 pushes, by a codec such as `"two-bit:0.5"`."""
        self._worker.call(self._store.set_compression, codec)

    def save_optimizer_states(self, path: Path) -> None:
        """Writes the optimizer's state to a safetensors file."""
        self._worker.call(self._store.save_optimizer_states, path)

    def load_optimizer_states(self, path: Path) -> None:
        """Reads it back, with any number of servers."""
        self._worker.call(self._store.load_optimizer_states, path)

    def resume(self, key: Keys) -> int:
        """How many pushes this worker has made: the step to go on from after a restart."""
        return self._worker.call(self._store.resume, _paired(key, None)[0])

    def barrier(self) -> None:
        """Waits until every worker that has not finished is here too."""
        self._worker.call(self._store.barrier)

    def finish(self) -> None:
        """Says that this worker will push no more, and waits until all have said so."""
        self._worker.call(self._store.finish)


def create(kind: str = "local", staleness: int | None = None) -> KVStore:
    """A store of the type `local`, `device`, `dist_sync` or `dist_async`.

    The last two run under `hetr launch --servers N`. With `staleness`, an asynchronous pull waits
    until no worker is more than so many pushes behind.
    """
    return KVStore(kind, staleness)


def serve(updater: Updater | None = None) -> bool:
    """Serves if `hetr launch --own-servers` has made this process a server, and says if it has.

    `updater` gets NumPy's arrays.
    """
    native = updater and _native(updater, lambda key: False)
    return Worker().call(_hetr.serve_store, native)
