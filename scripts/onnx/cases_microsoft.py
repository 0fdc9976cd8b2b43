"""The ops of com.microsoft that ONNX Runtime runs on a CPU."""

from collections.abc import Iterator

import numpy as np

from case import Attribute, Operand, Case, Stored, floats, ints, narrow, node, scales, stored


def op(name: str, *operands: Operand, **attributes: Attribute) -> Case:
    return node(f"com.microsoft.{name}", *operands, **attributes)


def weight(*shape: int) -> Stored:
    return stored(floats(*shape) / 3)


def fused() -> Iterator[Case]:
    x = floats(4, 3, 8)
    yield from (op("Gelu", x), op("QuickGelu", x, alpha=1.2), op("FastGelu", x))
    yield from (op("BiasGelu", x, weight(8)), op("FastGelu", x, weight(8)))
    yield op("FusedMatMul", x, floats(4, 5, 8), transB=1, alpha=0.5)
    yield op(
        "FusedMatMul", floats(8, 4, 3), floats(8, 4, 5), transA=1, transBatchA=1, transBatchB=1
    )
    yield op("FusedGemm", x[0], weight(5, 8), weight(5), transB=1, activation="Relu")
    leak = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    yield op("FusedGemm", x[0], weight(8, 5), weight(5), **leak)
    image, layer = floats(3, 4, 6, 6), (weight(4, 4, 3, 3), weight(4))
    yield op("FusedConv", image, *layer, image, pads=[1] * 4, activation="Relu")
    for name in ("Clip", "HardSigmoid"):
        yield op("FusedConv", image, *layer, activation=name, activation_params=[0.2, 0.6])
    norm = floats(4, 3, 8), weight(8)
    yield op("SkipLayerNormalization", x, *norm, weight(8), weight(8), results="y - - sum")
    yield op("SkipLayerNormalization", x, floats(3, 8), weight(8), epsilon=0.1)
    yield op("SkipSimplifiedLayerNormalization", x, *norm, weight(8), results="y - - sum")
    yield node("SimplifiedLayerNormalization", x, weight(8), epsilon=0.1)
    ids, tables = (ints(9, 3, 5), ints(2, 3, 5)), [weight(9, 8), weight(6, 8), weight(2, 8)]
    mask = (np.arange(5) < ints(6, 3, 1, low=1)).astype(np.int32)
    embedding = *ids, *tables, weight(8), weight(8), mask
    yield op("EmbedLayerNormalization", *embedding, results="y lengths sum")
    yield op("EmbedLayerNormalization", *embedding, ints(6, 3, 5), results="y lengths")
    yield op("CDist", x[0], x[1], metric="euclidean")


def attention() -> Iterator[Case]:
    x, layer, lengths = floats(3, 5, 8), (weight(8, 24), weight(24)), ints(6, 3, low=2)
    padding = (np.arange(5) < lengths[:, None]).astype(np.int32)
    both_ends = np.concatenate([lengths, [0, 1, 1]]).astype(np.int32)
    for mask in (None, lengths, both_ends, padding, padding[:, None].repeat(5, 1)):
        yield op("Attention", x, *layer, mask, num_heads=2)
    yield op("Attention", x, *layer, padding, None, floats(1, 2, 5, 5), num_heads=2, scale=0.3)
    yield op("Attention", x, weight(8, 20), weight(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12])
    causal = {"num_heads": 2, "unidirectional": 1}
    for count in (1, 5):
        past = floats(2, 3, 2, 4, 4)
        yield op("Attention", x[:, :count], *layer, None, past, **causal, results="y present")
        q, k, v = floats(3, 3, count, 8)
        results = "y keys values"
        yield op("MultiHeadAttention", q, k, v, *[None] * 3, *past, **causal, results=results)
    bytes_ = ints(256, 3, 5, 8, dtype=np.uint8), stored(ints(60, 8, 24, low=-60), np.int8)
    ranges = stored(scales()), stored(scales(24) / 3), padding, stored(120, np.uint8)
    yield op("QAttention", *bytes_, weight(24), *ranges, num_heads=2)
    cross = floats(3, 2, 8), x, floats(3, 5, 12)
    yield op("MultiHeadAttention", *cross, weight(28), padding, floats(3, 2, 2, 5), num_heads=2)
    yield op("MultiHeadAttention", x, x, x, None, lengths, **causal)
    yield op("MultiHeadAttention", cross[0], *floats(2, 3, 2, 5, 4), num_heads=2)
    tables = weight(9, 2), weight(9, 2)
    yield op("RotaryEmbedding", x, ints(9, 3, 5, dtype=np.int64), *tables)
    yield op("RotaryEmbedding", floats(3, 2, 5, 4), np.array([3]), *tables, interleaved=1)
    part = {"num_heads": 1, "rotary_embedding_dim": 4}
    yield op("RotaryEmbedding", x, ints(9, 3, 5, dtype=np.int64), *tables, **part)


