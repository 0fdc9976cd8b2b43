"""Races `hetr generate` against llama.cpp on the same GGUF files, which llama.cpp's tools make.

`peers/build_llama_cpp PYTHON FOLDER` builds it for this processor. The nodes need two cores, and
what scripts/with-hosts needs.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from compare import HETR, ROOT, TARGET, build
from generate import LONG_PROMPT, PROMPT, Rates, hetr, hetr_rates, llama_cpp_rates, output

MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TYPES = ["Q8_0", "Q4_0", "Q4_K_M"]
THREADS = str(len(os.sched_getaffinity(0)))
TEXTS = [
    "Grüße aus Köln! Ça va? Привет, мир. 你好，世界。こんにちは 안녕하세요 مرحبا שלום नमस्ते ไทย",
    "👩‍👩‍👧 🇩🇪 ✌🏽 e\u0301 \u200b\u00a0\u3000 x² ½ ٣ 1234567 3.14e-10",
    "I'M sure he's <|im_end|> or<|end_of_text|>, not <|im_end",
    "a  b   c\t\td \n \n\n  e\r\n" + " " * 100 + "f" + "\n" * 20 + "  ",
]
# Passages of Python's manual. llama.cpp scores the second half of a context.
PASSAGES, CONTEXT = ["compound", "specialnames", "types", "formatstrings"], 1024


def made(folder: Path, source: Path, model: str, kind: str) -> str:
    whole, file = folder / f"{model}-F16.gguf", folder / f"{model}-{kind}.gguf"
    if not whole.exists():
        from huggingface_hub import snapshot_download

        files = snapshot_download(MODELS[model], allow_patterns=["*.json", "*.safetensors"])
        converter = [sys.executable, str(source / "convert_hf_to_gguf.py"), files]
        output([*converter, "--outtype", "f16", "--outfile", str(whole)])
    if not file.exists():
        output(["llama-quantize", str(whole), str(file), kind])
    return str(file)


def hetr_logits(file: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Of the prompt alone."""
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        output(hetr(file, "--logits", f"{folder}/a.npz", prompt=text, count="1"))
        arrays = np.load(f"{folder}/a.npz")
        return arrays["tokens"][:-1], arrays["logits"][:-1]


def tokens(file: str, _: int) -> str:
    for text in TEXTS:
        ids = output(["llama-tokenize", "-m", file, "-p", text, "--ids", "--no-escape"])
        if hetr_logits(file, text)[0].tolist() != json.loads(ids):
            sys.exit(f"the tokens of {text!r} are not {ids}")
    return "the same tokens"


