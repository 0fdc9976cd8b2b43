"""Compares hetr's outputs and speed with ONNX Runtime's, on what scripts/onnx/published.py has made.

    python published.py DIR [NAME ...] [--hetr PROGRAM] [--rounds N]

A distance is the norm of the difference, as a part of the output's. Where a model rounds its
activations, a last digit can change a level, so ONNX Runtime's distance from itself stands beside it:
with inputs that are a little off, and without its optimisations.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from compare import HETR

THREE = ["--devices", "cpu:0,cpu:1,cpu:2", "--split", "data"]


def open_session(folder: Path, *, exact: bool = False, plain: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without VNNI, its faster sums of bytes saturate.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if plain:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def outputs(session: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def array(value: Any) -> np.ndarray:
        return np.array([list(row.values()) for row in value] if isinstance(value, list) else value)

    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(array, session.run(None, inputs)), strict=True))


def distance(got: dict[str, np.ndarray], want: dict[str, np.ndarray]) -> float:
    if any(got[name].shape != it.shape for name, it in want.items()):
        return np.inf
    norm = np.linalg.norm
    return max(float(norm(got[name] - it) / max(norm(it), 1e-30)) for name, it in want.items())


def peer_ms(session: Any, inputs: dict[str, np.ndarray]) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 2:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    # Its threads spin for a while, on the cores that hetr needs next.
    time.sleep(0.3)
    return statistics.median(times) * 1e3


def race(folder: Path, hetr: str, rounds: int) -> None:
    inputs = dict(np.load(folder / "inputs.npz"))
    call = [str(folder / "model.onnx"), "--inputs", str(folder / "inputs.npz")]
    want = outputs(open_session(folder, exact=True), inputs)
    nudged = {key: it * (1 + 2**-22) if it.dtype.kind == "f" else it for key, it in inputs.items()}
    own = distance(outputs(open_session(folder, exact=True, plain=True), nudged), want)
    line = f"{folder.name:22} {own:8.0e}"
    for flags in ([], THREE):
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([hetr, "run", *call, *flags, "-o", f"{scratch}/y.npz"], check=True)
            line += f" {distance(dict(np.load(f'{scratch}/y.npz')), want):8.0e}"
    session, laps = open_session(folder), []
    for _ in range(rounds):
        figures = json.loads(subprocess.check_output([hetr, "bench", *call, "--json"]))
        laps.append((figures["step_ms"], peer_ms(session, inputs)))
    for ours, theirs in [map(statistics.median, zip(*laps, strict=True))] if laps else []:
        line += f" {ours:9.2f} {theirs:9.2f} {theirs / ours:6.2f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--hetr", default=HETR)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{'':22}   itself 1 device 3 devices hetr, ms  peer, ms  speed")
    for name in args.names or sorted(it.name for it in args.folder.iterdir()):
        race(args.folder / name, args.hetr, args.rounds)


if __name__ == "__main__":
    main()
