"""The two passes, as in FlashAttention: tiles of keys go past a strip of queries, and no score is kept.

Forward updates each query's largest score and its sum of exponentials as it goes. Backward has the final
values of those two, so it can compute any tile of probabilities again.
"""

import numpy as np

from ...jit.unrolled import Floats, Int, Sum, Table, Vector, routine, span
from ...jit.vectors import exp, maximum
from .matrices import Matrix, clear, copy, multiply, transpose
from .strip import HALVES, STRIP, Head, Settings, carve, unless, weight

LOWEST = float(np.finfo(np.float32).min)


@routine
def forward(
    q: Floats,
    k: Floats,
    v: Floats,
    lengths: Table,
    bias: Floats,
    counter: Table,
    y: Floats,
    largest: Floats,
    total: Floats,
    sizes: Table,
    memory: Floats,
    first_task: Int,
    tasks: Int,
    *,
    settings: Settings,
) -> None:
    d, e = settings.d, settings.e
    for task in span(tasks):
        head = Head(first_task + task, sizes, settings, lengths)
        own, queries, keys = carve(memory, settings, head.sizes.keys), head.sizes.queries, head.sizes.keys
        p, yt = own["p"], own["yt"]
        copy(own["k"], head.of(k, keys, d), head.keys, d)
        copy(own["v"], head.of(v, keys, e), head.keys, e)
        for strip in head.strips(bias, counter):
            copy(own["q"], head.of(q, queries, d).below(strip.top), strip.queries, d)
            transpose(own["qt"], own["q"], STRIP, d, settings.scale)
            clear(yt, e, STRIP)
            tops = {lane: Sum(Vector.of(LOWEST, np.float32)) for lane in HALVES}
            sums = {lane: Sum(Vector.zero()) for lane in HALVES}
            for first, count, hides in strip.tiles():
                multiply(p, own["k"].below(first), own["qt"], (count, d, STRIP), add=False)
                before = {lane: top.total for lane, top in tops.items()}
                for j in span(count):
                    for lane, top in tops.items():
                        score, hidden = strip.score(p.at(j, lane).load(), first + j, lane, hides)
                        score = unless(hidden, score, LOWEST)
                        top.total = top.total.unless(top.total < score, score)
                # What has been added up so far was relative to the largest score so far.
                shrink = {lane: exp(before[lane] - tops[lane].total) for lane in HALVES}
                scale_lanes(yt, e, shrink)
                more = {lane: Sum(Vector.zero()) for lane in HALVES}
                for j in span(count):
                    for lane in HALVES:
                        score, hidden = strip.score(p.at(j, lane).load(), first + j, lane, hides)
                        power = exp(score - tops[lane].total)
                        more[lane].add(unless(hidden, power, 0))
                        p.at(j, lane).store(weight(hidden, power * strip.dropout(first + j, lane)))
                for lane in HALVES:
                    sums[lane].total = sums[lane].total * shrink[lane] + more[lane].total
                multiply(yt, own["v"].below(first).T, p, (e, count, STRIP), add=True, hiding="b" * hides)
            scale_lanes(yt, e, {lane: 1 / maximum(sums[lane].total, 1.0) for lane in HALVES})
            transpose(own["y"], yt, e, STRIP)
            copy(head.of(y, queries, e).below(strip.top), own["y"], strip.queries, e)
            for lane in HALVES:
                strip.statistic(largest, lane).store(tops[lane].total, strip.counts[lane])
                strip.statistic(total, lane).store(sums[lane].total, strip.counts[lane])


def scale_lanes(matrix: Matrix, rows: int, factors: dict[int, Vector]) -> None:
    for i in span(rows):
        for lane, factor in factors.items():
            matrix.at(i, lane).store(matrix.at(i, lane).load() * factor)


@routine
def backward(
    q: Floats,
    k: Floats,
    v: Floats,
    lengths: Table,
    bias: Floats,
    counter: Table,
    y: Floats,
    largest: Floats,
    total: Floats,
    dy: Floats,
    dq: Floats,
    dk: Floats,
    dv: Floats,
    dscores: Floats,
    dk_size: Int,
    dv_size: Int,
    sizes: Table,
    memory: Floats,
    first_task: Int,
    tasks: Int,
    *,
    settings: Settings,
    keeps_dscores: bool,
) -> None:
    """Each group of strips has a ``dk`` and a ``dv`` of its own. ``dscores`` is (N, H, S, T)."""
    d, e = settings.d, settings.e
    for task in span(tasks):
        head = Head(first_task + task, sizes, settings, lengths)
        own, queries, keys = carve(memory, settings, head.sizes.keys), head.sizes.queries, head.sizes.keys
        p, ds = own["p"], own["ds"]
        for name, x, width in ("k", k, d), ("v", v, e):
            copy(own[name], head.of(x, keys, width), head.keys, width)
            clear(own[f"d{name}"], keys, own[name].down)
        for strip in head.strips(bias, counter):
            # own["y"] is left with the rows of dy.
            for name, x, width, factor in ("q", q, d, settings.scale), ("y", y, e, 1.0), ("dy", dy, e, 1.0):
                copy(own[name[-1]], head.of(x, queries, width).below(strip.top), strip.queries, width)
                transpose(own[f"{name}t"], own[name[-1]], STRIP, width, factor)
            clear(own["dqt"], d, STRIP)
            tops, sums = (
                {lane: strip.statistic(x, lane).load(strip.counts[lane]) for lane in HALVES}
                for x in (largest, total)
            )
            shares = {lane: 1 / maximum(sums[lane], 1.0) for lane in HALVES}
            y_dy = {lane: Sum(Vector.zero()) for lane in HALVES}
            for i in span(e):
                for lane in HALVES:
                    y_dy[lane].add(own["yt"].at(i, lane).load() * own["dyt"].at(i, lane).load())
            for first, count, hides in strip.tiles():
                multiply(p, own["k"].below(first), own["qt"], (count, d, STRIP), add=False)
                multiply(ds, own["v"].below(first), own["dyt"], (count, e, STRIP), add=False)
                for j in span(count):
                    for lane in HALVES:
                        score, hidden = strip.score(p.at(j, lane).load(), first + j, lane, hides)
                        probability, kept = (
                            exp(score - tops[lane]) * shares[lane],
                            strip.dropout(first + j, lane),
                        )
                        dscore = probability * (ds.at(j, lane).load() * kept - y_dy[lane].total)
                        p.at(j, lane).store(weight(hidden, probability * kept))
                        ds.at(j, lane).store(weight(hidden, dscore * settings.scale))
                        if keeps_dscores:
                            place = Matrix(dscores, queries).at(
                                head.index * keys + first + j, strip.top + lane
                            )
                            place.store(unless(hidden, dscore, 0), strip.counts[lane])
                multiply(own["dv"].below(first), p, own["y"], (count, strip.queries, e), True, "a" * hides)
                multiply(own["dk"].below(first), ds, own["q"], (count, strip.queries, d), True, "a" * hides)
                multiply(own["dqt"], own["k"].below(first).T, ds, (d, count, STRIP), True, "b" * hides)
            transpose(own["q"], own["dqt"], d, STRIP)
            copy(head.of(dq, queries, d).below(strip.top), own["q"], strip.queries, d)
        copy(head.of(dk + head.group * dk_size, keys, d), own["dk"], keys, d)
        copy(head.of(dv + head.group * dv_size, keys, e), own["dv"], keys, e)
