"""Writes ONNX models into the current folder. Each reads `x`, unless it says otherwise."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .files import arrays, write

FLOAT, BYTE, INT, BOOL = 1, 2, 7, 9
OPSETS = [helper.make_opsetid(*own) for own in [("", 20), ("ai.onnx.ml", 3), ("own", 1)]]
Shape = Sequence[int | str]


def node(op: str, inputs: str, outputs: str, **attributes: object) -> onnx.NodeProto:
    """Names are parted by spaces, and `-` is an input that is left out."""
    names = ["" if name == "-" else name for name in inputs.split()]
    return helper.make_node(op, names, outputs.split(), **attributes)


def graph(
    nodes: Iterable[onnx.NodeProto],
    inputs: dict[str, tuple[int, Shape | None]],
    outputs: str = "y",
    **constants: object,
) -> onnx.GraphProto:
    return helper.make_graph(
        list(nodes),
        "graph",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(own), name) for name, own in constants.items()],
    )


def save(main: onnx.GraphProto, functions: Sequence[onnx.FunctionProto] = ()) -> str:
    model = helper.make_model(main, opset_imports=OPSETS, functions=functions, ir_version=10)
    return write("model.onnx", model.SerializeToString())


def model(nodes: Iterable[onnx.NodeProto], shape: Shape = (4,), **constants: object) -> str:
    return save(graph(nodes, {"x": (FLOAT, shape)}, "y", **constants))


def single(op: str, shape: Shape = (4,), dtype: int = FLOAT, **attributes: object) -> str:
    return save(graph([node(op, "x", "y", **attributes)], {"x": (dtype, shape)}))


def run(name: str, shape: Sequence[int] = (4,)) -> str:
    """The command that runs a model on ones."""
    inputs = arrays("npz", {"x": np.ones(shape, "f4")})
    return f"run {name} --inputs {inputs} --output out.npz --threads 1"


def links(count: int) -> Iterable[tuple[int, str, str]]:
    """The number, input and output of each link in a chain from `x` to `y`."""
    names = ["x", *(f"v{at}" for at in range(1, count)), "y"]
    return zip(range(count), names, names[1:], strict=False)


def chain(count: int, op: str = "Tanh") -> str:
    return model(node(op, before, after, name=f"n{at}.op") for at, before, after in links(count))


def layers(count: int, shape: Shape = ("batch", 4)) -> str:
    nodes = []
    for at, before, after in links(count):
        nodes.append(node("MatMul", f"{before} w{at}", f"m{at}"))
        nodes.append(node("Tanh", f"m{at}", after))
    draws = np.random.default_rng(0)
    size = (int(shape[-1]),) * 2
    return model(nodes, shape, **{f"w{at}": draws.random(size, "f4") for at in range(count)})


def initializers(count: int) -> str:
    named = {f"w{at}": np.full(4, at, "f4") for at in range(count)}
    return model([node("Concat", " ".join(["x", *named]), "y", axis=0)], (4,), **named)


def side_by_side(count: int) -> str:
    """From `x0` to `y0`, and so on."""
    nodes = (node("Tanh", f"x{at}", f"y{at}") for at in range(count))
    outputs = " ".join(f"y{at}" for at in range(count))
    return save(graph(nodes, {f"x{at}": (FLOAT, [4]) for at in range(count)}, outputs))


def functions(depth: int, calls: int = 1) -> str:
    """Each function calls the one before so many times."""
    own = []
    for at in range(depth):
        op, domain = (f"F{at - 1}", "own") if at else ("Tanh", "")
        body = [node(op, before, after, domain=domain) for _, before, after in links(calls)]
        own.append(helper.make_function("own", f"F{at}", ["x"], ["y"], body, OPSETS))
    call = node(f"F{depth - 1}", "x", "y", domain="own")
    return save(graph([call], {"x": (FLOAT, [4])}), own)


def branches(depth: int) -> str:
    """`If` within `If`, built in place since protobuf copies nothing so deep."""
    whole = helper.make_model(graph([], {"x": (FLOAT, [4])}, "y0", go=True), opset_imports=OPSETS)
    inner = whole.graph
    for at in range(depth):
        other = graph([node("Neg", "x", f"e{at}")], {}, f"e{at}")
        taken = graph([], {}, f"y{at + 1}")
        inner.node.append(node("If", "go", f"y{at}", else_branch=other, then_branch=taken))
        inner = inner.node[0].attribute[1].g
    inner.node.append(node("Tanh", "x", f"y{depth}"))
    return write("model.onnx", whole.SerializeToString())


def loop(rounds: int, is_open: bool = False, grows: bool = False) -> str:
    """An open loop has no count, and ends by its condition. One that grows must be unrolled."""
    step = node("Concat", "state x", "next", axis=0) if grows else node("Tanh", "state", "next")
    goes_on = node("Less", "round last", "on") if is_open else node("Identity", "go", "on")
    inputs = {"round": (INT, ()), "go": (BOOL, ()), "state": (FLOAT, None)}
    body = graph([step, goes_on], dict(inputs), "on next")
    outer = node("Loop", "- start x" if is_open else "count start x", "y", body=body)
    return model([outer], count=rounds, last=rounds - 1, start=True)


def appending(rounds: int) -> str:
    """A loop that appends to a list, which is then joined."""
    steps = [node("Identity", "go", "on"), node("SequenceInsert", "list x", "longer")]
    body = graph(steps, {"round": (INT, ()), "go": (BOOL, ())}, "on longer")
    body.input.append(helper.make_tensor_sequence_value_info("list", FLOAT, None))
    nodes = [
        node("SequenceEmpty", "", "empty"),
        node("Loop", "count start empty", "full", body=body),
        node("ConcatFromSequence", "full", "y", axis=0),
    ]
    return model(nodes, count=rounds, start=True)


def stages(count: int) -> str:
    """Each link has a size that its input's values decide."""
    nodes = []
    for at, before, after in links(count):
        nodes.append(node("Cast", before, f"keep{at}", to=BOOL))
        nodes.append(node("Compress", f"{before} keep{at}", f"kept{at}", axis=0))
        nodes.append(node("Tanh", f"kept{at}", after))
    return model(nodes)


def classes(count: int) -> str:
    pick = node("ArrayFeatureExtractor", "names best", "y", domain="ai.onnx.ml")
    names = np.array([f"class{at}" for at in range(count)], object)
    return model([node("ArgMax", "x", "best"), pick], names=names)


def forest(trees: int, depth: int = 6) -> str:
    ids = np.arange(2**depth - 1)
    is_leaf = ids >= len(ids) // 2
    draws = np.random.default_rng(0)

    def each(values: np.ndarray) -> list[object]:
        return np.tile(values, trees).tolist()

    leaves = trees * int(is_leaf.sum())
    ensemble = node(
        "TreeEnsembleRegressor",
        "x",
        "y",
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=np.arange(trees).repeat(len(ids)).tolist(),
        nodes_nodeids=each(ids),
        nodes_featureids=each(ids % 4),
        nodes_modes=each(np.where(is_leaf, "LEAF", "BRANCH_LEQ")),
        nodes_values=draws.random(trees * len(ids)).tolist(),
        nodes_truenodeids=each(np.where(is_leaf, 0, 2 * ids + 1)),
        nodes_falsenodeids=each(np.where(is_leaf, 0, 2 * ids + 2)),
        target_treeids=np.arange(trees).repeat(is_leaf.sum()).tolist(),
        target_nodeids=each(ids[is_leaf]),
        target_ids=[0] * leaves,
        target_weights=draws.random(leaves).tolist(),
    )
    return model([ensemble], (256, 4))
