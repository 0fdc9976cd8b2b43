"""Exports models from PyTorch to ONNX, and compares hetr's outputs with ONNX Runtime's.

    python models.py export DIR [NAME ...]
    python models.py compare DIR HETR [NAME ...] [-- FLAG ...]

Each model gets a folder with model.onnx, and for each set of lengths inputs-N.npz and
expected-N.npz. The samples are pretrained. The others are small and random, and come from both of
PyTorch's exporters. Without flags, `compare` tries 1, 2 and 3 devices under every split. The models
that are only timed, such as the quantized ones, must be named.

It needs torch, transformers, onnx, onnxscript and onnxruntime.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from torch import Tensor, nn

Arrays = dict[str, np.ndarray]
Export = Callable[[Path], list[Arrays]]
RNG = np.random.default_rng(0)
TOLERANCE = 1e-4
PLACEMENTS: list[list[str]] = [[]] + [
    ["--devices", devices, "--split", split]
    for devices in ("cpu:0,cpu:1", "cpu:0,cpu:1,cpu:2")
    for split in ("data", "tensor", "pipeline")
]


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, dtype=np.float32)


def tokens(batch: int, length: int, words: int = 100) -> Arrays:
    return {"input_ids": RNG.integers(4, words, (batch, length))}


def padded(batch: int, length: int, words: int = 100) -> Arrays:
    mask = np.arange(length) < RNG.integers(length * 3 // 4, length + 1, (batch, 1))
    return tokens(batch, length, words) | {"attention_mask": mask.astype(np.int64)}


def for_decoder(inputs: Arrays) -> Arrays:
    return {f"decoder_{name}": value for name, value in inputs.items()}


def export(model: nn.Module, cases: list[Arrays], path: Path, *, new: bool = True) -> list[Arrays]:
    """Traces the last case, and leaves open the axes on which the cases differ."""

    names = list(cases[0])

    class FirstOutput(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Tensor) -> Tensor:
            if hasattr(model, "config"):
                model.config.use_cache = False
                return self.model(**dict(zip(names, inputs, strict=True)))[0]
            return self.model(*inputs)

    lengths = {
        name: list(zip(*(case[name].shape for case in cases), strict=True)) for name in names
    }
    distinct = list(
        dict.fromkeys(seen for axes in lengths.values() for seen in axes if len(set(seen)) > 1)
    )
    labels = dict(zip(distinct, ("batch", "sequence", "other"), strict=False))
    axes = {
        name: {axis: labels[seen] for axis, seen in enumerate(lengths[name]) if seen in labels}
        for name in names
    }
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(axes.values()),)} if new else {"dynamic_axes": axes}
    )
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(map(torch.from_numpy, cases[-1].values())),
        path,
        input_names=names,
        output_names=["output"],
        dynamo=new,
        verbose=False,
        **options,
    )
    return cases


def minilm(path: Path) -> list[Arrays]:

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    cases = [padded(8, 128, 30000), padded(5, 17, 30000)]
    return [case | {"token_type_ids": 0 * case["input_ids"]} for case in cases]


def pretrained(kind: str, name: str, cases: list[Arrays], path: Path) -> list[Arrays]:

    return export(getattr(transformers, kind).from_pretrained(name), cases, path)


def untrained(
    kind: str, config: dict[str, Any], cases: list[Arrays], path: Path, *, new: bool
) -> list[Arrays]:

    torch.manual_seed(0)
    if kind in LAYERS:
        return export(LAYERS[kind](), cases, path, new=new)
    model = getattr(transformers, kind)
    return export(model(model.config_class(**config)), cases, path, new=new)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, cases: list[Arrays]) -> None:
        self.cases = iter(cases)

    def get_next(self) -> Arrays | None:
        return next(self.cases, None)


def quantized(name: str, form: str, path: Path) -> list[Arrays]:
    """`form` is dynamic, or how a static quantization is written: QDQ or QOperator."""
    source = path.parent.with_name(name)
    if not (source / "expected-0.npz").exists():
        write(source)
    cases = [dict(np.load(it)) for it in sorted(source.glob("inputs-*.npz"))]
    # The quantizer infers shapes again, and stumbles over those that the exporter noted.
    model = onnx.load(source / "model.onnx")  # type: ignore[attr-defined]
    del model.graph.value_info[:]
    if form == "dynamic":
        quantization.quantize_dynamic(model, path)
    else:
        quantization.quantize_static(
            model,
            path,
            Calibration(cases),
            quantization.QuantFormat[form],
            # Of its other operators, ONNX Runtime writes forms that are not in the standard.
            op_types_to_quantize=["Conv", "MatMul"] if form == "QOperator" else None,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return cases


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(24, 6, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(self.lstm(x)[0])[0]


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "recurrent": Recurrent,
    "encoder": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ),
    "decoder": lambda: nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv2d(3, 8, 3, 2),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2),
        nn.InstanceNorm2d(8, affine=True),
        nn.PReLU(8),
        nn.Upsample(scale_factor=2),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        nn.AvgPool2d(3, 2, 1),
    ),
}

# PyTorch cannot export the default attention of some models.
EAGER = {"attn_implementation": "eager"}
SMALL = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
TEXT = SMALL | {"vocab_size": 100}
TEXTS = [padded(1, 9), padded(5, 13)]
IMAGES = [{"pixel_values": floats(batch, 3, 64, 64)} for batch in (1, 5)]
WHISPER = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 50}
UNTRAINED: dict[str, tuple[str, dict[str, Any], list[Arrays]]] = {
    "bert": ("BertForSequenceClassification", TEXT, TEXTS),
    "roberta": ("RobertaModel", TEXT, TEXTS),
    "deberta": (
        "DebertaV2Model",
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        TEXTS,
    ),
    "llama": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2}, TEXTS),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 100, "d_model": 48, "d_kv": 8, "d_ff": 64, "num_layers": 2} | EAGER,
        [
            text | for_decoder(tokens(*size))
            for text, size in zip(TEXTS, [(1, 4), (5, 6)], strict=True)
        ],
    ),
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 64}, IMAGES),
    "swin": (
        "SwinModel",
        {"image_size": 64, "embed_dim": 12, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
        | EAGER,
        IMAGES,
    ),
    "convnext": (
        "ConvNextModel",
        {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]},
        IMAGES,
    ),
    "mobilenet": ("MobileNetV2Model", {"depth_multiplier": 0.35, "initializer_range": 0.2}, IMAGES),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"depths": [1, 1, 1, 1], "decoder_hidden_size": 16},
        IMAGES,
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        SMALL | {"conv_dim": [16] * 7},
        [{"input_values": floats(*shape)} for shape in ((1, 3000), (3, 5000))],
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER | EAGER,
        [
            {"input_features": floats(b, 80, 100)} | for_decoder(padded(b, n))
            for b, n in ((1, 3), (5, 7))
        ],
    ),
    "recurrent": ("recurrent", {}, [{"x": floats(batch, 6, 8)} for batch in (1, 5)]),
    "encoder": ("encoder", {}, [{"x": floats(batch, 6, 8)} for batch in (1, 5)]),
    "decoder": (
        "decoder",
        {},
        [{"x": floats(*shape)} for shape in ((1, 3, 20, 20), (5, 3, 32, 32))],
    ),
}

PHOTOS = [{"pixel_values": floats(batch, 3, 224, 224)} for batch in (1, 4)]
MODELS: dict[str, Export] = {
    "minilm": minilm,
    "resnet50": partial(
        pretrained, "AutoModelForImageClassification", "microsoft/resnet-50", PHOTOS
    ),
    "gpt2": partial(
        pretrained,
        "AutoModelForCausalLM",
        "openai-community/gpt2",
        [tokens(1, 128, 50257), tokens(5, 19, 50257)],
    ),
    **{
        f"{name}-{age}": partial(untrained, *recipe, new=age == "new")
        for name, recipe in UNTRAINED.items()
        for age in ("old", "new")
    },
}

# For benchmarks. Rounding moves some of them further than the tolerance.
TIMED: dict[str, Export] = {
    "mobilenetv2": partial(
        untrained, "MobileNetV2Model", {"initializer_range": 0.2}, PHOTOS, new=True
    ),
    "distilbert": partial(
        pretrained,
        "AutoModel",
        "distilbert/distilbert-base-uncased",
        [padded(4, 128, 30000), padded(5, 17, 30000)],
    ),
    "vit": partial(
        pretrained, "AutoModelForImageClassification", "google/vit-base-patch16-224", PHOTOS
    ),
    "whisper": lambda path: export(
        transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder,
        [{"input_features": floats(batch, 80, 3000)} for batch in (1, 2)],
        path,
    ),
    "minilm-int8": partial(quantized, "minilm", "dynamic"),
    "gpt2-int8": partial(quantized, "gpt2", "dynamic"),
    "resnet50-int8": partial(quantized, "resnet50", "QDQ"),
    "resnet50-qlinear": partial(quantized, "resnet50", "QOperator"),
    "mobilenetv2-int8": partial(quantized, "mobilenetv2", "QDQ"),
}


def write(folder: Path) -> None:

    folder.mkdir(parents=True, exist_ok=True)
    cases = (MODELS | TIMED)[folder.name](folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    for number, inputs in enumerate(cases):
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        for kind, arrays in (("inputs", inputs), ("expected", outputs)):
            np.savez(folder / f"{kind}-{number}.npz", allow_pickle=False, **arrays)


def error(hetr: str, inputs: Path, flags: list[str]) -> float:
    """The largest difference, as a part of the output's largest value."""
    with tempfile.TemporaryDirectory() as scratch:
        out, model = Path(scratch, "out.npz"), inputs.with_name("model.onnx")
        command = [hetr, "run", str(model), "--inputs", str(inputs), "--output", str(out), *flags]
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != 0:
            return np.inf
        got, want = (
            np.load(out),
            np.load(inputs.with_name(inputs.name.replace("inputs", "expected"))),
        )
        if any(got[name].shape != want[name].shape for name in want):
            return np.inf
        return float(
            np.max([np.abs(got[it] - want[it]).max() / np.abs(want[it]).max() for it in want])
        )


def compare(root: Path, hetr: str, *rest: str) -> int:
    end = rest.index("--") if "--" in rest else len(rest)
    placements = [list(rest[end + 1 :])] if end < len(rest) else PLACEMENTS
    failed = 0
    for name in rest[:end] or sorted(
        path.name for path in root.iterdir() if path.name not in TIMED
    ):
        cases = sorted((root / name).glob("inputs-*.npz"))
        errors = [error(hetr, case, flags) for case in cases for flags in placements] or [np.inf]
        is_good = all(it <= TOLERANCE for it in errors)
        failed += not is_good
        print(
            f"{name:16} {len(errors):3} runs, worst {np.max(errors):.1e}",
            "" if is_good else "FAILED",
            flush=True,
        )
    return int(failed > 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["export"] and len(sys.argv) > 2:
        for model in sys.argv[3:] or MODELS:
            write(Path(sys.argv[2], model))
    elif sys.argv[1:2] == ["compare"] and len(sys.argv) > 3:
        sys.exit(compare(Path(sys.argv[2]), *sys.argv[3:]))
    else:
        sys.exit(__doc__)
