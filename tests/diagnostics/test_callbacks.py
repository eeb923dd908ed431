"""The callbacks log at the right steps and to the right outputs, and do not affect training."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from probes import IMAGE, SPACES, AtStepCallback, get_weights
from rl_plugins import CalibrationCallback, ReplayCritic, TDErrorCallback, critic_for
from rl_plugins.diagnostics import step_history
from sb3_models import (
    ALGORITHMS,
    GOAL_SPACE,
    OFF_POLICY,
    make_diagnostic_callbacks,
    make_noise_vec_env,
    make_small_sb3_model,
)

REPRESENTATIVE_ALGORITHMS = ["DQN", "our DQN", "A2C"]


class StatefulExtractor(BaseFeaturesExtractor):
    """An extractor that draws random numbers and updates running statistics in training mode."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())

    def forward(self, obs):
        return self.layers(obs)


class StatefulReplayBuffer(ReplayBuffer):
    """A buffer with its own generator, which favours newer transitions the more often it is sampled."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.generator, self.call_count = np.random.default_rng(0), 0

    def sample(self, batch_size, env=None):
        self.call_count += 1
        return self._get_samples(
            self.generator.integers(min(self.call_count, self.pos - 1), self.pos, batch_size)
        )


def make_stateful_extractor_settings():
    return {"policy_kwargs": {"features_extractor_class": StatefulExtractor}}


def make_action_noise_settings():
    return {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))}


CASES = {
    **{name: (name, {"n_envs": 2, "normalize": True}, dict) for name in ALGORITHMS},
    **{
        f"{name}, dropout and batch norm": (name, {}, make_stateful_extractor_settings) for name in ALGORITHMS
    },
    **{
        f"{name}, gSDE": (name, {"is_continuous": True}, lambda: {"use_sde": True})
        for name in ("SAC", "TQC", "CrossQ", "PPO")
    },
    **{f"{name}, action noise": (name, {"n_envs": 2}, make_action_noise_settings) for name in ("TD3", "SAC")},
    **{
        f"{n}, own buffer": (n, {}, lambda: {"replay_buffer_class": StatefulReplayBuffer})
        for n in ("DQN", "our DQN")
    },
    **{f"{name}, images": (name, {"space": IMAGE}, dict) for name in ("DQN", "our DQN")},
    **{f"{name}, Dict": (name, {"space": SPACES["dict"]}, dict) for name in ("QRDQN", "our DQN", "PPO")},
    **{
        f"{name}, HER": (name, {"space": GOAL_SPACE}, lambda: {"replay_buffer_class": HerReplayBuffer})
        for name in ("DQN", "our DQN", "SAC")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_training_is_bit_identical_with_and_without_callbacks(case):
    name, env, settings = CASES[case]

    def train_and_capture_state(callbacks):
        model = make_small_sb3_model(name, make_noise_vec_env(name, **env), **settings()).learn(
            120, callbacks
        )
        modes = [module.training for module in model.policy.modules()]
        draws = [] if name == "our DQN" else [random.random(), np.random.rand(), torch.rand(1).item()]
        return get_weights(model).tobytes(), modes, draws, sorted(vars(model))

    callbacks = make_diagnostic_callbacks(log_freq=7)
    assert train_and_capture_state(callbacks) == train_and_capture_state(None)
    for callback in callbacks:
        assert len(callback.history) >= 3
        assert all(np.isfinite(list(record.values())).all() for record in callback.history)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_endless_env_gets_every_record_and_model_saves(name):
    model, callbacks = (
        make_small_sb3_model(name, make_noise_vec_env(name, end_probability=0), gamma=0.5),
        make_diagnostic_callbacks(log_freq=100),
    )
    model.set_logger(configure(".", ["csv"]))
    model.learn(500, callbacks, log_interval=None)
    with Path("progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["time/total_timesteps"] for row in rows] == ["100", "200", "300", "400", "500"]
    for callback in callbacks:
        for record, row in zip(callback.history, rows, strict=True):
            assert all(float(row[key]) == value for key, value in record.items() if key != "timesteps")
    model.save("model")
    assert np.array_equal(get_weights(ALGORITHMS[name].load("model", device="cpu")), get_weights(model))
    if name in OFF_POLICY:
        model.save_replay_buffer("replay")


@pytest.mark.parametrize("name", REPRESENTATIVE_ALGORITHMS)
def test_all_outputs_get_scalars_and_only_tensorboard_gets_histograms(name, capsys):
    model = make_small_sb3_model(name, make_noise_vec_env(name, end_probability=0))
    model.set_logger(configure(".", ["stdout", "log", "json", "csv", "tensorboard"]))
    model.learn(40, make_diagnostic_callbacks(log_freq=20))
    model.logger.close()
    for text in (capsys.readouterr().out, Path("log.txt").read_text(), Path("progress.csv").read_text()):
        assert all(word in text for word in ("error_abs", "positive_share", "realised"))
        assert "errors" not in text and "[" not in text
    assert len([json.loads(line)["td/value"] for line in Path("progress.json").read_text().splitlines()]) == 2
    events = EventAccumulator(".", {"histograms": 0}).Reload()
    assert [event.step for event in events.Scalars("calibration/bias")] == [20, 40]
    for key in ("td/errors", "advantage/advantages", "calibration/errors"):
        assert [event.step for event in events.Histograms(key)] == [20, 40]


@pytest.mark.parametrize("value", [1e30, np.inf, np.nan])
def test_diverged_critic_is_logged_without_error(value, recwarn):
    model, callbacks = make_small_sb3_model("DQN", gradient_steps=0), make_diagnostic_callbacks(log_freq=20)
    model.q_net.q_net[-1].bias.data[:] = value
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    model.learn(20, callbacks)
    assert not callbacks[0].history[0]["td/value"] < 1e29
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_on_policy_records_share_the_algorithms_log_row():
    model = make_small_sb3_model("PPO")
    model.set_logger(configure(".", ["csv"]))
    model.learn(60, make_diagnostic_callbacks(log_freq=20))
    assert len(Path("progress.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize("name", REPRESENTATIVE_ALGORITHMS)
def test_each_callback_keeps_its_log_freq_among_other_callbacks(name):
    td, calibration, others = (
        TDErrorCallback(40),
        CalibrationCallback(60),
        [AtStepCallback(1000), AtStepCallback(1000)],
    )
    nested = CallbackList([others[0], calibration, others[1]])
    evaluation = EvalCallback(make_noise_vec_env(name), eval_freq=50, n_eval_episodes=1, verbose=0)
    make_small_sb3_model(name).learn(120, [td, nested, evaluation])
    assert [record["timesteps"] for record in td.history] == [40, 80, 120]
    assert [record["timesteps"] for record in calibration.history] == [60, 120]
    assert [other.n_calls for other in (*others, evaluation)] == [120] * 3


@pytest.mark.parametrize("name", REPRESENTATIVE_ALGORITHMS)
def test_short_runs_get_a_record_and_resumed_runs_keep_log_freq(name):
    model, callbacks = make_small_sb3_model(name), make_diagnostic_callbacks(log_freq=100)
    for _ in range(10):
        model.learn(20, callbacks, reset_num_timesteps=False)
    model.learn(100, callbacks)
    for callback in callbacks:
        assert [record["timesteps"] for record in callback.history] == [20, 100, 200, 100]


def test_env_count_may_change_between_learn_calls():
    model, callback = make_small_sb3_model("our DQN"), CalibrationCallback(20)
    model.learn(20, callback).set_env(make_noise_vec_env("DQN", 2))
    model.learn(20, callback, reset_num_timesteps=False)
    assert [record["timesteps"] for record in callback.history] == [20, 40]


def test_default_log_freq_grows_with_env_count():
    for n_envs, expected in ((1, [1000, 2000]), (8, [2000])):
        callback = TDErrorCallback()
        make_small_sb3_model("DQN", make_noise_vec_env("DQN", n_envs), train_freq=5, gradient_steps=0).learn(
            2000, callback
        )
        assert [record["timesteps"] for record in callback.history] == expected


def test_her_records_start_after_first_episode():
    env = make_noise_vec_env("DQN", space=GOAL_SPACE, end_probability=0)
    model = make_small_sb3_model("DQN", env, replay_buffer_class=HerReplayBuffer, learning_starts=100)
    model.learn(40, callbacks := make_diagnostic_callbacks(log_freq=20))
    assert [len(callback.history) for callback in callbacks] == [0, 0, 2]


@pytest.mark.parametrize("name", REPRESENTATIVE_ALGORITHMS)
def test_history_memory_is_bounded(name, monkeypatch):
    monkeypatch.setattr("rl_plugins.utils.history.MAX_HISTORY", 4)
    monkeypatch.setattr(step_history, "MAX_STEPS", 50)
    callback = CalibrationCallback(20)
    make_small_sb3_model(name).learn(600, callback)
    assert [record["timesteps"] for record in callback.history] == [20, 340, 600]
    assert callback._recorder.history.get_latest(10**9)[0].size < 70


def test_ars_is_rejected_before_any_step():
    model = contrib.ARS("LinearPolicy", "Pendulum-v1")
    for callback in make_diagnostic_callbacks():
        with pytest.raises(ValueError, match="ARS has no critic"):
            model.learn(100, callback)
    assert model.num_timesteps == 0


@pytest.mark.parametrize("name", REPRESENTATIVE_ALGORITHMS)
def test_nested_duplicate_or_misconfigured_callback_is_rejected(name):
    with pytest.raises(ValueError, match="its parent EveryNTimesteps skips steps"):
        make_small_sb3_model(name).learn(20, EveryNTimesteps(5, TDErrorCallback()))
    with pytest.raises(ValueError, match="its parent EvalCallback skips steps"):
        make_small_sb3_model(name).learn(
            20, EvalCallback(make_noise_vec_env(name), TDErrorCallback(), eval_freq=5)
        )
    with pytest.raises(ValueError, match="the same TDErrorCallback twice"):
        make_small_sb3_model(name).learn(20, [TDErrorCallback()] * 2)
    for invalid_kwargs in ({"log_freq": 0}, {"log_freq": "often"}, {"batch_size": 0.5}):
        with pytest.raises(ValueError, match=next(iter(invalid_kwargs))):
            TDErrorCallback(**invalid_kwargs)


def test_callback_subclass_hooks_are_called_by_our_dqn():
    class StoppingCallback(TDErrorCallback):
        def _on_step(self):
            return super()._on_step() and not self.history

    assert (
        make_small_sb3_model("our DQN")
        .learn(100, [CalibrationCallback(10), StoppingCallback(30)])
        .num_timesteps
        == 30
    )


def test_model_subclass_uses_parent_adapter_until_one_is_registered():
    class CustomSAC(sb3.SAC):
        pass

    def collect_record():
        make_small_sb3_model("SAC", cls=CustomSAC, gamma=0.5).learn(
            40, callbacks := make_diagnostic_callbacks(log_freq=40)
        )
        return {key: value for callback in callbacks for key, value in callback.history[0].items()}

    assert collect_record()["td/value"] != 3

    @critic_for.register(CustomSAC)
    class ConstantCritic(ReplayCritic):
        def action_values(self, obs, actions):
            return torch.full((len(obs),), 3.0)

        def state_values(self, obs):
            return torch.full((len(obs),), 4.0)

        def next_values(self, batch):
            return torch.zeros(len(batch.rewards), 1)

    record = collect_record()
    assert (record["td/value"], record["advantage/baseline"], record["calibration/predicted"]) == (3, 4, 3)
    with pytest.raises(ValueError, match="object has no diagnostics adapter"):
        critic_for(object())
