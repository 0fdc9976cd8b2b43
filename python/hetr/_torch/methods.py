"""What Python can do to a tensor without any op, and a trace would therefore miss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from .tracer import Tracer

Tensor: Any = torch.Tensor
AUTOGRAD = {
    Tensor.register_hook: "backward hooks, as on a tensor",
    Tensor.backward: "backward() inside the forward pass, as",
    torch.autograd.backward: "backward() inside the forward pass, as",
    torch.autograd.grad: "torch.autograd.grad inside the forward pass, as",
}


class Methods(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self.tracer
        if func in AUTOGRAD:
            where = tracer.running_module() or "the model"
            raise UnsupportedError(f"hetr cannot run {AUTOGRAD[func]} in {where}")
        if func == Tensor.data.__set__:
            return tracer.set_data(*args)
        if func == Tensor.requires_grad.__get__:
            return tracer.requires_grad(args[0])
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            with _disable_current_modes():
                return self.read(args[0], func, *args[1:])
        return func(*args, **kwargs or {})

    def read(self, tensor: torch.Tensor, func: Any, *args: Any) -> Any:
        items = self.tracer.read(tensor, Tensor.tolist)
        copy = torch.tensor(items, dtype=tensor.dtype).reshape(tensor.shape)
        return func(copy, *args)
