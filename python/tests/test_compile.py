"""`hetr.compile` against the eager module."""

import collections
import copy
import dataclasses
import html
import random

import pytest
import torch
import transformers
from architectures import ARCHITECTURES
from common import TWO, Lambda, close, mlp
from torch import nn

import hetr

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    note: str


def same(function, *inputs, **parts):
    """Calls it in hetr and eagerly, each on its own copies, and compares what is left too."""
    module, (ours, theirs) = Lambda(function, **parts), [copy.deepcopy(inputs) for _ in "ab"]
    eager = copy.deepcopy(module)
    close(hetr.compile(module)(*ours), eager(*theirs))
    close(ours, theirs)
    close(module.state_dict(), eager.state_dict())


def test_structures_come_back_as_they_are():
    def forward(self, pair, *, extra, scale=1.0):
        total = pair.first + pair.second + extra["x"][0]
        return {"report": Report(total * scale, "fine"), "pair": Pair(total, None), "n": len(total)}

    x, fast = torch.randn(3), hetr.compile(Lambda(forward))
    for scale in (2.0, 3.0):
        result = fast(Pair(x, x + 1), extra={"x": [x]}, scale=scale)
        close(result["report"].total, (3 * x + 1) * scale)
        assert (result["report"].note, result["pair"].second, result["n"]) == ("fine", None, 3)


def test_each_shape_and_mode_compiles_once(compiles):
    model = nn.Sequential(mlp(), nn.Dropout(1.0))
    fast = hetr.compile(model, devices=TWO, split="data")
    for rows in (4, 1, 0, 4, 1, 0):
        x = torch.randn(rows, 8)
        close(fast.eval()(x), model(x))
        close(fast.train()(x), torch.zeros(rows, 3))
    assert len(compiles) == 6


def test_a_changed_attribute_or_hook_is_followed():
    model = Lambda(lambda self, x: x * self.factor + self.more["bias"], factor=2, more={"bias": 0})
    fast, x = hetr.compile(model), torch.ones(2)
    assert fast(x).tolist() == [2, 2]
    model.factor = 3
    assert fast(x).tolist() == [3, 3]
    model.more["bias"] = 1
    assert fast(x).tolist() == [4, 4]
    model.register_forward_hook(lambda module, args, output: -output)
    assert fast(x).tolist() == [-4, -4]
    with model.register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True):
        assert fast(x).tolist() == [-7, -7]
    with nn.modules.module.register_module_forward_hook(lambda own, _, y: y + (own is model)):
        assert fast(x).tolist() == [-5, -5]
    assert fast(x).tolist() == [-4, -4]


def test_nested_settings_and_values_read_as_lists_are_followed():
    def forward(self, x):
        return x * self.settings["scales"][0] + self.table.tolist()[0] + float(x.numpy()[1])

    model = Lambda(forward, settings={"scales": [2]}, table=nn.Buffer(torch.ones(2)))
    fast = hetr.compile(model)
    for number in range(3):
        model.settings["scales"][0] += number == 1
        model.table += number == 2
        close(fast(torch.full([2], number * 1.0)), model(torch.full([2], number * 1.0)))


def test_lists_and_dicts_among_the_arguments_are_changed():
    def forward(self, x, history, named):
        history.append(x * 2)
        return named.setdefault("new", x + named.pop("old"))

    same(forward, torch.randn(2), [torch.ones(1)], {"old": torch.ones(2)})


