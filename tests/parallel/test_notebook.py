"""Clusters from a real Jupyter kernel: output, `%%px`, and what is left behind."""

import os
import re
import signal

import psutil
import pytest

from tests.conftest import optional
from tests.parallel.test_cluster import descendants, survivors

pytestmark = pytest.mark.slow

TRAINING = """
import time, lbref as lb
net = lb.zoo.vgg(dims=(1, 8, 8), widths=(2,))
def fit(comm, epochs, **options):
    model = comm.state.setdefault("model", net.model(backend="reference", comm=comm))
    model.fit(net.random_batch(8), lb.SGD(1e-4), epochs, batch_size=2, **options)
"""


class Notebook:
    def __init__(self, folder):
        start = optional("jupyter_client.manager").start_new_kernel
        self.kernel, self.client = start(env=os.environ | {"TMPDIR": str(folder)})
        self.pid, self.folder = self.kernel.provisioner.pid, folder

    def __call__(self, code, status="ok", hear=lambda content: None):
        """What a cell shows: its prints, its traceback, and the plain text of its displays."""
        shown = []

        def hook(message):
            content = message["content"]
            texts = [
                content.get("text"),
                content.get("data", {}).get("text/plain"),
                *content.get("traceback", []),
            ]
            shown.append("\n".join(filter(None, texts)))
            hear(content)

        reply = self.client.execute_interactive(code, output_hook=hook, timeout=120)
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))
        assert reply["content"]["status"] == status, text
        return text

    def ranks(self):
        engines = [p for p in descendants(self.pid) if p.status() != psutil.STATUS_ZOMBIE]
        return sum(p.cmdline()[1:3] == ["-P", "-c"] for p in engines)


@pytest.fixture(scope="module")
def cell(mpiexec, tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("kernel"))
    try:
        assert notebook("import lbref as lb\ncluster = lb.Cluster(2)") == ""
        yield notebook
    finally:
        notebook.client.stop_channels()
        notebook.kernel.shutdown_kernel(now=True)


def test_a_traceback_names_the_cell(cell):
    cell("def check(comm, n):\n    print(comm.rank)\n    assert comm.rank < n")
    assert cell("cluster.run(check, 2);") == "0\n1\n"
    assert re.search(r"Cell In\[\d+\], line 3, in check\n    assert", cell("cluster.run(check, 1)", "error"))


def test_progress_is_live(cell):
    flag = cell.folder / "seen"
    cell(TRAINING)
    code = f"""
import os
def unseen(*_):  # training goes on until this test has seen the bar move
    return time.sleep(0.1) or not os.path.exists("{flag}")
cluster.run(fit, 1000, on_epoch=unseen, timeout=40);"""

    def hear(content):
        if re.search(r" [1-9]\d+/4000", content.get("text", "")):
            flag.touch()

    assert "/4000" in cell(code, hear=hear)


def test_a_carriage_return_overwrites_the_line(cell):
    flag = cell.folder / "shown"
    # Each text is one write, since the kernel may send two writes of one print apart.
    code = f"""
import os, time
def count(comm):
    print("\\r10", end="", flush=True)
    while not os.path.exists("{flag}"):
        time.sleep(0.05)
    print("\\r2", end="", flush=True)
cluster.run(count, timeout=40);"""
    assert cell(code, hear=lambda content: "10" in content.get("text", "") and flag.touch()) == "10\r22"


def test_px_is_labelled_in_rank_order_and_shares_state(cell):
    cell("%%px\nimport time, lbref as lb\ncomm = lb.world()\ncomm.state['total'] = int(comm.allreduce(2))")
    assert cell("print(cluster.run(lambda comm: comm.state['total']))") == "[4, 4]\n"
    code = "%%px\ntime.sleep(0.3 * (comm.rank == 0))\nprint('a')\n10 + comm.rank"
    assert cell(code) == "[rank 0]\na\n10[rank 1]\na\n11"
    assert cell("%px comm.rank;") == ""
    cell("%%px\nrequest = comm.isend(7, 1 - comm.rank)")
    assert cell("%%px\nint(comm.recv(1 - comm.rank)), request.wait()").count("(7, None)") == 2
    assert "[stdout:1] 1" in cell("%%px --targets 1\nprint(comm.rank)")


def test_a_figure_shows_under_the_run_that_made_it(cell):
    cell("def draw(comm):\n    import matplotlib.pyplot as plt\n    comm.rank and plt.plot([1, 2])")
    assert cell("cluster.run(draw);").startswith("[rank 1]\n<Figure")
    assert cell("%%px\npass") == ""


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("comm.allreduce(1 / comm.rank)", "rank 0 raised ZeroDivisionError"),
        ("comm.recv(1 - comm.rank)", "rank 1 waits for rank 0 in recv"),
        ("comm.rank or comm.recv(1)", "having returned"),
    ],
)
def test_a_px_error_is_short_and_the_next_cell_works(cell, mistake, expected):
    text = cell(f"%%px\nimport lbref as lb; comm = lb.world()\n{mistake}", "error")
    assert expected in text and mistake in text and len(text.splitlines()) < 12
    cell("%%px\nassert comm.allreduce(1) == 2")


def test_training_goes_on_after_px_is_interrupted(cell):
    cell(f"%%px\n{TRAINING}")
    for _ in range(5):
        code = (
            "%%px\nfit(lb.world(), 10**6, progress=False, on_epoch=lambda n, _: n or print('go', flush=True))"
        )
        once = [cell.kernel.interrupt_kernel]
        text = cell(
            code, "error", lambda said, once=once: "go" in said.get("text", "") and once and once.pop()()
        )
        assert "KeyboardInterrupt" in text and "Mismatch" not in text
    cell("%%px\nfit(lb.world(), 1, progress=False)")


def test_px_outlives_ranks_and_other_clusters(cell):
    count = "%%px\nimport lbref as lb\nassert lb.world().allreduce(1) == 2"
    cell("with lb.Cluster(1): pass")
    assert cell(count) == ""
    cell("cluster.stop()")
    assert "Starting new ranks" in cell(count)
    assert "rank 1 died" in cell("%%px\nimport os\nlb.world().rank and os._exit(1)", "error")
    assert "Starting new ranks" in cell(count)


def test_a_traceback_keeps_no_ranks_alive(cell):
    cell("import gc; gc.disable()\ncluster.run(lambda comm: 1 / comm.rank)", "error")
    cell("%%px\n1 / 0", "error")
    cell("cluster.run(lambda comm: cluster)", "error")
    assert cell.ranks() == 2
    cell("cluster = None")
    assert cell.ranks() == 0
    assert "needs an open cluster" in cell("%%px\npass", "error")


def test_nothing_outlives_a_killed_kernel(cell):
    # These ranks never let go of the interpreter, so nothing inside them can notice the kernel's end.
    cell("cluster = lb.Cluster(2)")
    cell("""cluster.client[:].execute('import re; re.match("(a+)+b", "a" * 99)', block=False)""")
    started = descendants(cell.pid)
    os.kill(cell.pid, signal.SIGKILL)
    assert len(started) > 4 and not survivors(started, patience=20)
    assert not list(cell.folder.glob("lbref-cluster-*"))
