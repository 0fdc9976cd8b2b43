"""Times hetr and its peers, taking turns so that noise hits all alike, and prints the tables."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEERS = ROOT / "benches" / "peers"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
HETR = str(TARGET / "release" / "hetr")
PAIR = ["--devices", "cpu:0,cpu:1", "--split", "data"]
EXPORTER = ROOT / "scripts" / "onnx" / "models.py"
TORCH = str(PEERS / "train_torch.py")
JAX = [sys.executable, str(PEERS / "train_jax.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]

# GFLOP in one step, by the definition of each op.
TRAINING = {"mlp": 0.41, "cnn": 1.6, "gpt": 20.5}
INFERENCE = {"minilm": 22.9, "resnet50": 8.2, "gpt2": 32.2}
OTHER_MODELS = ["mobilenetv2", "distilbert", "vit", "whisper"]
QUANTIZED = ["minilm-int8", "gpt2-int8", "resnet50-int8", "resnet50-qlinear", "mobilenetv2-int8"]
# The name of a model, or of a training workload, and "-bf16".
ROUNDED = [f"{name}-bf16" for name in [*INFERENCE, "cnn", "gpt"]]
EXTRAS = ["scaling", "latency"]
BF16 = ["--precision", "bf16"]
# What hetr, PyTorch, JAX and OpenVINO read.
AVX2_SETTINGS = {
    "HETR_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

Figures = dict[str, float]


def build() -> dict[str, str]:
    """The programs by name. Running them without cargo keeps it out of their peak memory."""
    command = "cargo build --locked --release --features mpi --bins"
    command += " --bench train --bench scale --bench perplexity"
    lines = subprocess.check_output([*command.split(), "--message-format=json"], cwd=ROOT)
    built = [json.loads(line) for line in lines.splitlines()]
    return {it["target"]["name"]: it["executable"] for it in built if it.get("executable")}


def run(command: list[str]) -> Figures:
    """The figures on its last line, and the peak memory of the largest process."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode()}")
        line = json.loads(output.read().splitlines()[-1])
    figures = {key: float(value) for key, value in line.items() if isinstance(value, int | float)}
    figures["start_ms"] = figures.get("load_ms", 0) + figures.get("first_ms", 0)
    return figures | {"peak_mb": usage.ru_maxrss * 1024 / 1e6}


def race(contenders: dict[str, list[str]], rounds: int) -> dict[str, Figures]:
    """The best of each figure of each contender."""
    laps = [{name: run(command) for name, command in contenders.items()} for _ in range(rounds)]
    return {
        name: {key: min(lap[name][key] for lap in laps) for key in figures}
        for name, figures in laps[0].items()
    }


def table(workload: str, best: dict[str, Figures]) -> None:
    fastest = min(it["step_ms"] for name, it in best.items() if not name.startswith("hetr"))
    print(f"\n{workload:<16}   step ms  fastest peer / this  to first result, ms  peak MB")
    for name, it in best.items():
        speed = f"{it['step_ms']:>9.2f} {fastest / it['step_ms']:>20.2f}"
        print(f"{name:<16} {speed} {it['start_ms']:>20.0f} {it['peak_mb']:>8.0f}", flush=True)


def limit_to_avx2() -> list[str]:
    """Sets what every later program reads, and returns what must start the peers for inference."""
    os.environ.update(AVX2_SETTINGS)
    library = TARGET / "only_avx2.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", library, PEERS / "only_avx2.c"], check=True
    )
    # Not for all programs: GCC, which `torch.compile` runs, replaces the library's signal handler.
    preload = ["env", f"LD_PRELOAD={library}"]
    if subprocess.run([*preload, "true"], check=False).returncode:
        print("ONNX Runtime is not limited, so ignore its figures unless AVX2 is all there is")
        return []
    return preload


def peaks() -> Figures:
    """The operations in a millisecond for each dtype, and the bytes from memory."""
    lines = subprocess.check_output([HETR, "devices", "--measure"], text=True).splitlines()
    print(lines[0], lines[-1], sep="\n", flush=True)
    f32, bf16, int8, memory = (1e6 * float(it) for it in re.findall(r"\d+\.\d+", lines[-1]))
    return {"f32": f32, "bf16": bf16, "u8": int8, "i8": int8, "memory": memory}


def shares(command: list[str], count: int) -> None:
    """Each kernel's share of the peak that bounds it: that of its arithmetic, or that of memory."""
    peak = peaks()
    kernels = json.loads(subprocess.check_output([*command, "--profile"]))["kernels"]
    print("      ms  of peak  bound by  kernel")
    for it in kernels[:count]:
        dtype = next((name for name in peak if f" in {name}" in it["kernel"]), "f32")
        least_ms, bound = max(
            (it["flops"] / peak[dtype], dtype), (it["bytes"] / peak["memory"], "memory")
        )
        print(f"{it['ms']:>8.3f} {least_ms / it['ms']:>8.0%}  {bound:<8}  {it['kernel']}")


def ratio(what: str, best: dict[str, Figures], over: str, under: str, key: str = "step_ms") -> None:
    print(f"{what}: {best[over][key] / best[under][key]:.2f}", flush=True)


