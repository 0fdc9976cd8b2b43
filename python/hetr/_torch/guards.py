"""Values that Python reads during the forward pass, as in `if mask.all():` or `x[mask]`.

A trace holds only for calls in which they come out the same. So before each call, PyTorch computes
them on the host, from just the ops that lead to them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .graph import Node, Value, substituted
from .weights import bring_home

Known = dict[Value, torch.Tensor]


@dataclass
class Guard:
    steps: list[Node]
    """What it needs beyond that which earlier guards have computed."""
    value: Value
    read: Callable[[torch.Tensor], Any]
    expected: Any = None
    """The number that was read. Of a tensor, only the shape."""
    fed: Value | None = None
    """The input that a tensor is given to the devices as."""

    def evaluate(self, known: Known) -> Any:
        def real(value: Value) -> torch.Tensor:
            return bring_home(known[value])

        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for node in self.steps:
                arguments = {key: substituted(x, Value, real) for key, x in node.arguments.items()}
                results = node.function(**arguments)
                results = results if isinstance(results, list | tuple) else [results]
                known.update(zip(node.results, results, strict=True))
            result = self.read(real(self.value))
        if self.fed:
            known[self.fed] = result
        return result


def summary(result: Any) -> Any:
    return result.shape if isinstance(result, torch.Tensor) else result


def hold(guards: Iterable[Guard], known: Known) -> bool:
    return all(summary(guard.evaluate(known)) == guard.expected for guard in guards)
