"""A split gives each rank a range of some of an op's letters. The partition of every operand follows."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..ops.axes import Axes, Operand
from ..ops.base import Range
from .megatron import Features
from .mesh import Mesh
from .partition import Partition


class Split(NamedTuple):
    """``space`` has an axis for each of ``letters``. A rank without a box in it has no part in the op."""

    letters: tuple[str, ...]
    space: Partition

    @classmethod
    def of(
        cls,
        mesh: Mesh,
        letters: Mapping[str, str],
        sizes: Mapping[str, int],
        features: Features | None = None,
    ) -> "Split":
        """Each axis of the mesh cuts the letter that it is mapped to."""
        cutting = [axis for axis in letters if mesh.splits[axis] > 1]
        cut = tuple(dict.fromkeys(letters[axis] for axis in cutting))
        by = tuple(tuple(axis for axis in cutting if letters[axis] == letter) for letter in cut)
        grains = tuple(features.grain if features and letter == features.letter else 1 for letter in cut)
        return cls(cut, mesh.cut(tuple(sizes[letter] for letter in cut), by, grains))

    @classmethod
    def following(cls, partition: Partition, x: Operand, axes: Axes) -> "Split | None":
        """The split for which the operand ``x`` can stay as it is, if the op allows one."""
        cut = [i for i in range(len(x.shape)) if partition.is_cut(i)]
        plain = axes.plain.difference(axes.signature.halo)
        if partition.partial or any(x.along[i] not in plain or x.units[i] > 1 for i in cut):
            return None
        space = partition.map(tuple(x.shape[i] for i in cut), lambda box: tuple(box[i] for i in cut))
        return cls(tuple(x.along[i] for i in cut), space)

    def ranges(self, rank: int) -> dict[str, Range]:
        return dict(zip(self.letters, self.space.boxes[rank] or ()))

    def with_halo(self, axes: Axes) -> "Split":
        """What the ranks read, and compute before they crop it."""
        if not axes.signature.halo:
            return self
        space = self.space.map(
            self.space.shape, lambda box: tuple(axes.with_halo(dict(zip(self.letters, box))).values())
        )
        return self._replace(space=space)

    @lru_cache(maxsize=256)  # noqa: B019 (most layers have equal splits, and ranks may be thousands)
    def partition(self, x: Operand) -> Partition:
        """Ranks that differ only in letters which ``x`` lacks get the same box."""
        return self.space.map(x.shape, lambda box: x.box(dict(zip(self.letters, box))))

    def sums(self, y: Operand) -> bool:
        """Whether a letter is cut that ``y`` lacks, which leaves each rank with a partial sum."""
        return not y.letters.issuperset(self.letters)
