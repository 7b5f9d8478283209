from typing import Any

import numpy as np

from ...ops import (
    GRU,
    LSTM,
    RNN,
    Attention,
    ChannelwiseFullyConnected,
    Convolution,
    Deconvolution,
    FullyConnected,
    MatMul,
)
from ...ops.bfloat16 import InBFloat16
from ...ops.int8 import CarryNaNs, Coding, Int8LSTM, Quantize
from .base import Bad, Case, integers, normal, padded, weight
from .recurrent import parameters, stack


def mixed(case: Case, **more: Any) -> Case:
    return Case(f"{type(case.op).__name__}, {case.name}", InBFloat16(case.op), *case.inputs, **more)


def int8(
    name: str, op: Int8LSTM, x: tuple[int, int, int], size: int, options: Any = None, **more: Any
) -> Case:
    others = parameters(op.exact, x[0], x[2], size, **more)[:7]
    return Case(name, op, integers(256, *x, dtype="uint8"), *others, training=False, options=options)


CASES = [
    mixed(Case("image", Convolution(padding=1), (2, 5, 6, 7), weight(4, 5, 3, 3), (4,))),
    mixed(Case("wide", Convolution(stride=2), (2, 32, 9, 8), weight(48, 32, 3, 3), None)),
    mixed(Case("image", Deconvolution(stride=2), (2, 3, 4, 5), weight(3, 4, 2, 3), (4,))),
    mixed(Case("image", FullyConnected(), (5, 3, 2, 4), weight(7, 24), (7,))),
    mixed(Case("sequence", ChannelwiseFullyConnected(), (3, 4, 33), weight(18, 33), (18,))),
    mixed(Case("heads", MatMul(), (2, 3, 7, 4), (2, 3, 4, 19))),
    mixed(Case("causal", Attention(2, causal=True), *[(2, 7, 12)] * 3, None, None, None)),
    mixed(stack("projection", LSTM(cell_clip=0.8), (2, 4, 3), 5, projection=2)),
    mixed(stack("reset first", GRU(linear_before_reset=False), (2, 4, 3), 5)),
    *[mixed(stack("lengths", op, (3, 5, 19), 21, lengths=[2, 5, 0])) for op in (RNN(), GRU(), LSTM())],
    *[mixed(stack("plain", op, (4, 3, 16), 32)) for op in (RNN(), GRU(), LSTM())],
    Case("in range", Quantize(Coding(32.0, 100)), (3, 4, 19), training=False),
    Case("out of range", Quantize(), normal(5, 35, 21, scale=3), training=False),
    Case("padding", Quantize(), padded((2, 3, 4), [1, 3]), training=False),
    Case("no state", CarryNaNs(5), (3, 4, 19), training=False),
    Case(
        "padding",
        CarryNaNs(21),
        padded((2, 3, 4), [1, 3]),
        (2, 21),
        np.array([1, 3]),
        (2, 21),
        training=False,
    ),
    int8("plain", Int8LSTM(), (2, 5, 3), 4),
    int8("no state", Int8LSTM(Coding(60.0, 17)), (1, 3, 8), 16, state=False),
    int8("codes out", Int8LSTM(u8_output=True), (5, 4, 19), 37, lengths=[4, 0, 2, 1, 4]),
    int8("reverse, clipped", Int8LSTM(reverse=True, cell_clip=0.4), (3, 4, 5), 6, lengths=[4, 1, 2]),
    int8("large", Int8LSTM(), (13, 3, 1100), 96),
    int8("reverse, codes out", Int8LSTM(Coding(40.0, 90), u8_output=True, reverse=True), (3, 4, 19), 37),
    int8("one primitive", Int8LSTM(Coding(60.0, 17)), (5, 4, 19), 37, {"int8_rnn": True}),
    int8(
        "one primitive, codes out", Int8LSTM(u8_output=True, reverse=True), (2, 5, 3), 4, {"int8_rnn": True}
    ),
    Bad("between 0 and 255, got 256", Int8LSTM(), [[[256]]], *parameters(LSTM(), 1, 1, 2)[:7]),
]
