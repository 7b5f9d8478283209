"""The two instructions that ``panels`` needs beyond ordinary vector arithmetic."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..simd import INT, Vector, _lanes, _llvm

#: Marks a function that loops may call, and that is too long to inline.
subroutine = register_jitable(error_model="numpy", fastmath={"contract"}, _nrt=False)


@intrinsic
def multiply_add(typing: Any, factor: Any, weights: Any, sums: Any) -> Any:
    """sums + factor * weights, for a scalar factor.

    An int32 stands for four bytes, unsigned in ``factor`` and signed in ``weights``, and their four products
    are added to the sum exactly. That takes AVX-512 VNNI.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, w, total = _lanes(context, builder, values[0], factor, factor), *values[1:]
        if factor == types.int32:
            return _llvm(builder, "x86.avx512.vpdpbusd.512", total.type, total, x, w)
        return builder.fadd(builder.fmul(x, w, flags=("contract",)), total, flags=("contract",))

    return Vector(factor)(factor, weights, sums), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start bringing ``array[index]`` into the level-2 cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view, indices = context.make_array(array)(context, builder, values[0]), values[1]
        entry = cgutils.get_item_pointer(
            context, builder, array, view, cgutils.unpack_tuple(builder, indices)
        )
        address = builder.bitcast(entry, cgutils.voidptr_t)
        _llvm(builder, "prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))
        return context.get_dummy_value()

    return types.none(array, index), emit
