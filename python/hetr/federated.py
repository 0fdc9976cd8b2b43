"""Federated learning around your own training function, as with FedLab.

A model is a mapping of names to NumPy arrays or PyTorch tensors, such as a `state_dict()`.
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
    """The report of one round, which `on_round` gets.

    >>> import numpy as np
    >>> from hetr import federated
    >>> def show(report: federated.Round, model):
    ...     print(report.number, report.accepted, report.samples, report.uploaded)
    ...     assert not (report.lost or report.rejected or report.failure)
    >>> server = federated.Server({"w": np.zeros(2)}, clients=3, rounds=2, on_round=show)
    >>> last = server.simulate(lambda client, round, model: (model, 10))
    1 [0, 1, 2] 30 48
    2 [0, 1, 2] 30 48
    """

    number: int
    """The round's number, from 1."""
    accepted: list[int]
    """The clients whose updates counted."""
    lost: list[int]
    """The clients that were sampled, but sent no valid update in time."""
    rejected: int
    """The number of uploads that were invalid, late or repeated."""
    samples: int
    """The number of samples behind the accepted updates."""
    uploaded: int
    """The bytes of their arrays, as uploaded."""
    failure: str | None
    """Why the model stayed as it was, if it did."""


@dataclass(frozen=True, repr=False)
class Network:
    """How one process connects to a federation. Rank 0 is the server, and the others join it.

    In this example a thread stands in for the second process.

    >>> import socket, threading, numpy as np
    >>> from hetr import federated
    >>> with socket.create_server(("127.0.0.1", 0)) as free:
    ...     address = f"127.0.0.1:{free.getsockname()[1]}"
    >>> secret = "at least 16 characters"
    >>> first, second = (federated.Network(address, 2, rank, secret) for rank in (0, 1))
    >>> def train(client, round, model):
    ...     return {"w": model["w"] + client}, 1
    >>> clients = threading.Thread(target=lambda: federated.join(second, range(3), train, "numpy"))
    >>> clients.start()
    >>> federated.Server({"w": np.zeros(2)}, clients=3).serve(first)
    {'w': array([1., 1.])}
    >>> clients.join()
    """

    address: str
    """The `HOST:PORT` at which the server listens."""
    world_size: int
    """The number of processes, the server included."""
    rank: int = 0
    """This process's rank."""
    secret: str = ""
    """At least 16 characters that all processes share. The default is `HETR_FEDERATION_SECRET`."""
    timeout: float = 10.0
    """Seconds to wait for the other end to connect, to take data or to show that it is alive."""
    tls_identity: tuple[Path, Path] | None = None
    """The server's certificate chain and key, as PEM files."""
    tls_trust: Path | None = None
    """The certificates that a client trusts, as a PEM file."""
    allow_plaintext: bool = False
    """Does not encrypt if the other end allows that too."""
    interface: str | None = None
    """Listens on, or connects from, the address of this network interface, such as `"eth0"`."""
    limit: int = 1 << 30
    """Drops a connection that announces a message of more bytes. Raise it for a larger model."""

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
    """Holds the global model, and runs rounds of FedAvg. `Network` has an example of `serve`.

    >>> import numpy as np
    >>> from hetr import federated
    >>> data = [np.array([1.0]), np.array([4.0, 5.0, 6.0])]
    >>> def train(client, round, model):
    ...     return {"mean": data[client].mean(keepdims=True)}, len(data[client])
    >>> federated.Server({"mean": np.zeros(1)}, clients=2).simulate(train)
    {'mean': array([4.])}
    """

    model: Mapping[str, Any]
    """The initial model. Later ones hold the same kind of array."""
    clients: int
    """The number of clients, which are numbered from 0."""
    rounds: int = 1
    """The number of rounds, counting failed rounds and those before a checkpoint."""
    sample: float = 1.0
    """The fraction of the clients that each round samples."""
    seed: int = 0
    """The seed of that sampling."""
    deadline: float = 600.0
    """The seconds that a client has for its update."""
    quorum: int = 1
    """A round with fewer updates fails."""
    weighted: bool = True
    """Whether updates are weighted by their numbers of samples."""
    mixing: float | None = None
    """Runs FedAsync: each upload is a round, mixed in at this rate, or at less if it is stale."""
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
    """Trains these `clients` for the server, until its last round. `Network` has an example.

    `arrays` says whether `train` gets PyTorch tensors or NumPy arrays.
    """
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
    """Divides a data set among clients. Takes each row's integer label; returns each client's rows.

    Every rule but `iid` needs a `parameter`: the number of shards in all for `shards`, the classes
    per client for `labels`, the concentration for the Dirichlet rules, and the standard deviation
    of the logarithm of the sizes for `unbalanced`.

    >>> from hetr import federated
    >>> sorted(federated.partition([0, 1, 0, 1, 1], clients=2, rule="labels", parameter=1))
    [[0, 2], [1, 3, 4]]
    """
    return _hetr.partition([int(label) for label in labels], clients, rule, parameter, seed)
