"""Standard ops at sizes and types that the standard's own tests lack."""

from collections.abc import Iterator

import numpy as np

from case import Attribute, RNG, Case, floats, ints, narrow, node, scales, stored


def detection() -> Iterator[Case]:
    corners = RNG.uniform(0, 50, (2, 300, 2))
    boxes = np.concatenate([corners, corners + RNG.uniform(0, 20, (2, 300, 2))], -1)
    boxes, scores = boxes.astype(np.float32), floats(2, 5, 300)
    for most, least, centred in [(7, -9.0, 0), (1 << 60, 0.5, 0), (40, 0.0, 1), (5, 99.0, 0)]:
        settings = stored([most]), stored([0.3], np.float32), np.array([least], np.float32)
        yield node("NonMaxSuppression", boxes, scores, *settings, center_point_box=centred)
    for ratio, mode in [(0, "avg"), (2, "avg"), (0, "max")]:
        for centres in ("half_pixel", "output_half_pixel"):
            yield node(
                "RoiAlign",
                *(floats(2, 3, 20, 24), boxes[0, :9] - 4, ints(2, 9, dtype=np.int64)),
                output_height=3,
                output_width=2,
                spatial_scale=0.5,
                mode=mode,
                sampling_ratio=ratio,
                coordinate_transformation_mode=centres,
            )


def selection() -> Iterator[Case]:
    for mask in (floats(7, 3, 5) > 0.5, floats(9) > 9, floats(4, 1) * ints(2, 4, 1)):
        yield node("NonZero", mask.astype(np.float32))
    yield node("Compress", floats(4, 9, 2), floats(7) > 0, axis=1)
    for order in (0, 1):
        results = "y first inverse counts"
        yield node("Unique", ints(9, 6, 7, dtype=np.int64), sorted=order, results=results)
        yield node(
            "Unique", ints(2, 3, 20, dtype=np.float32), axis=1, sorted=order, results=results
        )
    yield node("Det", floats(3, 6, 6))


def int4() -> Iterator[Case]:
    for signed in (True, False):
        low = -8 if signed else 0
        zero = narrow(ints(low + 16, 5, low=low), signed=signed)
        yield (
            Case(f"int4 round trip {signed}")
            .then("QuantizeLinear", floats(3, 5) / 3, scale := stored(scales(5)), zero, results="q")
            .then("DequantizeLinear", "q", scale, zero)
        )
        for block, rows, has_zero in [(32, 64, False), (64, 100, True), (16, 33, True)]:
            groups = -(-rows // block)
            weights = narrow(ints(low + 16, rows, 7, low=low), signed=signed)
            zeros = [narrow(ints(low + 16, groups, 7, low=low), signed=signed)] * has_zero
            blocks: dict[str, Attribute] = {"axis": 0, "block_size": block, "results": "w"}
            yield (
                Case(f"int4 matmul {signed} {block}", 1e-4)
                .then("DequantizeLinear", weights, stored(scales(groups, 7)), *zeros, **blocks)
                .then("MatMul", floats(4, rows), "w")
            )


def recurrent() -> Iterator[Case]:
    for op, gates, extra in [("LSTM", 4, {}), ("RNN", 1, {}), ("GRU", 3, {})] + [
        ("GRU", 3, {"linear_before_reset": 1})
    ]:
        for batch, size, direction in [
            (1, 20, "forward"),
            (2, 16, "reverse"),
            (13, 5, "bidirectional"),
        ]:
            ways = 1 + (direction == "bidirectional")
            shapes = [(gates * size, 3), (gates * size, size), (2 * gates * size,)]
            weights = [stored(floats(ways, *shape) / 4) for shape in shapes]
            lengths = ints(12, batch, low=1) if batch > 1 else None
            yield node(
                op,
                *(floats(11, batch, 3), *weights, lengths, floats(ways, batch, size)),
                hidden_size=size,
                direction=direction,
                results="y last",
                **extra,
            )


def cases() -> Iterator[Case]:
    for family in (detection, selection, int4, recurrent):
        yield from family()
