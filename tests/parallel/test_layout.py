"""Strategies, and the boxes that they give to ranks."""

import numpy as np
import pytest

import lbref as lb
from lbref import ParallelStrategy as Strategy
from lbref.parallel import Grid, Layout
from lbref.parallel.layout import sub_grids


def layout_of(output, size, default=None, **strategies):
    return Layout(lb.Model(output, backend="reference").network, size, default, strategies)


def test_a_strategy_prints_in_lbanns_notation():
    strategy = Strategy(sample_groups=2, height_groups=4, height_splits=2, filter_groups=3, sub_branch_tag=1)
    assert str(strategy) == "{N: 2/0, C: 0/0, D: 0/0, H: 4/2, W: 0/0, F: 3/0, R: 0, T: 1, %: 0, e: 0}"
    assert eval(repr(strategy), {"ParallelStrategy": Strategy}) == strategy


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"height_groups": -1}, "height_groups must be an integer of at least 0"),
        ({"width_groups": 1.5}, "width_groups must be an integer"),
        ({"depth_groups": 4, "depth_splits": 3}, "depth_splits=3 must divide depth_groups=4"),
        ({"sub_branch_resource_percentage": 101}, "at most 100"),
        ({"replications": 2, "sample_groups": 4}, "contradicts"),
        ({"enable_subgraph": "yes"}, "True or False"),
    ],
)
def test_a_senseless_strategy_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Strategy(**fields)


@pytest.mark.parametrize(
    ("strategy", "size", "expected"),
    [
        (Strategy(), 3, "sample 3"),
        (Strategy(height_groups=2), 8, "sample 4 x height 2"),
        (Strategy(height_groups=4, height_splits=2), 4, "height 4/2"),
        (Strategy(height_groups=4), 1, "whole"),
        (Strategy(replications=1), 4, "filter 4"),
        (Strategy(replications=2), 6, "sample 2 x filter 3"),
        (Strategy(channel_groups=2, filter_groups=2), 4, "channel 2 x filter 2"),
        (Strategy(channel_groups=2, filter_groups=2), 2, "channel 2"),
    ],
)
def test_left_over_ranks(strategy, size, expected):
    assert str(Grid.of(strategy, size)) == expected


def test_blocks_are_those_of_array_split():
    for length in range(1, 12):
        partition = Grid.of(Strategy(height_groups=4), 4).activation((1, 1, length, 2))
        x = np.arange(2 * length).reshape(1, 1, length, 2)
        for rank, block in enumerate(np.array_split(x, 4, axis=2)):
            assert x[partition.region(rank)].ravel().tolist() == block.ravel().tolist()


def test_the_first_of_the_ranks_that_share_a_piece_holds_it():
    partition = Grid.of(Strategy(width_groups=4, width_splits=2), 4).activation((1, 1, 6))
    assert [box and box[2] for box in partition.boxes] == [(0, 3), None, (3, 6), None]


def test_layers_take_what_they_can_use_of_the_default():
    image = lb.Input((2, 8, 8), name="image")
    scores = lb.FullyConnected(lb.Convolution(image, 4, 3, name="conv"), 3, name="fc")
    layout = layout_of(
        lb.Reshape(scores, (3, 1), name="shape"), 4, Strategy(height_groups=2, filter_groups=2)
    )
    assert {name: str(grid) for name, grid in layout.grids.items()} == {
        "image": "height 2 x filter 2",
        "conv": "height 2 x filter 2",
        "fc": "sample 2 x filter 2",
        "shape": "sample 2 x filter 2",
    }


@pytest.mark.parametrize(
    ("layer", "strategy", "message"),
    [
        ("conv", Strategy(depth_groups=2), "conv: it cannot be split by depth"),
        (
            "conv",
            Strategy(height_groups=3),
            r"conv: ParallelStrategy\(height_groups=3\) needs a multiple of 3",
        ),
        ("softmax", Strategy(channel_groups=2), "softmax: it cannot be split by channel"),
        ("gru", Strategy(width_groups=2), "gru: it cannot be split by width, only by sample"),
        ("gru", Strategy(replications=1), "gru: it cannot be split by filter"),
    ],
)
def test_a_strategy_that_a_layer_cannot_use_is_an_error(layer, strategy, message):
    x = lb.Softmax(lb.Convolution(lb.Input((2, 4, 4)), 2, 1, name="conv"), name="softmax")
    with pytest.raises(ValueError, match=message):
        layout_of(lb.GRU(lb.Reshape(x, (8, 4)), 3, name="gru"), 4, **{layer: strategy})


@pytest.mark.parametrize(
    ("shares", "size", "sizes"),
    [
        ((0, 0), 4, [2, 2]),
        ((75, 0), 4, [3, 1]),
        ((25, 0, 0), 8, [2, 3, 3]),
        ((99, 1), 4, [3, 1]),
        ((1, 0), 2, [1, 1]),
    ],
)
def test_sub_grids_share_the_ranks(shares, size, sizes):
    strategies = [
        Strategy(sub_branch_tag=i + 1, sub_branch_resource_percentage=s) for i, s in enumerate(shares)
    ]
    grids = list(sub_grids(strategies, size).values())
    assert list(map(len, grids)) == sizes
    assert [rank for ranks in grids for rank in ranks] == list(range(size))


def test_shares_must_add_up():
    def shares(*pairs):
        return [Strategy(sub_branch_tag=tag, sub_branch_resource_percentage=share) for tag, share in pairs]

    with pytest.raises(ValueError, match="more than 100%"):
        sub_grids(shares((1, 70), (2, 40)), 4)
    with pytest.raises(ValueError, match="both 70% and 40%"):
        sub_grids(shares((1, 70), (1, 40)), 4)


def test_a_branch_stays_on_its_sub_grid_until_it_is_joined():
    x = lb.Input((3,))
    left, right = (lb.FullyConnected(x, 2, parallel_strategy={"sub_branch_tag": tag}) for tag in (1, 2))
    back = lb.Tanh(right, name="back", parallel_strategy={"enable_subgraph": True})
    grids = layout_of([lb.Sum(lb.Relu(left, name="left"), right, name="join"), back], 4).grids
    assert [grids[name].ranks for name in ("left", "join", "back")] == [range(2), range(4), range(4)]


def test_data_layout_is_a_strategy():
    layer = lb.FullyConnected(lb.Input((3,)), 2, data_layout="model_parallel")
    assert layer.parallel_strategy == Strategy(replications=1)
    with pytest.raises(ValueError, match="data_layout must be one of"):
        lb.Relu(layer, data_layout="model")
