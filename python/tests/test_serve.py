"""`hetr serve` with the clients of OpenAI and LangChain, against Transformers."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from chat_models import SCHEMA, TOOLS, Oracle, user
from common import COMMAND
from langchain_openai import ChatOpenAI
from language_models import PROMPT, listening, node

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "0123456789abcdef"
HI = dict(model="tiny", messages=user("Hi"))
GREEDY = dict(model="tiny", temperature=0, max_tokens=16)
ENDLESS = dict(HI, max_tokens=4000, stream=True, extra_body={"ignore_eos": True})


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)
        self.chat = self.client.chat.completions.create

    def http(self, method, path, body=None, **headers):
        address = urllib.parse.urlsplit(self.url).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request(
                method, path, body, {k.replace("_", "-"): headers[k] for k in headers}
            )
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def metric(self, name):
        text = self.http("GET", "/metrics")[1]
        return float(re.search(rf"^hetr_{name} (\S+)", text, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(folder, *flags, **options):
    command = ["serve", folder, "--listen", "127.0.0.1:0", "--name", "tiny", *flags]
    with listening(*command, **options) as (process, url):
        yield Server(process, url)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def joined(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(choice.delta.content or "" for choice in choices)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(oracle):
    with serving(oracle.folder, "--allow-origin", "HTTP://localhost:3000/") as server:
        yield server


def test_plain_and_streamed_replies(server, oracle):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    messages = [{"role": "system", "content": "Grüße"}, *user(PROMPT)]
    expected, prompt = oracle.answer(messages, 16), len(oracle.tokens(messages))
    raw = server.client.chat.completions.with_raw_response.create(messages=messages, **GREEDY)
    body = openai.types.chat.ChatCompletion.model_validate_json(raw.text)
    assert (body.choices[0].message.content, body.choices[0].finish_reason) == (expected, "length")
    assert (body.usage.prompt_tokens, body.usage.total_tokens) == (prompt, prompt + 16)

    parts = [{"type": "text", "text": "Grüße"}]
    messages[0] = {"role": "developer", "content": parts}
    options = dict(stream=True, stream_options={"include_usage": True})
    *chunks, last = server.chat(messages=messages, **options, **GREEDY)
    assert joined(chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 16)
    assert last.usage.prompt_tokens_details.cached_tokens == prompt // 32 * 32


def test_many_streams_at_once(server, oracle):
    prompts = [user((PROMPT * 4)[at : at * 25]) for at in range(1, 21)]

    def ask(messages):
        return joined(server.chat(messages=messages, stream=True, **GREEDY))

    texts = list(ThreadPoolExecutor(20).map(ask, prompts))
    assert texts == [oracle.answer(messages, 16) for messages in prompts]


def test_stop_strings_seeds_and_several_replies(server):
    letters = {str(token): 20 for token in range(64, 90)}
    options = dict(HI, max_tokens=30, logit_bias=letters, n=3)

    def texts(**more):
        return [choice.message.content for choice in server.chat(**options, **more).choices]

    drawn = texts(seed=7)
    assert len({*drawn, *texts(seed=8), *texts(), *texts()}) == 12
    chunks = list(server.chat(**options, seed=7, stream=True))
    assert [joined(chunks, index) for index in range(3)] == drawn
    stop = drawn[0][10:13]
    assert texts(seed=7, stop=["nowhere", stop]) == [text.split(stop)[0] for text in drawn]
    assert server.chat(**options, seed=7, stop=stop).choices[0].finish_reason == "stop"


def test_log_probabilities(server, oracle):
    prompt = oracle.tokens(user("Hi"))
    new = oracle.greedy(prompt, 16)
    expected = oracle.logprobs(prompt + new)[len(prompt) - 1 : -1].topk(3).values.flatten().tolist()
    options = dict(GREEDY, messages=user("Hi"), logprobs=True, top_logprobs=3)
    whole = server.chat(**options).choices[0]
    found = [top.logprob for token in whole.logprobs.content for top in token.top_logprobs]
    assert found == pytest.approx(expected, abs=2e-4)
    text = bytes(byte for token in whole.logprobs.content for byte in token.bytes)
    assert text.decode(errors="replace") == oracle.tokenizer.decode(new)
    pieces = [chunk.choices[0].logprobs for chunk in server.chat(**options, stream=True)]
    found = [token.logprob for piece in pieces if piece for token in piece.content]
    assert found == pytest.approx(expected[::3], abs=2e-4)
    (legacy,) = server.client.completions.create(prompt=prompt, logprobs=1, **GREEDY).choices
    assert legacy.logprobs.token_logprobs == pytest.approx(expected[::3], abs=2e-4)


def test_completions(server, oracle):
    prompts, complete = ["Once", PROMPT], server.client.completions.create
    tokens = [oracle.tokenizer(prompt).input_ids for prompt in prompts]
    new = [oracle.greedy(own, 16) for own in tokens]
    expected = oracle.tokenizer.batch_decode(new, skip_special_tokens=True)
    body = complete(model="tiny", prompt=prompts, temperature=0, n=2)
    assert [choice.text for choice in body.choices] == [text for text in expected for _ in "12"]
    chunks = complete(prompt=tokens[0], echo=True, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected[0]
    (full,) = complete(model="tiny", prompt=[1] * 4094, logit_bias={"256": -100}).choices
    assert full.finish_reason == "length"


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_far: bool


def test_schemas_are_enforced(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}
    choices = server.chat(**HI, response_format=wanted, n=8, seed=0).choices
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"
    assert len({choice.message.content for choice in choices}) > 4
    parsed = server.client.chat.completions.parse(**HI, response_format=Trip)
    assert isinstance(parsed.choices[0].message.parsed, Trip)


def test_streamed_tool_calls(server):
    options = dict(HI, tools=TOOLS, tool_choice="required", seed=3, n=6)
    with server.client.chat.completions.stream(**options) as stream:
        choices = stream.get_final_completion().choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    assert {call.name for call in calls} == schemas.keys()
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}


def test_langchain(server, oracle):
    model = ChatOpenAI(base_url=server.url, api_key=KEY, **GREEDY)
    expected = oracle.answer(user("Hello"), 16)
    assert model.invoke("Hello").content == expected
    assert "".join(chunk.content for chunk in model.stream("Hello")) == expected
    model = ChatOpenAI(base_url=server.url, api_key=KEY, model="tiny")
    for method in ("json_schema", "function_calling"):
        typed = model.with_structured_output(Trip, method=method, strict=True)
        assert isinstance(typed.invoke("Where?"), Trip)


def schema_of(schema):
    return dict(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (dict(temperature=2.5), "temperature"),
        (dict(max_tokens=-1), "max_tokens"),
        (dict(stream="yes"), "stream"),
        (dict(n=0), "n"),
        (dict(n=129), "n"),
        (dict(top_logprobs=3), "top_logprobs"),
        (dict(n=4, logprobs=True, top_logprobs=20), "max_tokens"),
        (dict(logit_bias={"9999": 1}), "logit_bias"),
        (dict(stop=["a"] * 17), "stop"),
        (dict(reasoning_effort="high"), "reasoning_effort"),
        (dict(modalities=["audio"]), "modalities"),
        (dict(messages=[]), "messages"),
        (dict(messages=[{"role": "king", "content": ""}]), "messages[0].role"),
        (dict(messages=user([{"type": "image_url"}])), "messages[0].content[0].type"),
        (dict(tools=[{"type": "function", "function": {}}]), "tools[0].function.name"),
        (dict(tool_choice="required"), "tool_choice"),
        (schema_of({"type": "array", "uniqueItems": True}), "response_format"),
        (schema_of({"$ref": "#/nowhere"}), "response_format"),
        (schema_of({"title": "a" * 300_000}), "response_format"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(**HI, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert param in caught.value.body["message"]


def test_other_refusals(server):
    for size in (4096, 1_000_000):
        with pytest.raises(openai.BadRequestError) as caught:
            server.chat(model="tiny", messages=user("a " * size))
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.NotFoundError, match="tiny"):
        server.chat(model="other", messages=user("Hi"))
    path = "/v1/chat/completions"
    for status, (found, text, _) in [
        (400, server.http("POST", path, b'{"messages": ')),
        (400, server.http("POST", path, b"[" * 100_000)),
        (400, server.http("POST", path, b"[]")),
        (413, server.http("POST", path, Content_Length=5 << 20)),
        (405, server.http("GET", path)),
        (404, server.http("GET", "/v1/embeddings")),
    ]:
        assert (found, *json.loads(text)["error"]) == (status, "message", "type", "param", "code")


def test_only_allowed_pages_may_call(server):
    path, body = "/v1/chat/completions", json.dumps(HI | {"max_tokens": 1})
    for headers in ({"Origin": "http://localhost:3001"}, {"Origin": "null"}, {"Host": "192.0.2.1"}):
        status, _, said = server.http("POST", path, body, **headers)
        assert (status, said["Access-Control-Allow-Origin"]) == (403, None)
    asks = dict(
        Access_Control_Request_Method="POST", Access_Control_Request_Headers="authorization"
    )
    for method in ("OPTIONS", "POST"):
        status, _, said = server.http(method, path, body, Origin="http://localhost:3000", **asks)
        assert (status, said["Access-Control-Allow-Origin"]) == (200, "http://localhost:3000")


def test_a_key_is_needed_once_it_is_set(oracle):
    with serving(oracle.folder, env=os.environ | {"HETR_API_KEY": KEY}) as server:
        assert server.chat(**HI, max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key=KEY[:-1]).models.list()
        assert [server.http("GET", path)[0] for path in ("/health", "/metrics")] == [200, 401]
        assert KEY not in server.process.said


def test_beyond_loopback_it_makes_a_key(oracle):
    script = f"""
