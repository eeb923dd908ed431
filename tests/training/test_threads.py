"""Models in several threads give their serial results, and no thread blocks the exit or a forked child."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from probes import get_weights, run_python
from rl_plugins import A2C, DQN, PPO
from rl_plugins.kernels import threads
from rl_plugins.utils import generator_lock
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins_envs.numba_internals import JIT_ENABLED
from small_models import CARTPOLE, make_small_model, save_and_load

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")


class SamplingPolicy(ActorCriticPolicy):
    """A policy that overrides `forward`, and so samples its actions from torch's global generator."""

    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic)


def make_noisy_env():
    """Return an env whose rewards are drawn from the global generators of Python and NumPy."""
    return gym.wrappers.TransformReward(gym.make(CARTPOLE), lambda _: random.random() + np.random.rand())


def run_trial(seed):
    make_small_model(A2C, seed=None)  # An unseeded constructor draws from the global generator itself.
    options = {"policy_kwargs": {"net_arch": [8], "activation_fn": torch.nn.Dropout}}
    agent, policy = [(A2C, SamplingPolicy), (PPO, "MlpPolicy"), (DQN, "MlpPolicy")][seed % 3]
    model = make_small_model(agent, make_noisy_env(), seed, policy, **options).learn(60)
    model = save_and_load(model, make_noisy_env()).learn(20)
    return get_weights(model), model.predict(np.zeros((50, 4), np.float32))[0]


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def test_concurrent_trials_match_serial_results_and_restore_generators(short_switch_interval):
    def run_trials(thread_count):
        random.seed(5)
        np.random.seed(5)
        torch.manual_seed(5)
        with ThreadPoolExecutor(thread_count) as pool:
            results = list(pool.map(run_trial, range(6)))
        return results, random.random(), np.random.rand(), torch.rand(()).item()

    expected = run_trials(1)
    np.testing.assert_equal(run_trials(3), expected)
    assert expected[1:3] == (random.Random(5).random(), np.random.RandomState(5).rand())


def test_callback_waiting_for_blocked_thread_raises_deadlock_error(monkeypatch):
    def build_model_in_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(make_small_model, A2C).result()

    monkeypatch.setattr(generator_lock, "DEADLOCK_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(RuntimeError, match="global random generators, which a model in thread 'MainThread'"):
        make_small_model(A2C).learn(5, build_model_in_thread)
    assert make_small_model(A2C).learn(5).num_timesteps == 5


@pytest.mark.parametrize("settings", [{}, {"use_sde": True}], ids=["Gaussian", "gSDE"])
def test_builtin_policy_predicts_while_another_thread_holds_generator_lock(settings):
    model = make_small_model(A2C, "Pendulum-v1", **settings)
    with ThreadPoolExecutor(1) as pool, lock_global_generators():
        assert pool.submit(model.predict, np.zeros(3, np.float32)).result()[0].shape == (1,)


def run_in_forked_child(function):
    """Return the exit code of a forked child that calls `function`, within 30 seconds."""
    # multiprocessing's child would first free the atexit handlers, which crashes for some extension modules.
    if not (pid := os.fork()):
        exit_code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            function()
            exit_code = 0
        finally:
            os._exit(exit_code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@requires_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_does_not_inherit_held_generator_lock():
    def hold_lock():
        with lock_global_generators():
            barrier.wait()
            barrier.wait()

    def acquire_lock():
        with lock_global_generators(timeout=1):
            pass

    barrier = threading.Barrier(2)
    (holder := threading.Thread(target=hold_lock)).start()
    barrier.wait()
    exit_code = run_in_forked_child(acquire_lock)
    barrier.wait()
    holder.join()
    assert exit_code == 0


@requires_fork
@pytest.mark.skipif(not JIT_ENABLED, reason="the second thread runs compiled code")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_starts_its_own_second_thread(monkeypatch):
    def count_started_threads():
        with threads.enable_second_thread():
            assert threading.active_count() == 2

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    monkeypatch.setattr(threads, "_paused_until", 0.0)
    with threads.enable_second_thread():
        assert run_in_forked_child(count_started_threads) == 0


def test_process_exits_while_daemon_thread_trains():
    script = """
import faulthandler, os, threading, torch
from rl_plugins import PPO
from rl_plugins.kernels import threads

torch.get_num_threads = os.process_cpu_count = lambda: 2
threads.MIN_CPU_SHARE = 0
model, has_updated = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=300), threading.Event()
def signal_update(*_):
    if model.num_timesteps > 64:
        has_updated.set()
    return True
threading.Thread(target=model.learn, args=(10**9, signal_update), daemon=True).start()
has_updated.wait()
print(threading.active_count())
faulthandler.dump_traceback_later(20, exit=True)
"""
    assert run_python(script).strip() == ("3" if JIT_ENABLED else "2")
