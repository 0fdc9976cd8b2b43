"""`hetr generate` against Transformers, PEFT, and the tools of llama.cpp."""

import hashlib
import http.server
import json
import random
import re
import shutil
import threading

import numpy as np
import peft
import pytest
from language_models import (
    FAMILIES,
    PROMPT,
    THREE,
    check,
    convert,
    generate,
    gguf,
    make,
    node,
    random_blocks,
    requantize,
)
from transformers import AutoModelForCausalLM

# GGUF cannot say these.
IN_GGUF = {
    "mistral": dict(sliding_window=None),
    "qwen3": dict(use_sliding_window=False),
    "qwen3_moe": dict(mlp_only_layers=[], norm_topk_prob=True),
}
# The cache is f16.
F16_CACHE = 3e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers(tmp_path, family):
    model = make(tmp_path, family)
    for flags in [], [*THREE, "--split", "tensor"], [*THREE, "--split", "pipeline"]:
        check(model, tmp_path, *flags)


@pytest.mark.parametrize("family", FAMILIES)
def test_its_gguf_does_too(tmp_path, family):
    model = make(tmp_path, family, **IN_GGUF.get(family, {}))
    check(model, convert(tmp_path), tolerance=F16_CACHE)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_window_keeps_only_its_latest_pages(tmp_path, family):
    model = make(tmp_path, family, max_position_embeddings=4096)
    for flags in [], [*THREE, "--split", "pipeline"]:
        check(model, tmp_path, *flags, prompt=PROMPT * 6)

    def peak(count):
        done = generate(tmp_path, "--json", "--stop", "a", "--max-tokens", str(count), prompt="a")
        return json.loads(done.stdout)["devices"][0]["peak_bytes"]

    whole_layers = model.config.layer_types.count("full_attention") if family == "gemma2" else 0
    assert peak(1023) - peak(511) == pytest.approx(whole_layers * 512 * 2 * 3 * 32 * 4, abs=1000)


def test_longrope_changes_its_rates_while_decoding(tmp_path):
    check(make(tmp_path, "phi3"), tmp_path, prompt="x" * 61)


@pytest.mark.parametrize("kind", ["MOSTLY_F16", "MOSTLY_BF16", "MOSTLY_Q8_0"])
def test_a_split_file_in_a_narrow_type(tmp_path, kind):
    model = make(tmp_path, "phi3")
    last = convert(tmp_path, kind, split_max_tensors=9)
    assert "-of-" in last.name
    check(model, last, *THREE, "--split", "tensor", "--shares", "2,1,1", tolerance=0.08)
    min(last.parent.glob("*.gguf")).unlink()
    assert "this part of the model is missing" in generate(last).stderr


@pytest.mark.parametrize("is_gguf", [False, True])
def test_experts_are_placed_apart(tmp_path, is_gguf):
    model = make(tmp_path, "granitemoe")
    path, tolerance = (convert(tmp_path, "MOSTLY_Q8_0"), 0.1) if is_gguf else (tmp_path, 1e-4)
    flags = ["--devices", "cpu:0", "--experts", "cpu:1,cpu:2"]
    check(model, path, *flags, tolerance=tolerance)
    devices = json.loads(generate(path, *flags, "--json", prompt="a").stdout)["devices"]
    rest, three, two = (device["peak_bytes"] for device in devices)
    assert three / two == pytest.approx(1.5, rel=0.05) and rest < three


def test_a_cache_is_divided_along_the_sequence(tmp_path):
    model = make(tmp_path, "mixtral")
    flags = ["--devices", "cpu:0,cpu:1,cpu:2", "--split", "sequence"]
    check(model, tmp_path, *flags)
    runs = (generate(tmp_path, *own, "--json", prompt="a") for own in ([], flags))
    [alone], split = (json.loads(run.stdout)["devices"] for run in runs)
    assert all(device["peak_bytes"] < alone["peak_bytes"] for device in split)


def test_nodes_share_the_layers_or_the_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("HETR_CLUSTER_KEY", "0123456789abcdef" * 2)
    model = make(tmp_path, "mixtral")
    file = convert(tmp_path)
    with node() as (_, first), node() as (_, second):
        nodes = ["--nodes", f"local,{first},{second}"]
        said = check(model, file, *nodes, "--split", "pipeline", tolerance=F16_CACHE)
        own, *others = re.findall(r"^(cpu:\S+): ", said, re.MULTILINE)
        assert len(others) == 2
        flags = ["--devices", own, "--experts", ",".join(others)]
        said = check(model, file, *nodes, *flags, tolerance=F16_CACHE)
        assert all(f"{device}: " in said for device in others)

        # Blocks are sent as they are, and a pipeline changes no bit.
        shutil.rmtree(file.parent)
        file, saved = convert(tmp_path, "MOSTLY_Q8_0"), tmp_path / "logits.npz"
        logits = []
        for flags in [], [*nodes, "--split", "pipeline"]:
            assert generate(file, "--logits", saved, *flags).returncode == 0
            logits.append(np.load(saved)["logits"])
        np.testing.assert_array_equal(*logits)


