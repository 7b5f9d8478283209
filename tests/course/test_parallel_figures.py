"""The halo explorer and the scaling plots."""

import numpy as np
import pytest

import lbref as lb
from lbref import course
from lbref.course import halos
from lbref.viz.halos import HATCH, Share
from lbref.viz.scaling import plot_scaling, speed_up
from lbref.viz.style import png


def test_shares_of_the_textbook_case():
    assert halos.shares(length=6, kernel=3, stride=1, padding=1, dilation=1, ranks=2) == [
        Share(range(3), range(3), {1: [3]}),
        Share(range(3, 6), range(3, 6), {0: [2]}),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_the_explorer_shows_what_ranks_read_and_send(seed):
    rng = np.random.default_rng(seed)
    settings = {name: int(rng.choice(values)) for name, values in halos.CHOICES.items()}
    k, s, p, d, ranks, _ = settings.values()
    n = settings["length"] = max(settings["length"], d * (k - 1) + 1 - 2 * p)
    shares = halos.shares(**settings)

    assert [i for share in shares for i in share.inputs] == list(range(n))
    assert [i for share in shares for i in share.outputs] == list(
        range((n + 2 * p - d * (k - 1) - 1) // s + 1)
    )
    for share in shares:
        read = {i * s + u * d - p for i in share.outputs for u in range(k)} & set(range(n))
        assert read <= set(share.inputs).union(*share.halo.values())
        assert all(set(cells) <= set(shares[peer].inputs) for peer, cells in share.halo.items())

    def sent(comm):
        layer = lb.Convolution(lb.Input((1, n)), 1, k, s, p, d)
        model = lb.Model(layer, backend="reference", comm=comm, parallel_strategy={"width_groups": ranks})
        return model.trace(np.zeros((1, 1, n)), repeats=1).traffic

    drawn = [[4 * len(share.halo.get(peer, ())) for share in shares] for peer in range(ranks)]
    assert lb.simulate(ranks, sent)[0].tolist() == drawn


def test_the_picture_hatches_halos_and_reverses_messages():
    drawing = course.halo_explorer(kernel=3, stride=2, padding=1, ranks=2, length=8).figure()
    assert "halo cells: 1, messages: 1" in drawing.get_suptitle()
    directions = []
    for panel in drawing.axes:
        (cell,) = [
            path for cells in panel.collections if cells.get_hatch() == HATCH for path in cells.get_paths()
        ]
        assert cell.get_extents().containsx(3)
        (arrow,) = [text for text in panel.texts if not text.get_text()]
        directions.append(np.sign(arrow.xy[1] - arrow.xyann[1]))
    assert directions == [1, -1]
    assert [text.get_position()[0] for text in drawing.axes[1].texts if text.get_text() == "+"] == [3]


@pytest.mark.parametrize("length", [4, 24])
def test_the_ends_of_the_sliders_give_a_picture_of_modest_size(length):
    drawing = course.halo_explorer(
        kernel=1, stride=4, padding=4 * (length > 4), ranks=6, length=length
    ).figure()
    assert png(drawing) and drawing.get_figheight() < 9


def test_bad_settings_are_explained():
    with pytest.raises(ValueError, match="ranks must be from 1 to 6, got 1000"):
        course.halo_explorer(ranks=1000)
    with pytest.raises(ValueError, match="does not fit"):
        course.halo_explorer().figure(kernel=7, dilation=3)


def test_speed_ups():
    assert speed_up({4: 2.0, 1: 6.0}) == {1: 1, 4: 3}
    assert speed_up({1: 6.0, 4: 8.0}, weak=True) == {1: 1, 4: 3}
    for seconds in ({2: 1.0}, {1: 1.0, 2: 0.0}):
        with pytest.raises(ValueError, match="positive times, one of them for 1 rank"):
            plot_scaling({"run": seconds})
    with pytest.raises(ValueError, match="no times"):
        plot_scaling()


def test_predictions_never_pass_for_measurements():
    drawing = plot_scaling({"$a$": {1: 4.0, 2: 2.5}}, {"$a$": {1: 4.0, 64: 0.25}}, cores=2)
    (_, measured, predicted), efficiencies = (panel.lines for panel in drawing.axes)
    assert (measured.get_label(), measured.get_linestyle()) == (r"\$a\$, measured", "-")
    assert (predicted.get_label(), predicted.get_linestyle()) == (r"\$a\$, predicted", "--")
    assert [line.get_ydata()[-1] for line in efficiencies] == [1, 0.8, 0.25]
    assert png(drawing)
