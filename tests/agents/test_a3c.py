import contextlib
import functools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from probes import (
    IMAGE,
    AtStepCallback,
    BatchNormDropoutExtractor,
    CounterEnv,
    FailingEnv,
    RandomEnv,
    get_weights,
    raise_test_error,
    read_monitor_episodes,
    run_python,
)
from rl_plugins import A2C, A3C, BaselinePolicy, WorkerError
from rl_plugins.kernels.optimizers import step_optimizer
from rl_plugins.training.a3c.shared_optimizer import SharedOptimizer, SharedWeights
from small_models import save_and_load

SERVER_COMMAND = re.compile(r"multiprocessing\.(forkserver|resource_tracker)")

pytestmark = pytest.mark.slow


def find_descendant_processes():
    """Return the running descendants of this process, except multiprocessing's two server processes."""
    descendants = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            # A worker has the command line of the fork server that is its parent.
            is_server = process.ppid() == os.getpid() and SERVER_COMMAND.search(" ".join(process.cmdline()))
            if not is_server and process.status() != psutil.STATUS_ZOMBIE:
                descendants.add(process)
    return descendants


@pytest.fixture(autouse=True)
def no_leaked_resources():
    existing = find_descendant_processes()
    yield
    assert not multiprocessing.active_children()
    assert find_descendant_processes() <= existing
    assert not list(Path("/dev/shm").glob(f"pym-{os.getpid()}-*"))  # multiprocessing's shared memory


@pytest.mark.parametrize("settings", [{}, {"route": "torch", "use_rms_prop": False}], ids=["RMSprop", "Adam"])
def test_a3c_with_one_worker_matches_a2c(settings):
    model = A3C("MlpPolicy", CounterEnv, n_workers=1, seed=0, **settings)
    a2c, initial_weights = A2C("MlpPolicy", CounterEnv(), seed=0, **settings), get_weights(model)
    a2c.set_random_seed(A3C("MlpPolicy", CounterEnv, n_workers=1, seed=0)._draw_worker_seeds()[0])
    model.learn(15)
    a2c.learn(15)
    assert model._n_updates == 3 and np.abs(get_weights(model) - initial_weights).max() > 1e-3
    np.testing.assert_array_equal(get_weights(model), get_weights(a2c))
    actual, expected = (trained.policy.optimizer.state_dict()["state"] for trained in (model, a2c))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_shared_optimizer_shares_state_and_counts_staleness():
    models = [A3C("MlpPolicy", CounterEnv, seed=0) for _ in range(3)]
    first, second, reference = optimizers = [model._get_route().flat_optimizer for model in models]
    shapes = [array.shape for array in first.state]
    shared = SharedWeights(shapes, 2, bytearray(SharedWeights.count_bytes(shapes, 2)))
    shared.write_state(first.state)
    shared_optimizers = {
        first: SharedOptimizer(shared, first, 0, 2),
        second: SharedOptimizer(shared, second, 1, 2),
    }
    for optimizer in optimizers:
        optimizer.load_settings(100.0)
    rng = np.random.default_rng(0)
    for optimizer in (first, first, second, first, second, second):
        optimizer.struct.gradient[:] = reference.struct.gradient[:] = rng.normal(size=len(first.state[0]))
        shared_optimizers[optimizer].step()
        shared_optimizers[optimizer].copy_weights()
        step_optimizer(reference.struct)
        np.testing.assert_array_equal(optimizer.state[0], reference.state[0])
    assert shared_optimizers[first].take_staleness() == [0, 0, 1]
    assert shared_optimizers[second].take_staleness() == [2, 1, 0]


def test_weights_copied_during_an_optimizer_step_can_be_trained(monkeypatch):
    get_state = SharedWeights.get_state

    def get_partly_counted_state(shared):
        weights, moments, step_counts = get_state(shared)
        return [weights, moments, step_counts + (np.arange(len(step_counts)) == 0)]

    model = A3C("MlpPolicy", CounterEnv, n_workers=1, seed=0)
    with monkeypatch.context() as patch:
        patch.setattr(SharedWeights, "get_state", get_partly_counted_state)
        model.learn(10)
    assert save_and_load(model, CounterEnv).learn(10).num_timesteps == 20


