"""A model file stores a schedule only if it is a pure function of the remaining progress."""

import functools
import itertools
import math

import numpy as np
import pytest
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.utils import LinearSchedule

from probes import get_weights, run_python
from rl_plugins import A2C, DQN, BaselinePolicy
from small_models import (
    CARTPOLE,
    make_small_model,
    parametrize_all_agents,
    parametrize_single_process_agents,
    save_and_load,
)

INITIAL_RATE = 1e-3


def compute_power_decay(progress_remaining, exponent):
    return INITIAL_RATE * progress_remaining**exponent


class CosineSchedule:
    def __init__(self, peak):
        self.peak = peak

    def __call__(self, progress_remaining):
        return self.peak * self.compute_factor(progress_remaining)

    def compute_factor(self, progress_remaining):
        return math.sin(progress_remaining * math.pi / 2)


class StatefulSchedule:
    """A stateful schedule whose value depends on its call count."""

    rate = 1e-3

    def __call__(self, progress_remaining):
        self.rate *= 0.995
        return self.rate


def make_iterator_schedule(rates):
    return lambda progress_remaining: next(rates)


def make_recording_schedule(calls):
    return lambda progress_remaining: calls.append(progress_remaining) or 1e-3


PURE_SCHEDULES = {
    "lambda": lambda progress_remaining: INITIAL_RATE * progress_remaining,
    "SB3's": LinearSchedule(1e-2, 1e-3, 0.37),
    "partial": functools.partial(compute_power_decay, exponent=2),
    "object": CosineSchedule(1e-3),
    "NumPy": lambda progress_remaining: float(np.clip(np.exp(-9 * progress_remaining), 1e-3, 0.1)),
}
IMPURE_SCHEDULE_FACTORIES = {
    "state": StatefulSchedule,
    "iterator": lambda: make_iterator_schedule(itertools.cycle([1e-3, 1e-4])),
    "list": lambda: make_recording_schedule([]),
    "random": lambda: lambda progress_remaining: np.random.uniform(0, 1e-3),
    "undefined at 0": lambda: lambda progress_remaining: 1e-4 / progress_remaining,
}


@parametrize_all_agents
@pytest.mark.parametrize("schedule_name", PURE_SCHEDULES)
def test_pure_schedule_survives_save_and_load(agent, schedule_name):
    loaded = save_and_load(
        save_and_load(make_small_model(agent, learning_rate=PURE_SCHEDULES[schedule_name]))
    )
    for progress_remaining in (1, 0.7123, 0.2, 0):
        assert loaded.lr_schedule(progress_remaining) == pytest.approx(
            PURE_SCHEDULES[schedule_name](progress_remaining), rel=1e-4
        )


@pytest.mark.parametrize("schedule_name", IMPURE_SCHEDULE_FACTORIES)
def test_impure_schedule_must_be_passed_to_load_only_for_training(schedule_name):
    loaded = save_and_load(
        save_and_load(
            model := make_small_model(DQN, learning_rate=IMPURE_SCHEDULE_FACTORIES[schedule_name]())
        )
    )
    assert loaded.predict(np.ones(4), deterministic=True) == model.predict(np.ones(4), deterministic=True)
    with pytest.raises(ValueError, match="pass learning_rate= to load"):
        loaded.learn(20)
    assert loaded.num_timesteps == 0
    assert save_and_load(loaded, learning_rate=0.01).learn(20).policy.optimizer.param_groups[0]["lr"] == 0.01


@parametrize_single_process_agents
def test_saving_does_not_advance_stateful_schedule(agent):
    reference, checkpointed = (
        make_small_model(agent, learning_rate=StatefulSchedule()).learn(200, callback)
        for callback in (None, CheckpointCallback(20, "."))
    )
    assert checkpointed.learning_rate.rate == reference.learning_rate.rate > 5e-4
    np.testing.assert_array_equal(get_weights(checkpointed), get_weights(reference))


def test_schedule_that_reads_model_is_not_saved_as_constant():
    model = make_small_model(DQN)
    model.learning_rate = lambda _: 1 / (1000 + model.num_timesteps)
    model.exploration_schedule = lambda _: 1 / (1 + model.num_timesteps)
    with pytest.raises(ValueError, match="pass learning_rate= to load"):
        save_and_load(model.learn(40)).learn(20)
    with pytest.raises(ValueError, match="pass exploration_schedule= to load"):
        save_and_load(model, learning_rate=0.1).learn(20)


def test_schedule_with_changed_closure_is_not_saved():
    config = {"rate": 1e-3}
    model = make_small_model(A2C, learning_rate=lambda _: config["rate"])
    assert save_and_load(model).learning_rate == 1e-3
    config["rate"] /= 2
    with pytest.raises(ValueError, match="pass learning_rate= to load"):
        save_and_load(model).learn(20)


def test_sb3_loads_exported_model_without_rl_plugins():
    for agent, schedule_name in ((DQN, "lambda"), (A2C, "SB3's")):
        save_and_load(
            make_small_model(agent, learning_rate=PURE_SCHEDULES[schedule_name]).learn(20)
        ).to_sb3().save(agent.name)
    code = f"""
import sys, gymnasium as gym, stable_baselines3 as sb3
sys.modules["rl_plugins"] = sys.modules["rl_plugins_envs"] = None
for name in ("DQN", "A2C"):
    print(getattr(sb3, name).load(name, gym.make({CARTPOLE!r})).learn(20).lr_schedule(0.9))
"""
    rates = [float(line) for line in run_python(code).split()]
    assert rates == pytest.approx([PURE_SCHEDULES["lambda"](0.9), PURE_SCHEDULES["SB3's"](0.9)])


def test_to_sb3_warns_if_export_requires_rl_plugins():
    with pytest.warns(UserWarning, match="only where rl_plugins is installed, for its BaselinePolicy"):
        make_small_model(A2C, policy=BaselinePolicy).to_sb3()
