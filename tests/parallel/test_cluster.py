"""Starting, failing and stopping real ranks."""

import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import IPython
import joblib
import numpy as np
import psutil
import pytest

from lbref import layers
from lbref.parallel import Cluster, RankError, simulate
from lbref.ranks.cluster import keeper
from lbref.ranks.cluster.launch import Settings


@pytest.fixture(scope="module")
def cluster(mpiexec):
    with Cluster(3) as cluster:
        yield cluster


def count(comm):
    return comm.allreduce(1)


def mishap(comm, action):
    if comm.rank == 1:
        action()
    return comm.allreduce(1)


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def survivors(processes, patience=0):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, processes))


def stub(tmp_path, body):
    (path := tmp_path / "stub-mpiexec").write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return [str(path)]


def test_importing_starts_nothing():
    check = "import sys, lbref.parallel; assert not {'mpi4py.MPI', 'ipyparallel', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_ranks_share_the_cores(cluster):
    def threads(comm):
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} | {
            int(os.environ["NUMBA_NUM_THREADS"])
        }

    assert cluster.run(threads) == [{max(1, joblib.cpu_count() // 3)}] * 3


def test_only_loopback_is_listened_on(cluster, mpiexec):
    processes = descendants()
    if not mpiexec[0].endswith("gforker"):  # other launchers open ports that are not ours to close
        processes = [p for p in processes if "ipyparallel.controller" in p.cmdline()]
    addresses = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("ip", "encrypted"), [(None, False), ("localhost", False), ("*", True), ("10.0.0.1", True)]
)
def test_any_other_address_is_encrypted(ip, encrypted):
    assert f"--IPController.enable_curve={encrypted}" in Settings(2, ip=ip).controller_options()


def test_a_progress_bar_is_text(cluster, capsys):
    def loop(comm):
        from tqdm.auto import tqdm

        list(tqdm(range(3), disable=comm.rank > 0))

    cluster.run(loop)
    assert "3/3" in capsys.readouterr().err


def test_local_classes_go_both_ways(cluster):
    class Tally:
        def __init__(self, n):
            self.n = n

    results = cluster.run(lambda comm, start: Tally(start.n + comm.rank), start=Tally(10))
    assert [(type(result), result.n) for result in results] == [(Tally, 10), (Tally, 11), (Tally, 12)]


def test_a_deep_graph_travels_with_its_sharing(cluster):
    source = layers.Input((5, 3))
    top = (gru := layers.GRU(source, hidden_size=2)).final_hidden
    for _ in range(1500):
        top = layers.Sum(layers.Relu(top), top)

    def descend(comm, layer):
        depth = 0
        while layer is not gru.final_hidden:
            relu, layer = layer.parents
            depth += relu.parents[0] is layer
        return depth, gru.parents[0] is source

    assert cluster.run(descend, top) == simulate(3, descend, top) == [(1500, True)] * 3


def test_a_memory_map_travels_by_name_and_is_not_written_to(cluster, tmp_path):
    def read(comm, data):
        data[0] = -1
        return data.filename, data[1, 2]

    np.save(path := tmp_path / "data.npy", np.asfortranarray(np.arange(12).reshape(3, 4)))
    assert cluster.run(read, np.load(path, mmap_mode="r+")) == [(path, 6)] * 3
    assert np.load(path)[0, 0] == 0


def test_what_cannot_travel_is_an_error(cluster):
    with pytest.raises(TypeError, match="cannot use the cluster"):
        cluster.run(lambda comm: cluster.size)
    with pytest.raises(RankError, match="keep it in comm.state"):
        cluster.run(lambda comm: comm)


def test_state_and_its_plans_survive_a_failure_in_mid_transfer(cluster):
    def step(comm, fail):
        if "plan" not in comm.state:
            comm.state["buffer"] = np.empty(300_000)
            comm.state["plan"] = comm.plan_allreduce(comm.state["buffer"])
        comm.state["buffer"][:] = 100 if fail else comm.rank
        if fail and comm.rank == 1:
            sys.exit(2)
        comm.state["plan"].start().wait()
        return set(comm.state["buffer"]), id(comm.state["plan"])

    before = cluster.run(step, False)
    with pytest.raises(RankError, match="rank 1 raised SystemExit"):
        cluster.run(step, True)
    assert cluster.run(step, False) == before and before[0][0] == {3}


def test_a_busy_rank_does_not_hide_anothers_error(cluster):
    with pytest.raises(RankError, match="^rank 2 raised KeyError"):
        cluster.run(lambda comm: {}[0] if comm.rank == 2 else time.sleep(600))
    assert cluster.run(count) == [3, 3, 3]


def test_an_interrupt_shows_where_ranks_were_and_keeps_state(cluster):
    def nap(notebook):
        os.kill(notebook, signal.SIGINT)
        time.sleep(600)

    cluster.run(lambda comm: comm.state.update(kept=1))
    me = os.getpid()
    with pytest.raises(KeyboardInterrupt) as caught:
        cluster.run(mishap, lambda: nap(me))
    assert "Traceback of rank 1" in caught.value.__notes__[0] and "in nap" in caught.value.__notes__[0]
    assert cluster.run(lambda comm: comm.allreduce(comm.state["kept"])) == [3, 3, 3]


def test_an_interrupt_while_the_work_is_handed_out_stops_it_too(cluster, monkeypatch):
    view = type(cluster.client[cluster.client.ids[0]])
    submit = view.apply_async

    def interrupted(*arguments):
        monkeypatch.undo()
        reply = submit(*arguments)
        signal.raise_signal(signal.SIGINT)
        return reply

    cluster.run(lambda comm: comm.state.update(kept=1))
    monkeypatch.setattr(view, "apply_async", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cluster.run(lambda comm: time.sleep(600))
    assert cluster.run(lambda comm: comm.allreduce(comm.state["kept"]), timeout=20) == [3, 3, 3]


def test_an_interrupt_keeps_a_rank_that_is_still_unpacking_its_work(cluster):
    def slow_down(comm, notebook):
        kernel = IPython.get_ipython().kernel

        def do_apply(*request):
            del kernel.do_apply
            os.kill(notebook, signal.SIGINT)
            time.sleep(0.3)
            return kernel.do_apply(*request)

        comm.state.update(kept=1)
        if comm.rank == 2:
            kernel.do_apply = do_apply

    cluster.run(slow_down, os.getpid())
    with pytest.raises(KeyboardInterrupt):
        cluster.run(lambda comm: time.sleep(600))
    assert cluster.run(lambda comm: comm.allreduce(comm.state["kept"]), timeout=20) == [3, 3, 3]


def test_a_signal_that_comes_late_does_not_interrupt_the_next_run(cluster, monkeypatch):
    send = cluster.client.send_signal

    def send_late(*arguments, **options):
        time.sleep(0.8)
        return send(*arguments, **options | {"block": True})

    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(cluster.client, "send_signal", functools.partial(pool.submit, send_late))
        with pytest.raises(RankError, match="timed out"):
            cluster.run(lambda comm: time.sleep(600), timeout=0.1)
        assert cluster.run(lambda comm: time.sleep(1) or count(comm)) == [3, 3, 3]


def test_attach_uses_running_engines_and_leaves_them(cluster):
    cluster.run(lambda comm: comm.state.update(mark=comm.rank))
    with Cluster.attach(cluster.client) as guest:
        assert guest.run(lambda comm: comm.state["mark"]) == [0, 1, 2]
        with pytest.raises(RankError, match="rank 1 raised"):
            guest.run(mishap, lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="closed"):
        guest.run(count)
    assert cluster.run(count) == [3, 3, 3]


def deaf():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(600)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "timeout", "expected"),
    [
        (lambda: os._exit(3), 60, "rank 1 died: it exited with code 3"),
        (lambda: ctypes.string_at(0), 60, r"rank 1 died: it was killed by SIGSEGV.*in mishap\s+action\(\)"),
        (deaf, 1, "rank 1:.*in deaf.*no effect on rank 1"),
    ],
)
def test_a_lost_rank_is_named_and_replaced(cluster, capsys, action, timeout, expected):
    cluster.run(lambda comm: comm.state.update(kept=1))
    old = [psutil.Process(pid) for pid in cluster.run(lambda comm: os.getpid())]
    with pytest.raises(RankError, match=f"(?s){expected}.*comm.state is lost"):
        cluster.run(mishap, action, timeout=timeout)
    assert not survivors(old)
    assert cluster.run(lambda comm: (comm.state, count(comm))) == [({}, 3)] * 3
    assert "comm.state was lost" in capsys.readouterr().err


def test_a_launcher_of_another_mpi_is_named(mpiexec, tmp_path):
    launcher = stub(tmp_path, 'shift 2; "$@" & "$@"; wait')  # two worlds of one rank
    with pytest.raises(RuntimeError, match=r"(?s)stub-mpiexec.*world of 1.*mpi4py loads \(.*MPI"):
        Cluster(2, mpiexec=launcher)


def test_a_launchers_refusal_is_shown(tmp_path):
    with pytest.raises(RuntimeError, match="not enough slots"):
        Cluster(2, mpiexec=stub(tmp_path, "echo not enough slots; exit 1"))


def test_an_interrupted_start_leaves_nothing(tmp_path):
    before, started = descendants(), set()

    def interrupt():
        while not (tmp_path / "launched").exists():
            time.sleep(0.01)
        started.update(descendants() - before)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        Cluster(2, mpiexec=stub(tmp_path, f"touch {tmp_path}/launched; sleep 600"))
    assert started and not survivors(started)


def test_an_error_in_the_block_leaves_nothing(cluster):
    before = descendants()
    with pytest.raises(ZeroDivisionError), Cluster(1, threads=2) as second:
        started = descendants() - before
        assert second.run(lambda comm: os.environ["OMP_NUM_THREADS"]) == ["2"]
        raise ZeroDivisionError
    assert started and not survivors(started)
    assert cluster.run(count) == [3, 3, 3]


def test_a_rank_that_reports_its_end_late_does_not_keep_the_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "cluster").mkdir()
    rmdir = os.rmdir

    def report_first(*arguments, **options):
        with suppress(FileNotFoundError):
            keeper.write_atomically(folder / "exit-0", None)
        rmdir(*arguments, **options)

    monkeypatch.setattr(os, "rmdir", report_first)
    keeper.remove(folder)
    assert not list(tmp_path.iterdir())


def test_stopped_ranks_are_gone_until_the_next_run(mpiexec, capsys):
    with Cluster(2) as cluster:
        pids = cluster.run(lambda comm: comm.state.setdefault("pid", os.getpid()))
        engines = [psutil.Process(pid) for pid in pids]
        cluster.stop()
        cluster.stop()
        assert not psutil.wait_procs(engines, timeout=20)[1]
        assert cluster.run(lambda comm: (count(comm), comm.state)) == [(2, {})] * 2
        assert "comm.state was lost" in capsys.readouterr().err
        with Cluster.attach(cluster.client) as attached, pytest.raises(RuntimeError, match="use close"):
            attached.stop()
