import copy
import csv
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from threadpoolctl import threadpool_info
from torch import nn

from probes import (
    IMAGE,
    SPACES,
    AtStepCallback,
    CounterEnv,
    EndlessEnv,
    RandomEnv,
    compute_q_values,
    get_policy_name,
    get_weights,
)
from rl_plugins import DQN, DuelingPolicy, NonFiniteError
from rl_plugins.training.presets import load_presets, parse_schedules


def make_cartpole_dqn(**settings):
    return DQN("MlpPolicy", "CartPole-v1", **{"seed": 0} | settings)


def make_dropout_activation():
    return nn.Sequential(nn.ReLU(), nn.Dropout(0.2))


@pytest.mark.parametrize("seed", range(10))
def test_travel_preset_finds_optimal_route(seed):
    model = DQN.tuned("TravelTD-v0", seed=seed).learn()
    assert evaluate_policy(model, model.get_env(), 1) == (-860, 0)
    assert compute_q_values(model, 0).max() == pytest.approx(-860, rel=0.01)


def test_cartpole_preset_solves_cartpole():
    # Rounding differs between CPUs and makes runs diverge, so no single seed is certain to succeed.
    models = (DQN.tuned("CartPole-v1", seed=seed).learn() for seed in range(3))
    assert any(evaluate_policy(model, model.get_env(), 5)[0] >= 475 for model in models)


@pytest.mark.parametrize("env_id", [name for name in load_presets("DQN") if name != "Atari"])
def test_every_preset_uses_compiled_route(env_id):
    settings = parse_schedules(load_presets("DQN")[env_id])
    assert settings.pop("timesteps") > settings["learning_starts"]
    assert DQN(env=CounterEnv(), **settings).route == "compiled"


def test_keyword_arguments_override_preset():
    model = DQN.tuned(make_vec_env("CartPole-v1", 2), gamma=0.5, timesteps=40, train_freq=1).learn()
    assert (model.gamma, model.num_timesteps) == (0.5, 40)
    with pytest.raises(ValueError, match="no preset for FrozenLake-v1; it has Atari, TravelTD-v0"):
        DQN.tuned("FrozenLake-v1")
    with pytest.raises(ValueError, match="needs total_timesteps"):
        make_cartpole_dqn().learn()


@pytest.mark.parametrize(
    "settings",
    [{}, {"prioritized": True, "n_steps": 3}, {"policy_kwargs": {"activation_fn": make_dropout_activation}}],
)
def test_same_seed_gives_same_weights(settings):
    def train_weights(seed):
        env = gym.wrappers.TransformReward(
            gym.make("CartPole-v1"), lambda _: np.random.rand() + random.random()
        )
        return get_weights(DQN("MlpPolicy", env, seed=seed, **settings).learn(400))

    np.testing.assert_array_equal(train_weights(1), train_weights(1))
    assert (train_weights(1) != train_weights(2)).any()
    assert (train_weights(None) != train_weights(None)).any()


def test_dqn_preserves_global_rng_and_thread_state(route):
    def get_global_state():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return (
            random.getstate(),
            np.random.get_state(),
            torch.get_rng_state().numpy(),
            torch.get_num_threads(),
            pools,
        )

    make_cartpole_dqn(route=route).learn(104)  # Loads the native libraries that have thread pools.
    before = get_global_state()
    model = make_cartpole_dqn(route=route).learn(
        200, lambda *_: torch.rand(1) + np.random.rand() + random.random() > 0
    )
    model.predict(np.zeros(4))
    model.to_sb3()
    model.save("model")
    DQN.load("model", "CartPole-v1").learn(8)
    np.testing.assert_equal(get_global_state(), before)