import http.client, subprocess as s
command = [{COMMAND!r}, "serve", {str(oracle.folder)!r}, "--listen", "0.0.0.0:8000"]
with s.Popen(command, stdout=s.PIPE, text=True) as server:
    key = server.stdout.readline().strip().removeprefix("export HETR_API_KEY=")
    for given in ("", key):
        connection = http.client.HTTPConnection("127.0.0.1:8000", timeout=60)
        connection.request("GET", "/v1/models", headers={{"Authorization": "Bearer " + given}})
        print(connection.getresponse().status)
    server.kill()
"""
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "sh", "-c"]
    if subprocess.run([*apart, "ip link set lo up"]).returncode and not os.environ.get("CI"):
        pytest.skip("namespaces cannot be made")
    command = [*apart, 'ip link set lo up && exec "$0" -c "$1"', sys.executable, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["401", "200"], done.stderr


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_pages(oracle):
    with serving(oracle.folder, "--batch", "2", "--queue", "6") as server:
        with server.chat(**ENDLESS, n=8):
            with pytest.raises(openai.RateLimitError):
                server.chat(**HI)
            assert server.metric("cache_usage_ratio") > 0
        eventually(lambda: server.metric("replies_running") + server.metric("replies_waiting") == 0)
        with pytest.raises(openai.APITimeoutError):
            server.chat(**ENDLESS | dict(stream=False, n=8, timeout=0.2))
        eventually(lambda: server.metric("cache_usage_ratio") == 0)
        assert server.metric("generated_tokens_total") < 8 * 4000
        assert server.chat(**HI, max_tokens=1).choices


def test_replies_that_outgrow_the_cache_wait_and_go_on(oracle):
    with serving(oracle.folder, "--context", "160", "--cache", "192") as server:
        options = dict(GREEDY, prompt=["a", "b", "c"], max_tokens=100)
        choices = server.client.completions.create(**options).choices
        assert server.metric("preemptions_total") > 0
    new = [oracle.greedy(oracle.tokenizer(prompt).input_ids, 100) for prompt in "abc"]
    expected = oracle.tokenizer.batch_decode(new, skip_special_tokens=True)
    assert [choice.text for choice in choices] == expected


def test_sigterm_finishes_what_runs_and_nothing_is_compiled_or_logged(oracle):
    with serving(oracle.folder, env=os.environ | {"HETR_LOG": "trace"}) as server:
        log = ThreadPoolExecutor().submit(server.process.stdout.read)
        for length in range(1, 300, 13):
            server.chat(
                **HI | dict(messages=user(str(length) * length)), max_tokens=2, n=length % 9 + 1
            )
        options = dict(messages=user("confidential"), max_tokens=500, n=4)
        stream = server.chat(**ENDLESS | options, stream_options={"include_usage": True})
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 2000
        assert server.process.wait(60) == 0
        assert "compiled a plan" in server.process.said
        assert not re.search("confidential|compiled a plan", log.result())


def test_a_lost_node_is_named_and_service_returns_with_it(oracle, monkeypatch):
    monkeypatch.setenv("HETR_CLUSTER_KEY", KEY)
    expected = oracle.answer(user("Hi"), 16)
    with (
        node() as (first, address),
        serving(oracle.folder, "--nodes", f"local,{address}", "--split", "pipeline") as server,
    ):
        assert server.chat(**HI | GREEDY).choices[0].message.content == expected
        whole = ThreadPoolExecutor().submit(server.chat, **ENDLESS | dict(stream=False))
        eventually(lambda: server.metric("replies_running") == 1)
        stream = server.chat(**ENDLESS)
        first.kill()
        with pytest.raises(openai.APIError, match=address):
            list(stream)
        for call in (whole.result, lambda: server.chat(**HI)):
            with pytest.raises(openai.InternalServerError, match=f"503.*{address}"):
                call()
        for _ in range(2):
            eventually(lambda: server.http("GET", "/health")[0] == 503)
            with node(address=address):
                eventually(lambda: server.http("GET", "/health")[0] == 200)
                assert server.chat(**HI | GREEDY).choices[0].message.content == expected
