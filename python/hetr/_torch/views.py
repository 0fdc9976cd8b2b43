"""Views and writes in place, as ops on values that never change.

A write to a view is carried back to the tensor that owns the memory. Its other views are then out
of date, and are made again when they are next read.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .graph import Node, Value

aten = torch.ops.aten

RESHAPES = {
    "alias",
    "detach",
    "expand",
    "squeeze",
    "squeeze.dim",
    "squeeze.dims",
    "unsqueeze",
    "view",
}
SCATTERS = {
    "slice.Tensor": ("slice_scatter", aten.slice_scatter),
    "select.int": ("select_scatter", aten.select_scatter),
    "as_strided": (
        "as_strided_scatter",
        lambda self, **rest: aten.as_strided_scatter(self.clone(), **rest),
    ),
}
VIEWS = {*RESHAPES, *SCATTERS, "permute"}


class Recorder(Protocol):
    def append(self, node: Node, like: Value) -> Value:
        """Records a node with one result, of the type of `like`."""

    def in_place_of(self, old: Value, new: Value) -> Value:
        """The elements of `new`, whose gradient goes to `old`."""


@dataclass(eq=False, slots=True)
class Cell:
    """What a tensor holds at this point of the trace."""

    fake: torch.Tensor
    value: Value
    parent: Cell | None = None
    """What it is a view of."""
    view: Any = None
    """The node that made it of the parent."""
    base: Value | None = None
    """The parent's value that its own agrees with."""

    def chain(self) -> list[Cell]:
        """From itself to the owner of its memory."""
        cells = [self]
        while cells[-1].parent:
            cells.append(cells[-1].parent)
        return cells

    def is_detached(self) -> bool:
        return any(cell.view.is_detached for cell in self.chain()[:-1])

    def read(self, recorder: Recorder) -> Value:
        for cell in reversed(self.chain()):
            if cell.parent and cell.base is not cell.parent.value:
                cell.base = cell.parent.value
                arguments = {**cell.view.arguments, "self": cell.base}
                again = dataclasses.replace(cell.view, arguments=arguments, results=[])
                value = recorder.append(again, cell.value)
                cell.value = recorder.in_place_of(cell.value, value) if again.is_detached else value
        return self.value

    def write(self, value: Value, has_gradients: bool, recorder: Recorder) -> None:
        """A detached tensor shares its parent's elements, but has a history of its own."""
        self.read(recorder)
        written = []
        for cell in self.chain():
            if cell.parent is None or cell.view.is_detached:
                written.append(
                    (cell, value if has_gradients else recorder.in_place_of(cell.value, value))
                )
                has_gradients = False
            if cell.parent:
                op, function, arguments = _inverse(cell.view, value, cell.parent.value)
                node = Node(cell.view.module, op, function, arguments, is_detached=False)
                value = recorder.append(node, cell.parent.value)
        for cell, value in reversed(written):
            cell.value, cell.base = value, cell.parent.read(recorder) if cell.parent else None


def _inverse(view: Node, part: Value, whole: Value) -> tuple[str, Any, dict[str, Any]]:
    if view.op in SCATTERS:
        return *SCATTERS[view.op], {**view.arguments, "self": whole, "src": part}
    if view.op == "permute":
        order = [axis % len(whole.shape) for axis in view.arguments["dims"]]
        back = sorted(range(len(order)), key=order.__getitem__)
        return "permute", aten.permute, {"self": part, "dims": back}
    if math.prod(part.shape) != math.prod(whole.shape):
        raise RuntimeError("more than one element of the written-to tensor refers to one location")
    return "view", reshape, {"self": part, "size": list(whole.shape)}


def reshape(self: torch.Tensor, size: list[int]) -> torch.Tensor:
    """A `view` of a tensor whose strides may not be those that it was traced with."""
    return self.reshape(size)


def strided(self: torch.Tensor, **layout: Any) -> torch.Tensor:
    """Likewise, `as_strided` of a vector."""
    return aten.as_strided(self.clone(), **layout)
