"""How threads share a scan. Each runs the whole loop over time, on its own samples and its own units.

Samples never meet, so sharing them out needs no waiting, but then every thread reads all the weights. Sharing
out the units leaves each thread a part of the weights, which may fit in its cache, but the threads must wait
for each other at every step. No sum is split either way, so the result is the same to the last bit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lbref.backend import Call
from lbref.ops import Array

from ..jit import Loop, helper, openmp
from ..native import threads
from ..simd import LANES, call_c
from .product import COLUMNS
from .rows import Rows
from .strips import multiplier

#: A thread learns its number from the share of these tasks that it is dealt.
TASKS = 1 << 30
#: About how many weights fit in a core's level-2 cache, and how few are not worth a wait.
CACHED_WEIGHTS, FEW_WEIGHTS = 1 << 17, 1 << 15
#: With this many samples, a thread takes longer to multiply by a weight than to fetch it from further away.
ENOUGH_SAMPLES = 2 * LANES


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
    return Member(starts, len(work) - 1, first, last, number % groups, groups, barrier, by)


@helper
def share(me: Member, array: Array) -> range:
    """This thread's part of the last axis, in whole tiles."""
    size = array.shape[-1]
    tiles = -(-size // COLUMNS)
    return range(
        tiles * me.group // me.groups * COLUMNS, min(tiles * (me.group + 1) // me.groups * COLUMNS, size)
    )


@helper
def running(me: Member, step: int) -> int:
    """How many of this thread's samples have such a step."""
    everyone = me.starts[step + 1] - me.starts[step] if step + 1 < len(me.starts) else 0
    return max(min(me.last, everyone) - me.first, 0)


@helper
def top_row(me: Member, step: int, array: Array) -> int:
    """This thread's first row at ``step``. With no backward to come, an array may hold two steps, in turn."""
    whole = len(array) == (len(me.starts) - 1) * me.batch
    return me.first + (me.starts[step] if whole else step % 2 * me.batch)


@helper
def wait(me: Member) -> None:
    """Until all threads have written their units."""
    if me.groups > 1:
        call_c(me.barrier, (0,))
