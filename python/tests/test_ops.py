"""PyTorch's own op samples, forward and backward, against eager PyTorch.

It takes a few samples of each op. `HETR_SAMPLES=1000` takes them all.
"""

import os
import random
import types
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import SampleInput, op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import hetr
from hetr import _hetr

aten = torch.ops.aten
SAMPLES = int(os.environ.get("HETR_SAMPLES", 4))
LEFT_OUT = {
    "not a function of its inputs": """empty rand dropout bernoulli normal uniform rrelu resize
        cauchy exponential geometric multi_head_attention_forward""",
    "not for dense tensors on a CPU": "sparse jiterator",
    "reads memory outside its input": "partial_views",
    "private, and only autograd reads its second result": "flash_attention_for_cpu",
    "a gradient, which hetr works out by itself": "_backward",
}
UNCHECKED = {
    # The order of ties is open.
    ("topk", torch.int64, False),
    ("sort", torch.bool, False),
    ("argsort", torch.bool, False),
    # PyTorch gives a gradient to rows that others have overwritten.
    *((f"nn.functional.max_unpool{n}d", torch.float32, True) for n in (1, 2, 3)),
    # PyTorch's own gradient checks expect this one to be wrong.
    ("as_strided_scatter", torch.float32, True),
}
# `test_compile.py`, `test_training.py` and `test_long_axes.py` have these.
ELSEWHERE = {"rand", "randn", "native_dropout", "overwrite", "hetr::experts"}
WITHOUT_GRADIENT = """all any argmax argmin arange bitwise_and bitwise_not bitwise_or bitwise_xor
    empty empty_strided eq floor_divide full ge gt isinf isnan le logical_and logical_not logical_or
    logical_xor lt ne scalar_tensor""".split()
seen = {"forward": set(), "backward": set()}


class Op(torch.nn.Module):
    def __init__(self, info, sample, trains):
        super().__init__()
        leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.op, self.leaves, self.trained = info.op, tuple(leaves), {}
        for at, x in enumerate(leaves):
            if trains and isinstance(x, torch.Tensor) and x.requires_grad:
                self.trained[at] = torch.nn.Parameter(x.detach().clone().contiguous())
        self.weights = torch.nn.ParameterList(self.trained.values())

    def inputs(self):
        tensors = (x for at, x in enumerate(self.leaves) if at not in self.trained)
        return [x.detach().clone().contiguous() for x in tensors if isinstance(x, torch.Tensor)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [
            self.trained[at] if at in self.trained else next(given) if torch.is_tensor(x) else x
            for at, x in enumerate(self.leaves)
        ]
        first, args, kwargs = tree_unflatten(leaves, self.spec)
        return self.op(first, *args, **kwargs)


def loss(output):
    floats = [x for x in tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()]
    return sum((x * (torch.arange(x.numel()).view(x.shape) * 0.7).cos()).sum() for x in floats)


def note(direction, runner):
    traces = (trace for branches in runner._runner.traces.values() for trace in branches)
    seen[direction].update(node.op for trace in traces for node in trace.graph.nodes)


def check_forward(info, sample):
    module = Op(info, sample, trains=False)
    expected = module(*module.inputs())
    if not any(map(torch.is_tensor, tree_leaves(expected))):
        return False
    with hetr.compile(module, threads=1) as compiled:
        actual = compiled(*module.inputs())
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    note("forward", compiled)
    return True


def check_backward(info, sample):
    module = Op(info, sample, trains=True)
    total = loss(module(*module.inputs()))
    if not torch.is_tensor(total) or not total.requires_grad:
        return False
    expected = torch.autograd.grad(total, list(module.weights), allow_unused=True)
    # With momentum, the first step leaves the gradient in the optimizer's state.
    optimizer = torch.optim.SGD(module.weights, lr=0.0, momentum=0.9)
    with hetr.train_step(module, optimizer, loss, threads=1) as step:
        step(*module.inputs())
    for weight, wanted in zip(module.weights, expected, strict=True):
        actual = optimizer.state[weight].get("momentum_buffer", torch.zeros_like(weight))
        wanted = torch.zeros_like(weight) if wanted is None else wanted.to_dense()
        # Where PyTorch's gradient is not finite, there is nothing to match.
        actual = torch.where(wanted.isfinite(), actual, wanted)
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=2e-4, equal_nan=True)
    note("backward", step)
    return True


def samples(info, dtype, requires_grad):
    torch.manual_seed(0)
    found = list(info.sample_inputs_func(info, "cpu", dtype, requires_grad))
    # hetr's draws are its own.
    found = [sample for sample in found if not sample.kwargs.get("dropout_p")]
    return random.Random(0).sample(found, min(len(found), SAMPLES))


def name(info):
    return f"{info.name}.{info.variant_test_name}".strip(".")


@pytest.mark.parametrize("info", op_db, ids=name)
def test_op(info):
    for reason, words in LEFT_OUT.items():
        if any(word in name(info) for word in words.split()):
            pytest.skip(reason)
    dtypes = info.supported_dtypes("cpu")
    runs = [(check_forward, own, False) for own in (torch.float32, torch.int64, torch.bool)]
    runs += [(check_backward, torch.float32, True)] * info.supports_autograd
    runs = [run for run in runs if (name(info), *run[1:]) not in UNCHECKED]
    checked, refusal = 0, "it has no samples"
    for check, dtype, requires_grad in (run for run in runs if run[1] in dtypes):
        for sample in samples(info, dtype, requires_grad):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    checked += check(info, sample)
            except hetr.UnsupportedError as error:
                refusal = " ".join(str(error).split())
            except Exception as error:
                raise AssertionError(f"{check.__name__} of {sample.summary()}: {error}") from error
    if not checked:
        pytest.skip(refusal)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: aten.bitwise_or.Scalar(x, 5),
        lambda x: aten.bitwise_xor.Scalar(x, 5),
        lambda x: aten.clamp_max.default(x, 2),
        lambda x: aten.div.Scalar_mode(x, -2, rounding_mode="floor"),
        lambda x: aten.empty_strided([2], [1]).fill_(x[3]),
        lambda x: aten.remainder.Scalar_Tensor(7, x),
        lambda x: aten.scatter.value_reduce(x, 0, x.abs() % 3, 2, reduce="multiply"),
        lambda x: torch.linspace(4.3, -3, 4, dtype=torch.int64) + x,
        lambda x: (x != 3).view(2, 2).prod(1, dtype=torch.bool),
        lambda x: torch.cdist(*[x.float().view(2, 2)[:, :0]] * 2, p=float("inf")),
        lambda x: (x < 0).sort(stable=True),
    ],
)
def test_what_few_or_no_samples_call(op):
    info = types.SimpleNamespace(op=op)
    assert check_forward(info, SampleInput(torch.tensor([-5, -2, 3, 4])))


def test_the_samples_have_reached_the_whole_table():
    ops = set(_hetr.OPS) - ELSEWHERE
    assert ops - seen["forward"] == set()
    # Overloads share their formula.
    ops, backward = ({name.split(".")[0] for name in own} for own in (ops, seen["backward"]))
    assert ops - backward - set(WITHOUT_GRADIENT) == {"as_strided_scatter"} - backward
