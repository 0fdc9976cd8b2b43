"""The wheel's wgpu back end, on whatever driver there is: GPT-2, and a model in Q4_K_M."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from common import COMMAND, ROOT
from language_models import check, convert, generate, gguf, make, node, random_blocks, requantize

import hetr

LISTED = subprocess.run([COMMAND, "devices"], capture_output=True, text=True, check=True).stdout
pytestmark = pytest.mark.skipif("wgpu:0" not in LISTED, reason="no driver offers a wgpu device")
BOTH = "cpu:0,wgpu:0"


def test_training_gpt_2_gives_the_losses_of_one_cpu():
    def losses(**placement):
        torch.manual_seed(0)
        folder = ROOT / "tests/it/fixtures/language/gpt2"
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        tokens = torch.randint(model.config.vocab_size, (2, 8))
        with hetr.train_step(model, optimizer, **placement) as step:
            return [step(input_ids=tokens, labels=tokens).item() for _ in range(5)]

    assert losses(devices=BOTH, split="data") == pytest.approx(losses(devices="cpu:0"), rel=1e-5)


def test_a_model_in_q4_k_m_gives_the_logits_of_one_cpu(tmp_path, monkeypatch):
    heads = dict(num_attention_heads=8, num_key_value_heads=2, head_dim=64)
    model = make(
        tmp_path, "llama2", hidden_size=256, intermediate_size=512, num_hidden_layers=2, **heads
    )
    source, changes = convert(tmp_path), {}
    for at, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        # Queries and keys are stored in another order, and stay as they are.
        for name, linear, kind in [
            ("attn_v", attention.v_proj, "Q6_K"),
            ("attn_output", attention.o_proj, "Q4_K"),
            ("ffn_gate", mlp.gate_proj, "Q4_K"),
            ("ffn_up", mlp.up_proj, "Q4_K"),
            ("ffn_down", mlp.down_proj, "Q6_K"),
        ]:
            kind = gguf.GGMLQuantizationType[kind]
            blocks, linear.weight.data = random_blocks(kind, *linear.weight.shape)
            changes[f"blk.{at}.{name}.weight"] = blocks, kind
    file = requantize(source, tmp_path / "a.gguf", changes)

    def outcome(*flags):
        check(model, file, *flags, tolerance=0.05)
        return dict(np.load(tmp_path / "logits.npz"))

    alone = outcome()
    monkeypatch.setenv("HETR_CLUSTER_KEY", "0123456789abcdef" * 2)
    with node() as (_, address):
        for flags in ["pipeline"], ["tensor"], ["pipeline", "--nodes", address]:
            split = outcome("--devices", BOTH, "--split", *flags)
            np.testing.assert_array_equal(split["tokens"], alone["tokens"])
            # An activation that lies near a tie may be rounded to the other byte.
            errors = np.abs(split["logits"] - alone["logits"]).max(axis=1) / alone["logits"].std()
            assert errors[0] < 1e-4 and errors.max() < 0.1, flags
        if "software" in LISTED:
            said = generate(file, "--nodes", address, "--split", "pipeline").stderr
            assert "cpu:0: " in said and "wgpu" not in said
