"""Ops in terms of those in the table, where PyTorch has no such form or a poor one.

A decomposition that returns `NotImplemented` leaves its op to the table or to PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
FUNCTIONAL = {"normal": "normal_functional"}
"""The ops in place whose functional forms have another name."""


class NoKernel(Exception):
    """hetr cannot compute an op, for the reason that may be given."""


def decomposes(*ops: OpOverload) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def no_generator(generator: torch.Generator | None) -> None:
    if generator is not None:
        raise NoKernel("with a generator")


# New tensors. They take only the type of the one that they are like, so no gradient reaches that.


def _creators(make: Callable[..., Tensor], plain: Any, like: Any, new: Any) -> None:
    def of_size(size: Sequence[int], *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        return make(size, *args, dtype or torch.get_default_dtype())

    def of_like(x: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        return make(x.shape, *args, dtype or x.dtype)

    def of_new(
        x: Tensor, size: Sequence[int], *args: Any, dtype: Any = None, **options: Any
    ) -> Tensor:
        return make(size, *args, dtype or x.dtype)

    for packet, function in ((plain, of_size), (like, of_like), (new, of_new)):
        if packet:
            DECOMPOSITIONS[packet.default] = function


_creators(
    lambda size, dtype: aten.full(size, 0, dtype=dtype), aten.zeros, aten.zeros_like, aten.new_zeros
)
_creators(
    lambda size, dtype: aten.full(size, 1, dtype=dtype), aten.ones, aten.ones_like, aten.new_ones
)
_creators(
    lambda size, dtype: aten.full(size, 0, dtype=dtype), None, aten.empty_like, aten.new_empty
)
_creators(
    lambda size, x, dtype: aten.full(size, x, dtype=dtype), None, aten.full_like, aten.new_full
)
_creators(lambda size, dtype: aten.rand(size, dtype=dtype), None, aten.rand_like, None)
_creators(lambda size, dtype: aten.randn(size, dtype=dtype), None, aten.randn_like, None)


@decomposes(aten.arange.default, aten.arange.start)
def arange(*bounds: Any, **options: Any) -> Tensor:
    return aten.arange.start_step(*(0, *bounds)[-2:], 1, **options)


def _spaced(op: Any) -> None:
    """For integers, PyTorch's decompositions round differently from its kernels."""

    @decomposes(op.default, op.Tensor_Tensor, op.Tensor_Scalar, op.Scalar_Tensor)
    def spaced(*args: Any, dtype: Any = None, **options: Any) -> Any:
        if not dtype or dtype.is_floating_point:
            return NotImplemented
        if any(isinstance(bound, Tensor) for bound in args):
            raise NoKernel("of integers between tensors")
        with _disable_current_modes():
            values = op(*args, dtype=dtype).tolist()
        return torch.tensor(values, dtype=dtype)


_spaced(aten.linspace)
_spaced(aten.logspace)


@decomposes(aten.zero.default)
def zero(x: Tensor) -> Tensor:
    return aten.fill.Scalar(x, 0)


# Random draws.


