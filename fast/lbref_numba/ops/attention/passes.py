"""The two passes, as in FlashAttention: tiles of keys go past a strip of queries, and no score is kept.

Forward updates each query's largest score and its sum of exponentials as it goes. Backward has the final
values of those two, so it can compute any tile of probabilities again.
"""

from collections.abc import Iterator

import numpy as np

from ...jit.unrolled import Floats, Int, Sum, Table, Vector, routine, span, when
from ...jit.vectors import bounded_exp, maximum
from .matrices import Matrix, add_seen_terms, clear, copy, multiply, transpose
from .strip import HALVES, STRIP, Head, NextHead, Settings, carve, unless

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
        finite = copy(own["v"], head.of(v, keys, e), head.keys, e)
        tensors = [(q, queries, d), (k, keys, d), (v, keys, e), (y, queries, e)]
        ahead = NextHead(head, task + 1 < tasks, tensors, rows=2)
        for strip in head.strips(bias, counter):
            copy(own["q"], head.of(q, queries, d).below(strip.top), strip.queries, d)
            transpose(own["qt"], own["q"], STRIP, d, settings.scale)
            clear(yt, e, STRIP)
            tops = {lane: Sum(Vector.of(LOWEST, np.float32)) for lane in HALVES}
            sums = {lane: Sum(Vector.zero()) for lane in HALVES}
            for first, count, hides in strip.tiles():
                multiply(p, own["k"].below(first), own["qt"], (count, d, STRIP), False, ahead)
                before = {lane: top.total for lane, top in tops.items()}
                for j in span(count):
                    for lane, top in tops.items():
                        score, hidden = strip.score(p.at(j, lane).load(), first + j, lane, hides)
                        if hides:
                            p.at(j, lane).store(score := score.unless(hidden, -np.inf))
                        top.total = top.total.unless(top.total < score, score)
                # What has been added up so far was relative to the largest score so far.
                shrink = {lane: power_of(before[lane] - tops[lane].total) for lane in HALVES}
                scale_lanes(yt, e, shrink)
                more = {lane: Sum(Vector.zero()) for lane in HALVES}
                for j in span(count):
                    for lane in HALVES:
                        power = power_of(p.at(j, lane).load() - tops[lane].total)
                        more[lane].add(power)
                        p.at(j, lane).store(power * strip.dropout(first + j, lane))
                for lane in HALVES:
                    sums[lane].total = sums[lane].total * shrink[lane] + more[lane].total
                for careful in branches(hides, finite):
                    product = yt, own["v"].below(first).T, p, (e, count, STRIP)
                    if careful:
                        strip.mark(p, first, count)
                        add_seen_terms(*product, hiding="b")
                    else:
                        multiply(*product, True, ahead)
            scale_lanes(yt, e, {lane: 1 / maximum(sums[lane].total, 1.0) for lane in HALVES})
            transpose(own["y"], yt, e, STRIP)
            copy(head.of(y, queries, e).below(strip.top), own["y"], strip.queries, e)
            for lane in HALVES:
                strip.statistic(largest, lane).store(tops[lane].total, strip.counts[lane])
                strip.statistic(total, lane).store(sums[lane].total, strip.counts[lane])


def power_of(difference: Vector) -> Vector:
    """exp(score - largest), which cannot overflow."""
    return bounded_exp(maximum(difference, -88.0))


def branches(hides: bool, finite: Int) -> Iterator[bool]:
    """Whether a product must leave out the hidden keys' terms. Their weight of 0 does for finite factors."""
    if not hides:
        yield False
        return
    yield from (False for _ in when(finite))
    yield from (True for _ in when(~finite))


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
        finite_keys = copy(own["k"], head.of(k, keys, d), head.keys, d)
        copy(own["v"], head.of(v, keys, e), head.keys, e)
        for name in "dk", "dv":
            clear(own[name], keys, own[name].down)
        tensors = [(x, queries, d) for x in (q, dq)] + [(x, keys, d) for x in (k, dk)]
        tensors += [(x, keys, e) for x in (v, dv)] + [(x, queries, e) for x in (y, dy)]
        ahead = NextHead(head, task + 1 < tasks, tensors, rows=1)
        for strip in head.strips(bias, counter):
            finite = finite_keys  # below, own["y"] is left with the rows of dy
            for name, x, width, factor in ("q", q, d, settings.scale), ("y", y, e, 1.0), ("dy", dy, e, 1.0):
                finite &= copy(
                    own[name[-1]], head.of(x, queries, width).below(strip.top), strip.queries, width
                )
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
                multiply(p, own["k"].below(first), own["qt"], (count, d, STRIP), False, ahead)
                multiply(ds, own["v"].below(first), own["dyt"], (count, e, STRIP), False, ahead)
                for j in span(count):
                    for lane in HALVES:
                        score, hidden = strip.score(p.at(j, lane).load(), first + j, lane, hides)
                        probability = power_of(score - tops[lane]) * shares[lane]
                        kept = strip.dropout(first + j, lane)
                        dscore = probability * (ds.at(j, lane).load() * kept - y_dy[lane].total)
                        p.at(j, lane).store(unless(hidden, probability * kept, 0))
                        ds.at(j, lane).store(dscore := unless(hidden, dscore, 0))
                        if keeps_dscores:
                            place = Matrix(dscores, queries).at(
                                head.index * keys + first + j, strip.top + lane
                            )
                            place.store(dscore, strip.counts[lane])
                products = [
                    (own["dv"].below(first), p, own["y"], (count, strip.queries, e)),
                    (own["dk"].below(first), ds, own["q"], (count, strip.queries, d)),
                    (own["dqt"], own["k"].below(first).T, ds, (d, count, STRIP)),
                ]
                for careful in branches(hides, finite):
                    for weights in (p, ds) * careful:
                        strip.mark(weights, first, count)
                    for product, hiding in zip(products, "aab"):
                        if careful:
                            add_seen_terms(*product, hiding)
                        else:
                            multiply(*product, True, ahead)
            transpose(own["q"], own["dqt"], d, STRIP, settings.scale)
            copy(head.of(dq, queries, d).below(strip.top), own["q"], strip.queries, d)
        copy(head.of(dk + head.group * dk_size, keys, d), own["dk"], keys, d, settings.scale)
        copy(head.of(dv + head.group * dv_size, keys, e), own["dv"], keys, e)