def training(workload: str, train: str, rounds: int) -> None:
    contenders = {
        "hetr": [train],
        "hetr, 2 threads": [train, *PAIR],
        "hetr, 2 servers": [train, *PAIR, "--launcher", "mpi"],
        "torch-eager": [sys.executable, TORCH, "eager"],
        "torch-compile": [sys.executable, TORCH, "compile"],
        "torch-ddp": [*TORCHRUN, "--nproc-per-node", "2", TORCH, "ddp"],
        "jax-jit": [*JAX, "jit"],
        "jax-sharded": [*JAX, "sharded"],
    }
    best = race({name: [*command, workload] for name, command in contenders.items()}, rounds)
    table(workload, best)
    ratio("DDP over hetr on 2 servers", best, "torch-ddp", "hetr, 2 servers")
    ratio("first step, JAX over hetr", best, "jax-jit", "hetr", "start_ms")


def rounded_training(workload: str, train: str, rounds: int) -> None:
    contenders = {"hetr": [train, workload, *BF16], "hetr, f32": [train, workload]}
    for mode in ("eager", "compile"):
        contenders[f"autocast-{mode}"] = [sys.executable, TORCH, mode, workload, "cpu", "bf16"]
    table(f"{workload}-bf16", race(contenders, rounds))


def exported(workload: str, models: Path) -> Path:
    if not (models / workload / "expected-0.npz").exists():
        export = [sys.executable, str(EXPORTER), "export", str(models), workload]
        subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    return models / workload


def distance(outputs: Path, folder: Path) -> str:
    """In a process of its own, since children would inherit this one's peak memory."""
    command = [sys.executable, ROOT / "benches" / "distance.py", outputs, folder / "expected-0.npz"]
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def inference(folder: Path, flags: list[str], python: list[str], rounds: int, kernels: int) -> None:
    call = [str(folder / "model.onnx"), "--inputs", str(folder / "inputs-0.npz")]
    bench = [HETR, "bench", *call, "--calls", "17", "--json"]
    openvino = [*python, str(PEERS / "infer_openvino.py"), str(folder)]
    contenders = {"hetr": [*bench, *flags]}
    if flags:
        contenders |= {"hetr, f32": bench, "openvino": [*openvino, "bf16"]}
    else:
        contenders["onnxruntime"] = [*python, str(PEERS / "infer_ort.py"), str(folder)]
        if folder.name not in QUANTIZED:
            contenders["openvino"] = [*openvino, "f32"]
    table(folder.name + ("-bf16" if flags else ""), race(contenders, rounds))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "outputs.npz")
        writers = {"hetr": [HETR, "run", *call, *flags, "--output"]}
        if flags:
            writers["openvino"] = contenders["openvino"]
        for name, command in writers.items():
            subprocess.run([*command, outputs], check=True, stdout=subprocess.DEVNULL)
            print(f"{name}'s distance from ONNX Runtime: {distance(outputs, folder)}")
    if kernels:
        shares(contenders["hetr"], kernels)


def scaling(train: str, rounds: int) -> None:
    print()
    one = [train, "gpt", "--threads", "1"]
    best = race({"one": one, "two": [*one, *PAIR]}, rounds)
    ratio("gpt, one one-core device over two", best, "one", "two")
    for workload in TRAINING:
        best = race({"1": [train, workload], "10": [train, workload, "--scale", "10"]}, rounds)
        ratio(f"{workload}, time of ten times the batch", best, "10", "1")
        ratio(f"{workload}, memory of ten times the batch", best, "10", "1", "peak_mb")


def latency(scale: str, minilm: Path, rounds: int) -> None:
    length = [scale, "length", "--model", str(minilm / "model.onnx")]
    best = race({"call": [scale, "call"], "length": length}, rounds)
    print(f"\na tiny graph on two thread devices: {best['call']['us']:.1f} µs")
    print(f"a new sequence length for minilm: {best['length']['ms']:.1f} ms")


def main() -> None:
    parts = [*TRAINING, *INFERENCE, *OTHER_MODELS, *ROUNDED, *QUANTIZED, *EXTRAS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--models", type=Path, default=TARGET / "onnx-models", help="ONNX exports")
    parser.add_argument("--avx2", action="store_true", help="limit all contenders to AVX2")
    parser.add_argument(
        "--kernels", type=int, default=0, metavar="N", help="show a model's N slowest kernels"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}")

    programs = build()
    python = [*(limit_to_avx2() if args.avx2 else []), sys.executable]
    peaks()
    for part in args.parts:
        name = part.removesuffix("-bf16")
        if name in TRAINING:
            (training if name == part else rounded_training)(name, programs["train"], args.rounds)
        elif part == "scaling":
            scaling(programs["train"], args.rounds)
        elif part == "latency":
            latency(programs["scale"], exported("minilm", args.models), args.rounds)
        else:
            flags = [] if name == part else BF16
            inference(exported(name, args.models), flags, python, args.rounds, args.kernels)


if __name__ == "__main__":
    main()
