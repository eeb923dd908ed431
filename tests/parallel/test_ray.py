"""The Ray backend, on clusters that listen only on loopback."""

import ipaddress
import signal
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from probes import AtStepCallback, CounterEnv, FailingEnv, raise_test_error, require_feature
from rl_plugins import A3C, WorkerError
from rl_plugins.cli.main import main
from rl_plugins.storage.model_file import read_model_summary

require_feature("Ray")
import ray
from ray.cluster_utils import Cluster

from rl_plugins.parallel import actors
from rl_plugins.parallel.cluster import restrict_to_loopback

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolated_ray_environment(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # At Ray's default low priority, other tests would starve its workers.
    monkeypatch.setenv("RAY_worker_niceness", "0")


def test_local_cluster_uses_only_loopback_and_shuts_down():
    ray_processes, addresses, sigterm_handler = [], set(), signal.getsignal(signal.SIGTERM)

    def inspect_processes(model):
        ray_processes.extend(set(psutil.Process().children(recursive=True)) - existing_processes)
        for connection in (
            c for process in [*ray_processes, psutil.Process()] for c in process.net_connections()
        ):
            addresses.update(
                end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end
            )
        assert all(
            process.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            for process in ray_processes
            if "gcs" in process.name()
        )
        assert not any("dashboard/dashboard.py" in " ".join(process.cmdline()) for process in ray_processes)
        assert signal.getsignal(signal.SIGTERM) == sigterm_handler

    existing_processes = set(psutil.Process().children(recursive=True))
    assert (
        A3C("MlpPolicy", "CartPole-v1", backend="ray")
        .learn(500, AtStepCallback(100, inspect_processes))
        ._n_updates
        == 100
    )
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert not ray.is_initialized()
    assert all(process.status() == "zombie" for process in psutil.wait_procs(ray_processes, timeout=10)[1])


@pytest.fixture(scope="class")
def cluster():
    with restrict_to_loopback():
        options = {"num_cpus": 1, "object_store_memory": 10**8}
        cluster = Cluster(True, head_node_args=options | {"include_dashboard": False})
        try:
            cluster.add_node(**options)
            ray.init(cluster.address, logging_level="warning")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


class TestTwoNodeCluster:
    def test_multi_seed_training_writes_run_directories_on_driver(self, cluster):
        assert (
            main(["train", "a2c", "TravelTD-v0", "--seeds", "3", "--ray", "--steps", "640", "--out", "out"])
            == 0
        )
        assert main(["train", "--resume", "out", "--ray", "--steps", "960"]) == 0
        for seed in range(3):
            assert read_model_summary(f"out/seed-{seed}/model.zip") == ("A2C", 960)
            assert {path.name for path in Path(f"out/seed-{seed}").glob("*.csv")} == {
                "progress.csv",
                "progress-2.csv",
            }

    def test_worker_exception_includes_its_traceback(self, cluster):
        with pytest.raises(WorkerError, match=r"(?s)in raise_test_error.*KeyError: 'test error'"):
            A3C("MlpPolicy", lambda: FailingEnv(raise_test_error), n_steps=100, backend="ray").learn(10**6)

    def test_placement_timeout_reports_cpu_shortage(self, cluster, monkeypatch):
        monkeypatch.setattr(actors, "PLACEMENT_TIMEOUT_SECONDS", 3)
        with pytest.raises(WorkerError, match=r"a CPU for only \d of 3 workers"):
            A3C("MlpPolicy", CounterEnv, n_workers=3, backend="ray").learn(100)

    def test_a3c_learns_cartpole_despite_node_loss(self, cluster):
        last_timestep_by_node = {}

        class NodeIdWrapper(gym.Wrapper):
            def step(self, action):
                *step, _ = self.env.step(action)
                return *step, {"node": ray.get_runtime_context().get_node_id()}

        def record_node(callback_locals, _):
            last_timestep_by_node[callback_locals["infos"][0]["node"]] = callback_locals["self"].num_timesteps
            return True

        model = A3C.tuned(
            lambda: NodeIdWrapper(gym.make("CartPole-v1")), seed=0, backend="ray", timesteps=60_000
        )
        remove_node_callback = AtStepCallback(
            20_000, lambda model: cluster.remove_node(next(iter(cluster.worker_nodes)))
        )
        with pytest.warns(RuntimeWarning, match=r"was lost.*carrying on with 1"):
            model.learn(callback=[record_node, remove_node_callback])
        first, last = sorted(last_timestep_by_node.values())
        assert 15_000 < first < 30_000 and 60_000 <= last == model.num_timesteps < 60_032
        assert sum(episode["r"] for episode in model.ep_info_buffer) / 100 > 100
