"""`hetr.train_step` against an eager loop."""

import copy
import functools

import peft
import pytest
import torch
from architectures import ARCHITECTURES, next_words
from common import PLACEMENTS, TWO, Lambda, batch, close, eager_step, mlp, split_of, twins
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hetr

each_placement = pytest.mark.parametrize("placement", PLACEMENTS, ids=split_of)


def train_both(make=mlp, optimizer=lambda parameters: AdamW(parameters, 0.01), **placement):
    models = twins(make)
    ours, theirs = (optimizer(model.parameters()) for model in models)
    step = hetr.train_step(models[0], ours, cross_entropy, **placement)
    for x, y in [batch() for _ in range(4)]:
        close(step(x, y), eager_step(models[1], theirs, x, y))
    close(models[0].state_dict(), models[1].state_dict())
    close(ours.state_dict()["state"], theirs.state_dict()["state"])
    return step


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {}),
        (SGD, dict(momentum=0.9, dampening=0.3, weight_decay=0.1)),
        (SGD, dict(momentum=0.9, nesterov=True, maximize=True)),
        (Adam, dict(weight_decay=0.1, betas=(0.8, 0.5), amsgrad=True)),
        (Adam, dict(weight_decay=0.1, decoupled_weight_decay=True, maximize=True)),
        (AdamW, dict(fused=True, eps=1e-3)),
    ],
)
def test_optimizers(kind, options):
    train_both(optimizer=functools.partial(kind, lr=0.02, **options))


@pytest.mark.parametrize(
    "placement",
    [
        *(dict(split=x) for x in "auto data tensor pipeline hybrid fsdp zero1 zero2".split()),
        dict(devices=[f"cpu:{n}" for n in range(4)], split="data=2,tensor=2"),
        dict(shares=[2, 1], micro_batches=2, recompute=True, overlap=True),
        dict(devices="cpu:0", offload="cpu:1"),
    ],
    ids=str,
)
def test_splits(placement):
    train_both(**{"devices": TWO} | placement)


@each_placement
def test_groups_and_schedulers_need_no_new_plan(placement, compiles):
    def optimizer(model):
        groups = [
            dict(params=model[0].parameters(), weight_decay=0),
            dict(params=model[2].parameters()),
        ]
        own = AdamW(groups, weight_decay=0.3)
        # It cycles the first beta too.
        return own, lr_scheduler.OneCycleLR(own, [0.1, 0.01], total_steps=8)

    model, eager = twins()
    (ours, our_rates), (theirs, their_rates) = optimizer(model), optimizer(eager)
    step = hetr.train_step(model, ours, cross_entropy, **placement)
    for number, (x, y) in enumerate(batch() for _ in range(6)):
        close(step(x, y), eager_step(eager, theirs, x, y))
        our_rates.step(), their_rates.step()
        ours.param_groups[0]["weight_decay"] = theirs.param_groups[0]["weight_decay"] = number / 10
    close(model.state_dict(), eager.state_dict())
    assert len(compiles) == 1


@each_placement
def test_the_optimizer_saves_and_loads_both_ways(placement, tmp_path):
    model, eager = twins()
    ours, theirs = AdamW(model.parameters(), 0.01), AdamW(eager.parameters(), 0.01)
    step = hetr.train_step(model, ours, cross_entropy, **placement)
    for _ in range(2):
        step(*batch())
        torch.save([model.state_dict(), ours.state_dict()], tmp_path / "saved.pt")
        for target, saved in zip((eager, theirs), torch.load(tmp_path / "saved.pt"), strict=True):
            target.load_state_dict(saved)
        x, y = batch()
        step(x, y), eager_step(eager, theirs, x, y)
        close(model.state_dict(), eager.state_dict())

        theirs.param_groups[0]["lr"] /= 2
        eager_step(eager, theirs, *batch())
        model.load_state_dict(eager.state_dict())
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        step(x, y), eager_step(eager, theirs, x, y)
        close(model.state_dict(), eager.state_dict())


@each_placement
def test_clipping_and_accumulation(placement):
    model, eager = twins()
    ours, theirs = (SGD(own.parameters(), 0.5, momentum=0.5) for own in (model, eager))
    limits = dict(clip_norm=0.2, clip_value=0.03)
    step = hetr.train_step(model, ours, cross_entropy, accumulate=3, **limits, **placement)
    for number in range(1, 8):
        x, y = batch(rows=4 + number % 2)
        loss = cross_entropy(eager(x), y)
        close(step(x, y), loss)
        (loss / 3).backward()
        if number % 3 == 0:
            close(step.gradient_norm, nn.utils.clip_grad_norm_(eager.parameters(), 0.2))
            assert step.gradient_norm > 0.2
            nn.utils.clip_grad_value_(eager.parameters(), 0.03)
            theirs.step(), theirs.zero_grad()
    close(model.state_dict(), eager.state_dict())


