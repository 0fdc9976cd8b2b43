"""Records the ATen ops that Python code runs on tensors without contents.

It runs below autograd, where attention, linear layers and cross-entropy still arrive whole. An op
that the table lacks is decomposed until the table has its parts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .. import _hetr
from ..errors import UnsupportedError, UsageError
from . import experts, guards, views
from .decompositions import DECOMPOSITIONS, FUNCTIONAL, NoKernel
from .functions import Functions
from .graph import Node, Value, ancestors, producers, substituted
from .methods import Methods
from .modules import State
from .views import Cell

aten = torch.ops.aten
CPU = torch.device("cpu")
OPS = frozenset(_hetr.OPS)
DTYPES = frozenset(getattr(torch, name) for name in _hetr.DTYPES)
READS: dict[OpOverload, Callable[[torch.Tensor], Any]] = {
    aten._local_scalar_dense.default: torch.Tensor.item,
    aten.nonzero.default: torch.nonzero,
}
REPLAYS: dict[str, Any] = {
    "view": views.reshape,
    "_unsafe_view": views.reshape,
    "as_strided": views.strided,
}
MODULE_CALL = torch.nn.Module._call_impl.__code__
NO_SHAPE = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
)


class Stuck(BaseException):
    """An op is missing, and not even the shape of its result is known."""


def name_of(op: OpOverload) -> str:
    return op.name().removeprefix("aten::")


@functools.cache
def is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


class Tracer(TorchDispatchMode):
    def __init__(self, modules: dict[int, str], trains: bool) -> None:
        """`modules` has the name of each by its id."""
        super().__init__()
        self.modules, self.trains = modules, trains
        self.fake_mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
        self.cells: dict[int, Cell] = {}
        self.count = 0
        self.known: guards.Known = {}
        """The real tensors behind values, and what guards have computed from them."""
        self.held: dict[Value, Cell] = {}
        """The tensors that it found outside the arguments, such as parameters, by first value."""
        self.constants: list[Value] = []
        self.guards: list[guards.Guard] = []
        self.missing: list[Node] = []
        self.active: list[OpOverload] = []
        """The ops that are being decomposed, outermost first."""
        self.caller = sys._getframe(1)
        self.module = ""
        """The name of the one that is running."""
        self.functions = Functions()
        self.others: list[State] = []
        """That of the modules which it has met besides `modules`, as a loss may close over."""
        self.trained: dict[int, tuple[torch.Tensor, bool]] = {}
        """The tensors whose `requires_grad` has been read, with what it was."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # These would replace whole layers by ops of their own.
            stack.callback(
                torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
            )
            torch.backends.mha.set_fastpath_enabled(False)
            stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
            torch._C._set_mkldnn_enabled(False)
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            stack.enter_context(torch.set_grad_enabled(self.trains))
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            if self.trains:
                stack.enter_context(self.functions.watching())
            stack.enter_context(experts.as_one_op())
            stack.enter_context(Methods(self))
            stack.enter_context(self)
            yield

    # Values and the tensors that stand for them.

    def new_value(self, like: torch.Tensor | Value, node: Node | None = None) -> Value:
        self.count += 1
        return Value(self.count, like.dtype, tuple(like.shape), node)

    def source(self, tensor: torch.Tensor) -> Cell:
        """A cell for a real tensor."""
        if tensor.device != CPU or tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(
                f"a {tensor.layout} tensor is on {tensor.device}; keep the model and its inputs "
                "dense and on the CPU, and name GPUs in `devices`"
            )
        with self.fake_mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        cell = self.cells[id(fake)] = Cell(fake, self.new_value(fake))
        self.known[cell.value] = tensor
        return cell

    def cell(self, tensor: torch.Tensor) -> Cell:
        if id(tensor) not in self.cells:
            if isinstance(tensor, fake_tensor.FakeTensor):
                raise UsageError("the model has kept a tensor from an earlier trace")
            if self.active:
                return self.constant(tensor)
            cell = self.cells[id(tensor)] = self.source(tensor)
            self.held[cell.value] = cell
        return self.cells[id(tensor)]

    def constant(self, tensor: torch.Tensor) -> Cell:
        cell = self.source(tensor.clone(memory_format=torch.contiguous_format))
        self.constants.append(cell.value)
        return cell

    def value(self, tensor: torch.Tensor) -> Value:
        return self.cell(tensor).read(self)

    def append(self, node: Node, like: Value) -> Value:
        node.results.append(self.new_value(like, node))
        return node.results[0]

    # What becomes of an op.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return CPU
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return (self.cells.get(id(args[0])) or self.constant(args[0])).fake
        if not self.active:
            self.module = self.running_module()

        def fakes(argument: Any) -> Any:
            return substituted(argument, torch.Tensor, lambda tensor: self.cell(tensor).fake)

        args, kwargs = fakes(args), {key: fakes(x) for key, x in (kwargs or {}).items()}
        # Decompositions may lead back to their op, and do so to stop at the table.
        is_circular = op in self.active and not is_composite(op)
        self.active.append(op)
        try:
            return self.dispatch(op, args, kwargs, is_circular)
        except NoKernel as reason:
            return self.record(op, args, kwargs, str(reason))
        finally:
            self.active.pop()

    def dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any], is_circular: bool) -> Any:
        if op in READS:
            return self.read(args[0], READS[op])
        if op is aten.as_strided.default and not is_circular:
            return self.as_strided(*args, **kwargs)
        if op in DECOMPOSITIONS and not is_circular:
            with self:
                result = DECOMPOSITIONS[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if name_of(op) in OPS:
            return self.record(op, args, kwargs)
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self.reshape_in_place(op, args, kwargs)
        if op._schema.is_mutable:
            return self.mutate(op, args, kwargs)
        decomposition = decomposition_table.get(op) or getattr(op, "impl_aten", None)
        if decomposition is None or is_circular:
            raise NoKernel
        with self:
            result = decomposition(*args, **kwargs)
            if result is NotImplemented:
                raise NoKernel
            return result if op.is_view else self.unshared(result, args)

    def unshared(self, result: Any, args: Any) -> Any:
        """A decomposition may return a view where its op returns a copy."""
        owners = {self.cell(x).chain()[-1] for x in args if isinstance(x, torch.Tensor)}
        if isinstance(result, torch.Tensor) and self.cell(result).chain()[-1] in owners:
            return result.clone()
        return result

    def running_module(self) -> str:
        running = []
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.caller:
            running += [frame.f_locals["self"]] if frame.f_code is MODULE_CALL else []
            frame = frame.f_back
        name = ""
        for module in reversed(running):
            if id(module) not in self.modules:
                self.others.append(State([(name, module)]))
                self.modules.update({id(own): path for path, own in self.others[-1].modules})
            name = self.modules[id(module)]
        return name

    def record(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], lacks: str | None = None
    ) -> Any:
        name, custom = name_of(op), self.functions.custom()
        given = dict(zip((own.name for own in op._schema.arguments), args, strict=False)) | kwargs
        arguments = {
            own.name: substituted(given.get(own.name, own.default_value), torch.Tensor, self.value)
            for own in op._schema.arguments
        }
        is_detached = name == "detach" or not self.functions.has_gradients()
        node = Node(self.module, name, REPLAYS.get(name, op), arguments, is_detached, custom=custom)
        node.draws = (
            torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0
        )
        called = str(self.active[0].overloadpacket)
        if lacks is not None:
            lacks = lacks or "with a generator" * (arguments.get("generator") is not None)
            node.missing = f"{called} {lacks}".strip()
        try:
            with self.fake_mode:
                result = op(*args, **kwargs)
        except NO_SHAPE:
            node.missing = node.missing or called
            self.missing.append(node)
            raise Stuck from None
        for fake in result if isinstance(result, list | tuple) else [result]:
            if isinstance(fake, torch.Tensor):
                node.results.append(self.new_value(fake, node))
                parent = self.cell(args[0]) if name in views.VIEWS else None
                self.cells[id(fake)] = Cell(
                    fake, node.results[-1], parent, node, parent.value if parent else None
                )
        odd = [x.dtype for x in (*node.operands(), *node.results) if x.dtype not in DTYPES]
        if odd and not node.missing:
            node.missing = f"{called} on {odd[0]}"
        if node.missing:
            self.missing.append(node)
            # What it writes, or returns besides tensors, would be wrong unnoticed.
            if op._schema.is_mutable or (op._schema.returns and not node.results):
                raise Stuck
        return result

    def read(self, tensor: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> Any:
        value = self.value(tensor)
        steps = producers(ancestors([value], lambda own: own not in self.known))
        guard = guards.Guard(steps, value, read)
        result = guard.evaluate(self.known)
        guard.expected = guards.summary(result)
        self.guards.append(guard)
        if not isinstance(result, torch.Tensor):
            return result
        cell = self.source(result)
        guard.fed = cell.value
        return cell.fake

    def as_strided(
        self, x: torch.Tensor, size: Any, stride: Any, storage_offset: int | None = None
    ) -> Any:
        """As a view of all the memory that `x` lies in, in the order in which that is stored."""
        cell = self.cell(x)
        owner = cell.chain()[-1].fake
        with self:
            flat = owner.permute(
                sorted(range(owner.ndim), key=lambda axis: -owner.stride()[axis])
            ).view(-1)
            flat = flat.detach() if cell.is_detached() else flat
        offset = x.storage_offset() if storage_offset is None else storage_offset
        return self.record(aten.as_strided.default, [flat, size, stride, offset], {})

    def functional(self, op: OpOverload) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        packet = getattr(getattr(torch.ops, op.namespace), FUNCTIONAL.get(name, name), None)
        if packet is None:
            raise NoKernel
        return packet

    def mutate(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op in place or with `out=`, as its functional form and a write."""
        written = [
            own for own in op._schema.arguments if own.alias_info and own.alias_info.is_write
        ]
        if all(own.kwarg_only for own in written):
            targets = [kwargs[own.name] for own in written]
            kwargs = {
                key: x for key, x in kwargs.items() if all(key != own.name for own in written)
            }
        elif (
            len(written) == 1
            and op.overloadpacket.__name__.endswith("_")
            and isinstance(args[0], torch.Tensor)
        ):
            targets = [args[0]]
        else:
            raise NoKernel
        with self:
            results = self.functional(op)(*args, **kwargs)
            results = results if isinstance(results, tuple) else [results]
            for target, result in zip(targets, results, strict=True):
                if result.shape != target.shape:
                    raise UnsupportedError(
                        f"{op.overloadpacket} would resize a tensor of {list(target.shape)}"
                    )
            results = [
                result.to(target.dtype) for target, result in zip(targets, results, strict=True)
            ]
        for target, result in zip(targets, results, strict=True):
            self.cell(target).write(self.value(result), self.functions.has_gradients(), self)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def in_place_of(self, old: Value, new: Value) -> Value:
        if not self.trains:
            return new
        new = self.append(Node(self.module, "detach", aten.detach, {"self": new}, True), new)
        if not self.weights_behind(old):
            return new
        arguments = {"self": old, "src": new}
        return self.append(
            Node(self.module, "overwrite", lambda self, src: src, arguments, False), new
        )

    def weights_behind(self, value: Value) -> list[torch.Tensor]:
        """Those that a gradient of it would reach, unless they are frozen."""
        found = ancestors([value], is_differentiable).intersection(self.held)
        return [self.known[own] for own in found if is_weight(self.known[own])]

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, fake_tensor.FakeTensor):
            if tensor.requires_grad or not self.trains:
                return tensor.requires_grad
            weights = self.weights_behind(self.value(tensor))
        else:
            weights = [tensor]
        self.trained.update({id(own): (own, own.requires_grad) for own in weights})
        return any(own.requires_grad for own in weights)

    def set_data(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        if (tensor.dtype, tensor.shape) != (new.dtype, new.shape):
            where = self.running_module() or "the model"
            raise UnsupportedError(f"{where} sets a tensor's `data` to another dtype or shape")
        with _disable_current_modes():
            value = self.in_place_of(self.value(tensor), self.value(new))
        if isinstance(tensor, fake_tensor.FakeTensor):
            self.cells[id(tensor)] = Cell(tensor, value)
        else:
            self.cell(tensor).value = value

    def reshape_in_place(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """`squeeze_` and its like: the tensor becomes a view of what it was."""
        tensor, cell = args[0], self.cell(args[0])
        if op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            raise NoKernel
        if sum(own is cell for own in self.cells.values()) > 1:
            raise NoKernel("on a parameter or a buffer")
        with self.fake_mode:
            cell.fake = aten.alias(tensor)
        self.cells[id(cell.fake)] = cell
        with self:
            view = self.cell(self.functional(op)(cell.fake, *args[1:], **kwargs))
        with self.fake_mode:
            op(*args, **kwargs)
        self.cells[id(tensor)] = dataclasses.replace(view, fake=tensor)
        return tensor


def is_differentiable(value: Value) -> bool:
    return value.dtype.is_floating_point and not (value.node and value.node.is_detached)


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
