"""Compares hetr's outputs and speed with ONNX Runtime's, on the files of make_published.py.

    python published.py DIR [NAME ...] [--hetr PROGRAM] [--rounds N]

A distance is the norm of the difference, as a part of the output's. Where a model rounds its
activations, a last digit can change a level, and later layers magnify that. So two more distances
stand beside hetr's: ONNX Runtime's from itself once the last digit of the weights is changed, and
hetr's when each op that rounds is given ONNX Runtime's input.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from compare import HETR

THREE = ["--devices", "cpu:0,cpu:1,cpu:2", "--split", "data"]
ROUNDING = ("Round", "MatMulNBits", "DynamicQuantize", "QuantizeLinear", "QLinear")
Arrays = dict[str, np.ndarray]


def open_session(model: Path | bytes, *, exact: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without VNNI, its faster sums of bytes saturate.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(model, options)


def outputs(session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
    def array(value: np.ndarray | list[dict[int, float]]) -> np.ndarray:
        return np.array([list(row.values()) for row in value] if isinstance(value, list) else value)

    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(array, session.run(None, inputs)), strict=True))


def distance(got: Arrays, want: Arrays) -> float:
    if any(got[name].shape != it.shape for name, it in want.items()):
        return np.inf
    norm = np.linalg.norm
    pairs = ((got[name], it.astype(np.float64)) for name, it in want.items())
    return max(float(norm(ours - it) / max(norm(it), 1e-30)) for ours, it in pairs)


def peer_ms(session: onnxruntime.InferenceSession, inputs: Arrays) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 2:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    # Its threads spin for a while, on the cores that hetr needs next.
    time.sleep(0.3)
    return statistics.median(times) * 1e3


def hetr_outputs(hetr: str, model: onnx.ModelProto, inputs: Arrays, *flags: str) -> Arrays:
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, f"{scratch}/model.onnx")
        np.savez(f"{scratch}/x.npz", allow_pickle=False, **inputs)
        call = ["run", "model.onnx", "--inputs", "x.npz", "-o", "y.npz", *flags]
        subprocess.run([Path(hetr).resolve(), *call], check=True, cwd=scratch)
        return dict(np.load(f"{scratch}/y.npz"))


def nudged(path: Path) -> bytes:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 8:
            values = np.nextafter(onnx.numpy_helper.to_array(tensor), np.float32(0))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return bytes(model.SerializeToString())


def distance_in_pieces(hetr: str, path: Path, inputs: Arrays) -> float:
    """The largest distance of the outputs, and of the inputs of the ops that round."""
    model = onnx.load(path)
    graph = model.graph
    rounding = [node for node in graph.node if node.op_type.startswith(ROUNDING)]
    made = {name for node in graph.node for name in node.output}
    cuts = {node.input[0] for node in rounding} & made
    for name in cuts - {output.name for output in graph.output}:
        graph.output.add(name=name)
    want = outputs(open_session(model.SerializeToString()), inputs)
    for node in (node for node in rounding if node.input[0] in cuts):
        node.input[0] += ".given"
    given = {f"{name}.given": want[name] for name in cuts}
    for name, it in given.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(it.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, it.shape))
    return distance(hetr_outputs(hetr, model, inputs | given), want)


def race(folder: Path, hetr: str, rounds: int) -> None:
    path, inputs = folder / "model.onnx", dict(np.load(folder / "inputs.npz"))
    want = outputs(open_session(path), inputs)
    runs = [hetr_outputs(hetr, onnx.load(path), inputs, *flags) for flags in ([], THREE)]
    runs.append(outputs(open_session(nudged(path)), inputs))
    distances = [*(distance(got, want) for got in runs), distance_in_pieces(hetr, path, inputs)]
    line = f"{folder.name:22}" + "".join(f" {it:9.0e}" for it in distances)
    call = [str(path), "--inputs", str(folder / "inputs.npz")]
    session, laps = open_session(path, exact=False), []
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
    print(f"{'':22}  1 device 3 devices    itself in pieces  hetr, ms  peer, ms  speed")
    for name in args.names or sorted(it.name for it in args.folder.iterdir()):
        race(args.folder / name, args.hetr, args.rounds)


if __name__ == "__main__":
    main()
