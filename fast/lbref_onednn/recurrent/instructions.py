"""The parts of a scan that are written as LLVM instructions: arrays of vectors, and a product's inner loop."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ..machine_code import cpu_features
from ..simd import INT, LANES, WORD, Vector, _lanes, _llvm

#: Whether one instruction multiplies bytes and adds them up in 32 bits.
VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in cpu_features().split(",")
#: A tile's sums, a vector of each of its strips and one factor fill the 32 or 16 vector registers.
ROWS, COLUMNS = 6, 4 if LANES == 16 else 2
#: How many strips a tile of so many rows spans. It takes eight sums to keep the multipliers busy.
SPANS = (0, 8, 4, COLUMNS, COLUMNS, COLUMNS, COLUMNS)
BYTES = ir.IntType(8).as_pointer()


@intrinsic
def vectors(typing: Any, arrays: Any) -> Any:
    """A named tuple of contiguous arrays, with each ``LANES`` entries of their last axes as one entry."""
    kinds = [types.Array(Vector(array.dtype), array.ndim, "C") for array in arrays]
    result = types.BaseTuple.from_types(kinds, arrays.instance_class)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        views = []
        for value, kind, wide in zip(cgutils.unpack_tuple(builder, values[0]), arrays, kinds):
            old, new = (
                context.make_array(kind)(context, builder, value),
                context.make_array(wide)(context, builder),
            )
            *shape, last = cgutils.unpack_tuple(builder, old.shape)
            strides, size = cgutils.unpack_tuple(builder, old.strides), builder.mul(old.itemsize, WORD(LANES))
            data, shape = builder.bitcast(old.data, new.data.type), [*shape, builder.udiv(last, WORD(LANES))]
            populate_array(new, data, shape, [*strides[:-1], size], size, None)
            views.append(new._getvalue())
        return context.make_tuple(builder, result, views)

    return result(arrays), emit


def _multiply_add(builder: Any, a: Any, w: Any, total: Any) -> Any:
    """total + a * w. An integer lane holds 4 bytes (unsigned in ``a``) with VNNI, and otherwise 2 int16."""
    if a.type.element != INT:
        return builder.fadd(builder.fmul(a, w, flags=("contract",)), total, flags=("contract",))
    if VNNI:
        return _llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", total.type, total, a, w)
    halves = [builder.bitcast(v, ir.VectorType(ir.IntType(16), 2 * LANES)) for v in (a, w)]
    products = builder.mul(*[builder.sext(v, ir.VectorType(INT, 2 * LANES)) for v in halves])
    even, odd = (
        builder.shuffle_vector(products, products, a.type([*range(i, 2 * LANES, 2)])) for i in (0, 1)
    )
    return builder.add(total, builder.add(even, odd))


@intrinsic
def tile(typing: Any, rows: Any, out: Any, a: Any, strips: Any, span: Any, depths: Any, add: Any) -> Any:
    """Keep ``rows`` x ``SPANS[rows]`` vectors of a product in registers, and compute

        for k in range(*depths):
            for r in range(rows):
                for c in range(SPANS[rows]):
                    sums[r][c] += a[r, k] * strips[first + c, k]

    The sums start from the bias if k starts from 0. They are stored in ``out[r, first + c]``, or with ``add``
    added to it. ``span`` is (first, final, ahead): strip ``final`` stands in for any past it, and strip ``ahead``
    is fetched into the cache. ``out`` and ``a`` are (address, bytes from row to row).
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for height in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", values[0], WORD(height))):
                _tile(context, builder, strips, height, *values[1:])
        return context.get_dummy_value()

    return types.none(rows, out, a, strips, span, depths, add), emit


def _tile(context: Any, builder: Any, kind: Any, rows: int, *values: Any) -> None:
    out, a, array, span, depths, add = values
    strips, wide = context.make_array(kind)(context, builder, array), context.get_value_type(kind.dtype)
    (first, final, ahead), (start, stop) = (cgutils.unpack_tuple(builder, t) for t in (span, depths))
    length, dtype = builder.extract_value(strips.shape, 1), kind.dtype.dtype

    def weight(strip: Any, k: Any) -> Any:
        return builder.gep(builder.gep(strips.data, [builder.mul(strip, length)]), [k])

    def entry(matrix: Any, row: int, column: Any, element: Any) -> Any:
        address, stride = cgutils.unpack_tuple(builder, matrix)
        top = builder.gep(builder.inttoptr(address, BYTES), [builder.mul(stride, WORD(row))])
        return builder.gep(builder.bitcast(top, element.as_pointer()), [column])

    def prefetch(pointer: Any, locality: int) -> None:
        _llvm(
            builder,
            "prefetch.p0",
            ir.VoidType(),
            builder.bitcast(pointer, BYTES),
            INT(0),
            INT(locality),
            INT(1),
        )

    columns = [
        _llvm(builder, "smin.i64", WORD, builder.add(first, WORD(c)), final) for c in range(SPANS[rows])
    ]
    biases = [builder.load(weight(c, builder.sub(length, WORD(1)))) for c in columns]
    biases = [builder.select(cgutils.is_null(builder, start), bias, wide(None)) for bias in biases]
    sums = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in range(rows)]
    pairs = [(entry(out, r, c, wide), total) for r in range(rows) for c, total in zip(columns, sums[r])]
    for target, _ in pairs:
        prefetch(target, 3)
    with cgutils.for_range(builder, stop, start) as loop:
        weights = [builder.load(weight(c, loop.index)) for c in columns]
        if rows > 2:
            prefetch(weight(ahead, loop.index), 2)
        for r in range(rows):
            factor = _lanes(
                context, builder, builder.load(entry(a, r, loop.index, wide.element)), dtype, dtype
            )
            for w, total in zip(weights, sums[r]):
                builder.store(_multiply_add(builder, factor, w, builder.load(total)), total)
    with builder.if_then(add):  # every load comes before any store, so a repeated strip is added once
        plus = builder.add if wide.element == INT else builder.fadd
        for target, total in pairs:
            builder.store(plus(builder.load(target), builder.load(total)), total)
    for target, total in pairs:
        builder.store(builder.load(total), target)