def test_callbacks_run_in_parent_and_receive_steps_of_all_workers():
    records = []
    evaluation = callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=5000, log_path=".")

    def record_step(locals_, _):
        records.append((locals_["self"].num_timesteps, locals_["worker"], locals_["new_obs"].tobytes()))
        assert locals_["actions"].shape == locals_["rewards"].shape == locals_["dones"].shape == (2,)
        return len(locals_["infos"]) == 2

    model = A3C("MlpPolicy", lambda: make_vec_env("CartPole-v1", 2), seed=0)
    model.learn(
        20_003, [record_step, evaluation, callbacks.CheckpointCallback(4000, ".", "at")], progress_bar=True
    )
    steps, worker_indices, observations = zip(*records, strict=True)
    assert steps == tuple(range(2, 20_011, 2)) and model._n_updates == 2001
    assert set(worker_indices) == {0, 1} and len(set(observations)) == len(observations)
    assert evaluation.evaluations_timesteps == [10_000, 20_000]
    assert A3C.load("at_8000_steps").num_timesteps == 8000


def test_early_stop_keeps_weights_seen_by_callback_and_resumes():
    model, snapshots = A3C("MlpPolicy", "CartPole-v1", seed=0), []
    model.learn(
        50_000,
        [AtStepCallback(7777, lambda model: snapshots.append(get_weights(model))), AtStepCallback(7777)],
    )
    np.testing.assert_array_equal(get_weights(model), snapshots[0])
    model.save("stopped")
    model = A3C.load("stopped", "CartPole-v1", n_workers=3)
    assert model.num_timesteps == 7777
    assert 50_000 <= model.learn().num_timesteps < 50_005


def test_model_changes_in_callback_reach_workers():
    def zero_learning_rate(model):
        model.learning_rate = 0

    def zero_value_weights(model):
        model.policy.value_net.weight.data.zero_()

    model = A3C("MlpPolicy", "CartPole-v1", seed=0).learn(
        10_000, [AtStepCallback(1000, zero_learning_rate), AtStepCallback(5000, zero_value_weights)]
    )
    assert not model.policy.value_net.weight.any()


def test_monitor_file_records_episodes_of_all_workers():
    model = A3C("MlpPolicy", lambda: Monitor(CounterEnv(5), "run"), stats_window_size=1000).learn(1000)
    model.learn(500, reset_num_timesteps=False).get_env().close()
    assert read_monitor_episodes("run.monitor.csv") == [[15, 5]] * 300 and len(model.ep_info_buffer) == 300


def test_a3c_reaches_total_timesteps_with_next_step_autoreset():
    model = A3C("MlpPolicy", lambda: gym.make_vec("TravelTD-v0", 3), n_steps=1).learn(3000)
    assert 3000 <= model.num_timesteps < 3000 + 2 * 2 * 3


def test_a3c_trains_cnn_after_parent_used_torch_threads():
    torch.set_num_threads(2)
    try:
        torch.ones(1000, 1000) @ torch.ones(1000, 1000)
        model = A3C("CnnPolicy", lambda: RandomEnv(IMAGE))
        before = get_weights(model)
        assert model.learn(200)._n_updates == 40
    finally:
        torch.set_num_threads(1)
    assert (get_weights(model) != before).mean() > 0.2


def test_batch_norm_statistics_are_copied_to_parent():
    model = A3C(
        "MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": BatchNormDropoutExtractor}
    ).learn(200)
    assert model.policy.features_extractor.layers[0].running_mean.all()


def test_a3c_runs_in_script_without_main_guard():
    Path("script.py").write_text("""
import gymnasium as gym, rl_plugins
print("top")
class CustomEnv(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("TravelTD-v0"))
gym.register("Custom-v0", lambda: CustomEnv())
print(rl_plugins.A3C("MlpPolicy", "Custom-v0").learn(100).num_timesteps)
""")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("top\n100\n", "")