def test_accumulation_over_batches_that_use_other_parameters():
    def make():
        return Lambda(
            lambda self, x: self.heads[len(x) % 2](x), heads=nn.ModuleList([mlp(), mlp()])
        )

    model, eager = twins(make)
    ours, theirs = (AdamW(own.parameters(), 0.01) for own in (model, eager))
    step = hetr.train_step(model, ours, cross_entropy, accumulate=2)
    for sizes in ((4, 5), (4, 4), (5, 4)):
        for x, y in map(batch, sizes):
            step(x, y)
            (cross_entropy(eager(x), y) / 2).backward()
        theirs.step(), theirs.zero_grad()
    close(model.state_dict(), eager.state_dict())


@each_placement
def test_frozen_unused_tied_and_detached_parameters(placement):
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        x = self.tied(self.norm(self.frozen(x) + self.first(x)).tanh())
        return self.out(x) + target + self.detached.detach()

    def make():
        parts = {
            name: nn.Linear(8, 8, bias=False) for name in ("first", "tied", "frozen", "unused")
        }
        parts["tied"].weight = parts["first"].weight
        parts["frozen"].requires_grad_(False)
        parts |= dict(teacher=mlp(), out=mlp(), norm=nn.BatchNorm1d(8))
        return Lambda(forward, detached=nn.Parameter(torch.ones(3)), **parts)

    train_both(make, **placement)


@each_placement
def test_unfreezing_and_adding_a_group_midway(placement):
    models = twins()
    ours, theirs = (AdamW(model[2].parameters(), 0.01) for model in models)
    step = hetr.train_step(models[0], ours, cross_entropy, **placement)
    for number, (x, y) in enumerate(batch() for _ in range(6)):
        for model, optimizer in zip(models, (ours, theirs), strict=True):
            model.zero_grad()
            model[2].bias.requires_grad = number not in (0, 1, 4)
            if number == 3:
                optimizer.add_param_group(dict(params=model[0].parameters(), lr=0.1))
        close(step(x, y), eager_step(models[1], theirs, x, y))
    close(models[0].state_dict(), models[1].state_dict())


def test_a_forward_pass_that_changes_its_parameters():
    def forward(self, x):
        self.net[0].weight.data.clamp_(-0.1, 0.1)
        y = self.net(x) + 0
        with torch.no_grad():
            y.mul_(2)
        return y

    train_both(lambda: Lambda(forward, net=mlp()))


@pytest.mark.parametrize(
    "start",
    [
        lambda y: torch.zeros(y.shape),
        torch.ones_like,
        lambda y: (y * 2).detach(),
        lambda y: (y * 2).detach().t().t(),
    ],
)
def test_writing_into_a_tensor_without_history_gives_it_one(start):
    def forward(self, x):
        y = self.net(x)
        out = start(y)
        out += y
        out[1:] = out[1:] + y[1:].tanh()
        out.detach().mul_(2)
        return out.index_add_(0, torch.tensor([0, 0]), y[:2])

    train_both(lambda: Lambda(forward, net=mlp()))


@each_placement
def test_assigning_to_data(placement):
    def forward(self, x):
        self.mean.data = 0.9 * self.mean + 0.1 * x.mean(0)
        self.net[0].weight.data = self.net[0].weight.data.clamp(-0.2, 0.2)
        y = self.net(x - self.mean)
        y.data = y.data.sign()
        return y

    train_both(lambda: Lambda(forward, net=mlp(), mean=nn.Buffer(torch.zeros(8))), **placement)


def test_the_loss_follows_what_it_closes_over():
    model, teacher, (x, _) = mlp(), nn.Sequential(mlp(), nn.BatchNorm1d(3)), batch()

    def loss(out, input):
        penalty = sum(own.square().sum() for own in model.parameters() if own.requires_grad)
        return (out - teacher(input)).square().mean() + penalty + out.requires_grad

    step = hetr.train_step(model, SGD(model.parameters(), 0.01), loss)
    for change in (teacher.train, teacher.eval, lambda: model[0].requires_grad_(False)):
        change()
        close(loss(model(x), x), step(input=x))


@each_placement
def test_starting_afresh(placement):
    model, eager = twins()
    ours, theirs = (SGD(own.parameters(), 0.1, momentum=0.9) for own in (model, eager))
    step = hetr.train_step(model, ours, cross_entropy, accumulate=2, **placement)
    for x, y in [batch() for _ in range(3)]:
        step(*batch()), step.zero_grad()
        step(x, y), step(x, y), eager_step(eager, theirs, x, y)
        ours.state.clear(), theirs.state.clear()
    close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers(reentrant):
    def forward(self, x):
        return checkpoint(self.net, self.first(x), use_reentrant=reentrant)

    train_both(lambda: Lambda(forward, first=nn.Linear(8, 8), net=mlp()))


