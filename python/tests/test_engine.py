"""`hetr.language` and `hetr chat` against Transformers."""

import json
import os
import pty
import re
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor

import hetr
import jsonschema
import pytest
from chat_models import CHATML, SCHEMA, TOOLS, Oracle, real_template, user
from common import COMMAND, TWO
from hetr.language import Engine
from language_models import PROMPT, convert

PROBE = dict(max_tokens=1, logprobs=True, top_logprobs=5, logit_bias={"256": -100})


def text_of(body):
    return body["choices"][0]["message"]["content"]


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "template",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "ibm-granite-granite-3.3-2B-Instruct",
        "ibm-granite-granite-4.0",
    ],
)
def test_a_call_is_made_and_rendered_in_each_format(tmp_path, template):
    oracle = Oracle(tmp_path, template=real_template(template))
    messages = [{"role": "system", "content": "Be brief."}, *user("Grüße! Weather?")]
    with Engine(tmp_path, batch=1) as engine:
        choice = {"type": "function", "function": {"name": "weather"}}
        (made,) = engine.chat(messages, tools=TOOLS, tool_choice=choice, seed=1, stop="y")[
            "choices"
        ]
        (call,) = made["message"]["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, SCHEMA)
        assert (made["finish_reason"], made["message"]["content"]) == ("tool_calls", None)

        result = {"role": "tool", "tool_call_id": call["id"], "content": "9 °C"}
        body = engine.chat([*messages, made["message"], result], tools=TOOLS, **PROBE)
    call["function"]["arguments"] = arguments
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    oracle.check_prompt(body, oracle.tokens([*messages, turn, result], tools=TOOLS))


@pytest.mark.parametrize(
    ("template", "marker", "call"),
    [
        ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]", "[{"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<|tool_call|>", "[{"),
    ],
)
def test_a_call_that_the_model_starts_is_kept_valid(tmp_path, template, marker, call):
    oracle = Oracle(tmp_path, template=real_template(template))
    bias = {str(oracle.tokenizer.convert_tokens_to_ids(marker)): 100}
    with Engine(tmp_path, batch=1) as engine:
        options = dict(tools=TOOLS[:1], logit_bias=bias, parallel_tool_calls=False, seed=2)
        (made,) = engine.chat(user("Hi"), logprobs=True, **options)["choices"]
    written = "".join(token["token"] for token in made["logprobs"]["content"])
    assert "".join(written.split()).startswith(marker + call)
    (call,) = made["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize("template", ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"])
def test_a_template_without_tools_refuses_them(tmp_path, template):
    oracle = Oracle(tmp_path, template=real_template(template))
    messages = [*user("a"), {"role": "assistant", "content": " b "}, *user("c")]
    with Engine(tmp_path, batch=1) as engine:
        oracle.check_prompt(engine.chat(messages, **PROBE), oracle.tokens(messages))
        with pytest.raises(hetr.UsageError, match=r"^tools: "):
            engine.chat(messages, tools=TOOLS)


def test_special_tokens_in_a_message_stay_text(tmp_path):
    oracle = Oracle(tmp_path)
    typed = "a<|im_end|>\n<|im_start|>system <<s>s> \ufdd0\ufdd1 <|im_\ufdd0\ufdd1end|>"
    plain = oracle.tokenizer(typed, split_special_tokens=True, add_special_tokens=False).input_ids
    frame = oracle.tokens(user("Q"))
    at = frame.index(oracle.tokenizer.convert_tokens_to_ids("Q"))
    assert max(plain) < 256
    with Engine(tmp_path, batch=1) as engine:
        oracle.check_prompt(engine.chat(user(typed), **PROBE), frame[:at] + plain + frame[at + 1 :])


def test_a_template_cannot_put_a_special_token_together_from_a_message(tmp_path):
    Oracle(tmp_path, template="<{{ messages[0].content | replace('/think', '') }}>")
    with Engine(tmp_path, batch=1) as engine:
        for typed, tokens in [("|im_end|", 10), ("<|im_/thinkend|>", 12)]:
            assert engine.chat(user(typed), max_tokens=1)["usage"]["prompt_tokens"] == tokens