def grouped(
    lengths: list[int], count: int, room: int, *more: Operand, **attributes: Attribute
) -> Case:
    """`count` new tokens bring sequences to these lengths, in a cache that has this room."""
    batch, sizes = len(lengths), {"num_heads": 4, "kv_num_heads": 2, "results": "y keys values"}
    new = [floats(batch, count, width) for width in (64, 32, 32)]
    operands = [np.concatenate(new, -1), None, None] if attributes.pop("packed", 0) else new
    is_filled = np.arange(room)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - count
    past = floats(2, batch, 2, room, 16) * is_filled
    ends = np.array(lengths, np.int32) - 1, np.array([max(lengths)], np.int32)
    case = op("GroupQueryAttention", *operands, *past, *ends, *more, **sizes, **attributes)
    case.name += f" {lengths} {count} {room}"
    return case


def grouped_attention() -> Iterator[Case]:
    tables = weight(20, 8), weight(20, 8)
    for shape in [([5] * 3, 5, 0), ([7, 3, 5], 1, 6), ([9], 3, 6), ([4, 6], 1, 12), ([5], 5, 8)]:
        yield grouped(*shape)
        yield grouped(*shape, *tables, do_rotary=1, packed=1, local_window_size=2)
        yield grouped(*shape, *tables, do_rotary=1, rotary_interleaved=1, softcap=2.0, scale=0.5)
        yield grouped(*shape, smooth_softmax=1)
        bias = floats(len(shape[0]), 4, shape[1], max(shape[0]))
        yield grouped(*shape, None, None, None, bias, weight(4))