@decomposes(aten.dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout(x, p, True)[0] if train and p > 0 else x


@decomposes(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Any = None) -> Tensor:
    no_generator(generator)
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


@decomposes(aten.bernoulli_.float)
def bernoulli_(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    return x.copy_(bernoulli(x, p, generator=generator))


@decomposes(aten.uniform.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Tensor:
    no_generator(generator)
    return torch.rand_like(x) * (high - low) + low


@decomposes(aten.normal_functional.default)
def normal(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    no_generator(generator)
    return torch.randn_like(x) * std + mean


@decomposes(aten.randint.default, aten.randint.low)
def randint(*args: Any, dtype: Any = None, **options: Any) -> Tensor:
    low, high, size = (0, *args)[-3:]
    draws = (torch.rand(size, dtype=torch.float64) * (high - low)).floor()
    return (draws.long() + low).to(dtype or torch.int64)


@decomposes(aten.randperm.default)
def randperm(n: int, *, dtype: Any = None, **options: Any) -> Tensor:
    return torch.rand(n, dtype=torch.float64).argsort().to(dtype or torch.int64)


# Views, as the few that writes can be carried back through.


@decomposes(aten.transpose.int, aten.t.default)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"split sizes {sizes} do not add up to {x.shape[dim]}")
    return [aten.slice(x, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(size, 1))
    return [aten.slice(x, dim, start, start + size) for start in starts]


@decomposes(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposes(aten._reshape_alias.default)
def reshape_alias(x: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    return x.view(size)


@decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(x: Tensor, source: Tensor, *layout: Any) -> Tensor:
    if x.storage_offset() or not x.is_contiguous():
        raise NoKernel("on a view")
    result = x.clone()
    aten.as_strided(result, *layout).copy_(source)
    return result


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if x.numel() < 2:
        return x.clone()
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % x.shape[dim]
        x = torch.cat([aten.slice(x, dim, start), aten.slice(x, dim, 0, start)], dim)
    return x


# Indexing.


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """With each mask replaced by where it is true, which the host has to count."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            found.append(index)
        elif index.shape == x.shape[len(found) : len(found) + index.ndim]:
            found += index.nonzero().unbind(1)
        else:
            raise IndexError(f"the mask {list(index.shape)} does not match {list(x.shape)}")
    return found


@decomposes(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, positions(x, indices)) if any(map(is_mask, indices)) else NotImplemented


@decomposes(aten.index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    *before, last = indices
    if last is not None and is_mask(last) and all(index is None for index in before):
        rest = x.ndim - len(before) - last.ndim
        if values.ndim <= rest or values.numel() == 1:
            values = (values.reshape([]) if values.numel() == 1 else values).to(x.dtype)
            mask = last.bool().reshape(*last.shape, *[1] * rest) if x.ndim else last.bool()
            return torch.where(mask, x + values if accumulate else values, x)
        if (
            not before
            and not accumulate
            and values.shape[1:] == x.shape[last.ndim :]
            and len(values) > 1
        ):
            return x.masked_scatter(
                last.bool().reshape(*last.shape, *[1] * rest), values.to(x.dtype)
            )
    if any(map(is_mask, indices)):
        return aten.index_put(x, positions(x, indices), values, accumulate)
    return NotImplemented


@decomposes(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposes(aten.searchsorted.Tensor)
def searchsorted(
    sequence: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    sequence, x = sequence if sequence.ndim == 1 else sequence.unsqueeze(-2), x.unsqueeze(-1)
    is_later = sequence > x if right or side == "right" else sequence >= x
    return (~is_later).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    places = torch.arange(int(repeats.sum()) if output_size is None else output_size)
    return searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x, low, high = x.detach().reshape(-1), x.new_full([], min), x.new_full([], max)
    if min == max and len(x):
        low, high = x.min(), x.max()
    margin = (low == high).to(x.dtype)
    low, high = low - margin, high + margin
    counts = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).masked_fill(~counts, 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, counts.to(x.dtype))


@decomposes(aten.equal.default)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposes(aten.embedding.default)
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_grad_by_freq:
        raise NoKernel("with scale_grad_by_freq")
    return NotImplemented


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """Only the first result is for users. What is in no bag goes to one more, which is cut off."""
    rows, count = (
        aten.embedding(weight, indices, -1, scale_grad_by_freq),
        len(offsets) - include_last_offset,
    )
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    starts = indices.new_zeros(len(indices) + 1, dtype=torch.int64)
    starts = starts.index_put([offsets.long()], starts.new_ones([]), accumulate=True)
    bags = (starts.cumsum(0)[:-1] - 1).masked_fill(indices == padding_idx, count)
    spread, how = bags.unsqueeze(1).expand_as(rows), ("sum", "mean", "amax")[mode]
    merged = rows.new_zeros(count + 1, rows.shape[1]).scatter_reduce(
        0, spread, rows, how, include_self=False
    )
    return merged[:count], bags, offsets.clone(), offsets.clone()


# Layers and losses.


@decomposes(aten.batch_norm.default)
def batch_norm(*args: Any) -> Tensor:
    return native_batch_norm(*args[:-1])[0]


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)
    if not training or not x.numel():
        return aten._native_batch_norm_legit_no_training(
            x, weight, bias, mean, variance, momentum, eps
        )
    *results, next_mean, next_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, True, momentum, eps
    )
    mean.copy_(next_mean.detach())
    variance.copy_(next_variance.detach())
    return tuple(results)


@decomposes(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    return (aten._adaptive_avg_pool2d if len(size) == 2 else aten._adaptive_avg_pool3d)(x, size)


def _upsampling(op: OpOverload) -> None:
    """PyTorch's kernels copy an axis that keeps its length, and its decompositions scale it."""

    @decomposes(op)
    def upsample(x: Tensor, *args: Any) -> Any:
        *others, scales = args
        if scales is None:
            return NotImplemented
        pairs = zip(x.shape[2:], scales, strict=True)
        return op.decompose(x, *others, [1.0 if int(n * by) == n else by for n, by in pairs])


for _name in ("linear1d", "bilinear2d", "trilinear3d", "nearest1d", "nearest2d", "nearest3d"):
    _upsampling(getattr(aten, f"upsample_{_name}").vec)


@decomposes(aten.cross_entropy_loss.default)
def cross_entropy(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if target.is_floating_point():
        return aten.cross_entropy_loss.default.decompose(x, target, *args, **kwargs)
    return NotImplemented


def _distances(offsets: Tensor, p: float) -> Tensor:
    """Points without coordinates are no distance apart, though they have no infinity norm."""
    return torch.linalg.vector_norm(offsets, p if offsets.numel() else 1, -1)


@decomposes(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _distances(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    pairs = [(a, b) for a in range(len(x)) for b in range(a + 1, len(x))]
    first, second = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).unbind(1)
    return _distances(x[first] - x[second], p)