@each_placement
def test_lora_follows_peft(placement):
    def make():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(ARCHITECTURES["llama"][0](), config)

    model, eager = twins(make)
    ours, theirs = (AdamW(own.parameters(), 0.01, eps=1e-5) for own in (model, eager))
    step, fast = hetr.train_step(model, ours, **placement), hetr.compile(model, **placement)
    for words in [next_words() for _ in range(4)]:
        loss = eager(**words).loss
        close(step(**words), loss)
        loss.backward(), theirs.step(), theirs.zero_grad()
    close(fast(**words).logits, eager(**words).logits)
    with model.disable_adapter(), eager.disable_adapter():
        close(fast(**words).logits, eager(**words).logits)
    close(model.state_dict(), eager.state_dict(), 2e-4)


def test_bf16_parameters_follow_the_fused_optimizer():
    model, eager = twins(lambda: mlp().bfloat16())
    ours, theirs = (AdamW(own.parameters(), 0.01, eps=1e-3, fused=True) for own in (model, eager))
    step, first = hetr.train_step(model, ours, cross_entropy), model[0].weight.clone()
    for x, y in [batch() for _ in range(5)]:
        close(step(x.bfloat16(), y), eager_step(eager, theirs, x.bfloat16(), y), 2e-2)
    close(model.state_dict(), eager.state_dict(), 5e-3)
    assert (model[0].weight - first).abs().max() > 0.03


@pytest.mark.parametrize(
    ("loss", "call"),
    [
        (nn.CrossEntropyLoss(), lambda step, x, y: step(x, y)),
        (nn.CrossEntropyLoss(), lambda step, x, y: step(input=x, target=y)),
        (cross_entropy, lambda step, x, y: step(x, labels=y)),
        (lambda out, y, k=0: cross_entropy(out, y) * k, lambda step, x, y: step(x, y=y, k=1)),
        (lambda out, **all: cross_entropy(out, all["y"]), lambda step, x, y: step(input=x, y=y)),
    ],
)
def test_the_batch_is_divided_between_module_and_loss(loss, call):
    model, (x, y) = mlp(), batch()
    expected = cross_entropy(model(x), y)
    close(call(hetr.train_step(model, SGD(model.parameters(), 0.1), loss), x, y), expected)


@each_placement
def test_a_bad_label_changes_nothing(placement):
    model, eager = twins()
    ours, theirs = (
        SGD(own.parameters(), 0.1, momentum=0.9, dampening=0.5) for own in (model, eager)
    )
    step, (x, y) = hetr.train_step(model, ours, cross_entropy, **placement), batch()
    for _ in range(2):
        with pytest.raises(IndexError, match="7"):
            step(x, y * 0 + 7)
        close(step(x, y), eager_step(eager, theirs, x, y))
    close(model.state_dict(), eager.state_dict())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("placement", PLACEMENTS, ids=split_of)
def test_hooks_that_come_after_the_first_step_are_refused(placement):
    model = mlp()
    step = hetr.train_step(model, SGD(model.parameters()), cross_entropy, **placement)
    for words, register in [
        ("hooks of 0.weight", model[0].weight.register_hook),
        ("hooks of 2.bias", model[2].bias.register_post_accumulate_grad_hook),
        ("hooks of all modules", nn.modules.module.register_module_full_backward_pre_hook),
        ("step hooks", register_optimizer_step_pre_hook),
    ]:
        step(*batch())
        with register(lambda *_: None), pytest.raises(hetr.UnsupportedError, match=words):
            hetr.compile(model, devices=TWO, split="tensor")(batch()[0])
            step(*batch())


def test_what_cannot_be_honoured_is_refused_by_name():
    def refuses(words, model, optimizer=None):
        with pytest.raises(hetr.UnsupportedError, match=words):
            hetr.train_step(model, optimizer or SGD(model.parameters()), cross_entropy)(*batch())

    model = mlp()
    refuses("RMSprop", model, torch.optim.RMSprop(model.parameters()))
    refuses("differentiable", model, Adam(model.parameters(), differentiable=True))
    hooked = SGD(model.parameters())
    hooked.register_step_post_hook(print)
    refuses("step hooks", model, hooked)
    refuses("Reverse, in 1", nn.Sequential(model, Lambda(lambda self, x: Reverse.apply(x))))
    hooks = Lambda(lambda self, x: (x.requires_grad and x.register_hook(torch.neg), x)[1])
    refuses("backward hooks, as on a tensor in 1", nn.Sequential(model, hooks))
    refuses("autograd.grad", nn.Sequential(model, Lambda(lambda _, x: torch.autograd.grad(x, x))))
    with model[0].weight.register_hook(torch.neg):
        refuses("backward hooks of 0.weight", model)
    with model[2].register_full_backward_hook(print):
        refuses("backward hooks of 2", model)
    model[2].bias.data = model[0].bias.data[:3]
    refuses("one memory", model)
    with pytest.raises(hetr.UsageError, match="pass the model its labels"):
        hetr.train_step(model, SGD(model.parameters()))(batch()[0])
