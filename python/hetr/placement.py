"""Where a model runs."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from . import _hetr
from .errors import UsageError

Path = str | os.PathLike[str]


class Placement(TypedDict, total=False):
    """The command's placement flags, as keyword arguments with the same defaults.

    Each may be left out or be `None`. `compile`, `train_step`, `onnx.load` and `language.Engine`
    take them.

    >>> import hetr, torch
    >>> placement = hetr.Placement(devices=["cpu:0", "cpu:1"], shares=[3, 1], memory="1GiB")
    >>> with hetr.compile(torch.nn.Linear(4, 2), **placement) as fast:
    ...     fast.plan(torch.ones(8, 4)).strategy
    'data 3:1 on 2 devices'
    """

    devices: str | Sequence[str] | None
    """The devices to divide the model among, such as `"gpu:0,cpu:0"`. The default is all devices
    of the `nodes`, one for each rank or server, or else one CPU device."""
    split: str | None
    """`auto`, `data`, `tensor`, `pipeline`, `hybrid`, `fsdp`, `zero1`, `zero2`, `sequence`,
    `space`, `expert`, or a mix such as `"data=2,tensor=2"`. The default is `auto`. With `shares`
    or `compress` it is `data`, but `shares` gives a language model a `pipeline`."""
    precision: Literal["f32", "bf16"] | None
    """What matmul, convolution and attention compute in. The default is `f32`."""
    shares: str | Sequence[int] | None
    """The relative speeds of unequal devices, such as `[3, 1]`."""
    micro_batches: int | None
    """Works through each batch in this many parts. The default is up to 2 per pipeline stage."""
    compress: str | None
    """The codec for gradients, such as `"bf16"`."""
    recompute: bool | None
    """Frees most activations, and computes them again for the backward pass."""
    offload: str | None
    """The device that keeps the optimizer's state and computes its updates."""
    tf32: bool | None
    """Lets GPUs round the operands of f32 matmuls and convolutions to TensorFloat-32."""
    memory: int | str | None
    """The most that each device may use, in bytes or as a string such as `"4GiB"`."""
    threads: int | None
    """The threads of each CPU device. By default the cores are divided among the devices."""
    overlap: bool | None
    """Whether transfers run beside kernels. By default they do across hosts and between GPUs."""
    nodes: str | Sequence[str] | None
    """Runs on the machines that run `hetr node` at each `HOST:PORT`; `"local"` is this one."""
    trusted_network: bool | None
    """Between hosts, authenticates but does not encrypt. Overrides `HETR_TRUSTED_NETWORK`."""
    launcher: Literal["threads", "mpi", "spmd"] | None
    """How the devices run. The default is `spmd` in one of several ranks, `mpi` with other hosts,
    and otherwise `threads`."""
    hostfile: Path | None
    """Starts MPI servers on the hosts in this file."""
    interface: str | None
    """The network interface between hosts."""
    attach: str | None
    """Waits at this `HOST:PORT` for servers that you start."""
    mpirun_args: Sequence[str] | None
    """More arguments for mpirun."""
    cluster: Path | None
    """A file that describes the machines, which are otherwise measured."""
    placement: Path | None
    """A file that places ops and parameters by name."""
    trace: Path | None
    """Writes a Chrome trace of all devices to this file."""


def _transformer(placement: Placement) -> _hetr.Transformer:
    return _hetr.Transformer(_flags(placement))


def _flags(placement: Placement) -> list[str]:
    flags = []
    for name, value in placement.items():
        if name not in Placement.__annotations__:
            known = ", ".join(Placement.__annotations__)
            raise UsageError(f"there is no setting {name!r}; there are {known}")
        flag = "--" + name.replace("_", "-")
        items = value if isinstance(value, list | tuple) else [value]
        if value is None:
            continue
        elif name in ("recompute", "tf32"):
            flags += [flag] if value else []
        elif name == "mpirun_args":
            flags += [f"--mpirun-arg={item}" for item in items]
        else:
            text = ",".join(map(str, items))
            flags.append(f"{flag}={text.lower() if isinstance(value, bool) else text}")
    return flags


class Plan:
    """How a call is divided among the devices, and what that costs. `plan()` returns one.

    It prints as a table, and shows in a notebook as a picture.

    >>> import hetr, torch
    >>> fast = hetr.compile(torch.nn.Linear(4, 2), devices="cpu:0,cpu:1", split="data")
    >>> plan = fast.plan(torch.ones(8, 4))
    >>> plan.strategy
    'data on 2 devices'
    >>> plan.to_html().splitlines()[0]
    '<!doctype html>'
    >>> plan.to_placement().splitlines()[-1]
    'split = "data"'
    >>> fast.close()
    """

    strategy: str
    """How the model is divided, in a few words."""

    def __init__(self, program: _hetr.Program) -> None:
        self._program = program
        self.strategy, self._table = program.summary()

    def to_html(self) -> str:
        """A web page with the graph, a timeline and memory use. It measures the devices once."""
        return self._program.page()

    def to_placement(self) -> str:
        """The strategy as a file for `placement=`, like `--pin`. It saves the next run a search."""
        return self._program.pinned()

    def __repr__(self) -> str:
        return f"{self.strategy}\n{self._table}"

    def _repr_html_(self) -> str:
        return (
            '<iframe sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )
