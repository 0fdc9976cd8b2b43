"""Outputs, and weights after five steps, against eager PyTorch on each kind of placement."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES

import hetr
from hetr._torch import tree

THREE = "cpu:0,cpu:1,cpu:2"
PLACEMENTS = [{}] + [dict(devices=THREE, split=x) for x in ("data", "tensor", "fsdp", "pipeline")]


def optimizer(model):
    # Adam would blow up the rounding noise that is all the gradient of a bias before a norm.
    return torch.optim.SGD(model.parameters(), 0.003, momentum=0.9, weight_decay=0.01)


def forward(model, batch):
    return model(**{key: x for key, x in batch.items() if key != "target"})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    make, make_batch, loss = ARCHITECTURES[name]
    torch.manual_seed(0)
    first, batches = make().train(), [make_batch() for _ in range(5)]
    eager, losses = copy.deepcopy(first), []
    eager_optimizer = optimizer(eager)
    for batch in batches:
        output = forward(eager, batch)
        losses.append(loss(output, batch["target"]) if loss else output.loss)
        eager_optimizer.zero_grad()
        losses[-1].backward()
        eager_optimizer.step()

    def close(actual, wanted):
        problem = f"{placement.get('split')}: ".__add__
        torch.testing.assert_close(actual, wanted, rtol=2e-4, atol=2e-4, msg=problem)

    moved = [
        (a - b).abs().max() for a, b in zip(eager.parameters(), first.parameters(), strict=True)
    ]
    assert max(moved) > 1e-3, "the steps are too small to tell anything"
    for placement in PLACEMENTS:
        model = copy.deepcopy(first)
        step = hetr.train_step(model, optimizer(model), loss, **placement)
        close([step(**batch) for batch in batches], losses)
        actual = forward(hetr.compile(model.eval(), **placement), batches[0])
        close(model.state_dict(), eager.state_dict())
        # A small gradient that went missing would be within the tolerance.
        for key, start in first.named_parameters():
            ours, theirs = (own.get_parameter(key) - start for own in (model, eager))
            assert (ours - theirs).abs().max() <= 0.05 * theirs.abs().max() + 1e-6, (placement, key)
        expected = forward(model, batches[0])
        assert type(actual) is type(expected)
        close(tree.flatten(actual)[0], tree.flatten(expected)[0])