@pytest.mark.parametrize("samples_replay", [False, True])
def test_read_only_callbacks_do_not_change_weights(route, samples_replay):
    observers = [
        callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=100, deterministic=False, verbose=0),
        callbacks.CheckpointCallback(100, "checkpoints"),
        *[AtStepCallback(150, lambda model: model.replay_buffer.sample(8))] * samples_replay,
    ]
    settings = {
        "route": route,
        "prioritized": True,
        "learning_rate": lambda progress_remaining: 1e-3 * progress_remaining,
    }
    np.testing.assert_array_equal(
        get_weights(make_cartpole_dqn(**settings).learn(500)),
        get_weights(make_cartpole_dqn(**settings).learn(500, observers)),
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        lambda env: gym.vector.SyncVectorEnv([lambda: env]),
        lambda env: VecNormalize(make_vec_env(lambda: env)),
    ],
)
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("quantity", ["observation", "reward"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_env_output_raises_at_its_step(quantity, invalid_value, wrap):
    def make_env(fails):
        if quantity == "reward":
            return wrap(
                gym.wrappers.TransformReward(
                    CounterEnv(1000), lambda reward: invalid_value if fails and reward == 151 else reward
                )
            )
        return wrap(
            gym.wrappers.TransformObservation(
                CounterEnv(1000), lambda obs: obs * invalid_value if fails and obs == 151 else obs, None
            )
        )

    model = DQN("MlpPolicy", make_env(True), seed=0)
    with pytest.raises(NonFiniteError, match=f"non-finite {quantity} at step 151"):
        model.learn(1000)
    np.testing.assert_array_equal(
        get_weights(model),
        get_weights(DQN("MlpPolicy", make_env(False), seed=0).learn(1000, AtStepCallback(150))),
    )
    assert len(model.replay_buffer) == 150
    assert np.isfinite(get_weights(model.learn(120))).all()


@pytest.mark.parametrize(
    ("weight_value", "quantity"), [(np.inf, "loss"), (np.nan, "loss"), (1e25, "gradient of the loss")]
)
def test_non_finite_loss_keeps_last_valid_weights(route, weight_value, quantity):
    model, expected = make_cartpole_dqn(route=route, prioritized=True), {}

    def corrupt_weights(model):
        (model.q_net if np.isfinite(weight_value) else model.q_net_target).q_net[4].weight.data[0] = (
            weight_value
        )
        expected.update(copy.deepcopy(model.get_parameters()))

    with pytest.raises(NonFiniteError, match=f"non-finite {quantity} at step 152"):
        model.learn(1000, AtStepCallback(150, corrupt_weights))
    torch.testing.assert_close(model.policy.state_dict(), expected["policy"], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(
        model.policy.optimizer.state_dict()["state"], expected["policy.optimizer"]["state"], atol=0, rtol=0
    )


def test_out_of_range_discrete_observation_is_rejected():
    env = gym.wrappers.TransformObservation(CounterEnv(10), lambda obs: int(obs[0]), gym.spaces.Discrete(4))
    model = DQN("MlpPolicy", env)
    with pytest.raises(ValueError, match="observation at step 4 is outside its space"):
        model.learn(100)
    with pytest.raises(ValueError, match="outside its space"):
        model.predict(-1)


@pytest.mark.parametrize(
    "setting",
    [
        {"gamma": 1.5}, {"gamma": "0.9"}, {"learning_rate": -1}, {"learning_rate": float("nan")},
        {"batch_size": 0}, {"buffer_size": 2.5}, {"buffer_size": 10**12}, {"train_freq": (1, "hour")},
        {"train_freq": 0}, {"n_steps": 0}, {"tau": 2}, {"double": "yes"}, {"route": "fast"}, {"seed": -1},
        {"max_grad_norm": 0}, {"replay_buffer_class": dict}, {"device": "abacus"},
        {"n_steps": 2, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ],
)  # fmt: skip
def test_dqn_rejects_invalid_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        make_cartpole_dqn(**setting)


def test_set_env_during_learn_is_rejected():
    with pytest.raises(ValueError, match="during learn"):
        make_cartpole_dqn().learn(10, AtStepCallback(5, lambda model: model.set_env("CartPole-v1")))


def test_callback_order_and_locals_match_sb3():
    class EventRecorder(callbacks.BaseCallback):
        def _on_training_start(self):
            self.events = [self.locals["total_timesteps"]]

        def _on_rollout_start(self):
            self.events.append("start")

        def _on_step(self):
            arrays = [self.locals[key] for key in ("new_obs", "rewards", "dones")]
            infos = [{key: info[key] for key in info.keys() - {"episode"}} for info in self.locals["infos"]]
            self.events.append(
                (
                    self.num_timesteps,
                    arrays,
                    [array.dtype for array in arrays],
                    self.locals["actions"].shape,
                    infos,
                )
            )
            return True

        def _on_rollout_end(self):
            self.events.append("end")

        def _on_training_end(self):
            self.events.append("training end")

    recorder, sb3_recorder = EventRecorder(), EventRecorder()
    DQN("MlpPolicy", CounterEnv(3, truncate=True)).learn(10, recorder)
    sb3.DQN("MlpPolicy", CounterEnv(3, truncate=True)).learn(10, sb3_recorder)
    np.testing.assert_equal(recorder.events, sb3_recorder.events)


def test_sb3_callbacks_stop_training_and_save_checkpoints():
    stop = callbacks.StopTrainingOnRewardThreshold(5)
    evaluation = callbacks.EvalCallback(
        VecNormalize(make_vec_env("CartPole-v1")), stop, eval_freq=150, best_model_save_path="best"
    )
    checkpoints = callbacks.CheckpointCallback(100, "saves", save_replay_buffer=True, save_vecnormalize=True)
    model = DQN("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1", 2))).learn(
        10_000, [evaluation, checkpoints]
    )
    assert model.num_timesteps == DQN.load("best/best_model").num_timesteps == 300
    model.load_replay_buffer("saves/rl_model_replay_buffer_200_steps.pkl")
    assert len(model.replay_buffer) == DQN.load("saves/rl_model_200_steps").num_timesteps == 200
    assert (
        DQN("MlpPolicy", CounterEnv(3)).learn(100, callbacks.StopTrainingOnMaxEpisodes(5)).num_timesteps == 15
    )


def test_logs_reach_stdout_csv_and_tensorboard(capsys):
    model = DQN("MlpPolicy", EndlessEnv())
    model.set_logger(configure("log", ["csv"]))
    model.learn(500, callbacks.LogEveryNTimesteps(100))
    rows = list(csv.DictReader(Path("log/progress.csv").read_text().splitlines()))
    assert [row["time/total_timesteps"] for row in rows] == ["100", "200", "300", "400", "500"]

    make_cartpole_dqn(verbose=1, tensorboard_log="board").learn(400, tb_log_name="custom")
    assert "ep_rew_mean" in capsys.readouterr().out
    assert {"train/loss", "rollout/ep_rew_mean"} <= set(
        EventAccumulator("board/custom_1").Reload().Tags()["scalars"]
    )


def test_progress_bar_excludes_autoreset_steps(capsys):
    model = DQN("MlpPolicy", gym.make_vec("TravelTD-v0", 1), train_freq=1).learn(300, progress_bar=True)
    assert model.num_timesteps == 300
    assert "300/300" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["learning_rate", "gamma", "batch_size", "max_grad_norm", "tau", "double"])
def test_setting_changed_in_callback_takes_effect(name):
    settings = {"target_update_interval": 50, "learning_rate": 1e-2}
    value = {
        "learning_rate": 0.1,
        "gamma": 0.5,
        "batch_size": 7,
        "max_grad_norm": 0.01,
        "tau": 0.1,
        "double": True,
    }[name]
    changed = make_cartpole_dqn(**settings).learn(
        400, AtStepCallback(1, lambda model: setattr(model, name, value))
    )
    np.testing.assert_array_equal(
        get_weights(changed), get_weights(make_cartpole_dqn(**settings | {name: value}).learn(400))
    )
    assert (get_weights(changed) != get_weights(make_cartpole_dqn(**settings).learn(400))).any()


def test_subclass_can_use_sb3_train_method():
    class SB3TrainDQN(DQN):
        train = sb3.DQN.train

    model = SB3TrainDQN("MlpPolicy", "CartPole-v1", seed=0)
    before = get_weights(model)
    assert (get_weights(model.learn(200)) != before).any()
    assert model._n_updates == 25

    def reload_parameters(model):
        model.set_parameters(model.get_parameters())
        model.predict(np.zeros(4), deterministic=True)

    reference, reloaded = (
        SB3TrainDQN("MlpPolicy", "CartPole-v1", seed=0, learning_rate=0.01) for _ in range(2)
    )
    np.testing.assert_array_equal(
        get_weights(reference.learn(400)),
        get_weights(reloaded.learn(400, AtStepCallback(110, reload_parameters))),
    )


@pytest.mark.parametrize("space", [*SPACES.values(), IMAGE])
@pytest.mark.parametrize("dueling", [False, True])
def test_to_sb3_returns_independent_model_with_same_actions(space, dueling):
    policy = "CnnPolicy" if space is IMAGE else get_policy_name(space)
    policy = DuelingPolicy if dueling and space is not SPACES["small image"] else policy
    model = DQN(policy, RandomEnv(space), buffer_size=200, seed=0, n_steps=2, learning_rate=1e-2).learn(120)
    sb3_model, before = model.to_sb3(), get_weights(model)
    assert type(sb3_model) is sb3.DQN
    batch = gym.vector.utils.batch_space(space, 30)
    batch.seed(0)
    for obs in (space.sample(), batch.sample()):
        actual, expected = (predictor.predict(obs, deterministic=True)[0] for predictor in (model, sb3_model))
        np.testing.assert_array_equal(actual, expected, strict=True)
    sb3_model.learn(8, reset_num_timesteps=False).save("exported")
    assert (get_weights(sb3.DQN.load("exported")) != before).any()
    np.testing.assert_array_equal(get_weights(model), before)


def test_predict_uses_current_exploration_rate():
    model, obs = make_cartpole_dqn(), np.zeros((10_000, 4))
    model.exploration_rate = 0.3
    assert np.mean(model.predict(obs)[0] != model.predict(obs, deterministic=True)[0]) == pytest.approx(
        0.15, abs=0.02
    )


def test_predict_rejects_invalid_observations():
    with pytest.raises(ValueError, match="shape"):
        make_cartpole_dqn().predict(np.zeros(5))
    with pytest.raises(ValueError, match="tuple"):
        make_cartpole_dqn().predict(gym.make("CartPole-v1").reset())
    with pytest.raises(NonFiniteError):
        make_cartpole_dqn().predict(np.full(4, np.nan))


def test_predict_is_thread_safe(route):
    model = DQN("MlpPolicy", RandomEnv(SPACES["box"]), route=route, seed=0)
    obs = 9 * np.random.default_rng(0).normal(size=(1000, 3))
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda row: model.predict(row, deterministic=True)[0], obs))
    np.testing.assert_array_equal(actions, compute_q_values(model, obs).argmax(axis=1))


def test_deep_copy_trains_independently(route):
    model = make_cartpole_dqn(route=route, prioritized=True).learn(200)
    copied, before = copy.deepcopy(model), get_weights(model)
    copied.learn(200)
    np.testing.assert_array_equal(get_weights(model), before)
    np.testing.assert_array_equal(get_weights(model.learn(200)), get_weights(copied))


def test_deleting_model_frees_replay_buffer_without_gc(route):
    model = make_cartpole_dqn(route=route).learn(200)
    replay = weakref.ref(model.replay_buffer.replay)
    gc.disable()
    try:
        del model
        assert replay() is None
    finally:
        gc.enable()


def test_dueling_value_and_advantage_sum_to_q_values():
    network, obs = DQN("DuelingPolicy", "CartPole-v1", device="cpu").q_net, torch.ones(5, 4)
    value, advantage = network.streams(obs)
    torch.testing.assert_close(value, network.q_net[:-1](obs)[:, :1])
    torch.testing.assert_close(value + advantage, network(obs))
