"""One inference call in OpenVINO on a folder that scripts/onnx/models.py wrote.

python infer_openvino.py DIR/NAME f32|bf16 [OUTPUT.npz]

The precision is always named, since OpenVINO computes in bf16 by default where it can.
"""

import sys
import time
from pathlib import Path

import numpy as np

from timing import measure, report


def main(folder: str, precision: str, output: str = "") -> None:
    # Without this package, OpenVINO sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    inputs = dict(np.load(Path(folder, "inputs-0.npz")))
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    start = time.perf_counter()
    model = openvino.Core().compile_model(Path(folder, "model.onnx"), "CPU", settings)
    request = model.create_infer_request()
    load_ms = round((time.perf_counter() - start) * 1e3, 1)
    figures = measure(lambda: request.infer(inputs, share_outputs=True), 15, warmup=2)
    report(Path(folder).name, f"openvino-{precision}", {"load_ms": load_ms, **figures})
    if output:
        np.savez(output, **{port.any_name: value for port, value in request.infer(inputs).items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
