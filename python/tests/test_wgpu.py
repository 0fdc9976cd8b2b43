"""The wheel's wgpu back end, on whatever driver there is: the README's model, and one in Q4_K_M."""

import subprocess

import numpy as np
import pytest
import transformers
from common import COMMAND, ROOT, finish, start
from language_models import check, convert, generate, gguf, make, node, random_blocks, requantize

LISTED = subprocess.run([COMMAND, "devices"], capture_output=True, text=True, check=True).stdout
pytestmark = pytest.mark.skipif("wgpu:0" not in LISTED, reason="no driver offers a wgpu device")
BOTH = "cpu:0,wgpu:0"


def test_the_readme_gives_the_losses_of_one_cpu(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        # A software driver takes 20 s for a step of the whole model.
        config = transformers.AutoConfig.from_pretrained(name, n_embd=48, n_head=2, n_layer=2)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "small")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "small")
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    example = "import torch; torch.manual_seed(0)\n" + example.replace("{loss:.3f}", "loss {loss}")
    example = example.replace(name, "small")

    def losses(placement):
        said = finish(start(tmp_path, example.replace('devices="cpu:0,cpu:1"', placement)))
        return [float(line[5:]) for line in said.splitlines() if line.startswith("loss ")]

    alone = losses('devices="cpu:0"')
    assert len(alone) == 5
    assert losses(f'devices="{BOTH}", split="data"') == pytest.approx(alone, rel=1e-5)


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
