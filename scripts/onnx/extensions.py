"""Compares hetr with ONNX Runtime on what the standard's node tests leave out: the domains
com.microsoft and ai.onnx.ml, int4, and sizes that depend on the data.

    python extensions.py HETR [PATTERN]

Each case is a small model with seeded inputs, and runs on one device and on three. It needs onnx
and onnxruntime.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

import cases_microsoft
import cases_ml
import cases_standard
from case import Case

PLACEMENTS = [[], ["--devices", "cpu:0,cpu:1,cpu:2", "--split", "data"]]


def distance(got: np.ndarray, want: np.ndarray) -> float:
    """For floats a part of the largest value, and for integers the largest difference."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    got, want = (np.nan_to_num(it.astype(np.float64), nan=1e9) for it in (got, want))
    largest = np.abs(want).max(initial=1e-30)
    return float(np.abs(got - want).max(initial=0) / (largest if np.any(want % 1) else 1))


def problems(case: Case, hetr: str) -> list[str]:
    model, found = case.model().SerializeToString(), []
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        wanted = onnxruntime.InferenceSession(model, options).run(case.outputs, case.inputs)
    except Exception as error:
        return [f"ONNX Runtime refuses it: {error}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(model)
        np.savez(Path(folder, "in.npz"), allow_pickle=False, **case.inputs)
        for flags in PLACEMENTS:
            command = [hetr, "run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz", *flags]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
            if done.returncode != 0:
                return [done.stderr.strip()]
            got = np.load(Path(folder, "out.npz"))
            for name, want in zip(case.outputs, wanted, strict=True):
                if not (off := distance(got[name], want)) <= case.tolerance:
                    found.append(f"{name} is off by {off:.1e} with {flags}")
    return found


def main(hetr: str, pattern: str = "") -> int:
    every = [*cases_standard.cases(), *cases_microsoft.cases(), *cases_ml.cases()]
    cases = [case for case in every if re.search(pattern, case.name)]
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda case: problems(case, str(Path(hetr).resolve())), cases))
    for case, own in zip(cases, found, strict=True):
        if own:
            print(f"{case.name}: {'; '.join(own)}")
    print(f"{len(cases)} cases, of which {sum(map(bool, found))} differ from ONNX Runtime")
    return int(any(found) or not cases)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
