"""The innermost loop of every matrix product: a tile of sums that stays in the vector registers."""

from collections.abc import Callable, Iterator, Sequence

from ..jit import LANES, REGISTERS
from ..jit.unrolled import Int, Sum, Vector, span

#: For each width of a tile in vectors, its rows. The sums, a row of B and an entry of A fill the registers.
TILE_ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if REGISTERS == 32 else {1: 8, 2: 6}
#: The rows and columns of the widest tile.
MR, NR = 6, max(TILE_ROWS) * LANES
#: Two multiply-add units, each with a latency of four cycles, are kept busy by this many independent sums.
LEAST_SUMS = 8


def tile_width(rows: int) -> int:
    """The columns of a tile. With one or two rows it is wider than NR, so as to have enough sums."""
    return max(NR, LEAST_SUMS // rows * LANES if rows <= 2 else 0)


def tallest(vectors: int) -> int:
    """The rows of a whole tile that is so many vectors wide."""
    return TILE_ROWS.get(vectors) or LEAST_SUMS // vectors


def row_tiles(rows: Int | int, vectors: int) -> Iterator[tuple[Int, int]]:
    """Emit loops over the first row and the height of each tile: whole ones, then ever lower ones."""
    left_over = rows
    for height in (tallest(vectors), *[lower for lower in (4, 2, 1) if lower < tallest(vectors)]):
        if isinstance(left_over, Int) or left_over >= height:
            for t in span(left_over // height):
                yield t * height + (rows - left_over), height
        left_over %= height


def microkernel(
    sums: Sequence[Sequence[Sum]],
    depth: Int | int,
    a: Callable[[int, int, Int], Vector],
    b: Callable[[Int], Sequence[Vector]],
    multiply_add: Callable[[Vector, Vector, Vector], Vector] = lambda total, a, b: total + a * b,
) -> None:
    """Emit ``sums[i][j] += a(i, j, k) * b(k)[j]`` for each k below ``depth``. Only k is a loop at run time.

    Each step is an outer product: MR + NR entries are loaded, for MR * NR multiplications.
    """
    for k in span(depth):
        row_of_b = b(k)
        for i, row in enumerate(sums):
            for j, total in enumerate(row):
                total.total = multiply_add(total.total, a(i, j, k), row_of_b[j])
