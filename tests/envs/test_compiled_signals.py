"""A second signal ends compiled code that never returns."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rl_plugins.utils import interrupts
from rl_plugins_envs.numba_internals import JIT_ENABLED

SCRIPT = """
import signal, sys
import gymnasium as gym, numba, numpy as np
from rl_plugins import A2C, CompiledVectorEnv, Dynamics, register_compiled
from rl_plugins.utils import interrupts
from rl_plugins.cli.main import main
from rl_plugins.kernels.jit import any_route, bind

def loop_forever(values):
    print(12345)
    while values[0] > 0:
        values[0] = 1 + values[0] / 2

loop_without_gil = numba.njit(nogil=True)(loop_forever)

def reset(state, params, rng):
    pass

def step(state, action, params, rng):
    state[0] += 1
    if state[0] == 50:
        loop_forever(state)
    elif state[0] == -50:
        loop_without_gil(np.ones(1))
    elif state[0] == -70:
        print(12345)
        for _ in range(int(state[0]) ** 10):
            state[0] = rng.random()
    return 0.0, False

@any_route
def update(values):
    loop_forever(values)

class InfiniteUpdateA2C(A2C):
    def update(self, actor_critic, batch):
        bind(update, np.ones(1))()

def step_vector_env(state):
    (env := gym.make_vec("Loop-v0")).reset()
    env.states[0] = state
    env.step([0])

signal.signal(signal.SIGINT, signal.default_int_handler)
interrupts.MAX_WAIT_SECONDS = 0.5
spaces = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)
register_compiled("Loop-v0", Dynamics(reset, step, *spaces), 100)
for statement in sys.argv[1:]:
    try:
        print("result", eval(statement))
    except KeyboardInterrupt:
        print("result KeyboardInterrupt")
"""
TRAIN = "main('train a2c Loop-v0 --no-check --out run'.split())"
# Each statement, and the (delay in seconds, signal) pairs that must end it.
CASES = {
    "step_vector_env(-51)": [(0, signal.SIGINT)],
    "step_vector_env(-71)": [(0, signal.SIGINT)],
    "A2C('MlpPolicy', 'Loop-v0').learn(999)": [(0, signal.SIGINT), (0.7, signal.SIGINT)],
    "InfiniteUpdateA2C('MlpPolicy', 'CartPole-v1').learn(999)": [(0, signal.SIGINT), (0.25, signal.SIGINT)],
    TRAIN: [(0, signal.SIGINT), (0.25, signal.SIGTERM)],
}


def wait_until(predicate, timeout):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, Path("output").read_text()
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.skipif(not JIT_ENABLED or sys.platform == "win32", reason="needs numba and POSIX's kill")
def test_a_second_signal_ends_an_infinite_compiled_loop():
    Path("script.py").write_text(SCRIPT)
    with (path := Path("output")).open("w") as output:
        process = subprocess.Popen([sys.executable, "-u", "script.py", *CASES], stdout=output, stderr=output)
    try:
        for count, signals in enumerate(CASES.values(), 1):
            wait_until(lambda count=count: path.read_text().count("12345\n") >= count, timeout=280)
            time.sleep(0.1)
            for delay, signal_number in signals:
                time.sleep(delay)
                assert path.read_text().count("result ") == count - 1
                process.send_signal(signal_number)
            wait_until(lambda count=count: path.read_text().count("result ") == count, timeout=20)
        process.wait(20)
    finally:
        process.kill()
    results = [line.split()[1] for line in path.read_text().splitlines() if line.startswith("result ")]
    assert results == [*["KeyboardInterrupt"] * 4, "130"]


@pytest.mark.parametrize(("name", "delay"), [("SIGINT", 0), ("SIGHUP", 0.2)])
def test_duplicate_sigint_or_second_sighup_stays_deferred(name, delay, monkeypatch):
    if (signal_number := getattr(signal, name, None)) is None:
        pytest.skip(f"there is no {name}")
    monkeypatch.setattr(interrupts, "MAX_WAIT_SECONDS", 0.15)
    calls = []
    previous_handler = signal.signal(signal_number, lambda *_: calls.append(signal_number))
    try:
        with interrupts.defer_signals():
            signal.raise_signal(signal_number)
            time.sleep(delay)
            signal.raise_signal(signal_number)
            time.sleep(0.3)
            assert not calls
    finally:
        signal.signal(signal_number, previous_handler)
    assert calls == [signal_number]
