"""Transformers' mixtures of experts as one op, whichever implementation the model has chosen."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
}
BY_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_new",
    "NewGELUActivation": "gelu_new",
}
IS_TRACING = contextvars.ContextVar("is_tracing", default=False)


@torch.library.custom_op("hetr::experts", mutates_args=())
def experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
) -> Tensor:
    """PyTorch runs this only where Python reads a value that depends on it."""
    total = torch.zeros_like(x)
    for expert in range(len(gate)):
        token, choice = torch.where(choices == expert)
        hidden = ACTIVATIONS[activation](x[token] @ gate[expert].T) * (x[token] @ up[expert].T)
        mixed = hidden @ down[expert].T * shares[token, choice, None]
        total.index_add_(0, token, mixed.to(x.dtype))
    return total


@experts.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


def forward(moe: Any, module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Any:
    """Experts of another form gather a copy of the weights for each choice."""
    activation = BY_CLASS.get(type(getattr(module, "act_fn", None)).__name__)
    has_extras = module.has_bias or getattr(module, "has_post_expert_norm", False)
    is_gated = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
    if activation is None or has_extras or not is_gated:
        return moe.batched_mm_experts_forward(module, x, choices, shares)
    both, down = (
        own.mT if module.is_transposed else own for own in (module.gate_up_proj, module.down_proj)
    )
    gate, up = both.chunk(2, dim=1)
    return torch.ops.hetr.experts(x, choices, shares, gate, up, down, activation)


@contextlib.contextmanager
def as_one_op() -> Iterator[None]:
    """Only for the calling thread, since others may be running such a model."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is not None and "get_interface" not in vars(moe.ALL_EXPERTS_FUNCTIONS):
        usual, ours = moe.ALL_EXPERTS_FUNCTIONS.get_interface, functools.partial(forward, moe)
        moe.ALL_EXPERTS_FUNCTIONS.get_interface = lambda *args, **kwargs: (
            ours if IS_TRACING.get() else usual(*args, **kwargs)
        )
    token = IS_TRACING.set(True)
    try:
        yield
    finally:
        IS_TRACING.reset(token)
