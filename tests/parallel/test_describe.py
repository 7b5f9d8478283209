"""What a split model says about itself."""

import lbref as lb


def test_a_split_model_says_whose_rank_it_is_and_which_layers_talk():
    x = lb.Input((3, 8, 8))
    h = lb.Convolution(x, 2, 3, padding=1, name="tiled", parallel_strategy={"height_groups": 2})
    arms = [lb.Convolution(h, 2, 1, name=f"arm{k}", parallel_strategy={"sub_branch_tag": k}) for k in (1, 2)]
    y = lb.Sum(*arms)

    def show(comm):
        model = lb.Model(y, backend="reference", comm=comm)
        return model.describe(), comm.rank and [text.get_text() for text in model.plot().axes[0].texts]

    (first, _), (second, words) = lb.simulate(2, show)
    rows = {row[0]: row[-2:] for row in first.rows}
    assert rows["tiled"] == ("reference:numpy, messages", "height 2")
    assert rows["arm2"] == ("idle, messages", "whole on rank 1")
    assert "on rank 0 of 2" in repr(first) and "on rank 1 of 2" in repr(second)
    assert {"kernels on rank 1 of 2", "whole on rank 0"} <= set(words)
