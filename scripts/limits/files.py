"""Writes tensor files, graphs in JSON and descriptions of machines into the current folder."""

import json
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np


def write(name: str, content: str | bytes, size: int | None = None) -> str:
    """With a `size`, the rest of the file is a hole."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    if size is not None:
        os.truncate(name, size)
    return name


def empty_npy(shape: Sequence[int], header_bytes: int = 116) -> str:
    """Has room for all its elements, which are bytes."""
    header = str({"descr": "|u1", "fortran_order": False, "shape": tuple(shape)})
    start = b"\x93NUMPY\2\0" + struct.pack("<I", header_bytes)
    start += header.ljust(header_bytes - 1).encode() + b"\n"
    return write("x.npy", start, len(start) + int(np.prod(shape)))


def empty_idx(shape: Sequence[int]) -> str:
    start = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)
    return write("x.idx", start, len(start) + int(np.prod(shape)))


def empty_safetensors(shape: Sequence[int], header_bytes: int = 0) -> str:
    size = int(np.prod(shape))
    header = json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}})
    start = struct.pack("<Q", header_bytes or len(header)) + header.encode()
    return write("x.safetensors", start, 8 + (header_bytes or len(header)) + size)


def arrays(form: str, named: dict[str, np.ndarray]) -> str:
    """Floats as `npz`, `zipped.npz` or `safetensors`."""
    name = f"data.{form}"
    if form != "safetensors":
        (np.savez if form == "npz" else np.savez_compressed)(name, **named)
        return name
    header, end = {}, 0
    for key, array in named.items():
        offsets = [end, end := end + array.nbytes]
        header[key] = {"dtype": "F32", "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with open(name, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(array.data for array in named.values())
    return name


def graph(shape: Sequence[int], ops: int = 1) -> str:
    """A chain of ops on the input `x`."""
    axes = [{"name": f"a{at}", "length": {"fixed": length}} for at, length in enumerate(shape)]
    kind = {"dtype": "f32", "axes": list(range(len(shape)))}
    first = {"name": "x", "is": {"op": {"input": {"name": "x"}}}, "operands": [], **kind}
    add = {"op": {"elementwise": {"binary": "add"}}}
    others = [{"name": f"n{at}", "is": add, "operands": [at, 0], **kind} for at in range(ops)]
    head = {"format": "hetr-graph", "version": 1, "seed": 0, "streams": 0, "devices": []}
    return write("graph.json", json.dumps({**head, "axes": axes, "ops": [first, *others]}))


def cluster(hosts: int, devices: int = 1) -> str:
    cpu = f'cpu = {{ compute = "400 GFLOP/s", bandwidth = "40 GB/s", count = {devices} }}'
    return write(
        "cluster.toml", "".join(f'[[hosts]]\nname = "h{at}"\n{cpu}\n' for at in range(hosts))
    )


def placement(patterns: Iterable[str]) -> str:
    rules = (f'[[place]]\nops = "{pattern}"\ndevices = "cpu:0"\n' for pattern in patterns)
    return write("placement.toml", "".join(rules))


def cpus(count: int) -> str:
    return ",".join(f"cpu:{at}" for at in range(count))
