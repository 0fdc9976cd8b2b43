"""Writes a model of the shape of Llama 3.2 1B with random bf16 weights, to time decoding.

python random_llama.py FOLDER
"""

import json
import math
import random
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


if __name__ == "__main__":
    write(Path(sys.argv[1]))
