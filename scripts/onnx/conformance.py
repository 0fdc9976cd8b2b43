"""The ONNX standard's node tests, run through the command line. Needs `onnx` and `numpy`.

    python conformance.py write DIR                 one folder per case, from the onnx package
    python conformance.py run DIR HETR [FLAG ...]   lists the cases that do not pass

A case is kept if its inputs and outputs are plain tensors of a type that .npy can hold and its
result is not random. Outcomes: passed, refused (exit 1 or 2 with a message), wrong, crashed. A run
fails if any case is wrong or crashes, or if those that pass are not exactly those in passing.txt.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

RANDOM = ("bernoulli", "random", "training_dropout", "multinomial")
PASSING = Path(__file__).with_name("passing.txt")
OUTCOMES = ("passed", "refused", "wrong", "crashed")


def is_plain(value: object) -> bool:
    if not isinstance(value, (np.ndarray, np.generic)):
        return False
    return bool(value.dtype.kind in "biuf" and value.dtype.type.__module__ == "numpy")


def write(root: Path) -> None:
    from onnx.backend.test.case.node import collect_testcases

    warnings.simplefilter("ignore")
    for case in collect_testcases():
        inputs, outputs = case.data_sets[0]
        if any(word in case.name for word in RANDOM) or not all(map(is_plain, [*inputs, *outputs])):
            continue
        folder, graph = root / case.name, case.model.graph
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(case.model.SerializeToString())
        for file, declared, values in (
            ("inputs.npz", graph.input, inputs),
            ("expected.npz", graph.output, outputs),
        ):
            names = [port.name for port in declared]
            np.savez(folder / file, **dict(zip(names, values, strict=False)))


def agrees(got: np.ndarray, want: np.ndarray) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if want.dtype.kind != "f":
        return bool(np.array_equal(got, want))
    rtol, atol = (1e-2, 1e-3) if want.dtype == np.float16 else (1e-3, 1e-6)
    return bool(np.allclose(got, want, rtol=rtol, atol=atol, equal_nan=True))


def outcome(folder: Path, hetr: str, flags: list[str]) -> tuple[str, str]:
    """One of OUTCOMES, and what hetr said."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out.npz")
        command = [hetr, "run", "model.onnx", "--inputs", "inputs.npz", "--output", str(out)]
        try:
            done = subprocess.run(
                [*command, *flags], cwd=folder, capture_output=True, text=True, timeout=20
            )
        except subprocess.TimeoutExpired:
            return "crashed", "it took too long"
        said = " ".join(done.stderr.split())
        if done.returncode in (1, 2) and said and "panicked" not in said:
            return "crashed" if "internal error" in said else "refused", said
        if done.returncode != 0 or not out.exists():
            return "crashed", said
        got, want = np.load(out), np.load(folder / "expected.npz")
        wrong = [name for name in want if name not in got or not agrees(got[name], want[name])]
        return "wrong" if wrong else "passed", " ".join(wrong)


def run(root: Path, hetr: str, flags: list[str]) -> int:
    cases = sorted(root.iterdir())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda case: outcome(case, os.path.abspath(hetr), flags), cases))
    for case, (result, said) in zip(cases, outcomes, strict=True):
        if result != "passed":
            print(f"{result} {case.name}: {said}")
    counts = Counter(result for result, _ in outcomes)
    print(f"{len(cases)} cases:", ", ".join(f"{counts[kind]} {kind}" for kind in OUTCOMES))
    passed = {case.name for case, (end, _) in zip(cases, outcomes, strict=True) if end == "passed"}
    listed = set(PASSING.read_text(encoding="utf-8").split())
    for name in sorted(listed - passed):
        print(f"no longer passes: {name}")
    for name in sorted(passed - listed):
        print(f"passes, and is not in {PASSING.name}: {name}")
    return int(counts["wrong"] + counts["crashed"] > 0 or passed != listed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"] and len(sys.argv) == 3:
        write(Path(sys.argv[2]))
    elif sys.argv[1:2] == ["run"] and len(sys.argv) > 3:
        sys.exit(run(Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    else:
        sys.exit(__doc__)
