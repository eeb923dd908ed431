"""Behaviour common to REINFORCE, A2C and A3C. A3C has fewer cases, as its workers take seconds to start."""

import copy
import csv
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from probes import (
    ACTIONS,
    ROOT,
    SPACES,
    BatchNormDropoutExtractor,
    CounterEnv,
    CueMatchingEnv,
    EndlessEnv,
    RandomEnv,
    get_policy_name,
    get_weights,
    run_python,
)
from rl_plugins import (
    A2C,
    A3C,
    REINFORCE,
    AdvantageCallback,
    CalibrationCallback,
    ModelFileError,
    NonFiniteError,
    TDErrorCallback,
    state_values,
)

parametrize_single_process = pytest.mark.parametrize("agent_class", [REINFORCE, A2C])
parametrize_all = pytest.mark.parametrize("agent_class", [REINFORCE, A2C, A3C])
parametrize_all_with_slow_a3c = pytest.mark.parametrize(
    "agent_class", [REINFORCE, A2C, pytest.param(A3C, marks=pytest.mark.slow)]
)


def make_model(agent_class, make_env, policy="MlpPolicy", **settings):
    return agent_class(
        policy, make_env if agent_class is A3C else make_env(), **{"seed": 0, "device": "cpu"} | settings
    )


def make_linear_schedule(rate):
    return lambda progress_remaining: rate * progress_remaining


class TargetActionEnv(gym.Env):
    """A one-step env whose reward is minus the L1 distance from the action to `targets[observation]`."""

    observation_space = spaces.Discrete(2)

    def __init__(self, actions, targets):
        self.action_space, self.targets = actions, targets

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cue, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, -float(np.abs(action - np.array(self.targets[self.cue])).sum()), True, False, {}


