"""Two real Ray nodes. Opt in with: .ci/loopback-only pytest tests/driver/test_ray.py -n 0"""

import os
import shlex
import socket
from pathlib import Path

import psutil
import pytest
from helpers import SCRIPTED, SMALL, checkpoints, is_gone, metrics, started, starts, wait_until

pytestmark = pytest.mark.skipif(
    "JITRL_LOOPBACK_ONLY" not in os.environ, reason="Ray starts only under .ci/loopback-only"
)


@pytest.fixture(scope="module")
def cluster():
    # Left to itself, Ray contacts outside addresses.
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    from ray.cluster_utils import Cluster

    node = dict(node_ip_address="127.0.0.1", object_store_memory=100_000_000)
    cluster = Cluster()
    cluster.add_node(**node, num_cpus=0, include_dashboard=False)
    cluster.add_worker = lambda: cluster.add_node(**node, num_cpus=2, num_gpus=1)
    cluster.add_worker()
    yield cluster
    cluster.shutdown()


def driver(cluster, flags):
    command = f"run --ray-address {cluster.address} --cores-per-run 1 --out grid {flags}"
    return started("-m", "jitrl", *shlex.split(command))


def test_two_runs_share_a_gpu_and_outlive_their_node(cluster):
    go = Path("go").absolute()
    flags = f"--algorithms {SCRIPTED} --env-ids A --seeds 1 2 --gpus-per-run 0.5 --wait-for {go}"
    folders = [Path(f"grid/A/scripted_run/seed_{seed}") for seed in (1, 2)]
    with driver(cluster, flags) as process:
        wait_until(lambda: all(map(starts, folders)), process)
        first_runs = [psutil.Process(starts(folder)[0]["pid"]) for folder in folders]
        assert all("grid" not in run.cmdline()[-1] for run in first_runs)  # no shared folder
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        wait_until(lambda: all(map(is_gone, first_runs)), process)
        go.touch()
        cluster.add_worker()
        assert process.wait() == 0, process.stdout.read()
    for folder in folders:
        first, second = starts(folder)
        assert (first["resumed"], second["resumed"]) == (False, True)
        assert first["CUDA_VISIBLE_DEVICES"] == "0"
        assert float(first["XLA_PYTHON_CLIENT_MEM_FRACTION"]) < 0.5


def test_a_real_run_s_folder_comes_back_whole(cluster):
    flags = f"--algorithms ppo --env-ids Pendulum-v1 --total-timesteps 64 {SMALL['ppo']}"
    with driver(cluster, flags) as process:
        assert process.wait() == 0, process.stdout.read()
    folder = Path("grid/Pendulum-v1/ppo/seed_1")
    assert [row["step"] for row in metrics(folder)] == [16, 32, 48, 64]
    assert [path.stem[-3:] for path in checkpoints(folder)] == ["064"]


def test_a_run_that_fits_no_node_is_refused(cluster):
    with driver(cluster, "--algorithms ppo --env-ids A --cores-per-run 99") as process:
        assert process.wait() == 2
        assert "No node has 99 cores" in process.stdout.read()
