"""Races `hetr serve` against llama.cpp's server on the same GGUF files, and soaks it.

`peers/build_llama_cpp PYTHON FOLDER` builds llama.cpp for this processor.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from compare import HETR, TARGET, build
from quantized import MODELS, THREADS, TYPES, made, race

CLIENTS, REQUESTS_EACH, NEW_TOKENS = 8, 3, 96
# Python's manual, of which a word is about 1.3 tokens.
WORDS = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics[name] for name in sorted(topics)))
CHAT = "/v1/chat/completions"
Body = dict[str, Any]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(*command: str) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def asking(port: int, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        link.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        with link.getresponse() as response:
            yield response


def wait_until_ready(port: int) -> None:
    for _ in range(1200):
        with contextlib.suppress(OSError), asking(port, "/health") as response:
            if response.status == 200:
                return
        time.sleep(0.1)
    sys.exit("the server is not ready")


def hetr(file: str, port: int, *flags: str) -> list[str]:
    return [HETR, "serve", file, "--listen", f"127.0.0.1:{port}", *flags]


def llama_cpp(file: str, port: int, *flags: str) -> list[str]:
    sizes = ["-t", THREADS, "-np", str(CLIENTS), "-c", str(1024 * CLIENTS)]
    return ["llama-server", "-m", file, "--port", str(port), *sizes, *flags]


def question(number: int, words: int) -> Body:
    start = number * 211 % (len(WORDS) - words)
    return {"role": "user", "content": f"{number}. Explain: {' '.join(WORDS[start:][:words])}"}


def timed(port: int, messages: list[Body], **fields: object) -> tuple[float, Body, str]:
    """The seconds to the first token, the usage and the text."""
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    since, first, text = time.perf_counter(), 0.0, ""
    with asking(port, CHAT, json.dumps({"messages": messages, **options, **fields})) as response:
        for line in response:
            if line.startswith(b"data: {") and (chunk := json.loads(line[6:]))["choices"]:
                text += chunk["choices"][0]["delta"].get("content") or ""
                first = first or (time.perf_counter() - since if text else 0)
    return first, chunk["usage"], text


def load(command: Callable[[int], list[str]], words: int, **fields: object) -> tuple[float, float]:
    """The new tokens a second of all clients together, and the median ms to a first token."""

    def client(number: int) -> list[tuple[float, Body, str]]:
        asked = (question(number + CLIENTS * at, words) for at in range(REQUESTS_EACH))
        return [timed(port, [message], max_tokens=NEW_TOKENS, **fields) for message in asked]

    with running(*command(port := free_port())):
        wait_until_ready(port)
        timed(port, [question(999, words)], max_tokens=4)
        since = time.perf_counter()
        laps = [
            lap for own in ThreadPoolExecutor(CLIENTS).map(client, range(CLIENTS)) for lap in own
        ]
        rate = sum(lap[1]["completion_tokens"] for lap in laps) / (time.perf_counter() - since)
    return rate, 1e3 * statistics.median(lap[0] for lap in laps)


def contest(file: str, rounds: int, words: int, **fields: object) -> str:
    def theirs() -> tuple[float, float]:
        """The best of its two kinds of attention, for each figure."""
        commands = [lambda port, on=on: llama_cpp(file, port, "-fa", on) for on in ("on", "off")]
        rates, waits = zip(*(load(own, words, **fields) for own in commands), strict=True)
        return max(rates), min(waits)

    ours = partial(load, partial(hetr, file), words, **fields)
    return race(["tokens/s", "first token, ms"], [ours, theirs], rounds)


def clients(file: str, rounds: int) -> str:
    return contest(file, rounds, 75, temperature=0)


def sampled(file: str, rounds: int) -> str:
    """With llama.cpp's defaults, and short prompts."""
    return contest(file, rounds, 10, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


def turn(file: str, rounds: int) -> str:
    laps = []
    with running(*hetr(file, port := free_port())):
        wait_until_ready(port)
        for number in range(rounds):
            messages = [question(number, 1750)]
            first, usage, text = timed(port, messages, max_tokens=32, temperature=0)
            messages += [{"role": "assistant", "content": text}, question(number, 10)]
            laps.append((usage["prompt_tokens"], first, timed(port, messages, max_tokens=4)[0]))
    tokens, first, second = map(statistics.median, zip(*laps, strict=True))
    return f"{tokens} tokens in {first:.2f} s, then {second:.3f} s = {second / first:.3f}"


def node(port: int, *before: str) -> list[str]:
    return [*before, HETR, "node", "--listen", f"127.0.0.1:{port}", "--cache-size", "0"]


def cpu_seconds(process: "subprocess.Popen[bytes]") -> float:
    ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def pipeline(file: str, _: int) -> str:
    """How much of the time two nodes with a core each work, while clients decode."""
    port, ports, lines = free_port(), [free_port(), free_port()], []
    names = ",".join(f"127.0.0.1:{own}" for own in ports)
    with contextlib.ExitStack() as stack:
        commands = (node(own, "taskset", "-c", str(core)) for core, own in enumerate(ports))
        nodes = [stack.enter_context(running(*command)) for command in commands]
        time.sleep(1)
        stack.enter_context(running(*hetr(file, port, "--nodes", names, "--split", "pipeline")))
        wait_until_ready(port)
        for count in (1, CLIENTS):
            since, before = time.perf_counter(), sum(map(cpu_seconds, nodes))
            timed(port, [question(0, 1)], max_tokens=256, n=count, temperature=0)
            elapsed, worked = time.perf_counter() - since, sum(map(cpu_seconds, nodes)) - before
            lines.append(
                f"{count}: {256 * count / elapsed:.0f} tokens/s, {worked / elapsed / 2:.0%} busy"
            )
    return "; ".join(lines)


def resident_mb(process: "subprocess.Popen[bytes]") -> float:
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


def mixed_request(port: int, number: int) -> str:
    """What came of it. Anything unexpected, and a silence of five minutes, raises."""
    draw = random.Random(number)
    kind = draw.choice(["plain", "stream", "leave", "schema", "several", "cut", "bad", "long"])
    message = question(draw.randrange(40), 2000 if kind == "long" else draw.choice([1, 2, 5, 30]))
    body: Body = {"messages": [message], "max_tokens": draw.randint(1, 4)}
    schema = {"type": "integer", "minimum": number, "maximum": 2 * number}
    extras: dict[str, Body] = {
        "stream": {"stream": True, "logprobs": True, "top_logprobs": 2},
        "leave": {"stream": True, "max_tokens": 400, "ignore_eos": True},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "several": {"n": 3, "stop": ["e"]},
    }
    text = json.dumps(body | extras.get(kind, {}))
    if kind == "cut":
        with socket.create_connection(("127.0.0.1", port)) as link:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
            link.sendall((head + text[: draw.choice([len(text), 9])]).encode())
        return kind
    with asking(
        port, CHAT, text[: draw.randrange(1, len(text))] if kind == "bad" else text
    ) as answer:
        said = answer.readline() if kind == "leave" else answer.read()
    expected = 400 if kind in ("bad", "long") else 200
    if answer.status not in (expected, 503) or not said:
        sys.exit(f"request {number}, {kind}: {answer.status} {said!r}")
    if answer.status == 503:
        time.sleep(0.5)
    return str(answer.status)


def soak(file: str, _: int) -> str:
    """10,000 mixed requests from 16 clients to a pipeline, whose node is killed three times."""
    port, other, outcomes, sizes = free_port(), free_port(), Counter[str](), []
    flags = ["--nodes", f"local,127.0.0.1:{other}", "--split", "pipeline", "--context", "512"]
    with contextlib.ExitStack() as stack:
        victim = stack.enter_context(running(*node(other)))
        time.sleep(1)
        server = stack.enter_context(running(*hetr(file, port, *flags)))
        wait_until_ready(port)
        with ThreadPoolExecutor(16) as pool:
            for count, outcome in enumerate(
                pool.map(partial(mixed_request, port), range(10_000)), 1
            ):
                outcomes[outcome] += 1
                if count % 1000 == 0:
                    sizes.append(f"{resident_mb(server):.0f}+{resident_mb(victim):.0f}")
                if count in (2300, 4300, 6300):
                    victim.kill()
                    victim.wait()
                    victim = stack.enter_context(running(*node(other)))
        time.sleep(2)
        with asking(port, "/metrics") as response:
            metrics = dict(re.findall(r"^hetr_(\w+) (\S+)", response.read().decode(), re.M))
        if any(float(metrics[name]) for name in ("replies_running", "cache_usage_ratio")):
            sys.exit(f"the server is not idle: {metrics}")
    counts = {name: metrics[f"{name}_total"] for name in ("preemptions", "device_failures")}
    return f"{dict(outcomes)}, {counts}; MB of server+node after each 1,000: {' '.join(sizes)}"


PARTS: dict[str, Callable[[str, int], str]] = {
    "clients": clients,
    "sampled": sampled,
    "turn": turn,
    "pipeline": pipeline,
    "soak": soak,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, default=TARGET / "peer", help="that FOLDER")
    parser.add_argument("--files", type=Path, default=TARGET / "gguf", help="where they are kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["Q4_K_M"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["clients", "sampled", "turn"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["PATH"] = f"{arguments.llama_cpp.resolve() / 'build/bin'}:{os.environ['PATH']}"
    os.environ["HETR_CLUSTER_KEY"] = secrets.token_hex(16)
    arguments.files.mkdir(parents=True, exist_ok=True)
    build()
    for model in arguments.models:
        for kind in arguments.types:
            file = made(arguments.files, arguments.llama_cpp / "source", model, kind)
            for part in arguments.parts:
                print(f"{model} {kind} {part}: {PARTS[part](file, arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