def test_all_parts_of_a_file_come_from_the_hub(tmp_path, monkeypatch):
    make(tmp_path, "qwen2")
    last = convert(tmp_path, split_max_tensors=20)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = (last.parent / self.path.rsplit("/", 1)[1]).read_bytes()
            self.send_response(200)
            self.send_header("x-repo-commit", "a" * 40)
            self.send_header("etag", hashlib.sha256(content).hexdigest())
            self.send_header("content-length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        done = generate(f"a/b/f32/{last.name}")
        server.shutdown()
    assert (done.returncode, done.stdout) == (0, generate(last).stdout), done.stderr


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    make(folder, "llama2", hidden_size=256, intermediate_size=768, num_hidden_layers=1, **heads)
    return folder, convert(folder)


@pytest.mark.parametrize(
    "name", "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()
)
def test_blocks_mean_what_they_do_to_the_gguf_package(tmp_path, wide, name):
    model, kind = AutoModelForCausalLM.from_pretrained(wide[0]), gguf.GGMLQuantizationType[name]
    blocks, model.model.embed_tokens.weight.data = random_blocks(kind, 257, 256)
    changes = {"token_embd.weight": (blocks, kind)}
    check(model, requantize(wide[1], tmp_path / "a.gguf", changes), tolerance=F16_CACHE)

    # A matmul rounds its activations. This one is cut along its blocks.
    blocks, model.model.layers[0].mlp.down_proj.weight.data = random_blocks(kind, 256, 768)
    file = requantize(
        wide[1], tmp_path / "b.gguf", changes | {"blk.0.ffn_down.weight": (blocks, kind)}
    )
    check(model, file, "--devices", "cpu:0,cpu:1", "--split", "tensor", tolerance=0.03)


def test_what_a_gguf_cannot_be_run_for_is_named(tmp_path, wide):
    other = np.zeros((257, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS
    for changes, values, saying in [
        ({"output.weight": other}, {}, 'tensor "output.weight": its type IQ2_XXS is not supported'),
        ({}, {"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv"),
        ({}, {"llama.rope.scaling.type": "spiral"}, '"spiral" is not supported'),
        ({}, {"general.architecture": "mamba"}, 'architecture "mamba" is not supported'),
        ({"output_norm.weight": (np.ones(7, np.float32), None)}, {}, "has the shape [7]"),
    ]:
        done = generate(requantize(wide[1], tmp_path / "a.gguf", changes, values))
        assert done.returncode == 1 and saying in done.stderr and "a.gguf" in done.stderr, (
            done.stderr
        )


def test_the_keys_of_another_family_mean_nothing(tmp_path, wide):
    values = {"llama.logit_scale": 4.0, "llama.final_logit_softcapping": 1.0}
    model = AutoModelForCausalLM.from_pretrained(wide[0])
    check(model, requantize(wide[1], tmp_path / "a.gguf", {}, values), tolerance=F16_CACHE)


def test_a_file_brings_its_chat_template(tmp_path, wide):
    template = "{% if tools is iterable %}{{ tools|length }}{% endif %}[{{ messages[0].content }}]"
    file = requantize(wide[1], tmp_path / "a.gguf", {}, {"tokenizer.chat_template": template})
    done = generate(file, "--json", prompt="Hi")
    assert done.returncode == 0, done.stderr
    raw = generate(file, "--json", "--raw", prompt="[Hi]")
    assert json.loads(done.stdout)["continuations"] == json.loads(raw.stdout)["continuations"]


def test_a_damaged_gguf_is_run_or_refused(tmp_path):
    make(tmp_path, "granitemoe", num_hidden_layers=1)
    file = convert(tmp_path, "MOSTLY_Q8_0")
    reader, whole, draws = gguf.GGUFReader(file), file.read_bytes(), random.Random(0)
    # Where the values of keys, and the shapes, types and offsets of tensors are.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    places = [
        field.offset + sum(part.nbytes for part in field.parts[:at]) + byte
        for field in fields
        for at, part in enumerate(field.parts[:6])
        if part.dtype != np.uint8
        for byte in range(part.nbytes)
    ]
    refused = 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[draws.choice(places)] = draws.choice([0, 1, 2, 3, 0x20, 0x7F, 0x80, 0xFF])
        (tmp_path / "a.gguf").write_bytes(damaged)
        done = generate(tmp_path / "a.gguf", prompt="a")
        assert done.returncode in (0, 1) and "panic" not in done.stderr, done.stderr
        refused += done.returncode
    assert 20 < refused < 150


@pytest.mark.parametrize("family", ["llama3", "phi3"])
def test_lora_adapters_add_to_a_model(tmp_path, family):
    model, adapter = make(tmp_path, family), tmp_path / "adapter"
    file = convert(tmp_path)
    config = peft.LoraConfig(
        r=4,
        target_modules=r".*_proj|lm_head",
        use_rslora=True,
        rank_pattern={"o_proj": 2},
        alpha_pattern={"down_proj": 3},
    )
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(adapter, save_embedding_layers=True)
    check(model, tmp_path, "--lora", adapter, *THREE, "--split", "tensor")
    check(model, file, "--lora", adapter, tolerance=F16_CACHE)

    make(tmp_path / "other", family, num_hidden_layers=2)
    assert "for another model" in generate(tmp_path / "other", "--lora", adapter).stderr
    settings = adapter / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"use_dora": True}))
    assert "use_dora = true is not supported" in generate(file, "--lora", adapter).stderr
