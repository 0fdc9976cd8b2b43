"""Runs the `sh` and `python` blocks of the README and the manual, and fails if one of them does.

    target/python/environment/bin/python scripts/check_manual.py [PAGE ...]

It needs the environment that scripts/test-python makes. The blocks of a page run in order, in a
scratch folder with tiny stand-ins for the models and data that the manual names. Each page gets
three hosts from scripts/with-hosts, so no block can reach the real network.

A comment on the line before a block changes how it runs:

    <!-- ci: skip REASON -->    not at all
    <!-- ci: file NAME -->      it is saved under this name, for a later block to use
    <!-- ci: server [HOST] -->  in the background; later blocks get the variables that it prints
    <!-- ci: slurm -->          inside scripts/with-slurm, which needs root
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/it/fixtures"
WITH_HOSTS = str(ROOT / "scripts/with-hosts")
# Its blocks are signatures.
GENERATED = ROOT / "docs/reference/python-api.md"

OTHER_HOSTS = ["desktop", "workstation"]
HUGGING_FACE = {"distilbert/distilgpt2": "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct": "llama"}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail"], "python": [sys.executable]}
TIMEOUT_SECONDS = 180

BLOCK = re.compile(r"^(?:<!-- ci: (\w+) ?([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass
class Block:
    location: str
    mark: str | None
    argument: str
    language: str
    code: str


def blocks_of(page: Path) -> list[Block]:
    """The blocks to run, save or report as skipped."""
    text, blocks = page.read_text(), []
    for match in BLOCK.finditer(text):
        mark, argument, language, code = match.groups()
        line = text.count("\n", 0, match.start(3)) + 1
        location = f"{os.path.relpath(page, ROOT)}:{line}"
        if mark not in (None, "skip", "file", "server", "slurm"):
            sys.exit(f"{location}: unknown mark {mark!r}")
        if mark in ("skip", "file") and not argument:
            sys.exit(f"{location}: the mark {mark!r} needs an argument")
        if language in INTERPRETERS or mark == "file":
            blocks.append(Block(location, mark, argument, language, code))
        elif language not in ("rust", "toml", "text"):
            sys.exit(f"{location}: nothing checks a block in the language {language!r}")
    return blocks


def write_gguf(path: Path) -> None:
    """A Llama with random weights in Q8_0, whose tokens are bytes."""
    import gguf
    import numpy as np

    width, layers = 64, 2
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(layers)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)

    tokenizer = json.loads((FIXTURES / "language/llama/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get)[:256], "<end>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["no merge"])
    writer.add_eos_token_id(256)
    writer.add_chat_template(CHAT_TEMPLATE)

    rows, norms = {"token_embd": 257}, ["output_norm"]
    for layer in range(layers):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split():
            rows[f"blk.{layer}.{name}"] = width
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, count in rows.items():
        weight = random.normal(0, 0.1, (count, width)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_stand_ins(home: Path) -> None:
    import numpy as np

    for name in "model.onnx", "batch.npz":
        shutil.copy(FIXTURES / "manual" / name, home)
    x = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    np.savez(home / "train.npz", x=x, y=x[:, :3].argmax(axis=1))
    write_gguf(home / "model.gguf")

    commit = "0" * 40
    for name, fixture in HUGGING_FACE.items():
        repository = home / ".cache/huggingface/hub" / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / commit
        shutil.copytree(FIXTURES / "language" / fixture, snapshot)
        shutil.copy(FIXTURES / "language/llama/tokenizer.json", snapshot)
        (snapshot / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    # Otherwise curl succeeds on an HTTP error.
    (home / ".curlrc").write_text("fail-with-body\n")


def name_the_hosts() -> None:
    """Gives the other hosts of scripts/with-hosts the names that the manual uses."""
    for number, name in enumerate(OTHER_HOSTS, 1):
        shutil.copy(f"/run/host{number}.pid", f"/run/{name}.pid")
        subprocess.run([os.environ["HETR_RSH"], name, "hostname", name], check=True)
        with open("/run/hosts", "a") as hosts:
            print(f"10.77.0.{number + 1} {name}", file=hosts)


def start_server(command: list[str], host: str, log: Path) -> bool:
    """Whether it came to listen. It ends with the page's namespaces."""
    if host:
        variables = [f"{name}={value}" for name, value in os.environ.items()]
        remote = shlex.join(["env", "--chdir", os.getcwd(), *variables, *command])
        command = [os.environ["HETR_RSH"], host, remote]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not re.search(r"^(listening|serving .*) at ", log.read_text(), re.M):
        if server.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    # A node asks its user to paste such a line.
    os.environ.update(re.findall(r"^export (\w+)=(\S+)$", log.read_text(), re.M))
    return True


def run_block(block: Block, log: Path) -> bool:
    source = log.with_suffix(".source")
    source.write_text(block.code)
    command = [*INTERPRETERS[block.language], str(source)]
    if block.mark == "server":
        return start_server(command, block.argument, log)
    if block.mark == "slurm":
        command.insert(0, str(ROOT / "scripts/with-slurm"))
    command = ["timeout", "--verbose", "--kill-after=5", str(TIMEOUT_SECONDS), *command]
    with log.open("w") as output:
        # The input is a line for `hetr chat`.
        done = subprocess.run(command, input=b"Hello\n", stdout=output, stderr=output)
    return done.returncode == 0


def run_blocks(page: Path, is_slurm_usable: bool) -> bool:
    """Runs on the first host, in the page's scratch folder."""
    name_the_hosts()
    for number, block in enumerate(blocks_of(page)):
        start, log = time.monotonic(), Path(f".block-{number}.log").resolve()
        if block.mark == "skip":
            print(f"skipped {block.location}: {block.argument}")
        elif block.mark == "slurm" and not is_slurm_usable:
            print(f"skipped {block.location}: Slurm needs root")
        elif block.mark == "file":
            Path(block.argument).write_text(block.code)
            print(f"saved   {block.location} as {block.argument}")
        elif run_block(block, log):
            print(f"ok      {block.location} in {time.monotonic() - start:.1f} s")
        else:
            print(f"FAILED  {block.location}\n{block.code}\n{log.read_text(errors='replace')}")
            return False
    return True


def check_page(page: Path, stand_ins: Path) -> bool:
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(stand_ins, home, dirs_exist_ok=True)
        environment = {
            "HOME": home,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [WITH_HOSTS, str(1 + len(OTHER_HOSTS)), sys.executable, __file__, "--inside"]
        # Decided here, since everyone is root inside the namespaces.
        command += ["--slurm"] if os.geteuid() == 0 or os.environ.get("CI") else []
        done = subprocess.run(
            [*command, page], cwd=home, env=environment, capture_output=True, text=True
        )
    print(done.stdout + done.stderr, end="", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="*", type=Path, help="default: the README and all of docs/")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--slurm", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        sys.exit(not run_blocks(args.pages[0], args.slurm))

    if subprocess.run([WITH_HOSTS, "1", "true"]).returncode != 0:
        print("skipped the manual: namespaces cannot be made")
        sys.exit(bool(os.environ.get("CI")))

    start = time.monotonic()
    pages = [page.resolve() for page in args.pages]
    pages = pages or [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    pages = [page for page in pages if page != GENERATED and blocks_of(page)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_stand_ins(Path(folder))
        passed = list(pool.map(lambda page: check_page(page, Path(folder)), pages))
    print(f"{sum(passed)} of {len(pages)} pages passed in {time.monotonic() - start:.0f} s")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
