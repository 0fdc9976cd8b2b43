"""Greedy decoding in Transformers, in f32: python generate_torch.py MODEL PROMPT TOKENS."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name: str, text: str, count: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")

    def generate(most: int) -> tuple[list[int], float]:
        since = time.perf_counter()
        output = model.generate(**prompt, max_new_tokens=most, do_sample=False)
        return output[0, prompt["input_ids"].shape[1] :].tolist(), time.perf_counter() - since

    # The first call warms up, and the second takes the prompt alone.
    _, (_, first), (tokens, whole) = map(generate, [2, 1, count])
    token_ms = 1e3 * (whole - first) / max(len(tokens) - 1, 1)
    print(json.dumps({"tokens": tokens, "prompt_ms": 1e3 * first, "token_ms": token_ms}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
