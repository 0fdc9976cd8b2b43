"""Noticing custom `autograd.Function`s, whose `backward` a trace of the forward pass would miss."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction


def _subclasses(kind: type) -> set[type]:
    direct: list[type] = kind.__subclasses__()
    return set(direct).union(*map(_subclasses, direct))


class Functions:
    """The functions that this thread is inside."""

    def __init__(self) -> None:
        self.stack: list[type] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # `apply` may have been bound long ago, but it looks up `forward` each time.
        kinds = [own for own in _subclasses(torch.autograd.Function) if "forward" in vars(own)]
        originals: dict[Any, Any] = {kind: vars(kind)["forward"] for kind in kinds}
        try:
            for kind in originals:
                kind.forward = staticmethod(self._watched(kind, kind.forward))
            yield
        finally:
            for kind, forward in originals.items():
                kind.forward = forward

    def _watched(self, kind: type, forward: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.get_ident()

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*args, **kwargs)
            self.stack.append(kind)
            try:
                # An op, so that one that returns its argument shows too.
                return tree_map_only(torch.Tensor, torch.ops.aten.alias, forward(*args, **kwargs))
            finally:
                self.stack.pop()

        return watched

    def custom(self) -> str | None:
        """The name of the outermost. A checkpoint's gradient is the ordinary one."""
        names = [kind.__name__ for kind in self.stack if kind is not CheckpointFunction]
        is_inside = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if is_inside and not self.stack and not torch.is_grad_enabled():
            return "a Function that the forward pass defines"
        return names[0] if names else None

    def has_gradients(self) -> bool:
        """Autograd turns gradients off inside a function, which is not what the model asks for."""
        return torch.is_grad_enabled() or bool(self.stack or self.custom())
