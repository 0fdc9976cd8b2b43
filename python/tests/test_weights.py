"""Weights are never stale, however they are read or written."""

import copy
import gc
import pickle

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, next_words
from common import PLACEMENTS, TWO, batch, close, eager_step, mlp, split_of, twins
from torch import nn
from torch.nn.functional import cross_entropy

import hetr

each_placement = pytest.mark.parametrize("placement", PLACEMENTS, ids=split_of)
X = torch.ones(2, 8)


class Both:
    def __init__(self, placement, make=mlp):
        self.model, self.eager = twins(make)
        ours, self.theirs = (torch.optim.SGD(x.parameters(), 0.3) for x in (self.model, self.eager))
        self.step = hetr.train_step(self.model, ours, cross_entropy, **placement)

    def train(self):
        x, y = batch()
        close(self.step(x, y), eager_step(self.eager, self.theirs, x, y))


@each_placement
def test_each_way_of_reading(placement):
    both = Both(placement)
    for read in [
        lambda model: model.state_dict(),
        lambda model: model(X),
        lambda model: model[0].weight.data,
        lambda model: model[0].weight.tolist(),
        lambda model: model[0].weight.detach().numpy().copy(),
        lambda model: model[0].weight[1:3],
        lambda model: torch.cat([model[0].bias, model[2].bias]),
        lambda model: nn.utils.parameters_to_vector(model.parameters()),
        lambda model: copy.deepcopy(model)(X),
        lambda model: pickle.loads(pickle.dumps(model))(X),
        lambda model: eval(repr(model[2].bias).split("tensor(")[1].split("]")[0] + "]"),
        lambda model: hetr.compile(model, devices=TWO, split="tensor")(X),
        lambda model: torch.autograd.grad(model(X).sum(), model[0].weight),
    ]:
        both.train()
        close(read(both.model), read(both.eager), 2e-4)
    both.step.fetch()
    assert {type(x) for x in both.model.parameters()} == {nn.Parameter}


@each_placement
def test_each_way_of_writing(placement):
    both, other = Both(placement), mlp()
    for write in [
        lambda model: model.load_state_dict(other.state_dict()),
        lambda model: model[0].weight.data.mul_(0.5),
        lambda model: nn.init.constant_(model[2].bias, 0.25),
        lambda model: model[0].bias.detach().numpy().fill(0.5),
        lambda model: setattr(model[0].weight, "data", other[0].weight.data * 2),
        lambda model: setattr(model[0].weight, "data", other[0].weight.data.t().contiguous().t()),
        lambda model: setattr(model[0].weight, "data", other[0].weight.data * 3),
        lambda model: setattr(model[2], "bias", nn.Parameter(torch.ones(3), requires_grad=False)),
    ]:
        both.train()
        write(both.model), write(both.eager)
        both.train()
        close(both.model.state_dict(), both.eager.state_dict())


def test_a_weight_on_the_devices_cannot_become_another_tensors_data():
    both, other = Both({"devices": TWO, "split": "data"}), torch.zeros(3)
    both.train()
    bias = both.model[2].bias
    assert (bias.device.type, bias.is_cpu, bias.is_meta) == ("cpu", True, False)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.data = bias
    other.data = bias.data
    close(other, both.eager[2].bias.data)


@each_placement
def test_a_held_storage_stays_live(placement):
    both = Both(placement)
    ours, theirs = (x[2].bias.untyped_storage() for x in (both.model, both.eager))
    both.train()
    close(torch.tensor([]).set_(ours), torch.tensor([]).set_(theirs))


@each_placement
def test_aliases_stay_live_as_in_pytorch(placement):
    both = Both(placement)
    both.train()
    ours, theirs = ([x.state_dict(), x[0].bias.detach().numpy()] for x in (both.model, both.eager))
    for _ in range(2):
        both.train()
        close(ours, theirs)
        for state, array in (ours, theirs):
            state["2.weight"].mul_(0.5)
            array += 1


@each_placement
def test_swapping_in_other_weights_and_back_loses_neither(placement):
    model, other = mlp(), torch.randn(16, 8)
    fast, first, kept = hetr.compile(model, **placement), model(X).detach(), other.clone()
    fast(X)
    own, model[0].weight.data = model[0].weight.data, other
    close(fast(X), model(X))
    model[0].weight.data = own
    close([fast(X), other], [first, kept])


@each_placement
def test_a_compiled_module_follows_training(placement):
    both = Both(placement)
    for fast in [hetr.compile(both.model, **own) for own in PLACEMENTS] * 2:
        both.train()
        close(fast(X), both.eager(X))


@each_placement
def test_weights_outlive_their_step(placement):
    both = Both(placement)
    both.train()
    del both.step
    gc.collect()
    close(both.model.state_dict(), both.eager.state_dict())

    both = Both(placement)
    with both.step:
        both.train()
    close(both.model.state_dict(), both.eager.state_dict())
    with pytest.raises(hetr.Error, match="closed"):
        both.train()


def test_one_cpu_trains_in_pytorchs_own_memory():
    both = Both({})
    weight = both.model[0].weight
    address, output = weight.data_ptr(), both.model(X.clone().requires_grad_())
    both.train()
    assert type(weight) is nn.Parameter and weight.data_ptr() == address
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_read_that_hetr_cannot_follow_raises():
    both = Both(dict(devices=TWO, split="fsdp"))
    both.train()
    weight = both.model[0].weight
    assert (weight.shape, weight.requires_grad, weight.grad) == ((16, 8), True, None)
    with pytest.raises(hetr.Error, match="fetch"), torch._C.DisableTorchFunction():
        weight + 1
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(weight)


@each_placement
def test_save_pretrained_loads_in_transformers(placement, tmp_path):
    model, words = ARCHITECTURES["llama"][0](), next_words()
    step = hetr.train_step(model, torch.optim.AdamW(model.parameters(), 0.01), **placement)
    first = step(**words)
    model.save_pretrained(tmp_path)
    loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**words).loss
    close(loss, step(**words))
    assert loss < first - 0.05
