"""Four ways to an allreduce from single messages, to read and to race against MPI's own.

Each returns the rounds of rank `ranks[i]`, for a flat buffer `x` of n bytes that is reduced in place.
With latency α and bandwidth 1/β, on P ranks:

    direct, ring    2 (P - 1) α + 2 (P - 1) / P n β
    tree            2 log2(P) (α + n β)
    doubling        log2(P) (α + n β)

Each adds its terms in a fixed order, so it gives the same bits on every rank, run and transport.
"""

from collections.abc import Callable, Sequence
from functools import partial

from .plans import Pieces, Round
from .transport import Buffer, array_module

Combine = Callable[..., object]  # a ufunc, such as numpy.add


def cut(x: Buffer, parts: int) -> list[Buffer]:
    return [x[x.size * i // parts : x.size * (i + 1) // parts] for i in range(parts)]


def room_for(x: Buffer) -> Buffer:
    return array_module(x).empty_like(x)


def reduce_scatter(me: int, pieces: Pieces, total: Buffer, combine: Combine, keep: bool = False) -> Round:
    """Send every peer its piece, and combine all ranks' pieces for this one into `total`.

    The room for what arrives is given back after each use, unless it is to `keep` it.
    """
    mine, theirs = dict(pieces)[me], [piece for piece in pieces if piece[0] != me]
    nowhere: Pieces = [(peer, None) for peer, _ in theirs]
    terms = list(nowhere)

    def make_room() -> None:
        terms[:] = [(peer, room_for(mine) if term is None else term) for peer, term in terms]

    def reduce() -> None:
        if total is not mine:
            total[...] = mine
        for _, term in terms:
            combine(total, term, out=total)
        if not keep:
            terms[:] = nowhere

    return Round(theirs, terms, reduce, make_room)


def direct(ranks: Sequence[int], i: int, x: Buffer, combine: Combine) -> list[Round]:
    """Each rank is sent all terms of one P-th of x, and sends the sum back to every other."""
    pieces = list(zip(ranks, cut(x, len(ranks))))
    (me, mine), theirs = pieces[i], pieces[:i] + pieces[i + 1 :]
    allgather = Round([(peer, mine) for peer, _ in theirs], theirs)
    return [reduce_scatter(me, pieces, mine, combine, keep=True), allgather]


def ring(ranks: Sequence[int], i: int, x: Buffer, combine: Combine) -> list[Round]:
    """P pieces go round once to be summed, and again to be copied. A rank talks only to its neighbours."""
    P = len(ranks)
    pieces, left, right = cut(x, P), ranks[i - 1], ranks[(i + 1) % P]
    room, reducing, gathering = room_for(pieces[-1]), [], []
    for step in range(1, P):
        leaving, growing = pieces[i - step], pieces[i - step - 1]
        term = room[: growing.size]
        reducing.append(
            Round([(right, leaving)], [(left, term)], partial(combine, growing, term, out=growing))
        )
        gathering.append(Round([(right, pieces[i - step + 1])], [(left, leaving)]))
    return reducing + gathering


def tree(ranks: Sequence[int], i: int, x: Buffer, combine: Combine) -> list[Round]:
    """Sum up a binomial tree to the first rank, and broadcast down the same tree."""
    term, up, down = room_for(x), [], []
    for distance in (2**level for level in range((len(ranks) - 1).bit_length())):
        if i % (2 * distance) == distance:
            parent = [(ranks[i - distance], x)]
            up.append(Round(parent, []))
            down.append(Round([], parent))
        elif i % (2 * distance) == 0 and i + distance < len(ranks):
            child = ranks[i + distance]
            up.append(Round([], [(child, term)], partial(combine, x, term, out=x)))
            down.append(Round([(child, x)], []))
    return up + down[::-1]


def doubling(ranks: Sequence[int], i: int, x: Buffer, combine: Combine) -> list[Round]:
    """Recursive doubling: swap sums with the rank 1, 2, 4, ... away.

    A rank beyond the largest power of two has a stand-in below it, which costs two more rounds.
    """
    levels = len(ranks).bit_length() - 1
    if i >= 2**levels:
        stand_in = [(ranks[i - 2**levels], x)]
        return [Round(stand_in, []), Round([], stand_in)]
    term, rounds = room_for(x), []
    for partner in (i ^ 2**level for level in range(levels)):
        a, b = (x, term) if i < partner else (term, x)  # both partners do the very same arithmetic
        rounds.append(Round([(ranks[partner], x)], [(ranks[partner], term)], partial(combine, a, b, out=x)))
    if i + 2**levels < len(ranks):
        extra = ranks[i + 2**levels]
        rounds = [
            Round([], [(extra, term)], partial(combine, x, term, out=x)),
            *rounds,
            Round([(extra, x)], []),
        ]
    return rounds


ALLREDUCES = {"direct": direct, "ring": ring, "tree": tree, "doubling": doubling}
#: "native" is the transport's own collective. "auto" is that too, except between just two ranks.
ALGORITHMS = ("auto", "native", *ALLREDUCES)
