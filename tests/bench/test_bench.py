import json
import os
import re
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from lbref import zoo
from lbref.bench import Results, Row, Workload, measures, networks, real_networks, run_bench, workload_names
from lbref.bench.race import Settings, Track, disagreement
from lbref.bench.suites import QUICK, SWEEP
from tests.conftest import available, optional

TINY = partial(zoo.vgg, dims=(3, 4, 4), widths=(4,))


@pytest.fixture(scope="module")
def track():
    with Track(Settings("reference", ("reference",), 1, 0.005, False)) as track:
        yield track


def test_a_peer_that_is_wrong_or_dies_is_reported_and_not_timed(track):
    def sleeper(seconds, answer):
        return lambda: time.sleep(seconds), {"y": np.array([answer])}

    def refuses():
        raise NotImplementedError("not here")

    contenders = {
        "lbref": partial(sleeper, 0.001, 1.0),
        "right": partial(sleeper, 0.002, 1.00001),
        "wrong": partial(sleeper, 0, 1.01),
        "refuses": refuses,
        "dies": partial(os._exit, 3),
    }
    row = track.race("race", contenders)
    assert row.ours >= 1 and list(row.peers) == ["right"] and row.peers["right"] >= 2
    assert row.samples.keys() == {"lbref", "right"}
    assert "its y is 0.01 from lbref's" in row.failures["wrong"]
    assert row.failures["refuses"] == "NotImplementedError: not here"
    assert row.failures["dies"] == "its process ended with status 3"
    assert row.verdict == "FAILED" and not Results([row], {}).passed
    processes = {track.worker(who).call(os.getpid) for who in ("lbref", "right", "dies")}
    assert len(processes - {os.getpid()}) == 3


@pytest.mark.parametrize(
    "theirs", [{}, {"y": np.ones(3)}, {"y": np.array([1, np.nan])}, {"y": np.full(2, np.inf)}]
)
def test_what_is_missing_or_not_finite_never_agrees(theirs):
    assert disagreement({"y": np.ones(2)}, theirs, None)


@pytest.mark.slow
def test_every_task_agrees_with_every_peer_and_no_process_is_left():
    optional("torch"), optional("onnxruntime")
    workloads = {
        "train": Workload(TINY, 4, targets={"torch": 2}),
        "predict": Workload(TINY, 2, "predict"),
        "kernel": Workload(partial(networks.scale_bias, 3, 5), 4, "kernel"),
        "run": Workload(partial(networks.scale_bias, 3, 5), 4, "run"),
    }
    before = set(psutil.Process().children())
    results = run_bench(workloads, available("numba"), ["torch", "onnxruntime"], threads=1, seconds=0.005)
    assert results.passed, results
    both = ["torch", "torch channels last"]
    assert [(row.name, list(row.peers), row.target) for row in results.rows] == [
        ("train", both, 2),
        ("predict", both, None),
        ("predict", ["onnxruntime"], None),
        ("kernel", ["torch"], None),
        ("run", ["torch"], None),
    ]
    calls = ["train_step", "predict", "predict", "the kernel alone", "forward and backward"]
    assert [row.what for row in results.rows] == [f"{call} on numba" for call in calls]
    assert all(row.ratio > 0 for row in results.rows) and results.peak > 0
    assert set(psutil.Process().children()) <= before


def test_backends_race_each_other_and_a_row_says_whose_kernels_ran():
    results = run_bench({"cnn/tiny": Workload(TINY, 4)}, available("onednn"), ["numba"], 1, 0.005)
    (row,) = results.rows
    assert results.passed and row.best_peer == "numba" and row.what in str(results)
    assert re.fullmatch(r"train_step on onednn \(\d+\), numba \(\d+\)", row.what)


def test_the_measures_that_need_no_peer(track):
    small, large = Workload(TINY, 8), Workload(TINY, 80)
    rows = measures.fit_overhead(small, 3, track, "fit") + measures.growth(small, large, track, "growth")
    rows += measures.start_up("import time; time.sleep(0.05)", 0.01, track, "start", cold=True)
    assert [(row.unit, row.best_peer) for row in rows] == [
        ("ms", "steps"),
        ("ms", "10 small"),
        ("MB", "10 small"),
        ("s", "budget"),
    ]
    assert rows[2].ratio >= 1 and rows[3].verdict == "missed"
    (failed,) = measures.start_up("1 / 0", 1, track, "start")
    assert "ZeroDivisionError" in failed.failures["lbref"]
    (skipped,) = measures.reduced(small, ("avx512_bf16",), track, "bfloat16")
    assert skipped.verdict == "skipped" and skipped.ratio is None