TARGET_CASES = {
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi-discrete": (spaces.MultiDiscrete([3, 2], start=[-1, 5]), [[1, 5], [-1, 6]]),
    "multi-binary": (spaces.MultiBinary(3), [[1, 0, 1], [0, 0, 1]]),
    "box": (spaces.Box(-1, 1, (2,)), [[0.5, -0.3], [-0.4, 0.2]]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent_class", "name"), [*itertools.product([REINFORCE, A2C], TARGET_CASES), (A3C, "box")]
)
def test_agent_learns_each_action_space(agent_class, name):
    model = make_model(
        agent_class, lambda: TargetActionEnv(*TARGET_CASES[name]), learning_rate=make_linear_schedule(2e-3)
    ).learn(20_000)
    actions = model.predict(np.arange(2), deterministic=True)[0]
    np.testing.assert_allclose(actions, TARGET_CASES[name][1], atol=0.1)


@pytest.mark.slow
@parametrize_single_process
@pytest.mark.parametrize("name", SPACES)
def test_agent_learns_each_observation_space(agent_class, name):
    env = CueMatchingEnv(SPACES[name])
    model = make_model(agent_class, lambda: env, get_policy_name(SPACES[name])).learn(3000)
    assert [model.predict(cue, deterministic=True)[0] for cue in env.cues] == [0, 1]


@pytest.mark.slow
@parametrize_all_with_slow_a3c
def test_critic_converges_to_discounted_returns(agent_class):
    model = make_model(agent_class, CounterEnv, gamma=0.5, learning_rate=make_linear_schedule(3e-3)).learn(
        20_000
    )
    np.testing.assert_allclose(state_values(model, np.float32([[0], [1], [2]])), [2.75, 3.5, 3], atol=0.02)


@pytest.mark.slow
@parametrize_all_with_slow_a3c
def test_critic_bootstraps_at_time_limit(agent_class):
    model = make_model(
        agent_class,
        lambda: gym.wrappers.TimeLimit(EndlessEnv(), 3),
        gamma=0.8,
        learning_rate=make_linear_schedule(3e-3),
    )
    assert state_values(model.learn(20_000), np.ones(1)) == pytest.approx(5, abs=0.02)


@pytest.mark.slow
@parametrize_all_with_slow_a3c
def test_travel_preset_finds_optimal_route(agent_class):
    model = agent_class.tuned("TravelTD-v0", seed=0).learn()
    assert evaluate_policy(model, model.get_env())[0] == -860
    assert state_values(model, 0) == pytest.approx(-860, rel=0.01)
    sb3_model = model.to_sb3()
    assert evaluate_policy(sb3_model, sb3_model.get_env())[0] == -860
    np.testing.assert_array_equal(get_weights(sb3_model), get_weights(model))
    sb3_model.learn(100)


@parametrize_single_process
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_rollout_has_no_transition_across_reset(agent_class, mode):
    transitions = [[], []]

    class RolloutRecorder(ConvertCallback):
        def _on_rollout_end(self):
            steps = self.model.rollout_buffer
            for t, env in np.argwhere(steps.steps["valid"][: steps.pos]):
                transitions[env].append(
                    (steps.observations[t, env, 0], steps.rewards[t, env], steps.returns[t, env])
                )

    env = gym.vector.SyncVectorEnv([lambda: CounterEnv(3), lambda: CounterEnv(5)], autoreset_mode=mode)
    agent_class("MlpPolicy", env, 0.0, gamma=1.0, **{"n_steps": 100} if agent_class is A2C else {}).learn(
        100, RolloutRecorder(None)
    )
    assert transitions[0][:6] == [(0, 1, 6), (1, 2, 5), (2, 3, 3)] * 2
    assert transitions[1][:10] == [(0, 1, 15), (1, 2, 14), (2, 3, 12), (3, 4, 9), (4, 5, 5)] * 2


@pytest.mark.parametrize("agent_class", [A2C, A3C])
def test_diagnostics_record_every_interval_without_episode_ends(agent_class):
    callbacks = [
        callback_class(100) for callback_class in (TDErrorCallback, AdvantageCallback, CalibrationCallback)
    ]
    make_model(agent_class, EndlessEnv).learn(500, callbacks)
    for callback in callbacks:
        assert [record["timesteps"] for record in callback.history] == [100, 200, 300, 400, 500]


@parametrize_all
def test_diagnostics_are_exact_for_fixed_critic(agent_class):
    """With V = 0 and γ = 1, δ is the reward, and the returns of an episode are 6, 5 and 3."""
    settings = {"baseline": "none"} if agent_class is REINFORCE else {"n_steps": 6}
    model = make_model(agent_class, CounterEnv, learning_rate=0, gamma=1.0, **settings)
    model.policy.value_net.weight.data.zero_()
    td, advantage, calibration = (
        callback_class(120) for callback_class in (TDErrorCallback, AdvantageCallback, CalibrationCallback)
    )
    model.learn(240, [td, advantage, calibration])
    assert [record["td/error_mean"] for record in td.history] == [2, 2]
    assert advantage.history[-1]["advantage/mean"] == pytest.approx(14 / 3)
    assert calibration.history[-1]["calibration/bias"] == pytest.approx(-14 / 3)
    assert calibration.history[-1]["calibration/start_realised"] == 6


@pytest.mark.slow
@parametrize_single_process
@pytest.mark.parametrize(
    "options", [{}, {"features_extractor_class": BatchNormDropoutExtractor}], ids=["dense", "dropout"]
)
def test_diagnostics_and_predict_do_not_change_weights(agent_class, options):
    def train_weights(*callbacks):
        model = make_model(agent_class, lambda: make_vec_env("CartPole-v1", 16), policy_kwargs=options)
        return get_weights(model.learn(6400, list(callbacks)))

    def predict_action(locals_, _):
        return locals_["self"].predict(locals_["new_obs"]) is not None

    expected = train_weights()
    np.testing.assert_array_equal(
        train_weights(TDErrorCallback(50), AdvantageCallback(50), CalibrationCallback(50)), expected
    )
    np.testing.assert_array_equal(train_weights(predict_action), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("agent_class", "route"), [(REINFORCE, "compiled"), (A2C, "torch")])
def test_run_resumed_in_new_process_matches_uninterrupted_run(agent_class, route):
    def make_scheduled_model():
        return make_model(agent_class, CounterEnv, learning_rate=make_linear_schedule(1e-2), route=route)

    uninterrupted, checkpointed = make_scheduled_model().learn(600), make_scheduled_model()
    checkpointed.learn(600, SaveAtRolloutStart(300))
    run_python(
        f"import sys; sys.path.insert(0, {str(ROOT / 'tests/support')!r}); import rl_plugins, probes\n"
        f"rl_plugins.{agent_class.name}.load('checkpoint', probes.CounterEnv()).learn().save('end')"
    )
    resumed = agent_class.load("end")
    assert (resumed.num_timesteps, resumed._n_updates) == (600, uninterrupted._n_updates)
    np.testing.assert_allclose(get_weights(resumed), get_weights(uninterrupted), atol=1e-6)


class SaveAtRolloutStart(ConvertCallback):
    def __init__(self, step):
        super().__init__(None)
        self.step = step

    def _on_rollout_start(self):
        if self.model.num_timesteps == self.step:
            self.model.save("checkpoint")


@parametrize_all
@pytest.mark.parametrize("name", ACTIONS)
def test_save_and_load_preserve_settings_and_policy(agent_class, name):
    model = make_model(
        agent_class, lambda: RandomEnv(SPACES["box"], ACTIONS[name]), gamma=np.float32(0.5), ent_coef=0.25
    )
    model.save("model")
    loaded, obs = agent_class.load("model"), np.ones((5, 3), np.float32)
    assert (loaded.gamma, loaded.ent_coef) == (0.5, 0.25)
    np.testing.assert_array_equal(loaded.predict(obs)[0], model.predict(obs)[0])
    assert model.action_space.contains(model.predict(obs[0])[0][()])
    with pytest.raises(ModelFileError, match=f"it is a {agent_class.name} model"):
        (REINFORCE if agent_class is A2C else A2C).load("model")


@parametrize_all
def test_version_1_files_load(agent_class):
    model = agent_class.load(
        ROOT / "tests" / "fixtures" / f"{agent_class.name.lower()}-v1.zip", "TravelTD-v0"
    )
    assert evaluate_policy(model, model.get_env())[0] == -860
    assert (model.gamma, model.num_timesteps) == (1, 3200)
    assert all(state["step"] > 50 for state in model.policy.optimizer.state.values())


@parametrize_single_process
def test_save_and_load_preserve_normalization_statistics(agent_class):
    model = make_model(agent_class, lambda: VecNormalize(make_vec_env("CartPole-v1", 2))).learn(1000)
    model.save("model")
    statistics = agent_class.load("model", "CartPole-v1").get_vec_normalize_env().obs_rms
    np.testing.assert_array_equal(statistics.mean, model.get_env().obs_rms.mean)


@parametrize_single_process
def test_deep_copy_trains_independently(agent_class):
    model = make_model(agent_class, lambda: gym.make_vec("CartPole-v1", 4)).learn(2000)
    copied, before = copy.deepcopy(model), get_weights(model)
    copied.learn(1000)
    np.testing.assert_array_equal(get_weights(model), before)
    model.rollout_buffer.restart_episodes()  # A copy omits REINFORCE's incomplete batch.
    np.testing.assert_array_equal(get_weights(model.learn(1000)), get_weights(copied))


@parametrize_all
def test_nan_reward_raises_and_weights_stay_finite(agent_class):
    def make_env():
        env = CounterEnv(3)
        return gym.wrappers.TransformReward(
            env, lambda reward: np.nan if len(env.received) == 100 else reward
        )

    model = make_model(agent_class, make_env)
    with pytest.raises(NonFiniteError, match="non-finite reward at step 100"):
        model.learn(1000)
    assert model._n_updates and np.isfinite(get_weights(model)).all()


@parametrize_single_process
def test_non_finite_loss_raises_and_keeps_weights(agent_class, route):
    model = make_model(agent_class, lambda: "Pendulum-v1", route=route).learn(2000)
    with torch.no_grad():
        model.policy.log_std.fill_(1000)
    before = get_weights(model)
    with pytest.raises(NonFiniteError, match=r"non-finite .* at step"):
        model.learn(1000)
    np.testing.assert_array_equal(get_weights(model), before)


@parametrize_all
def test_log_contains_sb3_keys(agent_class):
    model = make_model(agent_class, lambda: "Pendulum-v1")
    model.set_logger(configure(".", ["csv"]))
    model.learn(4000, log_interval=2)
    rows = list(csv.DictReader(Path("progress.csv").read_text().splitlines()))
    assert [int(row["time/iterations"]) for row in rows] == list(range(2, 2 * len(rows) + 1, 2))
    logged_keys = {key for row in rows for key, value in row.items() if value}
    assert logged_keys >= {
        "rollout/ep_rew_mean",
        "time/fps",
        "train/policy_loss",
        "train/value_loss",
        "train/std",
    }
    assert ("train/staleness_mean" in logged_keys) == (agent_class is A3C)
