"""The commands for a first run on a GPU need no more than an image with PyTorch and CuPy has."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: What book/cudnn.md says to install, and what any such image has.
ALLOWED = {"numpy", "typer", "tqdm", "cloudpickle", "scipy", "xxhash", "mpi4py", "threadpoolctl"}

SITE = """
import importlib.metadata as metadata, sys, cupy, torch
sys.modules.update(dict.fromkeys({absent}))
from tests.cudnn import stand_in
stand_in.install()
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find(name.replace("lbref", "lbref-is-not-installed"))
"""


@pytest.fixture
def lbref(stand_in, tmp_path):
    """Runs the command. It and every process that it starts find the stand-in, and no other dependency."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", line)[0] for line in required} - ALLOWED
    absent = [*names, "sklearn", "onnxruntime", "IPython", "google.protobuf"]
    (tmp_path / "sitecustomize.py").write_text(SITE.format(absent=absent))
    path = os.pathsep.join([str(tmp_path), ".", "fast", os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}

    def run(arguments):
        command = [sys.executable, "-m", "lbref", *arguments.split()]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
        assert "Traceback" not in done.stderr and "ModuleNotFound" not in done.stdout, (
            done.stdout + done.stderr
        )
        return done

    return run


def test_verify(lbref, tmp_path):
    done = lbref(
        f"verify --backend cudnn --only GRU/plain --only Convolution/plain --save {tmp_path}/table.json"
    )
    assert done.returncode == 0 and "GRU/plain float64 training" in done.stdout, done.stdout + done.stderr
    assert "stand-in (no GPU)" in (tmp_path / "table.json").read_text()


def test_bench(lbref, tmp_path):
    """PyTorch has no stand-in, so it gets as far as asking for a GPU."""
    done = lbref(f"bench cnn/lenet5 --backend cudnn --vs torch --seconds 0.01 --json {tmp_path}/times.json")
    assert (tmp_path / "times.json").exists(), done.stdout + done.stderr
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    failures = {peer: why for row in rows for peer, why in row["failures"].items()}
    assert all(row["ours"] for row in rows) and {"torch", "torch CUDA graph"} <= set(failures)
    assert all(re.search("CUDA|NVIDIA", why) for why in failures.values()), failures


def test_info(lbref):
    assert "stand-in (no GPU)" in lbref("info").stdout
