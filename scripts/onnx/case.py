"""A small ONNX model with its inputs."""

from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

RNG = np.random.default_rng(0)
OPSETS = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}
Stored: TypeAlias = onnx.TensorProto
Operand: TypeAlias = np.ndarray | Stored | str | None
Attribute: TypeAlias = Any


def floats(*shape: int) -> np.ndarray:
    return np.asarray(RNG.standard_normal(shape, dtype=np.float32))


def scales(*shape: int) -> np.ndarray:
    return np.asarray(RNG.uniform(0.01, 0.05, shape), np.float32)


def ints(high: int, *shape: int, dtype: type = np.int32, low: int = 0) -> np.ndarray:
    return np.asarray(RNG.integers(low, high, shape)).astype(dtype)


def stored(value: object, dtype: type | np.dtype | None = None) -> Stored:
    """An operand that lies in the model. A plain array is fed."""
    return numpy_helper.from_array(np.asarray(value, dtype))


def narrow(values: np.ndarray, *, signed: bool) -> Stored:
    return stored(values, helper.tensor_dtype_to_np_dtype(Stored.INT4 if signed else Stored.UINT4))


class Case:
    def __init__(self, name: str, tolerance: float = 2e-5) -> None:
        self.name, self.tolerance = name, tolerance
        self.inputs: dict[str, np.ndarray] = {}
        self.tensors: list[Stored] = []
        self.nodes: list[onnx.NodeProto] = []
        self.outputs: list[str] = []

    def operand(self, value: Operand) -> str:
        name = f"x{len(self.inputs) + len(self.tensors)}"
        if isinstance(value, np.ndarray):
            self.inputs[name] = value
        elif isinstance(value, onnx.TensorProto):
            self.tensors.append(Stored())
            self.tensors[-1].CopyFrom(value)
            self.tensors[-1].name = name
        else:
            return value or ""
        return name

    def then(
        self, op: str, *operands: Operand, results: str = "y", **attributes: Attribute
    ) -> "Case":
        """Adds a node whose results become the outputs. A dash leaves one out."""
        domain, _, name = op.rpartition(".")
        inputs, made = list(map(self.operand, operands)), results.replace("-", "").split(" ")
        self.nodes.append(helper.make_node(name, inputs, made, domain=domain, **attributes))
        self.outputs = [it for it in made if it]
        return self

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for name, it in self.inputs.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        graph = helper.make_graph(self.nodes, self.name, inputs, outputs, self.tensors)
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(op: str, *operands: Operand, tolerance: float = 2e-5, **attributes: Attribute) -> Case:
    """The case of one node, named after its op and its short attributes."""
    shown = {key: it for key, it in attributes.items() if isinstance(it, int | str)}
    given = "".join("-" if it is None else "x" for it in operands)
    return Case(f"{op} {given} {shown}", tolerance).then(op, *operands, **attributes)
