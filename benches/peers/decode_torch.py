"""Greedy decoding of a Llama with random bf16 weights and a static cache. A step is one token.

python decode_torch.py eager|compile CONFIG_AS_JSON [cpu|cuda]
"""

import json
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timing import measure, report

PROMPT, TOKENS = 128, 512


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, hidden, head_dim = (
            config[key] for key in ["hidden_size", "intermediate_size", "head_dim"]
        )
        self.heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.heads) * head_dim, bias=False)
        self.out = nn.Linear(self.heads[0] * head_dim, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        for name in ["keys", "values"]:
            self.register_buffer(name, torch.zeros(1, self.heads[1], PROMPT + TOKENS, head_dim))

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).view(1, sum(self.heads), 1, -1).split(self.heads, 1)
        self.keys[:, :, position], self.values[:, :, position] = rotate(k, angles), v
        mixed = F.scaled_dot_product_attention(
            rotate(q, angles), self.keys, self.values, visible, enable_gqa=True
        )
        x = x + self.out(mixed.flatten(1))
        normal = self.norm2(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.half_dim, self.theta = config["head_dim"] // 2, config["rope_theta"]
        self.table = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"])

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        steps, slots = (
            torch.arange(n, device=token.device) for n in [self.half_dim, PROMPT + TOKENS]
        )
        angles, visible = position * self.theta ** (-steps / self.half_dim), slots[None] <= position
        x = self.table(token)
        for layer in self.layers:
            x = layer(x, position, angles, visible)
        return F.linear(self.norm(x), self.table.weight).argmax(-1)


@torch.no_grad()
def main(mode: str, config: str, device: str = "cpu") -> None:
    with torch.device(device):
        model = Llama(json.loads(config)).bfloat16()
        token, position = torch.tensor([0]), torch.tensor([PROMPT])
    # With CUDA graphs, as gpt-fast compiles it.
    forward = torch.compile(model, mode="reduce-overhead") if mode == "compile" else model

    def step() -> object:
        token.copy_(forward(token, position))
        position.add_(1)
        return token.item()

    report("decode", f"torch-{mode}", measure(step, TOKENS - 8))


if __name__ == "__main__":
    main(*sys.argv[1:])
