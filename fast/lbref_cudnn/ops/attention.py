"""Attention as cuBLAS products around a softmax loop, on so many queries at a time that memory stays linear.

Backward computes the probabilities again, from each query's largest score and sum of exponentials.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec
from lbref.ops.attention import split_heads

from ..kernel import GpuKernel, require_indexable, twins
from ..loops import Loop, team_for
from ..products import product
from ..totals import BroadcastTotal
from .dropout import SCRAMBLE

#: A team has row i of a chunk's products q . k. A hidden key's weight is -0, and no other's is.
ROW = (
    SCRAMBLE
    + """
    const int query = top + i % rows, head = i / rows % heads, n = i / rows / heads;
    const int statistic = i / rows * queries + query;
    T* row = scores + i * keys;
    int end = keys;
    if (lengths && lengths[n] - first_key < end) end = lengths[n] - first_key;
    if (causal && first_query + query - first_key < end) end = first_query + query - first_key + 1;
    Bits bits = 0;
    const auto hashed = [&](Bits z, long long at) { return scramble(z + at * 0x9E3779B97F4A7C15ull); };
    if (drops) {
        bits = scramble(scramble(scramble((Bits)counter[0]) + (Bits)counter[1]) + stream);
        bits = hashed(hashed(hashed(bits, first_sample + n), first_head + head), first_query + query);
    }
    #define EACH_KEY for (int j = member; j < keys; j += TEAM)
    #define BIAS (bias ? bias[n * by_sample + head * by_head + query * by_query + j * by_key] : 0)
    #define SEEN (j < end && BIAS != -infinity)
    #define SCORE fma(scale, row[j], (T)BIAS)  // rounded alike in each use
    #define POWER exp(SCORE - (most == -infinity ? 0 : most))
    #define KEPT (drops ? (hashed(bits, first_key + j) >> 32 < threshold) / keep_prob : 1)
    """
)

SOFTMAX = Loop(
    "attention",
    ROW
    + """
    T most = -infinity;
    EACH_KEY if (SEEN && SCORE > most) most = SCORE;
    most = TEAM_MAX(most);
    double sum = 0;
    EACH_KEY if (SEEN) sum += POWER;
    const T all = TEAM_SUM(sum), share = 1 / (all < 1 ? 1 : all);
    if (member == 0) largest[statistic] = most, total[statistic] = all;
    EACH_KEY row[j] = SEEN ? POWER * share * KEPT : (T)-0.0;
    """,
)

SOFTMAX_BACK = Loop(
    "attention_back",
    ROW
    + """
    const T most = largest[statistic], share = 1 / (total[statistic] < 1 ? 1 : total[statistic]);
    const int at = ((n * queries + query) * heads + head) * width;
    double sum = 0;
    for (int c = member; c < width; c += TEAM) sum += y[at + c] * dy[at + c];
    const T y_dy = TEAM_SUM(sum);
    EACH_KEY {
        const bool seen = SEEN;
        const T p = POWER * share, kept = KEPT, ds = p * (dp[i * keys + j] * kept - y_dy);
        row[j] = seen ? p * kept : (T)-0.0;
        dp[i * keys + j] = !seen ? (T)-0.0 : ds * scale == 0 ? 0 : ds * scale;
        if (dscores) dscores[statistic * keys + j] = seen ? ds : 0;
    }
    """,
)

# From c = a b, of shape (N, H, rows, width), to steps top onwards of a tensor (N, steps, H width). cuBLAS has
# multiplied hidden keys by 0, so an entry that is not finite is added up again without them.
JOIN = Loop(
    "join_heads",
    """
    const int column = i % width, row = i / width % rows, matrix = i / width / rows;
    T value = c[i];
    if (!(fabs(value) < infinity)) {
        value = 0;
        for (int k = 0; k < depth; ++k) {
            const T weight = a[matrix * rows * depth + (transposed ? k * rows + row : row * depth + k)];
            if (weight != 0 || 1 / weight > 0) value += weight * b[(matrix * depth + k) * width + column];
        }
    }
    const int at = ((matrix / heads * steps + top + row) * heads + matrix % heads) * width + column;
    y[at] = value + (add ? y[at] : 0);
    """,
)


@twins.of(ops.Attention)
class Attention(GpuKernel):
    name = "attention"

    #: A chunk has about so many scores, unless that is fewer than ``QUERIES`` queries' worth.
    SCORES, QUERIES = 1 << 24, 64

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.multiplies()
        self.needs_outputs = (0,)
        q, k, v, _, bias, _ = self.inputs
        self.shape = samples, heads, queries, keys = q.shape[0], self.op.num_heads, q.shape[1], k.shape[1]
        self.rows = min(max(self.SCORES // (samples * heads * keys), self.QUERIES), queries)
        self.saved = dict.fromkeys(("largest", "total"), Spec(self.shape[:3], self.dtype))
        chunk, scores = samples * self.rows * max(q.shape[2], v.shape[2]), samples * heads * self.rows * keys
        forward = {"q": chunk, "k": k.size, "v": v.size, "scores": scores, "c": chunk}
        backward = forward | {"dy": chunk, "dp": scores, "c": max(chunk, k.size, v.size)}
        self.forward_scratch, self.backward_scratch = (
            {name: Spec((size,), self.dtype) for name, size in own.items()} for own in (forward, backward)
        )
        self.bias_shape = (samples, *[1] * (4 - bias.ndim), *bias.shape[1:]) if bias else (1, 1, 1, 1)
        if problem.wanted[4]:
            self.dbias = BroadcastTotal(whole := Spec(self.shape, self.dtype), self.bias_shape)
            self.backward_scratch |= {"dscores": whole, **self.dbias.total.scratch}
        for spec in self.backward_scratch.values() if problem.training else self.forward_scratch.values():
            require_indexable(spec)

    def forward(self, buffers: Buffers) -> list[Call]:
        calls: list[Call] = []
        for top, _, _, v, p in self.chunks(buffers, calls):
            calls += self.by_rows(SOFTMAX, buffers, top, p)
            calls += self.product_into(buffers.outputs[0], top, p, v, buffers)
        return calls

    def backward(self, buffers: Buffers) -> list[Call]:
        calls: list[Call] = []
        (y,), (dy,), (dq, dk, dv, _, dbias, _) = buffers.outputs, buffers.doutputs, buffers.dinputs
        dscores = buffers.scratch.get("dscores")
        for top, q, k, v, p in self.chunks(buffers, calls):
            own, dp = (
                self.by_heads(dy[:, top : top + self.rows], "dy", buffers, calls),
                room(buffers, "dp", p.shape),
            )
            calls += product(self.backend, own, v, dp, transpose_b=True)
            calls += self.by_rows(
                SOFTMAX_BACK, buffers, top, p, y=y, dy=dy, dp=dp, dscores=dscores, width=v.shape[3]
            )
            calls += self.product_into(dq, top, dp, k, buffers)
            calls += self.product_into(dk, 0, dp, q, buffers, transposed=True, add=top > 0)
            calls += self.product_into(dv, 0, p, own, buffers, transposed=True, add=top > 0)
        if dbias is not None:
            calls += self.dbias(self.gpu, dbias, buffers.scratch, dscores, False)
        return calls

    def chunks(self, buffers: Buffers, calls: list[Call]) -> Iterator[tuple[Any, ...]]:
        """For each chunk: its first query, q, k, v and q k^T. The calls that make them go to ``calls``."""
        k, v = (self.by_heads(x, name, buffers, calls) for name, x in zip("kv", buffers.inputs[1:]))
        for top in range(0, self.shape[2], self.rows):
            q = self.by_heads(buffers.inputs[0][:, top : top + self.rows], "q", buffers, calls)
            scores = room(buffers, "scores", (*q.shape[:3], k.shape[2]))
            calls += product(self.backend, q, k, scores, transpose_b=True)
            yield top, q, k, v, scores

    def by_heads(self, x: Any, name: str, buffers: Buffers, calls: list[Call]) -> Any:
        """A copy that is (N, H, T, d), since cuBLAS steps through its matrices at one stride."""
        view = split_heads(x, self.op.num_heads)
        calls += self.backend.copy(copy := room(buffers, name, view.shape), view)
        return copy

    def by_rows(self, loop: Loop, buffers: Buffers, top: int, scores: Any, **more: Any) -> list[Call]:
        op, (_, heads, queries, keys) = self.op, self.shape
        strides = [
            stride * (size > 1) for size, stride in zip(self.bias_shape, Spec(self.bias_shape, bool).strides)
        ]
        return loop(
            self.gpu,
            scores.size // keys,
            scores=scores,
            **dict(zip(("lengths", "bias", "counter"), buffers.inputs[3:])),
            **{name: buffers.saved[name] for name in self.saved},
            **dict(zip(("first_sample", "first_head", "first_query", "first_key"), op.origin)),
            **dict(zip(("by_sample", "by_head", "by_query", "by_key"), strides)),
            **{"top": top, "rows": scores.shape[2], "heads": heads, "queries": queries, "keys": keys},
            **{"drops": op.keep_prob < 1, "keep_prob": float(op.keep_prob), "causal": bool(op.causal)},
            **{"stream": np.uint64(op.stream), "threshold": np.uint64(op.threshold)},
            **{"scale": float(op.scale_for(self.inputs[0].shape)), "infinity": np.inf},
            **team_for(keys, 1),
            **more,
        )

    def product_into(
        self, y: Any, top: int, a: Any, b: Any, buffers: Buffers, transposed: bool = False, add: bool = False
    ) -> list[Call]:
        if y is None:
            return []
        (_, heads, depth, width), rows = b.shape, a.shape[3 if transposed else 2]
        c = room(buffers, "c", (*a.shape[:2], rows, width))
        sizes = {
            "heads": heads,
            "rows": rows,
            "depth": depth,
            "width": width,
            "steps": y.shape[1],
            "top": top,
        }
        join = JOIN(
            self.gpu, c.size, a=a, b=b, c=c, y=y, **sizes, transposed=transposed, add=add, infinity=np.inf
        )
        return product(self.backend, a, b, c, transpose_a=transposed) + join


def room(buffers: Buffers, name: str, shape: tuple[int, ...]) -> Any:
    return buffers.scratch[name][: prod(shape)].reshape(shape)


ROTATE = Loop(
    "rotary",
    """
    const int at = i / half * 2 * half + i % half, angle = i / half / heads % steps * half + i % half;
    const T a = x[at], b = x[at + half], cosine = table[angle], sine = sign * table[steps * half + angle];
    y[at] = a * cosine - b * sine, y[at + half] = a * sine + b * cosine;
    """,
)


@twins.of(ops.Rotary)
class Rotary(GpuKernel):
    name = "rotary"
    in_place = True

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.needs_inputs, angles = (), self.op.angles(self.inputs[0].shape)
        self.table = backend.empty(Spec((2, *angles.shape), self.dtype))
        backend.upload(self.table, np.stack([np.cos(angles), np.sin(angles)]))

    def turn(self, x: Any, sign: float, y: Any) -> list[Call]:
        sizes = {"heads": self.op.num_heads, "steps": self.table.shape[1], "half": self.table.shape[2]}
        return ROTATE(self.gpu, x.size // 2, x=x, y=y, table=self.table, sign=sign, **sizes)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.turn(buffers.inputs[0], 1.0, buffers.outputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.turn(buffers.doutputs[0], -1.0, buffers.dinputs[0])
