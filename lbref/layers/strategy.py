"""How a layer is to be split between ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..ops.base import require, require_count

#: The axes of a grid of ranks, from the one whose ranks lie furthest apart to the nearest.
AXES = ("sample", "depth", "height", "width", "channel", "filter")
BEYOND_LBANN = (
    "zero_stage",
    "tensor_groups",
    "sequence_groups",
    "pipeline_groups",
    "pipeline_schedule",
    "pipeline_cuts",
)
PIPELINE_SCHEDULES = ("gpipe", "1f1b", "interleaved")


@dataclass(frozen=True, kw_only=True, repr=False)
class ParallelStrategy:
    """LBANN's ``ParallelStrategy``. It changes who computes what, never the result. 0 leaves a field unset.

    ``*_groups``
        How many ranks lie along an axis. Ranks that are left over split the samples. Width is the last dim,
        height the one before it, and depth the one before that. A layer with a kernel or a matrix cuts it by
        input ``channel`` (stationary-x), by ``filter`` (stationary-y) or by both (stationary-w).
    ``*_splits``
        Into how many pieces the data is cut, if fewer than the groups. A piece is computed by the first of
        the ranks that share it.
    ``replications``
        The model-parallel layout: this many copies of the weights, each for a part of the samples. The ranks
        that are left over then split the filters.
    ``sub_branch_tag``, ``sub_branch_resource_percentage``
        Run on sub-grid 1, 2, ..., which has this share of the ranks. Later layers stay on the sub-grid until
        they meet another, or until one has ``enable_subgraph`` and no tag.
    ``collective_join``
        A sum or concatenation collects all its parents in one exchange (LBANN's COLL), not in turn (PT2PT).

    LBANN lacks the rest.

    ``zero_stage``
        Among the ranks that would hold copies of a weight, shard 1: its optimizer state, 2: its gradient too,
        3: the weight too.
    ``tensor_groups``
        Megatron's split: attention by heads, pairs of matrices by columns and then rows, and the vocabulary.
    ``sequence_groups``
        Cut time, the first dim. Attention passes its keys and values round a ring.
    ``pipeline_groups``, ``pipeline_schedule``
        The number of stages, and their order of work: "gpipe", "1f1b", "interleaved" or a function.
    ``pipeline_cuts``
        The name of the first layer of each stage but the first. By default the cost model balances them.
    """

    sample_groups: int = 0
    sample_splits: int = 0
    depth_groups: int = 0
    depth_splits: int = 0
    height_groups: int = 0
    height_splits: int = 0
    width_groups: int = 0
    width_splits: int = 0
    channel_groups: int = 0
    channel_splits: int = 0
    filter_groups: int = 0
    filter_splits: int = 0
    replications: int = 0
    enable_subgraph: bool = False
    sub_branch_tag: int = 0
    sub_branch_resource_percentage: int = 0
    collective_join: bool = False
    zero_stage: int = 0
    tensor_groups: int = 0
    sequence_groups: int = 0
    pipeline_groups: int = 0
    pipeline_schedule: str | Callable[..., Any] = "1f1b"
    pipeline_cuts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in (field for field in fields(self) if field.type in (bool, int)):
            value = getattr(self, field.name)
            if field.type is bool:
                require(value in (False, True), f"{field.name} must be True or False, got {value!r}")
            plain = bool(value) if field.type is bool else require_count(field.name, value, least=0)
            object.__setattr__(self, field.name, plain)
        for axis in AXES:
            groups, splits = self.groups(axis), self.splits(axis)
            require(groups % splits == 0, f"{axis}_splits={splits} must divide {axis}_groups={groups}")
        share = self.sub_branch_resource_percentage
        require(share <= 100, f"sub_branch_resource_percentage must be at most 100, got {share}")
        agree = not self.replications or self.sample_groups in (0, self.replications)
        require(agree, f"replications={self.replications} contradicts sample_groups={self.sample_groups}")
        require(self.zero_stage <= 3, f"zero_stage must be 0, 1, 2 or 3, got {self.zero_stage}")
        cuts = [self.pipeline_cuts] if isinstance(self.pipeline_cuts, str) else self.pipeline_cuts
        named = isinstance(cuts, list | tuple) and all(isinstance(name, str) for name in cuts)
        require(named, f"pipeline_cuts must be a list of layers' names, got {cuts!r}")
        require(not cuts or self.pipeline_groups, "pipeline_cuts needs pipeline_groups")
        object.__setattr__(self, "pipeline_cuts", tuple(cuts))
        order = self.pipeline_schedule
        require(
            order in PIPELINE_SCHEDULES if isinstance(order, str) else callable(order),
            f"pipeline_schedule must be a function or one of {PIPELINE_SCHEDULES}, got {order!r}",
        )

    def groups(self, axis: str) -> int:
        return getattr(self, f"{axis}_groups") or 1

    def splits(self, axis: str) -> int:
        return getattr(self, f"{axis}_splits", 0) or self.groups(axis)

    def given(self) -> dict[str, str]:
        """The fields that are not at their defaults, as text that is the same in every process."""
        values = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return {
            name: getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
            for name, value in values.items()
        }

    def __str__(self) -> str:
        """As LBANN prints it: groups/splits for each axis, then replications, tag, share and the switch."""
        letters = zip("NCDHWF", ("sample", "channel", "depth", "height", "width", "filter"))
        axes = [f"{a}: {getattr(self, f'{x}_groups')}/{getattr(self, f'{x}_splits')}" for a, x in letters]
        branch = f"T: {self.sub_branch_tag}, %: {self.sub_branch_resource_percentage}"
        more = "".join(f", {name}: {value}" for name, value in self.given().items() if name in BEYOND_LBANN)
        return (
            f"{{{', '.join(axes)}, R: {self.replications}, {branch}, e: {int(self.enable_subgraph)}{more}}}"
        )

    def __repr__(self) -> str:
        return f"ParallelStrategy({', '.join(f'{k}={v}' for k, v in self.given().items())})"


class Strategies(dict[str, ParallelStrategy]):
    """By layer name, as ``choose_strategy`` gives them: with what it chose for the model as a whole.

    ``default`` is the strategy for all other layers, and has the pipeline. ``micro_batches`` and
    ``recompute`` are ``Model``'s keywords, for a model that is not given them.
    """

    def __init__(
        self,
        by_layer: Mapping[str, ParallelStrategy] = {},
        default: ParallelStrategy | None = None,
        micro_batches: int = 1,
        recompute: bool = False,
    ) -> None:
        super().__init__(by_layer)
        self.default, self.micro_batches, self.recompute = default, micro_batches, recompute


def with_layout(strategy: ParallelStrategy | None, data_layout: str) -> ParallelStrategy | None:
    layouts = ("data_parallel", "model_parallel")
    require(data_layout in layouts, f"data_layout must be one of {layouts}, got {data_layout!r}")
    if data_layout == "data_parallel":
        return strategy
    strategy = strategy or ParallelStrategy()
    return replace(strategy, replications=strategy.replications or strategy.groups("sample"))
