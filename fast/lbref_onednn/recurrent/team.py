"""How threads share a scan. Each runs the whole loop over time, on its own samples and its own units.

Samples never meet, so sharing them out needs no waiting, but then every thread reads all the weights. Sharing
out the units leaves each thread a part of the weights, which may fit in its cache, but the threads must wait
for each other at every step. No sum is split either way, so the result is the same to the last bit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.extending import intrinsic

from lbref.backend import Call
from lbref.ops import Array

from ..jit import Loop, helper, openmp
from ..native import threads
from ..simd import LANES, call_c
from .product import COLUMNS
from .rows import Rows
from .strips import apply, multiplier

#: A thread learns its number from the share of these tasks that it is dealt.
TASKS = 1 << 30
#: About how many weights fit in a core's level-2 cache, and how few are not worth a wait.
CACHED_WEIGHTS, FEW_WEIGHTS = 1 << 17, 1 << 15
#: With this many samples, a thread takes longer to multiply by a weight than to fetch it from further away.
ENOUGH_SAMPLES = 2 * LANES
#: Scratch for one step has so many rows per sample. A core fetches ahead of where it writes, and without gaps
#: between the threads' rows it would keep taking its neighbour's away.
SPACED = 3


def by_steps(batch: int, weights: int) -> bool:
    """Whether each thread should multiply its own input, step by step, so that the gates stay in its cache.

    With few samples, one product for all steps is better: it fetches the weights less often.
    """
    return batch >= threads() * (ENOUGH_SAMPLES if weights > CACHED_WEIGHTS else 4)


def launch(scan: Loop, rows: Rows, units: int, strips: Sequence[Array], *arguments: Any) -> Call:
    """Bind ``scan(start, stop, plan, *arguments)``, which must begin with ``join(start, stop, plan)``."""
    batch, weights = len(rows.samples), sum(each.size for each in strips)
    for_the_cache = min(-(-weights // CACHED_WEIGHTS), -(-threads() * ENOUGH_SAMPLES // batch))
    for_idle_threads = threads() // batch if weights >= FEW_WEIGHTS else 1
    groups = min(max(for_the_cache, for_idle_threads), -(-units // (COLUMNS * LANES)))
    plan = rows.starts, rows.work, groups, openmp("GOMP_barrier"), multiplier(strips[0].dtype)
    work = len(rows.places) * weights // 32 if batch > 1 or groups > 1 else 0
    return scan.bind(TASKS, plan, *arguments, work=work)


class Member(NamedTuple):
    starts: Array
    steps: int
    batch: int
    first: int  # the ranks of its samples
    last: int
    group: int  # its share of the units
    groups: int
    barrier: int
    multiplier: int


@helper
def join(start: int, stop: int, plan: Any) -> Member:
    starts, work, most, barrier, by = plan
    size = round(TASKS / (stop - start))
    number, groups = round(start * size / TASKS), min(most, size)
    while size % groups:
        groups -= 1
    crew, crews = number // groups, size // groups
    first = last = 0
    for rank in range(len(work) - 1):  # equal numbers of rows, so fewer samples where they are long
        owner = (work[rank] + work[rank + 1]) * crews // (2 * work[-1] + 1)
        first, last = first + (owner < crew), last + (owner <= crew)
    return Member(starts, len(starts) - 1, len(work) - 1, first, last, number % groups, groups, barrier, by)


@helper
def share(me: Member, array: Array) -> range:
    """This thread's part of the last axis, in whole tiles."""
    size = array.shape[-1]
    tiles = -(-size // COLUMNS)
    return range(
        tiles * me.group // me.groups * COLUMNS, min(tiles * (me.group + 1) // me.groups * COLUMNS, size)
    )


@helper
def _rows(me: Member, t: int, array: Array) -> tuple[Array]:
    running = me.starts[t + 1] - me.starts[t] if t < me.steps else 0
    if len(array) == me.steps * me.batch:  # rows for every step
        top = me.starts[t]
    elif len(array) == SPACED * me.batch:
        top = (SPACED - 1) * me.first
    else:  # for two steps that take turns, or for one, as a state has
        top = t % 2 * (len(array) - me.batch)
    return (array[top + me.first : top + min(me.last, running)],)


@intrinsic
def now(typing: Any, me: Any, t: Any, array: Any) -> Any:
    """The rows of this thread's samples that have a step ``t``. (A helper cannot return a bare view.)"""
    function = typing.resolve_value_type(_rows)
    inner = function.get_call_type(typing, (me, t, array), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = context.get_function(function, inner)
        context.add_linking_libs(getattr(rows, "libs", ()))
        return builder.extract_value(rows(builder, values), 0)

    return array(me, t, array), emit


@helper
def multiply(me: Member, t: int, out: Array, a: Array, strips: Array, add: bool) -> None:
    """out = a @ matrix.T + bias, or += if ``add``, in this thread's units of every gate.

    An odd step takes the strips last first: the previous step ended with those, so they are in the cache.
    """
    units, owned = out.shape[-1], share(me, out)
    gates = len(strips) // units
    if me.groups == 1:  # the gates are neighbours, so a tile can span two
        owned, gates = range(len(strips)), 1
    for turn in range(gates):
        first = units * (gates - 1 - turn if t % 2 else turn) + owned.start
        apply(me.multiplier, out, a, strips, first, len(owned), add, t % 2)


@helper
def wait(me: Member) -> None:
    """Until all threads have written their units."""
    if me.groups > 1:
        call_c(me.barrier, (0,))
