"""The fields of a strategy that LBANN lacks."""

import pytest

import lbref as lb


@pytest.mark.parametrize(
    "wrong",
    [{"zero_stage": 4}, {"tensor_groups": -1}, {"pipeline_schedule": "zigzag"}, {"pipeline_schedule": 1}],
)
def test_a_bad_field_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        lb.ParallelStrategy(**wrong)


def test_a_schedule_is_shown_by_its_name():
    def mine(stage, stages, micro_batches):
        return []

    strategy = lb.ParallelStrategy(zero_stage=1, pipeline_schedule=mine)
    assert repr(strategy) == "ParallelStrategy(zero_stage=1, pipeline_schedule=mine)"
    assert str(strategy).endswith("e: 0, zero_stage: 1, pipeline_schedule: mine}")


def test_a_checkpoint_keeps_a_layers_strategy_without_its_code(tmp_path):
    strategy = lb.ParallelStrategy(zero_stage=3, pipeline_schedule=lambda *_: [])
    y = lb.FullyConnected(lb.Input((2,)), 2, name="y", parallel_strategy=strategy)
    lb.Model(y, backend="reference").save(tmp_path / "a.safetensors")
    back = lb.load(tmp_path / "a.safetensors", backend="reference")
    assert back.layers["y"].parallel_strategy == lb.ParallelStrategy(zero_stage=3)
