"""Checks `hetr generate` on real models against Transformers, and times it.

llama.cpp joins in if `llama-bench` is on PATH; `peers/build_llama_cpp` builds it.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from compare import HETR, PEERS, ROOT, build

GPT2 = "openai-community/gpt2"
# What a token reads: all parameters, but for GPT-2's table of positions.
WEIGHT_BYTES = {GPT2: 4 * 123_653_376, "HuggingFaceTB/SmolLM2-135M-Instruct": 2 * 134_515_008}
MODELS = list(WEIGHT_BYTES)
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, TOKENS = "The history of parallel computing begins", "64"
# One token a word in both models.
LONG_PROMPT_TOKENS = 512
LONG_PROMPT = " the" * LONG_PROMPT_TOKENS
BUDGET_MIB = 300


def output(command: list[str]) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def hetr(model: str, *flags: str, prompt: str = PROMPT, count: str = TOKENS) -> list[str]:
    plain = ["--raw", "--ignore-generation-config", "--json"]
    return [HETR, "generate", model, "--prompt", prompt, "--max-tokens", count, *plain, *flags]


def transformers(model: str, prompt: str = PROMPT, count: str = TOKENS) -> dict[str, Any]:
    peer = [sys.executable, str(PEERS / "generate_torch.py")]
    return dict(json.loads(output([*peer, model, prompt, count])))


def tokens() -> None:
    placements: list[list[str]] = [[]]
    for launcher in ["threads", "mpi"]:
        placements += [
            ["--launcher", launcher, "--split", way, "--devices", devices]
            for way in ["tensor", "pipeline", "auto"]
            for devices in ["cpu:0,cpu:1", "cpu:0,cpu:1,cpu:2"]
        ]
    for model in [*MODELS, MIXTURE]:
        expected = transformers(model)["tokens"]
        for flags in placements:
            made = json.loads(output(hetr(model, *flags)))
            peaks = " ".join(f"{it['peak_bytes'] >> 20}" for it in made["devices"])
            print(f"{model} {' '.join(flags)}: {made['token_ms']:.1f} ms a token, {peaks} MiB")
            if made["continuations"][0]["tokens"] != expected:
                sys.exit(f"its tokens differ from those of Transformers, {expected}: {made}")
        print(f"{model}: all give the {len(expected)} tokens of Transformers", flush=True)


def memory() -> None:
    """Each server runs through a script that notes its peak, and so does the driver."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(HETR)) as folder:
        noting, peaks = f"{folder}/hetr", f"{folder}/peaks"
        with open(noting, "w") as script:
            script.write(f"""#!{sys.executable}
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, {HETR!r}, ["hetr", *sys.argv[1:]]), 0)
print(sys.argv[1], os.uname().nodename, usage.ru_maxrss >> 10, file=open({peaks!r}, "a"))
sys.exit(os.waitstatus_to_exitcode(status))
""")
        os.chmod(noting, 0o700)
        hosts = ["env", f"HETR_SERVER={noting}", "scripts/with-hosts", "3", noting]
        flags = ["--hostfile", "/run/hostfile", "--memory", f"{BUDGET_MIB}MiB"]
        for way in ["auto", "tensor", "pipeline"]:
            open(peaks, "w").close()
            made = json.loads(output([*hosts, *hetr(GPT2, *flags, "--split", way)[1:]]))
            with open(peaks) as file:
                lines = file.read().splitlines()
            print(f"{way} on three hosts, {made['token_ms']:.1f} ms a token; peak MiB: {lines}")
            servers = sum(line.startswith("server") for line in lines)
            if (
                servers < len(made["devices"])
                or max(int(it.split()[-1]) for it in lines) > BUDGET_MIB
            ):
                sys.exit(f"a process is over {BUDGET_MIB} MiB, or was not measured")


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decoding: float


def hetr_rates(model: str, *flags: str) -> Rates:
    read = json.loads(output(hetr(model, *flags, prompt=LONG_PROMPT, count="1")))
    made = json.loads(output(hetr(model, *flags)))
    return Rates(1e3 * LONG_PROMPT_TOKENS / read["prompt_ms"], 1e3 / made["token_ms"])


def transformers_rates(model: str) -> Rates:
    read = transformers(model, LONG_PROMPT, "2")
    made = transformers(model)
    return Rates(1e3 * LONG_PROMPT_TOKENS / read["prompt_ms"], 1e3 / made["token_ms"])


def llama_cpp_rates(file: str, *others: str) -> Rates:
    """The better of its two kinds of attention."""
    threads = str(len(os.sched_getaffinity(0)))
    flags = ["-p", str(LONG_PROMPT_TOKENS), "-n", TOKENS, "-t", threads, "-fa", "0,1", "-r", "1"]
    tests = json.loads(output(["llama-bench", "-m", file, *others, *flags, "-o", "json"]))
    keys = ["n_prompt", "n_gen"]
    return Rates(*(max(test["avg_ts"] for test in tests if test[key]) for key in keys))


def speed() -> None:
    for model in MODELS:
        engines: dict[str, Callable[[], Rates]] = {
            "hetr": partial(hetr_rates, model),
            "hetr, int8": partial(hetr_rates, model, "--quantize", "int8"),
            "Transformers, f32": partial(transformers_rates, model),
        }
        print(f"\n{model}, in tokens a second")
        with tempfile.TemporaryDirectory() as folder:
            if shutil.which("llama-bench"):
                stored, rounded = f"{folder}/model.gguf", f"{folder}/q8.gguf"
                output([sys.executable, str(PEERS / "to_gguf.py"), model, stored])
                output(["llama-quantize", stored, rounded, "Q8_0"])
                engines["llama.cpp"] = partial(llama_cpp_rates, stored)
                engines["llama.cpp, Q8_0"] = partial(llama_cpp_rates, rounded)
            else:
                print("skipped llama.cpp: no llama-bench")
            laps, bandwidths = [], []
            for _ in range(3):
                measured = output([HETR, "devices", "--measure"])
                bandwidths.append(float(re.findall(r"([\d.]+) GB/s", measured)[-1]))
                laps.append({name: engine() for name, engine in engines.items()})
        best = {name: Rates(*map(max, *(lap[name] for lap in laps))) for name in engines}
        for name, rates in best.items():
            print(f"{name:<18} prompt {rates.prompt:>6.0f}, decoding {rates.decoding:>6.1f}")
        rate, peak = WEIGHT_BYTES[model] * best["hetr"].decoding / 1e9, max(bandwidths)
        print(f"hetr reads the weights at {rate:.1f} GB/s, {rate / peak:.0%} of {peak}", flush=True)


def perplexity() -> None:
    for model in MODELS:
        it = json.loads(output([build()["perplexity"], model]))
        rise = it["int8"] / it["stored"] - 1
        print(f"{model}: perplexity {it['stored']:.3f}, with int8 {it['int8']:.3f} ({rise:+.2%})")


def main() -> None:
    parts = {part.__name__: part for part in [tokens, memory, speed, perplexity]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    build()
    for part in chosen:
        parts[part]()


if __name__ == "__main__":
    main()
