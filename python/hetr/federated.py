"""Federated learning around your own training function, as with FedLab.

A model is a mapping of names to NumPy's arrays or PyTorch's tensors, such as a `state_dict()`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _arrays, _hetr
from ._worker import Worker
from .errors import UsageError
from .placement import Path

__all__ = ["Network", "Round", "Server", "join", "partition"]

Model = dict[str, Any]
Train = Callable[[int, int, Model], tuple[Mapping[str, Any], int]]
"""Gets a client's number, the round and the model. Returns its model and its number of samples."""
Exported = list[tuple[str, _hetr.Output]]


@dataclass(frozen=True)
class Round:
    """What happened in one round."""

    number: int
    """From 1."""
    accepted: list[int]
    """The clients whose updates counted."""
    lost: list[int]
    """Those that were sampled, and sent no sound update in time."""
    samples: int
    """The samples behind the accepted updates."""
    failure: str | None
    """Why the model stayed as it was, if it did."""


@dataclass(frozen=True, repr=False)
class Network:
    """One process's place in a federation. Rank 0 listens at `address`, and the others call it."""

    address: str
    world_size: int
    rank: int = 0
    secret: str = ""
    """At least 16 characters that all share. The default is `HETR_FEDERATION_SECRET`."""
    timeout: float = 10.0
    """The seconds that connecting, sending and the other end's silence may take."""
    tls_identity: tuple[Path, Path] | None = None
    """The server's certificate chain and key, as PEM files."""
    tls_trust: Path | None = None
    """The certificates that a client trusts."""
    allow_plaintext: bool = False
    """Does without encryption where the other end says so too."""

    def __post_init__(self) -> None:
        secret = self.secret or os.environ.get("HETR_FEDERATION_SECRET", "")
        object.__setattr__(self, "secret", secret)


class _Run:
    """Converts what crosses to the native threads, and ends their work if its caller has left."""

    def __init__(self, as_tensors: bool) -> None:
        self.as_tensors, self.has_left = as_tensors, threading.Event()

    def model(self, exported: Exported) -> Model:
        if self.has_left.is_set():
            raise KeyboardInterrupt
        return {name: _arrays.taken(result, self.as_tensors) for name, result in exported}

    def trainer(self, train: Train) -> Callable[..., Any]:
        def native(client: int, number: int, exported: Exported) -> Any:
            result = train(client, number, self.model(exported))
            if not isinstance(result, tuple) or len(result) != 2:
                raise UsageError("a training function must return (model, number of samples)")
            return _plain(result[0]), result[1]

        return native

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return Worker().call(function, *arguments)
        except BaseException:
            self.has_left.set()
            raise


def _plain(model: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, _arrays.plain(array)) for name, array in model.items()]


@dataclass(frozen=True)
class Server:
    """The owner of the global model, which runs rounds of FedAvg over the clients `0..clients`."""

    model: Mapping[str, Any]
    """The first model. Later ones hold the same kind of array."""
    clients: int
    rounds: int = 1
    """Where to stop, counting failed rounds and those before a checkpoint."""
    sample: float = 1.0
    """The part of the clients that each round draws."""
    seed: int = 0
    deadline: float = 600.0
    """The seconds that a client has for its update."""
    quorum: int = 1
    """A round with fewer updates fails."""
    weighted: bool = True
    """Whether updates count by their samples."""
    mixing: float | None = None
    """Makes it FedAsync: each upload is a round, mixed in at this rate and less if it is stale."""
    compress: str = "none"
    """The codec for uploads, such as `"topk:0.05"`."""
    keep_local: Sequence[str] = ()
    """Patterns for the arrays that each client keeps for itself, such as `"*.running_*"`."""
    checkpoint: Path | None = None
    """Resumes from this file, and replaces it after every round."""
    on_round: Callable[[Round, Model], bool | None] | None = None
    """Gets the report and the model after every round, and returns True to end training."""

    def simulate(self, train: Train) -> Model:
        """Runs the rounds in this process, one client at a time, and returns the last model."""
        return self._run(train, None)

    def serve(self, network: Network) -> Model:
        """Runs the rounds over the processes that `join`, and returns the last model."""
        return self._run(None, network)

    def _run(self, train: Train | None, network: Network | None) -> Model:
        run = _Run(any(map(_arrays.is_tensor, self.model.values())))

        def report(*fields: Any) -> bool:
            model = run.model(fields[-1])
            return self.on_round is not None and self.on_round(Round(*fields[:-1]), model) is True

        trainer = train and run.trainer(train)
        return run.model(
            run.call(_hetr.run_server, _plain(self.model), self, report, trainer, network)
        )


def join(
    network: Network,
    clients: int | range,
    train: Train,
    arrays: Literal["torch", "numpy"] = "torch",
) -> None:
    """Trains these `clients` for the server until it ends. `train` gets `arrays` of that kind."""
    numbers = range(clients, clients + 1) if isinstance(clients, int) else clients
    if numbers.step != 1 or arrays not in ("torch", "numpy"):
        raise UsageError("clients must be consecutive, and arrays 'torch' or 'numpy'")
    run = _Run(arrays == "torch")
    run.call(_hetr.run_clients, (numbers.start, numbers.stop), run.trainer(train), network)


def partition(
    labels: Iterable[Any],
    clients: int,
    rule: Literal[
        "iid", "shards", "dirichlet", "balanced_dirichlet", "labels", "unbalanced"
    ] = "iid",
    parameter: float = 0.0,
    seed: int = 0,
) -> list[list[int]]:
    """The rows of each client, given every row's integer label. `parameter` is the rule's own."""
    return _hetr.partition([int(label) for label in labels], clients, rule, parameter, seed)
