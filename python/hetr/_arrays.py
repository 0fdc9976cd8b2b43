"""NumPy's arrays and PyTorch's tensors alike, without importing either before it is used."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

from . import _hetr
from .errors import UsageError

Array = TypeVar("Array")


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def plain(value: Any) -> Any:
    """`value` as the native module reads it. It is copied only if it is not row-major."""
    if is_tensor(value):
        tensor = value.detach().cpu().resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor
    import numpy

    array = numpy.require(value, requirements=["C", "A"])
    if array.dtype.kind not in "biuf":
        raise UsageError(f"expected a tensor or an array of numbers, not {type(value).__name__}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def taken(result: _hetr.Output, as_tensor: bool) -> Any:
    if as_tensor:
        import torch

        return torch.from_dlpack(result)
    import numpy

    return numpy.from_dlpack(result)


def like(result: _hetr.Output, example: Any) -> Any:
    """`result` as the same kind of array as `example`, on its device."""
    return taken(result, True).to(example.device) if is_tensor(example) else taken(result, False)


def overwrite(target: Any, value: Any) -> None:
    """Copies `value`, of either kind, into `target`."""
    kinds = [(str(x.dtype).removeprefix("torch."), tuple(x.shape)) for x in (value, target)]
    if kinds[0] != kinds[1]:
        raise UsageError("{}{} does not fit into {}{}".format(*kinds[0], *kinds[1]))
    if is_tensor(target):
        target.detach().copy_(sys.modules["torch"].as_tensor(value))
    else:
        target[...] = value
