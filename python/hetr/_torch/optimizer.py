"""The user's optimizer as the update of a plan. `src/update.rs` reads these types."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import _hetr
from ..errors import UnsupportedError, UsageError
from .capture import Trace
from .graph import Value
from .runner import Program, Runner

OPTIONS = ("nesterov", "maximize", "amsgrad", "decoupled_weight_decay")
NUMBERS = ("lr", "weight_decay", "momentum", "dampening", "betas", "eps")
WITHOUT_EFFECT = ("foreach", "fused", "capturable")
requires_grad = operator.attrgetter("requires_grad")
HOOKS = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")


@dataclass
class Parameter:
    value: Value
    group: int
    options: list[str]
    state: dict[str, tuple[str, torch.dtype]]
    has_gradient: bool


@dataclass
class Training:
    parameters: list[Parameter]
    accumulate: int
    applies: bool
    clip_norm: float | None
    clip_value: float | None


@dataclass(eq=False)
class Step(Program):
    applies: bool
    reached: dict[torch.Tensor, str]
    """The parameters that have a gradient after it, with the names of their variables."""
    new_state: dict[torch.Tensor, dict[str, torch.Tensor]]
    """What the optimizer gets once it has run."""
    reads: list[tuple[int, str, int | None]]
    """Where each setting is: its group, its key, and which of the betas."""


def _step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def check(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        name = f"{kind.__module__}.{kind.__qualname__}"
        raise UnsupportedError(f"hetr runs torch.optim's SGD, Adam and AdamW, not {name}")
    if any(_step_hooks(optimizer)):
        raise UnsupportedError("hetr cannot run the optimizer's step hooks")
    others = optimizer.defaults.keys() - {*OPTIONS, *NUMBERS, *WITHOUT_EFFECT}
    for key in sorted(others):
        if any(group.get(key) for group in optimizer.param_groups):
            raise UnsupportedError(f"hetr cannot honour the option {key} of {kind.__name__}")


class Update:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        accumulate: int,
        clip_norm: float | None,
        clip_value: float | None,
    ) -> None:
        check(optimizer)
        if not isinstance(accumulate, int) or accumulate < 1:
            raise UsageError(f"accumulate must be a whole number from 1, not {accumulate!r}")
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if limit is not None and not limit > 0:
                raise UsageError(f"{name} must be positive, not {limit}")
        self.optimizer, self.accumulate, self.limits = (
            optimizer,
            accumulate,
            (clip_norm, clip_value),
        )
        self.calls = 0
        """Since the last update."""
        self.pending: dict[torch.Tensor, str] = {}
        """The parameters that those calls have left a gradient for."""
        self.parameters: list[torch.Tensor] = []
        self.snapshot: _hetr.Snapshot | None = None
        self.structure: Any = None
        self.generation = 0
        """Counts the changes of the optimizer that a program does not follow by itself."""

    def look_again(self) -> None:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        with torch._C.DisableTorchFunctionSubclass():
            trained = list(map(requires_grad, self.parameters))
        options = [(*map(group.get, OPTIONS), not group.get("momentum")) for group in groups]
        structure = [
            id(optimizer.state),
            [id(group["params"]) for group in groups],
            options,
            trained,
        ]
        if self.snapshot and self.snapshot.is_current() and structure == self.structure:
            return
        check(optimizer)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        structure[-1] = list(map(requires_grad, self.parameters))
        watched: list[Any] = [
            optimizer.state,
            *optimizer.state.values(),
            *(group["params"] for group in groups),
        ]
        self.snapshot, self.structure = (
            _hetr.Snapshot([*watched, *_step_hooks(optimizer)]),
            structure,
        )
        self.generation += 1

    def program(self, runner: Runner, trace: Trace, is_dry: bool) -> Program:
        self.look_again()
        applies = is_dry or self.calls + 1 == self.accumulate
        key = self.generation, applies, *(self.pending.values() if applies else ())
        if key not in trace.programs:
            earlier, trace.programs = trace.programs, {}
            trace.programs = {own: x for own, x in earlier.items() if own[0] == self.generation}
            trace.programs[key] = self.compile(runner, trace, applies, [*earlier.values()])
        step: Step = trace.programs[key][0]
        _refuse_hooks(step.reached)
        return step

    def compile(
        self, runner: Runner, trace: Trace, applies: bool, earlier: list[tuple[Step, Training]]
    ) -> tuple[Step, Training]:
        variables = {trace.held[value]: (name, value) for name, value in trace.graph.variables}
        groups = {
            own: at
            for at, group in enumerate(self.optimizer.param_groups)
            for own in group["params"]
        }
        reached = trace.reached(
            [value for own, (_, value) in variables.items() if own in groups and own.requires_grad]
        )
        pending = {own: name for own, name in self.pending.items() if applies and own in groups}
        for number, (own, name) in enumerate(pending.items()):
            variables.setdefault(
                own, (name, Value(0x7FFF_FFFF - number, own.dtype, tuple(own.shape)))
            )
        chosen = {
            own: pair for own, pair in variables.items() if pair[1] in reached or own in pending
        }
        if not chosen:
            raise UsageError("the loss depends on none of the optimizer's parameters")

        training = Training([], self.accumulate, applies, *self.limits)
        tensors, new_state = {name: own for own, (name, _) in variables.items()}, {}
        for own, (name, value) in chosen.items():
            options, state = self.rule(own, name, groups[own]) if applies else ([], {})
            names = {key: runner.weights.name(f"{name}.{key}", x) for key, x in state.items()}
            tensors.update({names[key]: x for key, x in state.items()})
            new_state[own] = {
                key: x
                for key, x in state.items()
                if self.optimizer.state.get(own, {}).get(key) is not x
            }
            types = {key: (names[key], x.dtype) for key, x in state.items()}
            training.parameters.append(
                Parameter(value, groups[own], options, types, value in reached)
            )

        native = next((step.native for step, own in earlier if own == training), None)
        if native is None:
            native = runner.compile(trace, training, variables=list(variables.values()))
        reads: list[tuple[int, str, int | None]] = []
        for setting in native.settings:
            _, group, key = setting.split(".")
            reads.append(
                (int(group), "betas", int(key[-1]) - 1)
                if "beta" in key
                else (int(group), key, None)
            )
        names_reached = {own: name for own, (name, _) in chosen.items()}
        new_state = {own: state for own, state in new_state.items() if state}
        return Step(native, tensors, applies, names_reached, new_state, reads), training

    def rule(
        self, parameter: torch.Tensor, name: str, at: int
    ) -> tuple[list[str], dict[str, torch.Tensor]]:
        """The options and the state of a parameter, with zeros for the state that it lacks."""
        group, have = self.optimizer.param_groups[at], self.optimizer.state.get(parameter, {})
        options = [option for option in OPTIONS if group.get(option)]
        if isinstance(self.optimizer, torch.optim.SGD):
            keys = ["momentum_buffer"] if group["momentum"] else []
            is_first = have.get("momentum_buffer") is None
            options += ["first"] if not keys or (is_first and group["dampening"]) else []
        else:
            keys = ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * ("amsgrad" in options)]
            options.append("adam")
        state = {}
        for key in keys:
            shape, dtype = (
                ((), torch.float32) if key == "step" else (parameter.shape, parameter.dtype)
            )
            with torch.inference_mode(False):
                state[key] = (
                    torch.zeros(shape, dtype=dtype, device="cpu")
                    if have.get(key) is None
                    else have[key]
                )
            if state[key].shape != shape:
                raise UsageError(
                    f"the {key} of {name} is {list(state[key].shape)}, not {list(shape)}"
                )
        return options, state

    def settings(self, program: Program) -> list[float]:
        assert isinstance(program, Step)
        groups = self.optimizer.param_groups
        return [
            float(groups[at][key] if beta is None else groups[at][key][beta])
            for at, key, beta in program.reads
        ]

    def discard(self, runner: Runner) -> None:
        """Drops the gradients that have accumulated."""
        for parameter, name in self.pending.items():
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            zeros = torch.zeros(parameter.shape, dtype=dtype, device="cpu")
            runner.transformer.put(f"{name}.grad", zeros, False)
        self.calls, self.pending = 0, {}

    def has_run(self, program: Program) -> None:
        assert isinstance(program, Step)
        if not program.applies:
            self.calls += 1
            self.pending.update(program.reached)
            return
        self.calls, self.pending = 0, {}
        for parameter, state in program.new_state.items():
            self.optimizer.state[parameter].update(state)
            # If the state were cleared now, it would look as it did before.
            self.snapshot = None
        # Schedulers warn if they step before the optimizer has.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]


def _refuse_hooks(names: dict[torch.Tensor, str]) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        if any(any(map(hooks, names)) for hooks in HOOKS):
            hooked = [name for x, name in names.items() if any(hooks(x) for hooks in HOOKS)]
            raise UnsupportedError(f"hetr cannot run the backward hooks of {', '.join(hooked)}")
