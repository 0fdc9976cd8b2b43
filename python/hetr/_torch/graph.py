"""What tracing records: ATen ops on values that never change. `src/trace.rs` reads these types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False, slots=True)
class Value:
    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    node: Node | None = None


@dataclass(eq=False, slots=True)
class Node:
    module: str
    op: str
    function: Callable[..., Any]
    """What computes it in PyTorch."""
    arguments: dict[str, Any]
    """By the names in its schema, with values for tensors."""
    is_detached: bool
    draws: bool = False
    missing: str | None = None
    """What to tell the user, if hetr cannot compute it."""
    custom: str | None = None
    """The `autograd.Function` that it is part of."""
    results: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        op = self.op.partition(".")[0]
        return f"{self.module}.{op}" if self.module else op

    def operands(self) -> Iterator[Value]:
        for argument in self.arguments.values():
            items = argument if isinstance(argument, list) else [argument]
            yield from (item for item in items if isinstance(item, Value))


@dataclass
class Graph:
    inputs: list[tuple[str, Value]]
    variables: list[tuple[str, Value]]
    constants: list[tuple[torch.Tensor, Value]]
    nodes: list[Node]
    outputs: list[Value]
    writes: list[tuple[Value, Value]]


def substituted(argument: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`argument` with each instance of `kind` replaced, in lists too."""
    if isinstance(argument, list | tuple):
        return [substituted(item, kind, replace) for item in argument]
    return replace(argument) if isinstance(argument, kind) else argument


def ancestors(
    roots: Iterable[Value], is_open: Callable[[Value], bool] = lambda value: True
) -> set[Value]:
    """The roots and all that they are computed from, by way of values that are open."""
    found, waiting = set(), list(roots)
    while waiting:
        value = waiting.pop()
        if value not in found and is_open(value):
            found.add(value)
            waiting += value.node.operands() if value.node else ()
    return found


def producers(values: Iterable[Value]) -> list[Node]:
    """In the order in which they ran."""
    nodes = {value.node for value in values if value.node}
    return sorted(nodes, key=lambda node: node.results[0].number)
