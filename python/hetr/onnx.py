"""Runs ONNX models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _arrays, _hetr
from .errors import UsageError
from .placement import Path, Placement, _transformer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["Model", "load"]


class Model:
    """An ONNX model on its devices, from `load`. Each new set of shapes is compiled on first use.

    >>> import hetr, numpy as np
    >>> model = hetr.onnx.load("model.onnx", devices="cpu:0,cpu:1", split="data")
    >>> model.inputs, model.outputs
    (['x'], ['logits'])
    >>> model(x=np.ones((2, 4), np.float32))["logits"].round(2)
    array([[-0.01,  0.05,  0.14],
           [-0.01,  0.05,  0.14]], dtype=float32)
    >>> model.close()
    """

    inputs: list[str]
    """The names of its inputs."""
    outputs: list[str]
    """The names of its outputs."""

    def __init__(
        self, transformer: _hetr.Transformer, program: _hetr.Program, outputs: list[str]
    ) -> None:
        self._transformer, self._program, self.outputs = transformer, program, outputs
        self.inputs = self._program.inputs

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Returns the outputs by name: tensors if any input is one, and otherwise NumPy arrays."""
        given = {**(inputs or {}), **named}
        if given.keys() != set(self.inputs):
            raise UsageError(f"the model's inputs are {self.inputs}, not {list(given)}")
        arrays = [_arrays.plain(given[name]) for name in self.inputs]
        while (results := self._program.run(arrays)) is None:
            pass
        as_tensors = any(map(_arrays.is_tensor, arrays))
        return {
            name: _arrays.taken(result, as_tensors)
            for name, result in zip(self.outputs, results, strict=True)
        }

    def close(self) -> None:
        """Stops its devices. Leaving a `with` block does so too."""
        self._transformer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    path: Path,
    *,
    results: str | Sequence[str] = (),
    weights: Path | None = None,
    train_mode: bool = False,
    allow_outside_data: bool = False,
    **placement: Unpack[Placement],
) -> Model:
    """Reads the model at `path`. Its files must not be rewritten while it is in use.

    Args:
        path: An `.onnx` file, or `OWNER/REPO[@REVISION][/FILE]` on Hugging Face.
        results: The outputs to compute, or values from inside the model. The default is all
            outputs.
        weights: A file of weights to use in place of the model's, or a folder of checkpoints.
        train_mode: Keeps dropout on, and normalises by the batch's statistics.
        allow_outside_data: Lets the model name data files outside its folder. It can then read any
            file that this process can, so allow it only for a model that you trust.

    >>> import hetr, numpy as np
    >>> with hetr.onnx.load("model.onnx", results=["/1/Relu_output_0"]) as model:
    ...     model(x=np.ones((2, 4), np.float32))["/1/Relu_output_0"].shape
    (2, 8)
    """
    names = [results] if isinstance(results, str) else list(results)
    transformer = _transformer(placement)
    imported = transformer.import_onnx(path, names, allow_outside_data, weights, train_mode)
    return Model(transformer, *imported)
