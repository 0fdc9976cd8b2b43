"""Runs a function of modules on the devices: finds or makes its trace, and then its program."""

from __future__ import annotations

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils.dlpack import from_dlpack

from .. import _hetr
from ..errors import PerformanceWarning, UsageError
from ..placement import Placement, Plan, _transformer
from . import tree
from .capture import Trace, adopt, capture, objects_among
from .modules import State
from .weights import Retyped, Weights

MAX_STATES = 8
MAX_SHAPES = 128
MAX_BRANCHES = 4
"""How many traces are kept for one set of shapes, between which guards decide."""
MISSES_TO_WARN = 16

Traces = OrderedDict[Any, list[Trace]]


@dataclass(eq=False)
class Program:
    native: _hetr.Program
    tensors: dict[str, torch.Tensor]
    """What each of its variables stands for."""


class Update(Protocol):
    """What turns a trace into a step of training."""

    def program(self, runner: Runner, trace: Trace, is_dry: bool) -> Program: ...
    def settings(self, program: Program) -> list[float]: ...
    def has_run(self, program: Program) -> None: ...


class Runner:
    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[tuple[str, torch.nn.Module]],
        placement: Placement,
        update: Update | None = None,
    ) -> None:
        self.function, self.modules, self.update = function, modules, update
        self.transformer = _transformer(placement)
        self.weights = Weights(self.transformer)
        self.state: State | None = None
        self.states: OrderedDict[Any, tuple[State, Traces]] = OrderedDict()
        """By signature. A state keeps the objects alive whose ids are in that."""
        self.traces: Traces = OrderedDict()
        self.unnamed: dict[int, tuple[str, torch.Tensor]] = {}
        self.latest: Program | None = None
        self.misses = 0

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[torch.Tensor]]:
        """The function's result, and any outputs that the update has added."""
        tensors, layout = tree.flatten((args, kwargs))
        with self.weights.lock:
            results = None
            while results is None:
                trace, inputs, program = self.prepare(tensors, layout)
                results = self.run(trace, inputs, program)
        outputs, count = list(map(from_dlpack, results)), len(trace.graph.outputs)
        result = tree.rebuild(outputs, trace.layout)
        for at, position in enumerate(trace.overwritten, count - len(trace.overwritten)):
            tensors[position].detach().copy_(outputs[at])
        if trace.changes_objects:
            result, changed = result
            for given, new in zip(objects_among((args, kwargs)), changed, strict=True):
                adopt(given, new)
        return result, outputs[count:]

    def run(
        self, trace: Trace, inputs: list[torch.Tensor], program: Program
    ) -> list[_hetr.Output] | None:
        """`None` means that nothing has changed, and that the call is to be made again."""
        native, weights, update = program.native, self.weights, self.update
        if program is not self.latest:
            self.latest = None
            weights.use(program.tensors, native.variables)
            self.latest = program
        inputs = [_plain(tensor) for tensor in inputs]
        try:
            weights.before_call()
        except Retyped:
            self.states.clear()
            self.state = None
            return None
        seed = int(torch.randint(1 << 62, (), device="cpu")) if trace.draws else None
        calls = native.calls
        try:
            return native.run(inputs, update.settings(program) if update else [], seed)
        finally:
            # Ctrl-C may be raised just as a call that has been completed returns.
            if native.calls != calls:
                if update:
                    update.has_run(program)
                weights.after_call()

    def prepare(
        self, tensors: list[torch.Tensor], layout: tree.Layout, is_dry: bool = False
    ) -> tuple[Trace, list[torch.Tensor], Program]:
        trace, inputs = self.trace(tensors, layout)
        if self.update:
            return trace, inputs, self.update.program(self, trace, is_dry)
        if not trace.programs:
            tensors_by_name = {name: trace.held[value] for name, value in trace.graph.variables}
            trace.programs[None] = Program(self.compile(trace), tensors_by_name)
        return trace, inputs, trace.programs[None]

    def trace(
        self, tensors: list[torch.Tensor], layout: tree.Layout
    ) -> tuple[Trace, list[torch.Tensor]]:
        if self.state is None or not self.state.is_current():
            self.state = self.look_again()
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = layout, autocast, *[(tensor.dtype, tensor.shape) for tensor in tensors]
        branches = self.traces.get(key, [])
        # Every branch must see the same draws, or the first would be favoured.
        drawn = torch.get_rng_state() if branches and branches[0].guards else None
        for trace in branches:
            inputs = trace.inputs(tensors)
            if inputs is not None:
                self.traces.move_to_end(key)
                return trace, inputs
            if drawn is not None:
                torch.set_rng_state(drawn)

        trace, inputs = _hetr.show_tracing(
            partial(capture, self.function, self.state, tensors, layout, self.update is not None)
        )
        trace.graph.variables = [
            (
                self.weights.name(name or self.made_up_name(trace.held[value]), trace.held[value]),
                value,
            )
            for name, value in trace.graph.variables
        ]
        self.misses += bool(branches) or not trace.is_reusable
        if self.misses == MISSES_TO_WARN:
            self.misses += 1
            message = "a value that Python reads or sets keeps changing, so calls are compiled anew"
            warnings.warn(message, PerformanceWarning, stacklevel=5)
        if trace.is_reusable:
            self.traces[key] = [trace, *branches[: MAX_BRANCHES - 1]]
            if len(self.traces) > MAX_SHAPES:
                self.traces.popitem(last=False)
        return trace, inputs

    def look_again(self) -> State:
        state = State(self.modules)
        if self.state and state.names != self.state.names:
            self.states.clear()
        signature = state.signature()
        self.traces = self.states.setdefault(signature, (state, OrderedDict()))[1]
        self.states.move_to_end(signature)
        if len(self.states) > MAX_STATES:
            self.states.popitem(last=False)
        return state

    def made_up_name(self, tensor: torch.Tensor) -> str:
        return self.unnamed.setdefault(id(tensor), (f"tensor.{len(self.unnamed)}", tensor))[0]

    def compile(self, trace: Trace, training: Any = None, **changes: Any) -> _hetr.Program:
        """`changes` replace parts of the graph."""
        return self.transformer.compile(dataclasses.replace(trace.graph, **changes), training)

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
        with self.weights.lock:
            if args or kwargs:
                return Plan(self.prepare(*tree.flatten((args, kwargs)), is_dry=True)[2].native)
            if self.latest is None:
                raise UsageError("there is no plan before the first call; pass `plan` a batch")
            return Plan(self.latest.native)

    def close(self) -> None:
        with self.weights.lock:
            try:
                self.weights.fetch()
            finally:
                self.transformer.close()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    return tensor.contiguous()
