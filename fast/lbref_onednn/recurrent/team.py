"""How threads share a scan. Each runs the whole loop over time, on its own samples and its own units.

Samples never meet, so sharing them out needs no waiting, but then every thread reads all the weights. Sharing
out the units leaves each thread a part of the weights, which may fit in its cache, but the threads must wait
for each other at every step. No sum is split either way, so the result is the same to the last bit.
"""

from typing import Any, NamedTuple

from lbref.backend import Call
from lbref.ops import Array

from ..jit import Loop, helper, openmp
from ..native import threads
from ..simd import call_c
from .panels import WIDTH
from .rows import Rows

#: A thread learns its number from the share of these tasks that it is dealt.
TASKS = 1 << 30
#: About how many weights fit in a core's level-2 cache, and how few are not worth a wait.
CACHED_WEIGHTS, FEW_WEIGHTS = 1 << 17, 1 << 15


def launch(scan: Loop, rows: Rows, units: int, weights: int, *arguments: Any) -> Call:
    """Bind ``scan(start, stop, plan, *arguments)``, which must begin with ``join(start, stop, plan)``."""
    batch = len(rows.samples)
    wanted = max(-(-weights // CACHED_WEIGHTS), threads() // batch if weights >= FEW_WEIGHTS else 1)
    groups = min(wanted, -(-units // WIDTH))
    plan = rows.starts, rows.work, groups, openmp("GOMP_barrier")
    work = len(rows.places) * weights // 32 if batch > 1 or groups > 1 else 0
    return scan.bind(TASKS, plan, *arguments, work=work)


class Member(NamedTuple):
    starts: Array
    capacity: int  # the rows that there would be with no padding
    first: int  # the ranks of its samples
    last: int
    group: int  # its share of the units
    groups: int
    barrier: int


@helper
def join(start: int, stop: int, plan: Any) -> Member:
    starts, work, most, barrier = plan
    size = round(TASKS / (stop - start))
    number, groups = round(start * size / TASKS), min(most, size)
    while size % groups:
        groups -= 1
    crew, crews = number // groups, size // groups
    first = last = 0
    for rank in range(len(work) - 1):  # equal numbers of rows, so fewer samples where they are long
        owner = (work[rank] + work[rank + 1]) * crews // (2 * work[-1] + 1)
        first, last = first + (owner < crew), last + (owner <= crew)
    return Member(starts, (len(starts) - 1) * (len(work) - 1), first, last, number % groups, groups, barrier)


@helper
def units_of(me: Member, units: int) -> tuple[int, int]:
    blocks = -(-units // WIDTH)
    return blocks * me.group // me.groups * WIDTH, min(blocks * (me.group + 1) // me.groups * WIDTH, units)


@helper
def ranks_of(me: Member, step: int) -> tuple[int, int]:
    """This thread's samples that are still running at ``step``."""
    return me.first, max(me.first, min(me.last, me.starts[step + 1] - me.starts[step]))


@helper
def wait(me: Member) -> None:
    """Until all threads have written their units."""
    if me.groups > 1:
        call_c(me.barrier, (0,))