def blocks() -> Iterator[Case]:
    for bits, block, inputs in [(4, 32, 96), (4, 128, 200), (4, 16, 48), (8, 32, 64), (2, 64, 128)]:
        groups = -(-inputs // block)
        quants = stored(ints(256, 19, groups, block * bits // 8), np.uint8)
        packed = stored(ints(256, 19, -(-groups * bits // 8)), np.uint8)
        sizes = {"K": inputs, "N": 19, "bits": bits, "block_size": block}
        layer = floats(4, 2, inputs), quants, stored(scales(19, groups))
        yield op("MatMulNBits", *layer, **sizes, tolerance=1e-4)
        yield op("MatMulNBits", *layer, packed, None, weight(19), **sizes, tolerance=1e-4)
        yield op("MatMulNBits", *layer, **sizes, accuracy_level=4, tolerance=2e-2)
        if bits == 4:
            yield op("MatMulNBits", *layer, stored(floats(19, groups) + 8), **sizes, tolerance=1e-4)
            yield op("MatMulNBits", *layer, None, stored(ints(groups, inputs)), **sizes)
    for kind in (0, 1):
        layer = floats(4, 32), stored(ints(256, 80), np.uint8), stored(scales(3))
        yield op("MatMulBnb4", *layer, K=32, N=5, block_size=64, quant_type=kind)
    picks, factors = ints(6, 4, 3, low=-6), stored(scales(6, 3))
    for signed in (True, False):
        table, zeros = (narrow(ints(8, 6, n) - 4 * signed, signed=signed) for n in (40, 3))
        yield op("GatherBlockQuantized", table, picks, factors, block_size=16)
        yield op("GatherBlockQuantized", table, picks, factors, zeros, block_size=16)
    for bits in (4, 8):
        table, zeros = (stored(ints(256, 6, -(-n * bits // 8)), np.uint8) for n in (48, 3))
        yield op("GatherBlockQuantized", table, picks, factors, block_size=16, bits=bits)
        yield op("GatherBlockQuantized", table, picks, factors, zeros, block_size=16, bits=bits)


def integers(dtype: type) -> Iterator[Case]:
    low = int(np.iinfo(dtype).min)

    def grid(scale: float = 0.03) -> tuple[Stored, Stored]:
        return stored(scale, np.float32), stored(ints(low + 150, low=low + 100), dtype)

    def levels(*shape: int) -> tuple[np.ndarray, Stored, Stored]:
        return ints(low + 256, *shape, low=low, dtype=dtype), *grid()

    # Where a value falls between two levels, they may round it apart.
    def rounding(name: str, *operands: Operand, **attributes: Attribute) -> Case:
        return op(name, *operands, tolerance=1, **attributes)

    yield rounding("QLinearAdd", *levels(4, 3, 5), *levels(5), *grid(0.05))
    yield rounding("QLinearMul", *levels(4, 3, 5), *levels(4, 3, 5), *grid(0.1))
    yield rounding("QLinearSigmoid", *levels(4, 9), *grid(0.01))
    yield rounding("QLinearLeakyRelu", *levels(4, 9), *grid(), alpha=0.3)
    whole = stored(1 / 256, np.float32), stored(low, dtype)
    for opset in (11, 13):
        yield rounding("QLinearSoftmax", *levels(4, 3, 5), *whole, axis=1, opset=opset)
    yield rounding("QLinearConcat", *grid(0.02), *levels(4, 2), *levels(4, 3), axis=1)
    yield rounding("QLinearWhere", floats(4, 3) > 0, *levels(4, 3), *levels(4, 3), *grid(0.02))
    # Without VNNI, ONNX Runtime's sums of large bytes saturate.
    small = stored(ints(60, 4, 4, 3, 3, low=-60), np.int8), stored(scales(4)), stored(0, np.int8)
    for last in (0, 1):
        image, window = levels(3, 4, 4, 4), {"channels_last": last, "kernel_shape": [3, 3]}
        yield rounding("QLinearGlobalAveragePool", *image, *grid(0.01), channels_last=last)
        yield rounding("QLinearAveragePool", *image, *grid(0.01), **window, pads=[1] * 4)
        yield rounding("QLinearConv", *image, *small, *grid(0.2), stored(ints(99, 4)), **window)
    yield op("NhwcMaxPool", levels(3, 4, 4, 2)[0], kernel_shape=[2, 2])
    matrix = stored(ints(60, 5, 8, low=-60), np.int8), stored(scales(5)), stored([0] * 5, np.int8)
    yield op("QGemm", *levels(4, 8), *matrix, stored(ints(999, 5)), transB=1, alpha=0.5)
    yield rounding("QGemm", *levels(4, 8), *matrix, None, *grid(0.1), transB=1)

    shift = 0 if low else 128
    for each in ((), (6,)):
        weights = stored(ints(60, 8, 6, low=-60) + shift, dtype)
        ranges = stored(scales(*each)), stored(ints(5, *each) + shift, dtype)
        yield op("DynamicQuantizeMatMul", floats(4, 3, 8), weights, *ranges, weight(6))
        x, scale, zero = levels(4, 8)
        yield op("MatMulIntegerToFloat", x, weights, scale, ranges[0], zero, ranges[1], weight(6))
    for each in ((), (12,)):
        layers = [stored(ints(60, 2, n, 12, low=-60) + shift, dtype) for n in (5, 3)]
        grids = [stored(scales(2, *each)), stored(np.full((2, *each), shift), dtype)] * 2
        settings = {"hidden_size": 3, "direction": "bidirectional", "results": "y last memory"}
        operands = floats(9, 1, 5), *layers, weight(2, 24), *[None] * 4, *grids
        yield op("DynamicQuantizeLSTM", *operands, **settings)
    shapes = [(9, 8), (6, 8), (2, 8), (8,), (8,)]
    tables, factors, zeros = zip(*(levels(*shape) for shape in shapes), strict=True)
    embedding = ints(9, 3, 5), ints(2, 3, 5), *map(stored, tables), None, *factors, *zeros
    yield op("QEmbedLayerNormalization", *embedding, results="y lengths")


def cases() -> Iterator[Case]:
    for family in (fused, attention, grouped_attention, blocks):
        yield from family()
    for dtype in (np.uint8, np.int8):
        yield from integers(dtype)
