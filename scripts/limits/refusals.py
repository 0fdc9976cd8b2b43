"""Each limit that the manual states and the command can reach: an input just past it, the status
that it must get, and a part of the message that shows the cause."""

import json
from collections.abc import Callable

from . import clients, files, language, models
from .clients import COMPLETE, chat, crowd, head, post, response_format, serve, tool, user
from .files import cpus, write
from .jobs import Client, Job
from .language import container, gguf, numbered
from .models import node, single

KIB, MIB, GIB, TIB = (1 << bits for bits in (10, 20, 30, 40))


def feed(inputs: str) -> Job:
    return Job(f"run {single('Identity', ['n'], models.BYTE)} --inputs {inputs}")


def run(model: str, shape: tuple[int, ...] = (4,)) -> Job:
    return Job(models.run(model, shape))


def plan(model: str | None = None, flags: str = "", **variables: str) -> Job:
    return Job(f"plan {model or single('Tanh')} {flags}", variables=variables)


def generate(model: str) -> Job:
    return Job(language.generate(model))


def on_node(client: Client | str, flags: str = "", key: str = "k" * 16) -> Job:
    return Job(f"node {flags}", client, {"HETR_CLUSTER_KEY": key})


def comment(name: str, size: int) -> str:
    return write(name, "#" * size)


def long_header(size: int) -> str:
    start = len(language.text("key")) + 24 + 12
    return container("model.gguf", {"key": "a" * (size - start)}, {})


def padded(make: Callable[[str], object], size: int) -> object:
    """What `make` gives for the text with which it has this size in JSON."""
    return make("a" * (size - len(json.dumps(make(""), separators=(",", ":")))))


def references(count: int) -> object:
    """A schema of depth 4, with references to so many targets."""
    names = numbered("d", count)
    cases = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in names]}
    return {"$defs": dict.fromkeys(names, {"type": "null"}), "type": "array", "items": cases}


def chunked(size: int) -> bytes:
    return head(None) + b"%x\r\n" % size + b" " * size + b"\r\n0\r\n\r\n"


def slow_request() -> bytes:
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True}).encode()
    return head(len(body)) + body


def complete(prompt: object, model: str | None = None) -> Job:
    return serve(post(COMPLETE, [{"prompt": prompt}]), "--context 64", model)


def large_weight() -> str:
    """The command that runs a model with a weight of 4 MiB."""
    return models.run(models.layers(1, (4, 1024)), (4, 1024))


