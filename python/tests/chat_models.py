"""Tiny chat models, and what Transformers makes of them."""

from pathlib import Path

import pytest
import torch
import transformers
from language_models import SOURCE, make

SPECIAL = ["<|im_start|>", "<|im_end|>", "<s>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"]
CHATML = (
    "{% if tools %}tools: {{ tools | tojson }} in <tool_call>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# Every value is short, so that a random model ends it.
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Köln", "Oslo"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["city", "days", "code", "flags"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = [
    {"type": "function", "function": function | {"strict": True}}
    for function in (
        {"name": "weather", "description": "Ça & <b>", "parameters": SCHEMA},
        {
            "name": "time",
            "description": "Now",
            "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
        },
    )
]


def user(text):
    return [{"role": "user", "content": text}]


def real_template(name):
    if not SOURCE:
        pytest.skip("HETR_TEST_LLAMA_CPP is not set")
    return Path(f"{SOURCE}/models/templates/{name}.jinja").read_text()


class Oracle:
    """Saves a model in `folder`."""

    def __init__(self, folder, family="llama3", template=CHATML, **changes):
        torch.manual_seed(0)
        sizes = dict(vocab_size=257 + len(SPECIAL), max_position_embeddings=4096)
        self.folder, self.model = folder, make(folder, family, **(sizes | changes))
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.tokenizer.add_special_tokens(
            dict(additional_special_tokens=SPECIAL, bos_token="<s>", eos_token="<|im_end|>")
        )
        self.tokenizer.chat_template = template
        self.tokenizer.save_pretrained(folder)

    def tokens(self, messages, **options):
        rendered = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, **options
        )
        return rendered["input_ids"]

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def greedy(self, tokens, count):
        new = []
        while len(new) < count and new[-1:] != [256]:
            new.append(int(self.logprobs(tokens + new)[-1].argmax()))
        return new

    def answer(self, messages, count):
        new = self.greedy(self.tokens(messages), count)
        return self.tokenizer.decode(new, skip_special_tokens=True)

    def check_prompt(self, body, tokens):
        """An answer with log-probabilities was made from these very tokens."""
        assert body["usage"]["prompt_tokens"] == len(tokens)
        top = body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        expected = self.logprobs(tokens)[-1].topk(len(top)).values.tolist()
        assert [own["logprob"] for own in top] == pytest.approx(expected, abs=2e-4)
