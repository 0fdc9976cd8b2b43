"""Writes a model of the shape of Llama 3.2 1B with random weights, to time decoding.

python random_llama.py FOLDER       in bf16
python random_llama.py FILE.gguf    in Q4_K_M
"""

import json
import math
import random
import struct
import sys
from pathlib import Path

WIDTH, HIDDEN, LAYERS, VOCABULARY = 2048, 8192, 16, 128_256
HEADS, KEY_HEADS, HEAD_DIM = 32, 8, 64
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD_DIM,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": True,
}
LAYER = {
    "input_layernorm": [WIDTH],
    "post_attention_layernorm": [WIDTH],
    "self_attn.q_proj": [HEADS * HEAD_DIM, WIDTH],
    "self_attn.k_proj": [KEY_HEADS * HEAD_DIM, WIDTH],
    "self_attn.v_proj": [KEY_HEADS * HEAD_DIM, WIDTH],
    "self_attn.o_proj": [WIDTH, HEADS * HEAD_DIM],
    "mlp.gate_proj": [HIDDEN, WIDTH],
    "mlp.up_proj": [HIDDEN, WIDTH],
    "mlp.down_proj": [WIDTH, HIDDEN],
}

GGUF_NAMES = [
    *("attn_norm", "ffn_norm", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_gate", "ffn_up", "ffn_down"),
]
# The number of each type, the bytes of its blocks of 256, and where their factors are.
F32, Q4_K, Q6_K = (0, 1024, list[int]()), (12, 144, [0, 2]), (14, 210, [208])


def write(folder: Path) -> int:
    """Returns the bytes of the weights, all of which a token reads."""
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{at}.{name}": own for at in range(LAYERS) for name, own in LAYER.items()}
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()

    # Sizes from 1/128 to 1/32, of either sign. The count is odd, so that rows differ.
    draws = random.Random(0)
    numbers = (0x3C00 | draws.getrandbits(16) & 0x80FF for _ in range(500_009))
    block = b"".join(number.to_bytes(2, "little") for number in numbers)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(block[: size - start] for start in range(0, size, len(block)))

    words = {f"t{token}": token for token in range(VOCABULARY)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "t0"}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return size


def gguf_value(value: object) -> tuple[int, bytes]:
    """The number of its type, and its bytes."""
    if isinstance(value, list):
        kinds, parts = zip(*map(gguf_value, value), strict=True)
        return 9, struct.pack("<IQ", kinds[0], len(parts)) + b"".join(parts)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value)) + value.encode()
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    return 5, struct.pack("<i", value)


def random_blocks(size: int, factors: list[int]) -> bytes:
    if not factors:
        return struct.pack("<f", 1) * 256
    blocks = bytearray(random.Random(size).randbytes(size * 4001))
    for start in range(0, len(blocks), size):
        for at, factor in zip(factors, [2e-5, 1.5e-4], strict=False):
            struct.pack_into("<e", blocks, start + at, factor)
    return bytes(blocks)


def write_gguf(path: Path) -> int:
    """The same with the types of Q4_K_M, which keeps more bits of some tensors."""
    tensors = {"token_embd": ([VOCABULARY, WIDTH], Q6_K), "output_norm": ([WIDTH], F32)}
    for at in range(LAYERS):
        for name, shape in zip(GGUF_NAMES, LAYER.values(), strict=True):
            is_finer = name in ("attn_v", "ffn_down") and at % 2 == 0
            kind = F32 if len(shape) == 1 else Q6_K if is_finer else Q4_K
            tensors[f"blk.{at}.{name}"] = shape, kind
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    others = range(len(words), VOCABULARY)
    keys = {
        "general.architecture": "llama",
        "llama.block_count": LAYERS,
        "llama.context_length": 2048,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": HIDDEN,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KEY_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": words + [f"t{token}" for token in others],
        "tokenizer.ggml.scores": [0.0] * VOCABULARY,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(others),
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, value in keys.items():
        number, data = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", number) + data
    parts, total = [], 0
    for name, (shape, (number, size, factors)) in tensors.items():
        header += gguf_value(f"{name}.weight")[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, total)
        parts.append((math.prod(shape) // 256 * size, random_blocks(size, factors)))
        total += parts[-1][0]
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % 32))
        for size, block in parts:
            file.writelines(block[: size - start] for start in range(0, size, len(block)))
    return total


if __name__ == "__main__":
    (write_gguf if sys.argv[1].endswith(".gguf") else write)(Path(sys.argv[1]))
