"""From one call of a module to a graph, and the conditions under which that holds for others."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..errors import PerformanceWarning, UnsupportedError
from . import guards, tree
from .graph import Graph, Node, Value, ancestors, producers
from .modules import State
from .tracer import DTYPES, Stuck, Tracer, is_differentiable, is_weight

HEAVY = {"linear", "matmul", "mm", "bmm", "addmm", "convolution"}


@dataclass(eq=False)
class Trace:
    graph: Graph
    """Its variables have the names of the module's tensors. Its first outputs are the result's."""
    arguments: list[Value]
    held: dict[Value, torch.Tensor]
    """The real tensors behind all other values that come from outside."""
    guards: list[guards.Guard]
    layout: tree.Layout
    overwritten: list[int]
    """The arguments that it changes in place. Their new values are the last outputs."""
    changes_objects: bool
    """Whether its result is paired with the new state of the arguments, such as a cache."""
    others: list[State]
    trained: list[tuple[torch.Tensor, bool]]
    is_reusable: bool
    draws: bool
    programs: dict[Any, Any] = field(default_factory=dict)

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """What to feed its graph, unless a guard fails."""
        if self.others or self.trained:
            with torch._C.DisableTorchFunctionSubclass():
                is_same = all(tensor.requires_grad == was for tensor, was in self.trained)
            if not is_same or not all(state.is_current() for state in self.others):
                return None
        if not self.guards:
            return list(tensors)
        known = {**self.held, **dict(zip(self.arguments, tensors, strict=True))}
        if not guards.hold(self.guards, known):
            return None
        return [known[value] for _, value in self.graph.inputs]

    def reached(self, weights: Iterable[Value]) -> set[Value]:
        """Those of `weights` that PyTorch would give a gradient of the first output."""
        varying = set(weights)
        for node in self.graph.nodes:
            if not varying.isdisjoint(node.operands()):
                varying.update(filter(is_differentiable, node.results))
        found = ancestors(self.graph.outputs[:1], varying.__contains__)
        custom = [node for node in producers(found) if node.custom]
        if custom:
            problem = "hetr differentiates by itself, and cannot run the `backward` of these"
            raise UnsupportedError(_listing(problem, ((node.custom, node) for node in custom)))
        return found.intersection(weights)


def _listing(problem: str, found: Iterable[tuple[str | None, Node]]) -> str:
    users: dict[str | None, dict[str, None]] = {}
    for what, node in found:
        users.setdefault(what, {})[node.module or "the model itself"] = None
    lines = [f"{problem}:"]
    for what, modules in users.items():
        more = f" and {len(modules) - 8} more" if len(modules) > 8 else ""
        lines.append(f"  {what}, in {', '.join(list(modules)[:8])}{more}")
    return "\n".join(lines)


def _refuse(missing: list[Node], note: str = "") -> None:
    if missing:
        found = ((node.missing, node) for node in missing)
        raise UnsupportedError(_listing("the model uses ops that hetr does not have", found) + note)


def _python_draws() -> Any:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and [
        numpy.asarray(x).tobytes() for x in numpy.random.get_state()
    ]


def _fakes_in(item: Any) -> list[torch.Tensor]:
    return [x for x in tree.flatten(item)[0] if isinstance(x, FakeTensor)]


def objects_among(arguments: tuple[Sequence[Any], dict[str, Any]]) -> list[Any]:
    """The arguments that a call can change, other than tensors."""
    given = [*arguments[0], *arguments[1].values()]
    return [
        x
        for x in given
        if isinstance(x, list | dict)
        or (hasattr(x, "__dict__") and not isinstance(x, (torch.Tensor, *tree.BY_IDENTITY)))
    ]


def adopt(given: Any, changed: Any) -> None:
    """Makes one of those what the call has made of its copy."""
    if isinstance(given, list | dict):
        given.clear()
        given.extend(changed) if isinstance(given, list) else given.update(changed)
    getattr(given, "__dict__", {}).update(getattr(changed, "__dict__", {}))


def capture(
    function: Callable[..., Any],
    state: State,
    tensors: Sequence[torch.Tensor],
    layout: tree.Layout,
    trains: bool,
) -> tuple[Trace, list[torch.Tensor]]:
    """Traces `function` on the flattened `(args, kwargs)`. Also returns what to feed its graph."""
    hooked = [
        name or "the model"
        for name, x in state.modules
        if x._backward_hooks or x._backward_pre_hooks
    ]
    shared = torch.nn.modules.module
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        hooked = ["all modules"]
    if trains and hooked:
        raise UnsupportedError(f"hetr cannot run the backward hooks of {', '.join(hooked)}")
    tracer = Tracer({id(module): name for name, module in state.modules}, trains)
    cells = [tracer.source(tensor) for tensor in tensors]
    arguments, drawn = [cell.value for cell in cells], _python_draws()
    args, kwargs = tree.rebuild([cell.fake for cell in cells], layout)
    names = {id(x): key for key, x in [*enumerate(args), *kwargs.items()]}
    objects = objects_among((args, kwargs))
    try:
        with tracer.running():
            before = tree.flatten(objects)
            result = function(*args, **kwargs)
            after = tree.flatten(objects)
            changes_objects = (after[1], [*map(id, after[0])]) != (before[1], [*map(id, before[0])])
            results, result_layout = tree.flatten((result, objects) if changes_objects else result)
            results = [x if isinstance(x, FakeTensor) else x.clone() for x in results]
        outputs = [tracer.value(x) for x in results]
        writes = {
            value: cell.value for value, cell in tracer.held.items() if cell.value is not value
        }
        overwritten = [at for at, cell in enumerate(cells) if cell.value is not arguments[at]]
        outputs += [cells[at].value for at in overwritten]
        all_guards = list(tracer.guards)
        stashed = {}
        for own in (state, *tracer.others):
            stashed.update(_assignments(tracer, own, writes))
        stashed = {
            x: name for x, name in stashed.items() if not ancestors([x]).isdisjoint(arguments)
        }
        if stashed:
            again = tree.rebuild([tracer.source(tensor).fake for tensor in tensors], layout)
            _refuse_recurrence(tracer, stashed, lambda: function(*again[0], **again[1]))
    except Stuck:
        _refuse(tracer.missing, "\nTracing stopped at the last of them, so there may be more.")
    finally:
        for own in (state, *tracer.others):
            own.restore(_fakes_in)

    live = ancestors([*outputs, *writes, *writes.values()])
    nodes, replayed = producers(live), [node for guard in all_guards for node in guard.steps]
    _refuse([node for node in nodes if node.missing])
    _check_guards(nodes, replayed)
    fed = [
        (f"input.{names.get(id(cell.fake), f'tensor{at}')}", arguments[at])
        for at, cell in enumerate(cells)
    ]
    fed += [(f"input.indices{at}", guard.fed) for at, guard in enumerate(all_guards) if guard.fed]
    odd = [(name, value.dtype) for name, value in fed if value.dtype not in DTYPES]
    if odd:
        raise UnsupportedError("{} is {}, which hetr does not have".format(*odd[0]))
    held = [value for value in tracer.held if value in live]
    graph = Graph(
        inputs=fed,
        variables=[(state.names.get(id(tracer.known[value]), ""), value) for value in held],
        constants=[(tracer.known[value], value) for value in tracer.constants if value in live],
        nodes=nodes,
        outputs=outputs,
        writes=list(writes.items()),
    )
    draws_in_python = drawn != _python_draws()
    if draws_in_python:
        message = "the model draws from `random` or NumPy, so each call is traced and compiled anew"
        warnings.warn(message, PerformanceWarning, stacklevel=5)
    trace = Trace(
        graph,
        arguments,
        {value: tracer.known[value] for value in (*tracer.held, *tracer.constants)},
        all_guards,
        result_layout,
        overwritten,
        changes_objects,
        tracer.others,
        list(tracer.trained.values()),
        is_reusable=state.is_current() and not draws_in_python,
        draws=any(node.draws for node in nodes),
    )
    return trace, [tracer.known[value] for _, value in fed]


def _assignments(tracer: Tracer, state: State, writes: dict[Value, Value]) -> dict[Value, str]:
    """Takes `self.x = new` as a write to the tensor that was there. Returns what is left over."""
    stashed = {}
    for name, old, new in state.changes():
        is_read = isinstance(old, torch.Tensor) and id(old) in tracer.cells
        is_buffer = isinstance(old, torch.Tensor) and any(
            old is x for _, m in state.modules for x in m._buffers.values()
        )
        fits = (
            isinstance(new, FakeTensor)
            and (is_read or is_buffer)
            and (old.dtype, old.shape) == (new.dtype, new.shape)
        )
        if fits and not is_weight(old):
            cell, value = tracer.cell(old), tracer.value(new)
            first = next(first for first, own in tracer.held.items() if own is cell)
            if value is not first:
                writes[first] = value
        else:
            stashed.update({tracer.value(fake): name for fake in _fakes_in(new)})
    return stashed


def _refuse_recurrence(tracer: Tracer, stashed: dict[Value, str], call: Callable[[], Any]) -> None:
    """What a call keeps in a module's attributes is dropped, so the next must not read it."""
    with tracer.running():
        results = _fakes_in(call())
    read = ancestors(map(tracer.value, results)).intersection(stashed)
    if read:
        raise UnsupportedError(
            f"{stashed[read.pop()]} carries a tensor from one call to the next; make it a buffer "
            "of a fixed shape, or an argument and a result"
        )


def _check_guards(nodes: list[Node], replayed: list[Node]) -> None:
    twice = [node for node in set(nodes).intersection(replayed) if node.draws]
    if twice:
        problem = "Python reads a value that depends on what these draw on the devices"
        raise UnsupportedError(_listing(problem, ((f"aten.{node.op}", node) for node in twice)))
    heavy = [node for node in replayed if node.op in HEAVY]
    if heavy:
        message = (
            f"Python reads a value that is computed after {heavy[-1].name}, so PyTorch runs the "
            "model that far on the host at each call"
        )
        warnings.warn(message, PerformanceWarning, stacklevel=6)
