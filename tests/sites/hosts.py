"""Two hosts: this network namespace, which `.ci/clusters` makes, and a second one across a veth link."""

import socket
import subprocess
import time

import numpy as np
import pytest

import lbref as lb
from lbref.parallel import RankError

NEAR, FAR = "10.213.0.1", "10.213.0.2"
SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
shift
setsid ip netns exec far unshare --uts bash -c "hostname node1; exec $*" & # nothing near can signal it
wait
"""


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def plug_in():
    """Bring the link up, and forget the ARP requests that went unanswered while it was down."""
    for where in "", "-n far":
        ip(f"{where} link set wire up")
    for where in "", "-n far":
        while "state UP" not in ip(f"{where} link show wire"):
            time.sleep(0.1)
    for where in "", "-n far":
        ip(f"{where} neighbour flush dev wire")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert socket.gethostname() == "node0", "run this through .ci/clusters, which gives it a private network"
    ip("netns add far")
    ip("link add wire type veth peer name wire netns far")
    for where, address in ("", NEAR), ("-n far", FAR):
        ip(f"{where} address add {address}/24 dev wire")
        ip(f"{where} link set lo up")
    plug_in()
    (ssh := tmp_path_factory.mktemp("hosts") / "ssh").write_text(SSH)
    ssh.chmod(0o700)
    launcher = f"mpiexec.hydra -launcher ssh -launcher-exec {ssh} -hosts {NEAR},{FAR} -localhost {NEAR}"
    with lb.Cluster(
        3, ip=NEAR, mpiexec=f"{launcher} -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES wire"
    ) as cluster:
        yield cluster


def train(comm):
    net = lb.zoo.vgg(dims=(3, 24, 16), widths=(4, 4))
    split = {"comm": comm, "parallel_strategy": lb.ParallelStrategy(height_groups=3)} if comm else {}
    model, optimizer = net.model(backend="reference", dtype="float64", **split), lb.SGD(0.05, momentum=0.9)
    losses = [model.train_step(net.random_batch(4), optimizer) for _ in range(3)]
    return losses, model.gather_weights()


def crossed():
    return int(ip("-statistics link show wire").splitlines()[-1].split()[0])


def test_distconv_gets_the_serial_result(cluster):
    assert cluster.run(lambda comm: socket.gethostname()) == ["node0", "node1", "node0"]
    before = crossed()
    results, traffic = zip(*cluster.run(lambda comm: (train(comm), comm.traffic)))
    assert crossed() - before > traffic[0].bytes_to[1] + traffic[2].bytes_to[1] > 50_000
    np.testing.assert_equal(results[1:], [results[0]] * 2)
    (losses, weights), (serial_losses, serial_weights) = results[0], train(None)
    np.testing.assert_allclose(losses, serial_losses, rtol=1e-10)
    for key, value in serial_weights.items():
        np.testing.assert_allclose(weights[key], value, atol=1e-10)


def test_a_cut_link_is_reported_and_the_cluster_recovers(cluster):
    def cut(comm):
        train(comm)
        if comm.rank == 0:
            ip("link set wire down")
        train(comm)

    began = time.monotonic()
    with pytest.raises(
        RankError, match="(?s)^rank 1 on node1 was lost: no heartbeat.*state is lost"
    ) as caught:
        cluster.run(cut)
    assert caught.value.ranks == (1,) and time.monotonic() - began < 60
    plug_in()
    while left := ip("netns pids far"):
        assert time.monotonic() - began < 90, left
        time.sleep(0.2)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [3, 3, 3]
