"""Each kind of input: a job of any size, and a usual size. Size 1 is the empty run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from . import files, language, models
from .clients import CHAT, COMPLETE, post, record, response_format, serve, tool, user
from .files import arrays, cpus, write
from .jobs import Job
from .language import gguf, numbered
from .models import single

# Requests that a limit keeps small are sent so often, each unlike the others.
REQUESTS = 10


def many_arrays(form: str, count: int) -> Job:
    named = dict.fromkeys(["x", *numbered("a", count)], np.ones(4, "f4"))
    return Job(f"run {single('Tanh')} --inputs {arrays(form, named)} --threads 1")


def large_array(form: str, length: int) -> Job:
    inputs = arrays(form, {"x": np.resize(np.arange(251, dtype="f4"), length)})
    return Job(f"run {single('Tanh', ['n'])} --inputs {inputs} --output out.{form} --threads 1")


def run(model: str, shape: tuple[int, ...] = (4,), flags: str = "") -> Job:
    return Job(f"{models.run(model, shape)} {flags}")


def side_by_side(count: int) -> Job:
    inputs = arrays("safetensors", dict.fromkeys(numbered("x", count), np.ones(4, "f4")))
    return Job(f"run {models.side_by_side(count)} --inputs {inputs} --output out.npz --threads 1")


def weights(count: int) -> Job:
    named = dict.fromkeys(numbered("w", count), np.ones((4, 4), "f4"))
    return run(models.layers(count), (4, 4), f"--weights {arrays('safetensors', named)}")


def rules(end: str, count: int) -> Job:
    """One for each layer of the model."""
    return run(
        models.chain(count), flags=f"--placement {files.placement(numbered('n', count, end))}"
    )


def plan(flags: str) -> Job:
    return Job(f"plan {models.layers(4, ('batch', 64))} --axis batch=4096 {flags}")


def hostfile(lines: int) -> Job:
    hosts = write("hosts", "localhost\n" + "# a host\n" * lines)
    return Job(f"launch --hostfile {hosts} -n 1 -- true")


def train(rows: int, flags: str, layers: int = 1) -> Job:
    values = np.random.default_rng(0).random((max(rows, 32), 16), "f4")
    data = arrays("npz", {"x": values, "label": values})
    command = f"train {models.layers(layers, ('batch', 16))} --data {data} --label label --loss mse"
    return Job(f"{command} --lr 1e-3 --batch 32 --output out.npz --threads 1 {flags}")


def generate(model: str) -> Job:
    return Job(language.generate(model))


def merges(count: int) -> Job:
    return generate(gguf(numbered("a", count), merges=numbered("a ", count)))


def read(model: str | None, path: str, **body: object) -> Job:
    """The prompt has too many tokens but not too many bytes, so it is tokenized and not run."""
    job = serve(post(path, [body]), f"--context {language.CONTEXT} --batch 1", model)
    return replace(job, may_end_with="context_length_exceeded")


def tokenize(kind: str, unit: str, size: int) -> Job:
    model = (
        None
        if kind == "json"
        else gguf(
            ["a", "b", "ab"] if kind == "pieces" else ["ab"],
            merges=["a b"] if kind == "bytes" else [],
        )
    )
    return read(model, COMPLETE, prompt=(unit * size)[:size])


def special_tokens(count: int) -> Job:
    """A prompt that has each of them."""
    special = numbered("<", count, ">")
    return read(gguf(special=special), COMPLETE, prompt=("." * 150).join(special))


def ask(fields: Callable[[str], dict[str, object]]) -> Job:
    starts = numbered("r", REQUESTS, "_")
    return serve(post(CHAT, [{"messages": [user()], **fields(start)} for start in starts]))


def tools(count: int) -> Job:
    def fields(start: str) -> dict[str, object]:
        offered = [tool(name, record(30, name)) for name in numbered(start, count)]
        return {"tools": offered, "tool_choice": "required"}

    return ask(fields)


def schema(make: Callable[[int, str], object], count: int) -> Job:
    return ask(lambda start: {"response_format": response_format(make(count, start))})


GROWTH: dict[str, tuple[Callable[[int], Job], int]] = {
    "grow-npz-arrays": (partial(many_arrays, "npz"), 30_000),
    "grow-npz-elements": (partial(large_array, "npz"), 5_000_000),
    "grow-npz-zipped-elements": (partial(large_array, "zipped.npz"), 5_000_000),
    "grow-safetensors-arrays": (partial(many_arrays, "safetensors"), 30_000),
    "grow-safetensors-elements": (partial(large_array, "safetensors"), 5_000_000),
    "grow-safetensors-weights": (weights, 1000),
    "grow-onnx-nodes": (lambda n: run(models.chain(n)), 10_000),
    "grow-onnx-layers": (lambda n: run(models.layers(n), (4, 4)), 1000),
    "grow-onnx-initializers": (lambda n: run(models.initializers(n)), 2000),
    "grow-onnx-inputs-outputs": (side_by_side, 1000),
    "grow-onnx-rounds": (lambda n: run(models.loop(n)), 1_000_000),
    "grow-onnx-open-rounds": (lambda n: run(models.loop(n, is_open=True)), 100_000),
    "grow-onnx-list": (lambda n: run(models.appending(n)), 1_000_000),
    "grow-onnx-stages": (lambda n: run(models.stages(n)), 25),
    "grow-onnx-trees": (lambda n: run(models.forest(n), (256, 4)), 1000),
    "grow-json-ops": (lambda n: run(files.graph([4], n)), 10_000),
    "grow-gguf-tokens": (lambda n: generate(gguf(numbered("t", n))), 128_000),
    "grow-gguf-merges": (merges, 128_000),
    "grow-gguf-special": (lambda n: generate(gguf(special=numbered("<", n, ">"))), 6000),
    "grow-gguf-keys": (lambda n: generate(gguf(more_keys=n)), 6000),
    "grow-gguf-tensors": (lambda n: generate(gguf(layers=n)), 50),
    "grow-gguf-parts": (lambda n: generate(language.split_gguf(n)), 100),
    **{
        f"grow-prompt-{kind}-{name}": (partial(tokenize, kind, unit), 300_000)
        for kind in ["json", "pieces", "bytes"]
        for name, unit in [("words", "ab ba "), ("word", "ab"), ("spaces", " ")]
    },
    "grow-prompt-special": (special_tokens, 1000),
    "grow-placement-names": (partial(rules, ""), 1000),
    "grow-placement-wildcards": (partial(rules, ".*"), 1000),
    "grow-cluster-hosts": (lambda n: plan(f"--cluster {files.cluster(n)} --split data"), 100),
    "grow-cluster-auto": (lambda n: plan(f"--cluster {files.cluster(n)}"), 100),
    "grow-hostfile-lines": (hostfile, 10_000),
    "grow-devices-data": (lambda n: plan(f"--devices {cpus(n)} --split data"), 100),
    "grow-devices-tensor": (lambda n: plan(f"--devices {cpus(n)} --split tensor"), 100),
    "grow-devices-auto": (lambda n: plan(f"--devices {cpus(n)}"), 100),
    "grow-train-rows": (lambda n: train(n, "--epochs 1"), 100_000),
    "grow-train-steps": (lambda n: train(1024, f"--steps {n}"), 3000),
    "grow-train-layers": (lambda n: train(32, "--steps 1", n), 200),
    "grow-serve-messages": (lambda n: read(None, CHAT, messages=[user("a b " * 50)] * n), 800),
    "grow-serve-tools": (tools, 12),
    "grow-serve-properties": (partial(schema, record), 500),
    "grow-serve-enum": (partial(schema, lambda n, start: {"enum": numbered(start, n)}), 2000),
}