# fmt: off
REFUSALS: dict[str, tuple[Callable[[], Job], int, str]] = {
    "past-npy-bytes": (lambda: feed(files.empty_npy([TIB + 1])), 1, "limit of 1 TiB"),
    "past-npy-axes": (lambda: feed(files.empty_npy([1] * 17)), 1, "limit of 16"),
    "past-npy-header": (lambda: feed(files.empty_npy([1], 65_536)), 1, "limit of 65535"),
    "past-idx-bytes": (lambda: feed("x=" + files.empty_idx([MIB + 1, MIB])), 1, "limit of 1 TiB"),
    "past-idx-axes": (lambda: feed("x=" + files.empty_idx([1] * 17)), 1, "limit of 16"),
    "past-safetensors-bytes": (lambda: feed(files.empty_safetensors([TIB + 1])), 1, "of 1 TiB"),
    "past-safetensors-axes": (lambda: feed(files.empty_safetensors([1] * 17)), 1, "limit of 16"),
    "past-safetensors-header": (
        lambda: feed(files.empty_safetensors([1], 100_000_001)), 1, "limit of 100000000"),

    "past-onnx-bytes": (lambda: plan(write("model.onnx", b"\x08\x0a", 2 * GIB + 1)), 1, "2 GiB"),
    "past-onnx-nodes": (lambda: run(models.chain(262_145)), 1, "262144 nodes"),
    "past-onnx-inlined-nodes": (lambda: run(models.functions(2, 513)), 1, "262144 nodes"),
    "past-onnx-functions": (lambda: run(models.functions(33)), 1, "more than 32"),
    "past-onnx-subgraphs": (lambda: run(models.branches(33)), 1, "more than 32"),
    "past-onnx-lowered-ops": (lambda: run(models.chain(250_000, "Mish")), 1, "1048576 ops"),
    "past-onnx-unrolled-ops": (lambda: run(models.loop(MIB, grows=True)), 1, "1048576 ops"),
    "past-onnx-rounds": (lambda: run(models.loop(2**31 + 1)), 1, "may have 2147483648"),
    "past-onnx-open-rounds": (lambda: run(models.loop(MIB + 1, True)), 1, "1048576 rounds"),
    "past-onnx-unrolled-rounds": (lambda: run(models.loop(4097, True, True)), 1, "4096 rounds"),
    "past-onnx-stages": (lambda: run(models.stages(257)), 1, "more than 256"),
    "past-onnx-classes": (lambda: run(models.classes(65_537)), 1, "65536"),
    "past-onnx-resize-table": (
        lambda: run(models.model([node("Resize", "x - - to", "y")], to=[2**24 + 1])),
        1, "more than 16777216"),
    "past-onnx-dft-table": (
        lambda: run(single("DFT", (1, 2897, 1)), (1, 2897, 1)), 1, "more than 16777216"),
    "past-onnx-stride": (
        lambda: plan(single("MaxPool", (1, 1, 4), kernel_shape=[1], strides=[524_289])),
        1, "to 524288"),
    "past-onnx-pad": (
        lambda: plan(single("MaxPool", (1, 1, 4), kernel_shape=[1], pads=[524_289, 0])),
        1, "to 524288"),
    "past-onnx-window": (
        lambda: plan(single("MaxPool", (1, 1, MIB), kernel_shape=[524_289])), 1, "to 524288"),
    "past-onnx-axes": (lambda: plan(single("Tanh", [1] * 17)), 1, "16 axes"),
    "past-onnx-elements": (lambda: plan(single("Tanh", [2**22 + 1, 2**22])), 1, str(2**44)),

    "past-json-bytes": (lambda: plan(write("graph.json", "{", GIB + 1)), 1, f"{GIB} bytes"),
    "past-json-axes": (lambda: plan(files.graph([1] * 17)), 1, "16 axes"),
    "past-json-elements": (lambda: plan(files.graph([2**22 + 1, 2**22])), 1, str(2**44)),

    "past-gguf-header": (lambda: generate(long_header(128 * MIB + 1)), 1, "limit of 134217728"),
    "past-gguf-keys": (
        lambda: generate(container("model.gguf", dict.fromkeys(numbered("k", 65_537), 1), {})),
        1, "keys are over the limit of 65536"),
    "past-gguf-tensors": (
        lambda: generate(container("model.gguf", {}, dict.fromkeys(numbered("t", 65_537), [8]))),
        1, "tensors are over the limit of 65536"),
    "past-gguf-tokens": (
        lambda: generate(gguf(numbered("t", 2**21 + 1 - 259))), 1, "limit of 2097152"),
    "past-gguf-merges": (
        lambda: generate(gguf(merges=numbered("a ", 2**22 + 1))), 1, "limit of 4194304"),
    "past-gguf-special": (
        lambda: generate(gguf(special=numbered("<", 65_537 - 3, ">"))), 1, "limit of 65536"),
    "past-gguf-parts": (lambda: generate(language.split_gguf(1025)), 1, "1024"),

    "past-placement-bytes": (
        lambda: plan(flags=f"--placement {comment('p.toml', 16 * MIB + 1)}"), 1, "16777216 bytes"),
    "past-cluster-hosts": (
        lambda: plan(flags=f"--cluster {files.cluster(1025)}"), 1, "at most 1024 devices"),
    "past-cluster-count": (lambda: plan(flags=f"--cluster {files.cluster(1, 1025)}"), 1, "to 1024"),
    "past-hostfile-bytes": (
        lambda: Job(f"launch --hostfile {comment('hosts', MIB + 1)} -- true"), 1, "1048576 bytes"),
    "past-hostfile-slots": (
        lambda: Job(f"launch --hostfile {write('hosts', 'localhost:1025')} -- true"), 1, "1024"),
    "past-hostfile-lines": (
        lambda: Job("launch --hostfile " + write("hosts", "localhost\n" * 1025) + " -- true"),
        1, "1024"),
    "past-devices-data": (
        lambda: plan(flags=f"--devices {cpus(1025)} --split data"), 1, "at most 1024 devices"),
    "past-devices-auto": (lambda: plan(flags=f"--devices {cpus(1025)}"), 1, "most 1024 devices"),
    "past-ranks": (lambda: Job("launch -n 1025 -- true"), 2, "1..=1024"),
    "past-servers": (lambda: plan(HETR_SERVER_NUM="1025"), 1, "to 1024"),
    "past-budget": (lambda: Job(f"{large_weight()} --memory 4MiB"), 1, "over the budget"),
    "past-memory": (
        lambda: run(models.model([node("Expand", "x to", "y")], to=[TIB, 4])),
        1, "gives it at most"),

    "past-node-key": (lambda: on_node("devices", key="k" * 15), 1, "16 characters"),
    "past-node-devices": (
        lambda: on_node(
            f"{models.run(single('Tanh'))} --nodes {{}} --devices {cpus(65)} --split data"),
        1, "64 devices"),
    "past-node-memory": (
        lambda: on_node(f"{large_weight()} --nodes {{}}", "--memory 4MiB"),
        1, "over the budget of 3.5 MiB"),
    "past-node-callers": (lambda: on_node(clients.silent_callers(129)), 0, "dropped [0]"),
    "past-node-silence": (
        lambda: on_node(lambda port: (0, clients.closing_time(port, b"", 10))), 0, "on time"),

    "past-serve-key": (
        lambda: Job(f"serve {gguf()}", crowd(1, clients.HEALTH), {"HETR_API_KEY": "k" * 15}),
        1, "16 characters"),
    "past-serve-body": (lambda: serve(crowd(1, head(4 * MIB + 1))), 413, "limit of 4194304"),
    "past-serve-chunks": (lambda: serve(crowd(1, chunked(4 * MIB + 1))), 413, "limit of 4194304"),
    "past-serve-timeouts": (lambda: serve(clients.stall), 0, "on time, 408 on time, on time"),
    "past-serve-connections": (lambda: serve(clients.one_connection_more(512)), 200, "it waited"),
    "past-serve-arriving": (lambda: serve(crowd(257, head(9))), 429, "retry-after"),
    "past-serve-queue": (
        lambda: serve(crowd(4, slow_request()), "--batch 1 --queue 2"), 429, "retry-after"),
    "past-serve-context": (lambda: complete([1] * 65), 400, "context_length_exceeded"),
    # This has fewer tokens than the context, so only its bytes are too many.
    "past-serve-prompt-bytes": (
        lambda: complete("x" * (32 * 64 + 1), gguf(special=["x" * 64])),
        400, "context_length_exceeded"),
    "past-serve-schema-bytes": (
        lambda: chat(response_format=response_format(
            padded(lambda text: {"title": text}, 256 * KIB + 1))),
        400, "262145 bytes are over the limit of 262144"),
    "past-serve-tool-bytes": (
        lambda: chat(tools=[
            padded(lambda text: tool("a", {"title": text}), 128 * KIB),
            padded(lambda text: tool("b", {"title": text}), 128 * KIB + 1)]),
        400, "262145 bytes are over the limit of 262144"),
    "past-serve-references": (
        lambda: chat(response_format=response_format(references(1025))), 400, "limit of 4096"),
    "past-serve-tool-references": (
        lambda: chat(tools=[tool("a", references(1025))]), 400, "limit of 4096"),
    "past-serve-messages": (lambda: chat(messages=[user()] * 8193), 400, "limit of 8192"),
    "past-serve-tools": (
        lambda: chat(tools=[tool(name) for name in numbered("t", 129)]), 400, "limit of 128"),
    "past-serve-replies": (lambda: chat(n=129), 400, "replies are over the limit of 128"),
    "past-serve-stops": (lambda: chat(stop=numbered("s", 17)), 400, "limit of 16"),
    "past-serve-stop-bytes": (lambda: chat(stop="s" * 1025), 400, "limit of 1024"),
    "past-serve-top-logprobs": (lambda: chat(logprobs=True, top_logprobs=21), 400, "limit of 20"),
    "past-serve-logprobs": (
        lambda: chat(logprobs=True, top_logprobs=4, n=13, max_tokens=4033),
        400, "262145 log-probabilities are over the limit of 262144"),
}
# fmt: on
