"""Keeps PyTorch's tensors and the devices' variables the same. A tensor is in one of three states.

- Lent: one CPU of this process holds all of it, and works in the tensor's own memory.
- Away: the devices have it, and the tensor is a stand-in. Its first use brings it home.
- Home: it is an ordinary tensor. The next call sends it if it has changed, and then it goes away.
  While something else shares its memory, as a `state_dict()` does, it stays and is copied instead.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import _hetr
from .._arrays import plain
from ..errors import Error, PerformanceWarning, UnsupportedError

WORTH_A_WARNING = 16 << 20
METADATA = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in """shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_meta
        is_cpu is_cuda is_sparse is_nested is_quantized itemsize nbytes""".split()
    ),
    *(
        getattr(torch.Tensor, name)
        for name in """size dim numel nelement stride is_contiguous element_size is_complex
        is_floating_point __len__ __hash__""".split()
    ),
    torch.numel,
    torch.is_floating_point,
    torch.is_complex,
}


class Retyped(Exception):
    """A tensor no longer has the dtype or the shape that it was traced with."""


class Away(torch.Tensor):
    """The class of a tensor while the devices have its value."""

    _hetr_slot: Slot

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func is torch.Tensor.copy_ and isinstance(args[0], Away) and len(args) > 1:
            source = bring_home(args[1])
            if (
                isinstance(source, torch.Tensor)
                and source.shape == args[0].shape
                and not source.is_meta
            ):
                bring_home(args[0], is_overwritten=True)
        for leaf in tree_leaves((args, kwargs)):
            bring_home(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        raise Error(
            f"{func} reads a tensor that is on hetr's devices in a way that hetr cannot follow; "
            "use its `detach()`, or call `fetch()` on the step or the compiled module first"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return bring_home(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return bring_home(self).__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(bring_home(self))


@functools.cache
def _away_class(original: type) -> type:
    return Away if original is torch.Tensor else type(original.__name__, (Away, original), {})


def bring_home(tensor: Any, is_overwritten: bool = False) -> Any:
    if isinstance(tensor, Away):
        tensor._hetr_slot.come_home(is_overwritten)
    return tensor


@dataclass(eq=False)
class Devices:
    """What all slots share. It knows none of them, so it ends with the last that is away."""

    transformer: _hetr.Transformer
    lock: threading.RLock = field(default_factory=threading.RLock)
    is_settled: bool = False
    """Whether all tensors that the next call uses are lent or away."""


@dataclass(eq=False)
class Slot:
    """A variable, and the tensor that it stands for."""

    devices: Devices
    name: str
    tensor: torch.Tensor
    is_written: bool = False
    address: int | None = None
    """Of its memory, while that is lent."""
    checksum: int | None = None
    """Of the value that the devices have, unless they have written it since."""
    kept: tuple[torch.Tensor, type] | None = None
    """The real tensor and its class, while it is away."""

    def send(self) -> None:
        tensor = bring_home(self.tensor)
        value = plain(tensor)
        checksum = None if self.checksum is None else _hetr.checksum(value)
        if checksum is None or checksum != self.checksum:
            is_own = value.data_ptr() == tensor.data_ptr()
            is_lent = self.devices.transformer.put(self.name, value, is_own)
            self.address = tensor.data_ptr() if is_lent else None
            self.checksum = None if is_lent else _hetr.checksum(value)

    def receive(self, tensor: torch.Tensor) -> None:
        value = tensor.detach()
        value = (
            value
            if value.is_contiguous()
            else torch.empty_like(value, memory_format=torch.contiguous_format)
        )
        try:
            self.devices.transformer.fetch(self.name, value)
        except Error as error:
            raise type(error)(f"the value of {self.name} is on the devices, and {error}") from None
        self.checksum = _hetr.checksum(value)
        if not tensor.is_contiguous():
            tensor.detach().copy_(value)

    def is_shared(self) -> bool:
        """Whether anything else can reach its memory. The tensor and `storage` are two users."""
        storage = self.tensor.untyped_storage()
        users = torch._C._storage_Use_Count(storage._cdata)
        # All who ask get the same Python object, so its holders count as one user.
        fresh = torch.empty(0, device="cpu")
        unheld = fresh.untyped_storage()
        users += sys.getrefcount(storage) - sys.getrefcount(unheld)
        return users > 2 or self.tensor._use_count() > 1 or storage.is_shared()

    def go_away(self) -> bool:
        tensor = self.tensor
        with torch.inference_mode(False):
            stand_in = torch.Tensor._make_wrapper_subclass(
                Away,
                tensor.shape,
                tensor.stride(),
                dtype=tensor.dtype,
                # PyTorch would let `other.data = stand_in` take the missing memory of a CPU tensor.
                device=torch.device("meta"),
                dispatch_device=True,
                requires_grad=tensor.requires_grad,
            )
        try:
            with torch._C.DisableTorchFunctionSubclass():
                stand_in.grad = tensor.grad
                torch._C._set_throw_on_mutable_data_ptr(stand_in)
                torch._C._swap_tensor_impl(tensor, stand_in)
        except RuntimeError:
            return False
        stand_in.__class__ = torch.Tensor  # type: ignore[assignment]
        self.kept = stand_in, type(tensor)
        tensor.__class__, tensor._hetr_slot = _away_class(type(tensor)), self  # type: ignore[attr-defined]
        if self.is_written:
            stand_in.data = torch.empty(0, dtype=stand_in.dtype, device="cpu")
        return True

    def come_home(self, is_overwritten: bool = False) -> None:
        tensor = self.tensor
        with (
            self.devices.lock,
            torch.inference_mode(False),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            if self.kept is None:
                return
            real, original = self.kept
            if self.is_written:
                value = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
                )
                self.checksum = None
                if not is_overwritten:
                    self.receive(value)
                real.data = value
            torch._C._swap_tensor_impl(tensor, real)
            del tensor._hetr_slot  # type: ignore[attr-defined]
            tensor.__class__, self.kept = original, None
            self.devices.is_settled = False


class Weights:
    """The variables of one transformer."""

    def __init__(self, transformer: _hetr.Transformer) -> None:
        self.devices = Devices(transformer)
        self.lock = self.devices.lock
        self.types: dict[str, tuple[torch.dtype, torch.Size]] = {}
        self.slots: dict[str, Slot] = {}
        self.active: list[Slot] = []
        """Those that the next call uses."""
        self.lent = _hetr.Layouts(torch.Tensor, [])
        self.lent_and_written: list[torch.Tensor] = []
        self.shared: list[Slot] = []
        self.has_warned = False

    def name(self, wanted: str, tensor: torch.Tensor) -> str:
        """A variable keeps its type, so a tensor that has changed its own needs another name."""
        own = tensor.dtype, tensor.shape
        while self.types.setdefault(wanted, own) != own:
            wanted += "'"
        return wanted

    def use(self, tensors: dict[str, torch.Tensor], is_written: dict[str, bool]) -> None:
        """Says which tensor each variable of the next calls stands for."""
        tensors = {name: tensor for name, tensor in tensors.items() if name in is_written}
        for name, tensor in tensors.items():
            slot = self.slots.get(name)
            if slot is None or slot.tensor is not tensor:
                if slot:
                    slot.come_home()
                slot = self.slots[name] = Slot(self.devices, name, tensor)
            slot.is_written |= is_written[name]
        self.active = [self.slots[name] for name in tensors]
        self.devices.is_settled = False
        _refuse_overlaps(self.active)

    def before_call(self) -> None:
        devices = self.devices
        if devices.is_settled and self.lent.is_current():
            return
        devices.is_settled, home = False, [slot for slot in self.active if not slot.kept]
        if any(
            (x.tensor.dtype, x.tensor.shape) != self.types[x.name] or not x.tensor.is_cpu
            for x in home
        ):
            raise Retyped
        for slot in home:
            if slot.address != slot.tensor.data_ptr() or not slot.tensor.is_contiguous():
                slot.send()
        home = [slot for slot in home if slot.address is None]
        # Ranks read a sharded tensor together, so it stays home on all of them or on none.
        written = [(slot.name, slot.is_shared()) for slot in home if slot.is_written]
        staying = set(devices.transformer.marked_anywhere(written))
        self.shared = [x for x in home if x.name in staying or x.is_shared() or not x.go_away()]
        lent = [slot for slot in self.active if slot.address is not None]
        self.lent = _hetr.Layouts(torch.Tensor, [slot.tensor for slot in lent])
        self.lent_and_written = [
            slot.tensor for slot in lent if slot.is_written and slot.tensor.requires_grad
        ]
        devices.is_settled = not self.shared
        self.warn()

    def after_call(self) -> None:
        # A backward pass that began before the call must notice.
        torch.autograd.graph.increment_version(self.lent_and_written)
        for slot in self.shared:
            if slot.is_written:
                slot.receive(slot.tensor)
                torch.autograd.graph.increment_version(slot.tensor)

    def warn(self) -> None:
        if (
            not self.has_warned
            and sum(slot.tensor.nbytes for slot in self.shared) > WORTH_A_WARNING
        ):
            self.has_warned = True
            largest = max(self.shared, key=lambda slot: slot.tensor.nbytes)
            message = (
                f"something shares the memory of {largest.name}, as a state_dict() does, so each "
                "call has to keep that up to date; delete it, or keep a copy instead"
            )
            warnings.warn(message, PerformanceWarning, stacklevel=5)

    def fetch(self) -> None:
        for slot in self.slots.values():
            slot.come_home()


def _refuse_overlaps(slots: Iterable[Slot]) -> None:
    """Two variables would each miss what is written to the other."""
    plain_ones = (
        slot for slot in slots if not isinstance(slot.tensor, Away) and slot.tensor.numel()
    )
    dense = sorted(
        (slot for slot in plain_ones if slot.tensor.is_contiguous()),
        key=lambda slot: slot.tensor.data_ptr(),
    )
    for a, b in zip(dense, dense[1:], strict=False):
        if (
            a.is_written or b.is_written
        ) and a.tensor.data_ptr() + a.tensor.nbytes > b.tensor.data_ptr():
            raise UnsupportedError(
                f"{a.name} and {b.name} are two tensors in one memory; tie weights by assigning "
                "the parameter itself, not its data"
            )