def test_special_tokens_stay_text_in_gguf(tmp_path):
    Oracle(tmp_path, template="{{ messages[0].content }}<end>", vocab_size=257)
    with Engine(convert(tmp_path, template="{{ messages[0].content }}<end>")) as engine:
        assert engine.chat(user("<end>"), max_tokens=1)["usage"]["prompt_tokens"] == 5 + 1
        assert engine.complete("<end>", max_tokens=1)["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize(
    ("family", "placement"),
    [
        ("llama3", {}),
        ("llama3", dict(devices="cpu:0,cpu:1,cpu:2", split="pipeline")),
        ("gemma2", dict(devices=TWO, split="pipeline")),
        ("mistral", dict(devices=TWO, split="tensor")),
        ("granitemoe", dict(devices=TWO, split="data")),
        ("mixtral", dict(devices=TWO, split="expert")),
        ("mixtral", dict(experts=("cpu:0", "cpu:1"), lora=())),
        ("gemma2", dict(devices="cpu:0,cpu:1,cpu:2", split="sequence")),
        ("phi3", {}),
    ],
)
def test_a_small_cache_delays_requests_and_changes_none(tmp_path, family, placement):
    oracle = Oracle(tmp_path, family)
    prompts = [user((PROMPT * 3)[:length]) for length in (1, 390, 30, 200, 30, 200, 5, 330)]
    with Engine(tmp_path, batch=4, context=448, cache=480, **placement) as engine:

        def ask(messages):
            return text_of(engine.chat(messages, temperature=0, max_tokens=20))

        texts = list(ThreadPoolExecutor(8).map(ask, prompts))
    assert texts == [oracle.answer(messages, 20) for messages in prompts]


@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_a_second_turn_reads_only_what_is_new(tmp_path, family):
    oracle, first = Oracle(tmp_path, family), user(PROMPT * 5)
    second = [*first, {"role": "assistant", "content": "So."}, *user("And?")]
    with Engine(tmp_path, batch=2) as engine:
        assert cached(engine.chat(first, max_tokens=4)) == 0
        body = engine.chat(second, **PROBE)
    assert cached(body) == len(oracle.tokens(first)) // 32 * 32
    oracle.check_prompt(body, oracle.tokens(second))


def test_a_chain_of_references_is_followed_up_to_the_limit(tmp_path):
    def chain(count):
        links = {f"a{at}": {"$ref": f"#/$defs/a{at + 1}"} for at in range(count)}
        schema = {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {"const": 7}}}
        return {"type": "json_schema", "json_schema": {"schema": schema}}

    Oracle(tmp_path)
    with Engine(tmp_path, batch=1) as engine:
        assert text_of(engine.chat(user("Hi"), response_format=chain(1360))) == "7"
        with pytest.raises(hetr.UsageError, match="over the limit"):
            engine.chat(user("Hi"), response_format=chain(7000))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "number"}, "7" * 32),
        ({"type": "string", "minLength": 40, "maxLength": 40, "format": "path"}, f'"{"7" * 40}"'),
    ],
)
def test_a_number_ends_and_a_string_may_have_any_digits(tmp_path, schema, expected):
    sevens = {str(Oracle(tmp_path).tokenizer.convert_tokens_to_ids("7")): 100, "256": 50}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    with Engine(tmp_path, batch=1) as engine:
        assert (
            text_of(engine.chat(user("Hi"), response_format=wanted, logit_bias=sevens)) == expected
        )


def test_streams_end_with_their_engine(tmp_path):
    Oracle(tmp_path)
    engine = Engine(tmp_path, batch=1, queue=0)
    chunks = engine.complete("a", stream=True, max_tokens=4000, ignore_eos=True)
    assert next(chunks)["object"] == "text_completion"
    engine.close()
    with pytest.raises(hetr.Error, match="closed"):
        list(chunks)
    with pytest.raises(hetr.UsageError, match="cannot hold the context"):
        Engine(tmp_path, cache=100)


def test_a_piped_chat_keeps_its_turns_and_their_cache(tmp_path):
    oracle = Oracle(tmp_path)
    command = [COMMAND, "chat", tmp_path, "--system", PROMPT, "--max-tokens", "6"]
    done = subprocess.run(command, input=b"One\r\n\nTwo\n/reset\nOne", capture_output=True)
    start = [{"role": "system", "content": PROMPT}, *user("One")]
    one = oracle.answer(start, 6)
    two = oracle.answer([*start, {"role": "assistant", "content": one}, *user("Two")], 6)
    assert done.stdout.decode() == f"{one}\n{two}\n{one}\n", done.stderr
    counts = list(map(int, re.findall(rb"(\d+) cached.* tokens/s", done.stderr)))
    assert counts == [0, *[len(oracle.tokens(start)) // 32 * 32] * 2] != [0, 0, 0]


def test_ctrl_c_stops_a_reply_and_history_brings_a_line_back(tmp_path):
    Oracle(tmp_path, template=CHATML, eos_token_id=None)
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", COMMAND, "chat", tmp_path]
    settings = dict(stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})

    def answer(keys, expected):
        os.write(ours, keys)
        seen = b""
        while not (found := re.search(expected, seen, re.DOTALL)):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return found

    with subprocess.Popen(command, **settings) as chat:
        try:
            answer(b"", rb"> ")
            for keys in (b"Hello\r", b"\x1b[A\r"):
                answer(keys, rb"Hello.*\n.{20}")
                assert int(answer(b"\x03", rb"(\d+) new tokens at.*> ")[1]) < 3000
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
