"""About how many cycles a pass takes: enough to compare algorithms, and ways to share out the work."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ..multiply import PANEL
from ..simd import LANES
from .geometry import Geometry
from .tiles import Cut

#: Cycles for one vector at one point: to transform a tile, to transform the kernel (whose entries lie far
#: apart), and to read a kernel that was transformed before.
TILE, KERNEL, READ = 2 + LANES / 5, 3 + LANES / 3, LANES / 2.5
#: A kernel of more floats than this is not worth its memory, if many tiles share the cost of making it.
LARGE = 1 << 20


def _vectors(channels: float) -> float:
    return -(-channels // LANES)


def product_cycles(rows: float, depth: float, columns: float) -> float:
    """A core starts two multiply-adds a cycle at best. Narrow or short tiles wait for loads or results."""
    return max(rows, 2) * (depth + 4) * _vectors(columns) / (1.8 if columns > LANES else 1.4)


def direct_cycles(shape: Geometry, role: str) -> float:
    depth, columns = (shape.filters, shape.channels) if role == "adjoint" else (shape.channels, shape.filters)
    windows = shape.batch * prod(shape.window.outputs)
    cycles = product_cycles(windows, depth * shape.window.size, columns) + shape.kernel.size / LANES * READ
    return cycles * (1.1 if role == "gradient" else 0.95)


@dataclass(frozen=True)
class Work:
    """A pass of Winograd's algorithm: at each point, a product (rows x depth) @ (depth x columns)."""

    points: int
    rows: int
    depth: int
    columns: int
    #: Whether the result is the kernel's gradient, and the depth runs over tiles.
    gradient: bool
    training: bool

    @classmethod
    def of(cls, shape: Geometry, cuts: Sequence[Cut], role: str, training: bool) -> "Work":
        tiles, c, f = shape.batch * prod(cut.tiles for cut in cuts), shape.channels, shape.filters
        sizes = {"forward": (tiles, c, f), "adjoint": (tiles, f, c), "gradient": (c, tiles, f)}[role]
        return cls(prod(cut.points for cut in cuts), *sizes, role == "gradient", training)

    @property
    def large(self) -> bool:
        return self.points * self.depth * self.columns > LARGE

    @property
    def keeps_kernel(self) -> bool:
        """Whether to transform the whole kernel beforehand, rather than block by block as it is needed."""
        return self.rows > 256 or not (self.training or (self.large and self.rows >= 32))

    def cycles(self, down: int = 1, deep: int = 1, across: int = 1) -> float:
        """For the busiest thread, when rows, depth and columns are each cut into that many parts."""
        rows, depth = -(-self.rows // down), -(-self.depth // deep)
        columns = min(-(-self.columns // (across * PANEL)) * PANEL, self.columns)
        tiles, channels = (depth, rows) if self.gradient else (rows, depth)
        kernel = KERNEL + READ * (deep > 1) if self.training or not self.keeps_kernel else READ
        transforms = tiles * (1 + _vectors(channels) + _vectors(columns)) * TILE
        return self.points * (
            product_cycles(rows, depth, columns) + transforms + channels * _vectors(columns) * kernel
        )

    def split(self, threads: int) -> tuple[int, int, int]:
        """Into how many parts to cut rows, depth and columns. Only a gradient's sums are ever cut."""
        ways = [
            (down, deep, threads // (down * deep))
            for down in range(threads, 0, -1)
            for deep in range(1, threads // down + 1 if self.gradient else 2)
        ]
        return min(ways, key=lambda way: self.cycles(*way))