def perplexity(file: str, _: int) -> str:
    ours, theirs = [], []
    for text in (" ".join(topics[name].split()) for name in PASSAGES):
        ids, logits = hetr_logits(file, text[: 6 * CONTEXT])
        scored = logits[CONTEXT // 2 : CONTEXT - 1].astype(np.float64)
        chosen = scored[np.arange(len(scored)), ids[CONTEXT // 2 + 1 : CONTEXT]]
        ours.append(np.exp(np.mean(np.log(np.exp(scored).sum(axis=1)) - chosen)))
        command = ["llama-perplexity", "-m", file, "-p", text[: 14 * CONTEXT], "--no-escape"]
        said = output([*command, "-c", str(CONTEXT), "-b", str(CONTEXT), "--chunks", "1"])
        theirs.append(float(re.findall(r"\[1\]([\d.]+)", said)[0]))
    own, other = statistics.geometric_mean(ours), statistics.geometric_mean(theirs)
    return f"perplexity {own:.3f} / {other:.3f}, {own / other - 1:+.2%}"


def cost(command: list[str]) -> tuple[float, float]:
    """The milliseconds to the first byte that it prints, and its peak resident MB."""
    since, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    assert process.stdout
    process.stdout.read(1)
    elapsed = time.perf_counter() - since
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command[:3])} failed")
    return 1e3 * elapsed, usage.ru_maxrss * 1024 / 1e6


def race(names: list[str], sides: list[Callable[[], tuple[float, ...]]], rounds: int) -> str:
    """The medians of hetr and of llama.cpp, which take turns."""
    own, other = np.median([[side() for side in sides] for _ in range(rounds)], axis=0)
    cells = zip(names, own, other, strict=True)
    return "; ".join(f"{name} {a:.1f} / {b:.1f} = {a / b:.2f}" for name, a, b in cells)


def our_rates(file: str, *flags: str) -> Rates:
    """The better of two runs, as llama.cpp gets one for each of its kinds of attention."""
    return Rates(*map(max, hetr_rates(file, *flags), hetr_rates(file, *flags)))


def speed(file: str, rounds: int) -> str:
    return race(
        [*Rates._fields], [partial(our_rates, file), partial(llama_cpp_rates, file)], rounds
    )


def start(file: str, rounds: int) -> str:
    """The time to the first token of a short prompt, and the memory with a long one."""

    def ours() -> tuple[float, float]:
        command = [HETR, "generate", file, "--raw", "--max-tokens", "1", "--prompt"]
        short, long = (cost([*command, text]) for text in (PROMPT, LONG_PROMPT))
        return short[0], long[1]

    def theirs() -> tuple[float, float]:
        """The best of its ways to load, for each figure."""
        command = ["llama-completion", "-m", file, "-t", THREADS, "-n", "1", "-c", "576"]
        command += ["-no-cnv", "--no-warmup", "--no-display-prompt", "--fit", "off"]
        ways: list[list[str]] = [[], ["--no-repack"]]
        short, long = (
            [cost([*command, *way, "-p", text]) for way in ways] for text in (PROMPT, LONG_PROMPT)
        )
        return min(lap[0] for lap in short), min(lap[1] for lap in long)

    return race(["first token, ms", "peak MB"], [ours, theirs], rounds)


@contextlib.contextmanager
def serving(hosts: list[str], command: list[str]) -> Iterator[None]:
    """Each server has one core, and a third shares that of the first."""
    started = []
    with tempfile.TemporaryDirectory(dir=TARGET) as cache:
        for number, host in enumerate(hosts):
            holder = Path(f"/run/{host}.pid").read_text().strip()
            inside = ["nsenter", "-t", holder, "-n", "-u", "-m", "taskset", "-c", str(number % 2)]
            settings, quiet = os.environ | {"HETR_CACHE": f"{cache}/{host}"}, subprocess.DEVNULL
            started.append(
                subprocess.Popen([*inside, *command], env=settings, stdout=quiet, stderr=quiet)
            )
        try:
            time.sleep(1)
            yield
        finally:
            for server in started:
                server.terminate()
                server.wait()


def nodes(file: str, rounds: int) -> str:
    os.environ["HETR_CLUSTER_KEY"], lines = secrets.token_hex(16), []
    rpc = ["ggml-rpc-server", "-t", "1", "-H", "0.0.0.0", "-p", "7001"]
    for hosts in (["host1", "host2"], ["host1", "host2", "host3"]):
        ours, theirs = (",".join(f"{host}:{port}" for host in hosts) for port in (7000, 7001))
        sides: list[Callable[[], tuple[float, ...]]] = [
            partial(our_rates, file, "--nodes", ours, "--split", "pipeline"),
            partial(llama_cpp_rates, file, "--rpc", theirs, "-ngl", "99"),
        ]
        with serving(hosts, [HETR, "node", "--listen", "0.0.0.0:7000"]), serving(hosts, rpc):
            lines.append(f"{len(hosts)} nodes: {race([*Rates._fields], sides, rounds)}")
    return " | ".join(lines)


def main() -> None:
    parts = {part.__name__: part for part in [tokens, perplexity, speed, start, nodes]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, default=TARGET / "peer", help="that FOLDER")
    parser.add_argument("--files", type=Path, default=TARGET / "gguf", help="where they are kept")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", choices=parts, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["PATH"] = f"{args.llama_cpp.resolve()}/build/bin:{os.environ['PATH']}"
    args.files.mkdir(parents=True, exist_ok=True)
    source = args.llama_cpp / "source"
    files = [made(args.files, source, model, kind) for model in args.models for kind in args.types]
    if args.inside:
        for file in files:
            print(f"{Path(file).stem}: {parts[args.inside](file, args.rounds)}", flush=True)
        return
    build()
    hosts = [str(ROOT / "scripts" / "with-hosts"), "--rate", "1gbit", "4"]
    # Each in a process of its own, since a child's peak memory starts at its parent's.
    for part in args.parts:
        command = [sys.executable, *sys.argv, "--inside", part]
        subprocess.check_call([*hosts, *command] if part == "nodes" else command)


if __name__ == "__main__":
    main()