def test_a_counter_in_python_counts():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    fast = hetr.compile(Lambda(forward, calls=0))
    assert [fast(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_writes_through_views():
    def forward(self, x, y):
        z = x.clone()
        row, corner = z[1], z.t()[::2, :2]
        corner.mul_(2)
        z[:, -1] += row.sum()
        z.view(-1)[3:7] = 5
        z.diagonal().neg_()
        z[z > 4] = 0
        z.unsqueeze_(0).transpose_(1, 2)
        y[0].add_(1)
        torch.add(z, 1, out=z)
        return z, row, corner, y

    same(forward, torch.randn(4, 4), torch.randn(2, 3))


def test_buffers_are_written_in_place_or_assigned():
    def forward(self, x):
        self.count += 1
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.last.copy_(x[0])
        return self.norm(x) - self.mean

    buffers = {name: nn.Buffer(torch.ones(3)) for name in ("count", "mean", "last")}
    same(forward, torch.randn(5, 3), norm=nn.BatchNorm1d(3, momentum=None), **buffers)


def test_branches_on_values_are_checked_at_each_call(compiles):
    model = Lambda(lambda self, x, keep: x[keep].sum() if x.sum() > 0 else -x)
    fast, ones = hetr.compile(model), torch.ones(3)
    masks = torch.tensor([[1, 0, 1], [0, 1, 1], [0, 1, 0]]).bool()
    for x, keep in [
        (ones * sign + torch.rand(3) / 2, mask) for sign in (1, -1, 1) for mask in masks
    ]:
        close(fast(x, keep), model(x, keep))
    assert len(compiles) == 3


def test_a_random_branch_is_taken_as_often_as_in_pytorch():
    model = Lambda(lambda self, x: x + 1 if torch.rand([]) < 0.3 else x)
    runs = []
    for call in (model, hetr.compile(model)):
        torch.manual_seed(1)
        runs.append([call(torch.zeros(())).item() for _ in range(40)])
    assert runs[0] == runs[1] and 0 < sum(runs[0]) < 40


def test_draws_of_python_are_not_frozen():
    fast = hetr.compile(Lambda(lambda self, x: x + random.random()))
    with pytest.warns(hetr.PerformanceWarning, match="random"):
        assert fast(torch.zeros(())) != fast(torch.zeros(()))


def test_draws_follow_the_seed_and_not_the_placement():
    def forward(self, x):
        q = x.view(4, 1, 50, 50)
        attended = nn.functional.scaled_dot_product_attention(q * 0, q, q * 0 + 1, dropout_p=0.5)
        draws = [torch.rand_like(x), torch.randn_like(x), torch.randint(2, 5, x.shape).float()]
        return [*draws, nn.functional.dropout(x, 0.25), attended[..., 0], torch.randperm(9)]

    x, results = torch.ones(4, 2500), []
    for placement in ({}, dict(devices=TWO, split="data")):
        fast = hetr.compile(Lambda(forward), **placement)
        torch.manual_seed(5)
        results.append(fast(x))
        assert not torch.equal(fast(x)[0], results[-1][0])
    close(*results)
    moments = [(0.5, 12**-0.5), (0, 1), (3, (2 / 3) ** 0.5), (1, 3**-0.5), (1, 50**-0.5)]
    for values, (mean, deviation) in zip(results[0], moments, strict=False):
        close(
            torch.stack([values.mean(), values.std()]),
            torch.tensor([mean, deviation]).float(),
            0.03,
        )
    assert sorted(results[0][-1].tolist()) == list(range(9))


def test_one_error_lists_all_missing_ops_and_their_modules():
    inverse = Lambda(lambda self, x: torch.linalg.inv(x))
    spectrum = Lambda(lambda self, x: torch.fft.fft(x).abs() + x.lgamma())
    model = nn.Sequential(collections.OrderedDict(a=inverse, b=spectrum, c=copy.copy(inverse)))
    with pytest.raises(hetr.UnsupportedError) as caught:
        hetr.compile(model)(torch.eye(3))
    for line in ("aten.linalg_inv, in a, c", "aten.fft_fft", "aten.lgamma, in b"):
        assert line in str(caught.value)


def test_a_missing_op_that_nothing_reads_does_no_harm():
    same(lambda self, x: (x.lgamma(), x + 1)[1], torch.rand(3))


def test_a_tensor_kept_in_an_attribute_is_refused_only_if_it_is_read():
    def stash(self, x):
        self.seen = x * 2
        return self.seen + 1

    def recur(self, x):
        self.state = x if self.state is None else self.state + x
        return self.state * 2

    same(stash, torch.randn(2), seen=None)
    model = Lambda(recur, state=None)
    with pytest.raises(hetr.UnsupportedError, match="state carries a tensor"):
        hetr.compile(model)(torch.randn(2))
    assert model.state is None


def test_a_cache_is_filled_and_read():
    model, ids = ARCHITECTURES["llama"][0]().eval(), torch.randint(3, 50, (2, 5))
    fast, cache = hetr.compile(model), transformers.DynamicCache()
    fast(ids[:, :3], past_key_values=cache)
    returned = fast(ids[:, 3:4], past_key_values=cache).past_key_values
    close(fast(ids[:, 4:], past_key_values=returned).logits, model(ids).logits[:, 4:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_module_that_changes_its_dtype(dtype):
    model, x = mlp(), torch.randn(4, 8)
    fast = hetr.compile(model, devices=TWO, split="tensor")
    fast(x)
    model.to(dtype)
    close(fast(x.to(dtype)), model(x.to(dtype)), 2 * torch.finfo(dtype).eps)


def test_precision_and_autocast_round_as_pytorch_does():
    model, x = mlp(), torch.randn(4, 8)
    with torch.autocast("cpu"):
        expected, traced = model(x), hetr.compile(model)(x)
    close(traced, expected, 1e-2)
    rounded = hetr.compile(model, precision="bf16")(x)
    close(rounded, expected.float(), 1e-2)
    assert (rounded - model(x)).abs().max() > 1e-4


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 5, 2, bidirectional=True),
        lambda: nn.GRU(8, 5),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)),
    ],
)
def test_layers_that_have_fast_paths_of_their_own(make):
    model, x = make().eval(), torch.randn(3, 4, 8)
    with torch.no_grad():
        close(hetr.compile(model)(x), model(x))


def test_results_keep_their_values_through_later_calls():
    fast = hetr.compile(Lambda(lambda self, x: x + 1))
    results = [fast(torch.full((1000,), float(n))) for n in range(10)]
    del results[::2]
    results += [fast(torch.zeros(1000)) for _ in range(5)]
    assert [x.unique().item() for x in results] == [2, 4, 6, 8, 10, 1, 1, 1, 1, 1]


def test_the_plan_prints_and_shows_in_a_notebook():
    model = nn.ModuleDict({"<b>": mlp()})
    fast = hetr.compile(
        Lambda(lambda self, x: self.m["<b>"](x), m=model), devices=TWO, split="tensor"
    )
    with pytest.raises(hetr.UsageError, match="first call"):
        fast.plan()
    plan = fast.plan(torch.randn(4, 8))
    assert "tensor" in plan.strategy and "cpu:1" in str(plan)
    assert html.escape(plan.to_html()) in plan._repr_html_()
    assert "m.\\u003cb>.0.linear" in plan.to_html()


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        (dict(devices="tpu:0"), "tpu"),
        (dict(devices=TWO, split="rows"), "rows"),
        (dict(precision="int3"), "int3"),
        (dict(device="cpu:0"), "no setting 'device'"),
        (dict(split="tensor"), "need devices"),
    ],
)
def test_bad_settings_are_named(placement, words):
    with pytest.raises(hetr.UsageError, match=words):
        hetr.compile(mlp(), **placement)
