"""Takes the tensors out of any nest of containers and objects, and puts others in their place.

Pickle does the walking, so dataclasses, named tuples and Transformers' caches need no registry.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..errors import UsageError

BY_IDENTITY = (type, types.FunctionType, types.MethodType, torch.nn.Module)


class Layout(NamedTuple):
    """All but the tensors. Equal layouts mean equal structures and values."""

    pickled: bytes
    objects: tuple[Any, ...]


class _Flattener(pickle.Pickler):
    tensors: list[torch.Tensor]
    objects: list[Any]
    numbers: dict[int, int]

    def persistent_id(self, item: Any) -> int | None:
        if type(item) in (str, int, tuple, dict):
            return None
        if isinstance(item, torch.Tensor):
            if self.numbers.setdefault(id(item), len(self.tensors)) == len(self.tensors):
                self.tensors.append(item)
            return self.numbers[id(item)]
        if isinstance(item, BY_IDENTITY):
            self.objects.append(item)
            return -len(self.objects)
        return None


class _Rebuilder(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]
    objects: tuple[Any, ...]

    def persistent_load(self, number: int) -> Any:
        return self.tensors[number] if number >= 0 else self.objects[~number]


ONE_TENSOR = Layout(b"", ())


def flatten(tree: Any) -> tuple[list[torch.Tensor], Layout]:
    """The distinct tensors in `tree`, and the rest of it."""
    if isinstance(tree, torch.Tensor):
        return [tree], ONE_TENSOR
    file = io.BytesIO()
    flattener = _Flattener(file, pickle.HIGHEST_PROTOCOL)
    flattener.tensors, flattener.objects, flattener.numbers = [], [], {}
    try:
        flattener.dump(tree)
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"an argument or a result cannot be copied: {error}") from error
    return flattener.tensors, Layout(file.getvalue(), tuple(flattener.objects))


def rebuild(tensors: Sequence[torch.Tensor], layout: Layout) -> Any:
    if layout is ONE_TENSOR:
        return tensors[0]
    rebuilder = _Rebuilder(io.BytesIO(layout.pickled))
    rebuilder.tensors, rebuilder.objects = tensors, layout.objects
    return rebuilder.load()
