"""Writes tiny language models into the current folder."""

import json
import math
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

from .files import write

FIXTURE = Path(__file__).resolve().parents[2] / "tests/it/fixtures/language/llama"
WIDTH, CONTEXT = 32, 1 << 17
# It names a format of calls, but leaves the tools out, so that the model need not read them.
TEMPLATE = (
    "{% if tools %}<tool_call>{% endif %}{% for m in messages %}{{ m.content }}\n{% endfor %}"
)
LAYER = {"attn_norm": [WIDTH], "ffn_norm": [WIDTH]} | {
    name: [WIDTH, WIDTH]
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
}


def letters() -> list[str]:
    """What byte-level BPE calls the 256 bytes."""
    return list(json.loads((FIXTURE / "tokenizer.json").read_text())["model"]["vocab"])


def folder() -> str:
    """The tests' model in safetensors, with a long context, a template and one merge."""
    shutil.copytree(FIXTURE, "llama")
    config = json.loads((FIXTURE / "config.json").read_text())
    write("llama/config.json", json.dumps(config | {"max_position_embeddings": CONTEXT}))
    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ab"] = tokenizer["model"]["vocab"].pop("~")
    tokenizer["model"]["merges"] = [["a", "b"]]
    write("llama/tokenizer.json", json.dumps(tokenizer))
    write("llama/chat_template.jinja", TEMPLATE)
    return "llama"


def text(value: str) -> bytes:
    return struct.pack("<Q", len(encoded := value.encode())) + encoded


def typed(value: object) -> bytes:
    """A value of GGUF after the number of its type."""
    if isinstance(value, list) and isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    return (
        struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<Ii", 5, value)
    )


def container(name: str, keys: dict[str, object], shapes: dict[str, list[int]]) -> str:
    """A GGUF file whose tensors are zeros in f32."""
    parts, end = [b"GGUF", struct.pack("<IQQ", 3, len(shapes), len(keys))], 0
    parts += [text(key) + typed(value) for key, value in keys.items()]
    for tensor, shape in shapes.items():
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, end)
        parts.append(text(f"{tensor}.weight") + layout)
        end += 4 * math.prod(shape)
    header = b"".join(parts)
    return write(name, header, len(header) + -len(header) % 32 + end)


def contents(
    words: Sequence[str] = (),
    special: Sequence[str] = (),
    merges: Sequence[str] = (),
    layers: int = 1,
) -> tuple[dict[str, object], dict[str, list[int]]]:
    """With `merges` its tokenizer is byte-level BPE, and otherwise SentencePiece."""
    bytes_ = letters() if merges else [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", "</s>", *special, *bytes_, *words]
    kinds = [3] * (3 + len(special)) + [1 if merges else 6] * 256 + [1] * len(words)
    keys: dict[str, object] = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2" if merges else "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
    }
    if merges:
        keys |= {"tokenizer.ggml.merges": list(merges), "tokenizer.ggml.pre": "llama-bpe"}
    shapes = {"token_embd": [len(tokens), WIDTH], "output_norm": [WIDTH]}
    shapes |= {f"blk.{at}.{name}": own for at in range(layers) for name, own in LAYER.items()}
    return keys, shapes


def gguf(
    words: Sequence[str] = (),
    special: Sequence[str] = (),
    merges: Sequence[str] = (),
    layers: int = 1,
    more_keys: int = 0,
) -> str:
    keys, shapes = contents(words, special, merges, layers)
    return container("model.gguf", keys | dict.fromkeys(numbered("key", more_keys), 1), shapes)


def split_gguf(count: int) -> str:
    """The first part has all, and the others nothing."""
    names = [f"model-{at + 1:05}-of-{count:05}.gguf" for at in range(count)]
    keys, shapes = contents()
    for at, name in enumerate(names):
        own = {"split.no": at, "split.count": count, "split.tensors.count": len(shapes)}
        container(name, {**own, **({} if at else keys)}, {} if at else shapes)
    return names[0]


def numbered(start: str, count: int, end: str = "") -> list[str]:
    return [f"{start}{at}{end}" for at in range(count)]


def generate(name: str) -> str:
    return f"generate {name} --prompt a --max-tokens 1 --threads 1"
