"""Tiny random language models, in the files of Transformers and of llama.cpp."""

import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from common import COMMAND, ROOT

# The converter brings the `gguf` that it was written for.
if SOURCE := os.environ.get("HETR_TEST_LLAMA_CPP"):
    sys.path[:0] = [SOURCE, f"{SOURCE}/gguf-py"]
import gguf

TOKENIZER = ROOT / "tests/it/fixtures/language/llama/tokenizer.json"
# Longer than a window, a page, and a chunk of a pipeline.
PROMPT = "The quick brown fox jumps over the lazy dog, grüßt und geht. " * 2
THREE = ["--devices", "cpu:0,cpu:1,cpu:2"]

SIZES = dict(
    vocab_size=257,
    hidden_size=96,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=3,
    max_position_embeddings=256,
    bos_token_id=256,
    eos_token_id=256,
    pad_token_id=256,
)
EXPERTS = dict(num_local_experts=5, num_experts_per_tok=2)
GRANITE = dict(
    attention_multiplier=0.1, embedding_multiplier=3.0, residual_multiplier=0.4, logits_scaling=2.0
)
GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=20)
TRAINED = dict(rope_theta=100.0, factor=4.0, original_max_position_embeddings=64)
LONGROPE = dict(
    rope_type="longrope",
    rope_theta=100.0,
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
)
FAMILIES = {
    "llama2": ("llama", dict(num_key_value_heads=6)),
    "llama3": (
        "llama",
        dict(
            tie_word_embeddings=True,
            rope_parameters=TRAINED
            | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
        ),
    ),
    "mistral": ("mistral", dict(sliding_window=20, head_dim=32)),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", dict(rope_parameters=TRAINED | dict(rope_type="yarn"))),
    "qwen3": (
        "qwen3",
        dict(head_dim=32, use_sliding_window=True, sliding_window=20, max_window_layers=1),
    ),
    "qwen3_moe": (
        "qwen3_moe",
        dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=64, mlp_only_layers=[1]),
    ),
    "gemma2": ("gemma2", GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | dict(
            num_hidden_layers=6,
            rope_parameters=dict(
                full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
                sliding_attention=dict(rope_type="default", rope_theta=1e4),
            ),
        ),
    ),
    "phi3": ("phi3", dict(original_max_position_embeddings=64, rope_parameters=LONGROPE)),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
}


def make(folder, family, **changes):
    """Saves a model of the family, and returns it."""
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings | changes))
    # Only this attention caps its scores.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight") and "gemma" not in kind
        parameter.data.normal_(float(is_gain), 0.15)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(TOKENIZER.read_bytes())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return model.eval()


def add_vocabulary(writer, template=None):
    if template:
        writer.add_chat_template(template)
    tokens = json.loads(TOKENIZER.read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(tokens, key=tokens.get)[:256], "<end>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["no merge"])
    writer.add_eos_token_id(256)


def convert(folder, kind="ALL_F32", template=None, **options):
    """Runs llama.cpp's converter, which knows only the vocabularies of real models."""
    if not SOURCE:
        pytest.skip("HETR_TEST_LLAMA_CPP is not set")
    import conversion

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    (folder / "gguf").mkdir()
    with torch.inference_mode():
        converter = conversion.get_model_class(name)(
            folder, gguf.LlamaFileType[kind], folder / "gguf/model.gguf", **options
        )
        converter.set_vocab = lambda: add_vocabulary(converter.gguf_writer, template)
        converter.write()
    return max((folder / "gguf").iterdir())


def requantize(source, target, changes, values=None):
    """Copies a file, with each tensor that `changes` gives bytes and a type for replaced."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "llama")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in (values or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    add_vocabulary(writer)
    for tensor in reader.tensors:
        data, kind = changes.get(tensor.name, (tensor.data, None))
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def random_blocks(kind, rows, width):
    """Random bytes that stand for numbers of a usual size, and those numbers."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (100_000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    blocks = blocks[(largest > 0.05) & (largest < 0.5)]
    blocks = np.resize(blocks, (rows, width // elements * size))
    return blocks, torch.from_numpy(gguf.dequantize(blocks, kind))


def generate(model, *flags, prompt=PROMPT):
    command = [COMMAND, "generate", model, "--prompt", prompt, *flags]
    command += ["--max-tokens", "8"] * ("--max-tokens" not in flags)
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)


def check(oracle, model, *flags, tolerance=1e-4, prompt=PROMPT):
    """The logits are those of the oracle, and so is each clear choice of decoding."""
    file = (model if model.is_dir() else model.parent) / "logits.npz"
    done = generate(model, "--logits", file, *flags, prompt=prompt)
    assert done.returncode == 0, done.stderr
    arrays, length = np.load(file), len(prompt.encode())
    tokens, logits = torch.from_numpy(arrays["tokens"]), torch.from_numpy(arrays["logits"])
    with torch.no_grad():
        expected = oracle(tokens[None]).logits[0]
        steps = [oracle(tokens[None, :at]).logits[0, -1] for at in range(length, len(tokens))]
    size = expected.std()
    assert (logits - expected).square().mean().sqrt() < tolerance * size, flags
    assert steps
    for step, token in zip(steps, tokens[length:], strict=True):
        assert step.max() - step[token] < 5 * tolerance * size, flags
    return done.stderr


@contextlib.contextmanager
def listening(*arguments, **options):
    """The process of a command, with what it has `said`, and the address that it listens at."""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([COMMAND, *arguments], **pipes, **options) as process:
        try:
            process.said = ""
            while not (found := re.search(r"^(listening|serving .*) at (\S+)", process.said, re.M)):
                assert (line := process.stdout.readline()), process.said
                process.said += line
            yield process, found[2]
        finally:
            process.kill()


def node(*flags, address="127.0.0.1:0"):
    return listening("node", "--listen", address, "--cache-size", "0", *flags)
