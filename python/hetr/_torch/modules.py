"""The Python state of modules, on which a trace depends besides its arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _hetr
from ..errors import UsageError

Container = dict[Any, Any] | list[Any]
MAX_ITEMS = 256
"""A longer dict or list among a module's attributes is taken to be data that stays as it is."""
OWN = ("_parameters", "_buffers", "_modules")
IGNORED = re.compile(r"_(load_)?state_dict_\w*hooks|_forward_\w*hooks_(with_kwargs|always_called)")
"""Half of a module's dicts either play no part in a call, or change only along with another."""


def _describe(item: Any) -> Any:
    if type(item) is tuple:
        return tuple(map(_describe, item))
    if item is None or type(item) in (bool, int, float, str):
        return item
    # An attribute that is watched is described by its items.
    return (type(item), None if _is_watched(item) else id(item))


def _is_watched(item: Any) -> bool:
    return isinstance(item, dict | list) and len(item) <= MAX_ITEMS


def _items(container: Container) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class State:
    """The attributes of some modules, and the items of the dicts and lists among them."""

    def __init__(self, roots: Sequence[tuple[str, torch.nn.Module]]) -> None:
        self.modules = [pair for name, root in roots for pair in root.named_modules(prefix=name)]
        self.saved: list[tuple[str, Container, list[tuple[Any, Any]]]] = []
        for name, module in self.modules:
            prefix = f"{name}." if name else ""
            self._save(prefix, vars(module), set())
            if any(map(torch.nn.parameter.is_lazy, module._parameters.values())):
                raise UsageError(f"{name or 'the model'} is lazy; call it once before hetr does")
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            self._save("", getattr(torch.nn.modules.module, f"_global_{kind}_hooks"), set())
        self.is_current = _hetr.Snapshot([container for _, container, _ in self.saved]).is_current
        self.names: dict[int, str] = {}
        """Of each tensor, by its id. A tied one has the first of its names."""
        for prefix, _, items in self.saved:
            for key, item in items:
                if isinstance(item, torch.Tensor):
                    self.names.setdefault(id(item), f"{prefix}{key}")

    def _save(self, prefix: str, container: Container, above: set[int]) -> None:
        self.saved.append((prefix, container, _items(container)))
        for key, item in self.saved[-1][2]:
            if isinstance(key, str) and IGNORED.fullmatch(key):
                continue
            if (key in OWN or _is_watched(item)) and id(item) not in above:
                self._save(prefix if key in OWN else f"{prefix}{key}.", item, above | {id(item)})

    def signature(self) -> tuple[Any, ...]:
        """It is the same again when, say, `train()` has undone `eval()`."""
        return tuple(tuple((key, _describe(x)) for key, x in items) for _, _, items in self.saved)

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The name, the old value and the new one of all that has been set since."""
        for prefix, container, items in self.saved:
            before = dict(items)
            for key, item in _items(container):
                if before.get(key) is not item:
                    yield f"{prefix}{key}", before.get(key), item

    def restore(self, is_unwanted: Any) -> None:
        """Takes back the changes whose new values are unwanted."""
        for _, container, items in self.saved:
            before = dict(items)
            for key, item in reversed(_items(container)):
                if before.get(key) is not item and is_unwanted(item):
                    if key in before:
                        container[key] = before[key]
                    else:
                        del container[key]