def test_operations_are_counted_as_pytorch_counts_them(torch):
    from torch.utils.flop_counter import FlopCounterMode

    from lbref.bench.peer import to_torch

    for build in zoo.lenet5, partial(zoo.unet, (1, 8, 8)):
        for task in "train", "predict":
            workload = Workload(build, 2, task)
            module = to_torch(build().model(backend="reference"), loss=task == "train")
            with FlopCounterMode(display=False) as counter:
                result = module(module.tensors(workload.batch()))
                if task == "train":
                    result.backward()
            assert workload.flops() == counter.get_total_flops()


def test_names_select_by_suite_or_wildcard():
    assert workload_names(["gru/small", "gru"])[:2] == ["gru/small", "gru/medium"]
    assert workload_names("*/lenet5") == ["cnn/lenet5", "reference/lenet5", "fit/lenet5"]
    assert set(workload_names(QUICK)) < set(workload_names("all"))


def test_every_random_network_can_be_built():
    for seed in range(3 * SWEEP):
        _, build, batch = networks.random_network(seed)
        assert 0 < Workload(build, batch).flops() < 1e11


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"only": "grus"}, "no benchmark matches 'grus'; the suites are cnn, gru"),
        ({"vs": "jax"}, "vs must be among"),
        ({"threads": 0}, "threads must be an integer of at least 1"),
        ({"seconds": float("nan")}, "seconds must be above 0"),
        ({"backend": "nothing"}, "unknown backend"),
    ],
)
def test_mistakes_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        run_bench(**keywords)


def test_results_as_table_json_and_plot(tmp_path):
    peers = {"torch": 8.0, "torch channels last": 6.0, "torch compiled": 1.0}
    rows = Row("a/<b>$1$", ours=2.0, peers=peers).split({"torch": 2, "torch compiled": 1})
    assert [(row.best_peer, row.ratio, row.verdict) for row in rows] == [
        ("torch channels last", 3, "met"),
        ("torch compiled", 0.5, "missed"),
    ]
    results = Results([rows[0], Row("a/c", ours=1.0, peers={"torch": 12.0})], {"cpu": "some"})
    assert results.passed and "a vs torch 6.00" in str(results)
    assert "a/&lt;b&gt;" in results._repr_html_()
    results.save_json(tmp_path / "bench.json")
    assert [row["ratio"] for row in json.loads((tmp_path / "bench.json").read_text())["rows"]] == [3, 12]
    assert [bar.get_width() for bar in results.plot().axes[0].patches] == [2, 11]
    Results([], {}).plot().savefig(tmp_path / "empty.png")


@pytest.mark.slow
def test_a_published_network_agrees_with_its_source_and_with_the_onnx_runtime(tmp_path, monkeypatch):
    optional("torch"), optional("onnxruntime")
    if not all(map(find_spec, real_networks.LIBRARIES)):
        pytest.skip("it needs the oracles")
    monkeypatch.setattr(real_networks, "cache_folder", lambda: tmp_path)
    with Track(Settings(available("numba"), ("torch", "onnxruntime"), 1, 0.005, False)) as track:
        rows = [
            row
            for task in ("train", "predict")
            for row in real_networks.speed("squeezenet1_1", 2, task, {"torch": 2}, track, task)
        ]
    assert Results(rows, {}).passed, [row.failures for row in rows]
    both = ["torch", "torch channels last"]
    assert [list(row.peers) for row in rows] == [both, both, ["onnxruntime"]]
    assert len(list(tmp_path.iterdir())) == 2


def test_openvino_agrees_and_its_telemetry_is_never_imported(tmp_path, monkeypatch):
    if not find_spec("openvino"):  # importing it here would be what the contender guards against
        pytest.skip("OpenVINO is not installed")
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    results = run_bench({"tiny": Workload(TINY, 2, "predict")}, "reference", "openvino", 1, 0.005)
    assert results.passed and results.rows[0].best_peer == "openvino"
    assert not (tmp_path / "imported").exists()
