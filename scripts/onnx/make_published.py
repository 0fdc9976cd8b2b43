"""Fetches or makes ONNX files as people publish them: optimised, quantised, detectors and trees.

    python make_published.py DIR [NAME ...]

Each gets a folder with model.onnx and inputs.npz, for benches/published.py. It needs torch,
torchvision, transformers, onnx, onnxruntime, onnxruntime-genai, scikit-learn, skl2onnx, xgboost,
lightgbm and onnxmltools.
"""

import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import onnxruntime
import skl2onnx
import torch
import torchvision
import transformers
import xgboost
from huggingface_hub import hf_hub_download, snapshot_download
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from sklearn import base, datasets, ensemble, linear_model, pipeline, preprocessing, svm
from torch import Tensor, nn

Arrays = dict[str, np.ndarray]
Recipe = Callable[[Path], Arrays]
RNG = np.random.default_rng(0)
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs off into the woods. " * 7


def kokoro(path: Path) -> Arrays:
    file = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    shutil.copy(file, path)
    phonemes = [0, 50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6, 0]
    style = RNG.normal(0, 0.15, (1, 256)).astype(np.float32)
    return {"input_ids": np.array([phonemes]), "style": style, "speed": np.ones(1, np.float32)}


def minilm(file: str, path: Path) -> Arrays:
    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copy(hf_hub_download(name, f"onnx/{file}"), path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"sentence-transformers/{name[7:]}")
    texts = [TEXT[: len(TEXT) - 40 * at] for at in range(4)]
    return dict(tokenizer(texts, padding=True, return_tensors="np"))


def resnet(path: Path) -> Arrays:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    x = torch.randn(1, 3, 224, 224)
    torch.onnx.export(model, (x,), path, dynamo=False, input_names=["x"], opset_version=17)
    return {"x": x.numpy()}


def block(path: Path) -> Arrays:
    class Block(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
            self.norm = nn.LayerNorm(256)

        def forward(self, x: Tensor) -> Tensor:
            return self.norm(x + self.inner(self.norm(x)))

    x = torch.randn(4, 32, 256)
    torch.onnx.export(Block(), (x,), path, dynamo=False, input_names=["x"], opset_version=14)
    return {"x": x.numpy()}


def saved_again(path: Path, _: Arrays) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def as_transformer(path: Path, _: Arrays) -> None:
    optimize_model(str(path), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def at_opset_21(path: Path, _: Arrays) -> None:
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), path)


def dynamic_int8(path: Path, _: Arrays) -> None:
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, reduce_range=True, extra_options=options)


def static_int8(path: Path, inputs: Arrays) -> None:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Arrays | None:
            return batches.pop() if batches else None

    batches = [inputs]
    quantization.quantize_static(
        *(path, path, Reader(), quantization.QuantFormat.QOperator),
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )


def int4(path: Path, _: Arrays, **settings: object) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(path), **settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def through(recipe: Recipe, *tools: Callable[[Path, Arrays], None]) -> Recipe:
    def make(path: Path) -> Arrays:
        inputs = recipe(path)
        for tool in tools:
            tool(path, inputs)
        return inputs

    return make


def built(count: int, path: Path) -> Arrays:
    """The model builder's SmolLM2, on the last `count` tokens of a text."""
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
    )
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", folder, "-o", str(path.parent), "-c", str(path.parent / "cache")]
    subprocess.run([*builder, *places], check=True, capture_output=True)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="np").input_ids
    session = onnxruntime.InferenceSession(path)
    names = [it.name for it in session.get_inputs() if it.name.startswith("past")]
    past = {name: np.zeros((1, 3, 0, 64), np.float32) for name in names}
    if count < ids.size:
        first = {"input_ids": ids[:, :-count], "attention_mask": np.ones_like(ids[:, :-count])}
        present = [name.replace("past_key_values", "present") for name in names]
        past = dict(zip(names, session.run(present, first | past), strict=True))
    return {"input_ids": ids[:, -count:], "attention_mask": np.ones_like(ids)} | past


def detector(name: str, path: Path) -> Arrays:
    """Its weights are random. One pass in training mode keeps its activations from dying out."""
    settings = {"weights_backbone": None, "num_classes": 11}
    model, x = getattr(torchvision.models.detection, name)(**settings), torch.rand(3, 320, 320)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.backbone(model.transform.eval()([x, x.flip(1)])[0].tensors)
    outputs = ["boxes", "scores", "labels"]
    names = {"input_names": ["x"], "output_names": outputs, "opset_version": 17}
    axes = {name: {0: "found"} for name in outputs}
    torch.onnx.export(model.eval(), ([x],), path, dynamo=False, dynamic_axes=axes, **names)
    return {"x": x.numpy()}


def fitted(
    model: base.BaseEstimator, convert: Callable[..., onnx.ModelProto], path: Path
) -> Arrays:
    x, y = datasets.make_classification(
        12000, 30, n_informative=12, n_classes=4, flip_y=0.05, random_state=0
    )
    x = x.astype(np.float32)
    model.fit(x[:4000], y[:4000])
    onnx.save(convert(model, x), path)
    return {"X": x[4000:]}


def from_sklearn(model: base.BaseEstimator, x: np.ndarray) -> onnx.ModelProto:
    return skl2onnx.to_onnx(model, x[:1])


def from_booster(
    convert: Callable[..., onnx.ModelProto], model: base.BaseEstimator, x: np.ndarray
) -> onnx.ModelProto:
    return convert(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))])


def scaled(model: base.BaseEstimator) -> Recipe:
    return partial(
        fitted, pipeline.make_pipeline(preprocessing.StandardScaler(), model), from_sklearn
    )


PLAIN = partial(minilm, "model.onnx")
RECIPES: dict[str, Recipe] = {
    "kokoro-int8": kokoro,
    "minilm-int8-extended": through(partial(minilm, "model_quantized.onnx"), saved_again),
    "minilm-fused": through(PLAIN, as_transformer),
    "minilm-fused-int8": through(PLAIN, as_transformer, dynamic_int8),
    "minilm-int4": through(PLAIN, partial(int4, block_size=128)),
    "minilm-int4-qdq": through(
        PLAIN, at_opset_21, partial(int4, block_size=32, quant_format=quantization.QuantFormat.QDQ)
    ),
    "block-extended": through(block, saved_again),
    "block-int4": through(block, partial(int4, block_size=32, is_symmetric=True)),
    "resnet50-extended": through(resnet, saved_again),
    "resnet50-qoperator": through(resnet, static_int8),
    "smollm2-int4-prompt": partial(built, 1000),
    "smollm2-int4-token": partial(built, 1),
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "faster-rcnn": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "random-forest": partial(fitted, ensemble.RandomForestClassifier(random_state=0), from_sklearn),
    "boosted-regressor": partial(fitted, ensemble.GradientBoostingRegressor(), from_sklearn),
    "xgboost": partial(
        fitted, xgboost.XGBClassifier(), partial(from_booster, onnxmltools.convert_xgboost)
    ),
    "lightgbm": partial(
        fitted,
        lightgbm.LGBMClassifier(verbose=-1),
        partial(from_booster, onnxmltools.convert_lightgbm),
    ),
    "svc": scaled(svm.SVC(probability=True, random_state=0)),
    "logistic": scaled(linear_model.LogisticRegression()),
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    for chosen in sys.argv[2:] or RECIPES:
        torch.manual_seed(0)
        own = Path(sys.argv[1], chosen)
        own.mkdir(parents=True, exist_ok=True)
        np.savez(own / "inputs.npz", allow_pickle=False, **RECIPES[chosen](own / "model.onnx"))