def test_a3c_runs_code_without_source_file():
    code = """
import gymnasium as gym, torch, rl_plugins
class CustomActivation(torch.nn.Tanh): pass
def make_env(): return gym.make("TravelTD-v0", traffic=0.1)
policy_kwargs = {"activation_fn": CustomActivation}
model = rl_plugins.A3C("MlpPolicy", make_env, learning_rate=lambda _: 1e-3, policy_kwargs=policy_kwargs)
print(model.learn(100).num_timesteps)
"""
    assert run_python(code) == "100\n"


def test_a3c_trains_on_subproc_vec_env_and_leaks_no_process():
    make_env = functools.partial(
        make_vec_env, "CartPole-v1", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    model, started = A3C("MlpPolicy", make_env, n_workers=1), set()
    existing = find_descendant_processes()
    model.learn(100, AtStepCallback(50, lambda _: started.update(find_descendant_processes() - existing)))
    model.get_env().close()
    assert model.num_timesteps == 100
    # A leaked subprocess of a worker is reparented, and so is no longer a descendant of this process.
    running = psutil.wait_procs(started, timeout=0.5)[1]
    assert len(started) >= 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in running)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (raise_test_error, r"(?s)worker \d failed.*in raise_test_error.*KeyError: 'test error'"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            r"worker \d .* killed by signal 9.*progress up to step",
        ),
    ],
    ids=["exception", "killed"],
)
def test_worker_failure_raises_worker_error_and_progress_can_be_saved(fail, message):
    model = A3C("MlpPolicy", functools.partial(FailingEnv, fail))
    before = get_weights(model)
    with pytest.raises(WorkerError, match=message):
        model.learn(10_000)
    model.save("recovered")
    recovered = A3C.load("recovered")
    assert 1800 <= recovered.num_timesteps <= 4000 and (get_weights(recovered) != before).any()


def test_a3c_rejects_subclass_that_skips_shared_update():
    class NoUpdateA3C(A3C):
        def train(self):
            pass

    with pytest.raises(WorkerError, match="no update reached the shared weights"):
        NoUpdateA3C("MlpPolicy", CounterEnv, n_workers=1).learn(10)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_hung_workers_exit_with_parent(signal_number):
    code = """
import pathlib, os, signal, time, gymnasium as gym, rl_plugins
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore SIGINT.
def hang(reward):
    pathlib.Path(f"hung-{os.getpid()}").touch()
    time.sleep(1000)
rl_plugins.A3C("MlpPolicy", lambda: gym.wrappers.TransformReward(gym.make("TravelTD-v0"), hang)).learn(1000)
"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as parent:
        while len(list(Path().glob("hung-*"))) < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal_number)
        # The workers inherit stderr, so communicate() also waits for them to exit.
        assert parent.communicate(timeout=30)[1].count("Traceback") == (signal_number == signal.SIGINT)
    alive = psutil.wait_procs(children, timeout=0.5)[1]
    assert len(children) >= 2 and all(child.status() == "zombie" for child in alive)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": CounterEnv()}, "give an id or a function"),
        ({"env": lambda: VecNormalize(make_vec_env("CartPole-v1"))}, "VecNormalize"),
        ({"n_workers": 0}, "n_workers"),
        ({"n_workers": 10**6}, "n_workers"),
        ({"backend": "mpi"}, "backend"),
        ({"device": "cuda"}, "device"),
        ({"policy": BaselinePolicy}, "scaled critic"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.SGD}}, "SGD, not Adam, AdamW or RMSprop"),
    ],
)
def test_a3c_rejects_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        A3C(**{"policy": "MlpPolicy", "env": "CartPole-v1"} | settings)


def test_a3c_rejects_unpicklable_env_factory():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to the workers"):
        A3C("MlpPolicy", lambda: lock and CounterEnv()).learn(10)
