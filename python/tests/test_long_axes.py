"""Images, sequences and experts, split by one word, against eager PyTorch."""

import copy

import pytest
import torch
import transformers
from common import Lambda, close
from torch import nn

import hetr


class UNet(nn.Module):
    def __init__(self, rank, mode):
        super().__init__()
        conv, up, pool = (
            getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "MaxPool")
        )
        self.first = nn.Sequential(
            conv(2, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.Tanh()
        )
        self.down = nn.Sequential(
            pool(2),
            conv(4, 6, 3, stride=2, padding=2, dilation=2, bias=False),
            getattr(nn, f"BatchNorm{rank}d")(6),
            up(6, 4, 4, stride=2, padding=1),
            nn.Upsample(scale_factor=2, mode=mode),
        )
        self.last = conv(8, 1, 3, padding=1, padding_mode="circular" if rank == 2 else "zeros")

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.down(x)], 1)).square().mean()


def trained(model, batch, count, split):
    """The plan, once three steps have given PyTorch's losses and weights."""
    eager = copy.deepcopy(model.train())
    ours, theirs = (torch.optim.SGD(own.parameters(), 0.1) for own in (model, eager))
    devices = ",".join(f"cpu:{at}" for at in range(count))
    step = hetr.train_step(model, ours, devices=devices, split=split)
    for _ in range(3):
        theirs.zero_grad()
        output = eager(**batch)
        loss = getattr(output, "loss", output)
        loss.backward()
        theirs.step()
        close(step(**batch), loss.detach(), 1e-4)
    close(model.state_dict(), eager.state_dict(), 1e-4)
    return str(step.plan(**batch))


@pytest.mark.parametrize(
    "shape, mode",
    [([40], "linear"), ([40, 8], "bilinear"), ([28, 8], "nearest"), ([28, 4, 4], "trilinear")],
)
def test_an_image_exchanges_only_halos(shape, mode):
    plan = trained(UNet(len(shape), mode), dict(x=torch.randn(2, 2, *shape)), 3, "space")
    assert "halo" in plan and "gather" not in plan, plan


@pytest.mark.parametrize("mode", ["linear", "bilinear", "nearest"])
def test_a_scale_that_leaves_an_axis_its_length(mode):
    x = torch.randn(2, 3, 3, 9)[:, :, :, 0 if mode == "linear" else slice(None)]
    model = nn.Upsample(scale_factor=1.3, mode=mode)
    close(hetr.compile(model)(x), model(x))


def test_indexing_axis_by_axis_takes_no_more_memory_than_its_ends():
    model = hetr.compile(Lambda(lambda _, x, i, j: x[i[:, None], j]))
    x, i, j = torch.randn(4, 10_000), torch.randint(4, (1000,)), torch.randint(10_000, (3,))
    close(model(x, i, j), x[i[:, None], j])
    assert "MiB" not in str(model.plan())


def decoder(kind, **settings):
    sizes = dict(hidden_size=32, intermediate_size=24, num_attention_heads=4, vocab_size=50)
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=2, use_cache=False, eos_token_id=1, **sizes, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(rows, is_padded=False):
    ids = torch.randint(50, (rows, 37))
    mask = torch.ones_like(ids)
    mask[0, :11] = 0
    return dict(input_ids=ids, labels=ids) | (dict(attention_mask=mask) if is_padded else {})


GROUPED = dict(num_key_value_heads=2)
NO_DROPOUT = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=1)


@pytest.mark.parametrize(
    "kind, settings, rows, is_padded, count, method",
    [
        ("llama", GROUPED, 1, False, 3, "ring"),
        ("llama", GROUPED, 2, True, 3, "ring"),
        ("llama", GROUPED, 1, True, 4, "all-to-all"),
        ("mistral", GROUPED | dict(sliding_window=4), 1, False, 4, "ring"),
        ("gpt2", NO_DROPOUT, 2, False, 3, "ring"),
    ],
)
def test_a_sequence_is_split(kind, settings, rows, is_padded, count, method):
    plan = trained(decoder(kind, **settings), tokens(rows, is_padded), count, "sequence")
    assert method in plan and "gathered" not in plan, plan


@pytest.mark.parametrize(
    "kind, settings, rows, count, split",
    [
        ("mixtral", dict(num_local_experts=5, output_router_logits=True), 4, 3, "expert"),
        ("qwen3_moe", dict(num_experts=6, moe_intermediate_size=16), 4, 4, "fsdp=2,expert=2"),
        ("granitemoe", dict(num_local_experts=3), 1, 3, "expert"),
    ],
)
def test_tokens_go_to_their_experts(kind, settings, rows, count, split):
    model = decoder(kind, num_experts_per_tok=2, **GROUPED, **settings)
    plan = trained(model, tokens(rows), count, split)
    assert "4 dispatch" in plan and ("ring" in plan) == (rows == 1), plan
    assert "gathered" not in plan or "fsdp" in split, plan


def test_attention_that_is_spelled_out_is_split_by_its_queries():
    model = decoder("gemma2", head_dim=8, attn_implementation="eager", **GROUPED)
    lines = trained(model, tokens(1), 3, "sequence").splitlines()
    kernels = [int(line.split()[2]) for line in lines if line.startswith("cpu:")]
    assert min(kernels) > 0.9 * max(kernels), lines
