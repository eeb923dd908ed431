"""`normalize=True`: the model normalises observations and rewards, and rescales actions."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from probes import get_weights
from rl_plugins import (
    A2C,
    A3C,
    BC,
    DQN,
    GAIL,
    PPO,
    BaselinePolicy,
    Demonstrations,
    DuelingPolicy,
    NonFiniteError,
    action_values,
    export_onnx,
    state_values,
)
from small_models import make_small_model, parametrize_single_process_agents, save_and_load, save_to_buffer

RAW_OBS = np.float32([[200, 0.002], [500, 0.005], [800, 0.008]])
POWER_SPACE = spaces.Box(0, 100, (1,), np.float32)


class HeaterEnv(gym.Env):
    """An env whose optimal action is obs[0] / 10. It records every observation, action and reward."""

    def __init__(self, action_space=POWER_SPACE, dtype=np.float32):
        self.observation_space, self.action_space = spaces.Box(0, 1000, (2,), dtype), action_space
        self.observations, self.actions, self.rewards = [], [], []

    def sample_obs(self):
        self.obs = np.array([self.np_random.uniform(200, 800), self.np_random.uniform(0, 0.01)])
        self.obs = self.obs.astype(self.observation_space.dtype)
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.observations.append(self.sample_obs())
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        power = action[0] if isinstance(self.action_space, spaces.Box) else 50 * action
        self.actions.append(action)
        self.rewards.append(-abs(float(power - self.obs[0] / 10)))
        self.step_count += 1
        self.sample_obs()
        if self.step_count < 10:
            self.observations.append(self.obs)
        return self.obs, self.rewards[-1], False, self.step_count == 10, {}


def make_env(agent, **options):
    return HeaterEnv(spaces.Discrete(3) if agent is DQN else POWER_SPACE, **options)


def train_model(agent, steps=100, **options):
    return make_small_model(agent, make_env(agent), normalize=True, **options).learn(steps)


def predict_actions(model, obs=RAW_OBS):
    return model.predict(obs, deterministic=True)[0]


def get_state(model):
    return repr(model.normalizer.state_dict())


@parametrize_single_process_agents
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int64])
def test_statistics_match_numpy_on_the_recorded_steps(agent, dtype):
    env = make_env(agent, dtype=dtype)
    state = make_small_model(agent, env, normalize=True, gamma=0.9).learn(100).normalizer.state_dict()
    observations = np.array(env.observations, float)
    np.testing.assert_allclose(state["observations"]["mean"], observations.mean(axis=0))
    np.testing.assert_allclose(state["observations"]["var"], observations.var(axis=0))
    discounts = np.tril(0.9 ** np.subtract.outer(range(10), range(10)))
    returns = np.reshape(env.rewards, (-1, 10)) @ discounts.T
    np.testing.assert_allclose(state["returns"]["var"], returns.var(), rtol=1e-6)


@parametrize_single_process_agents
@pytest.mark.parametrize("env_count", [1, 3])
def test_training_matches_vec_normalize_and_rescale_action(agent, route, env_count):
    def make_rescaled_env():
        env = make_env(agent)
        return env if agent is DQN else gym.wrappers.RescaleAction(env, np.float32([-1]), np.float32([1]))

    venv = VecNormalize(DummyVecEnv([make_rescaled_env] * env_count))
    venv.obs_rms.count = venv.ret_rms.count = 1e-300  # Ours start from no data.
    expected = make_small_model(agent, venv, route=route).learn(120)
    raw_env = DummyVecEnv([lambda: make_env(agent)] * env_count)
    actual = make_small_model(agent, raw_env, route=route, normalize=True).learn(120)
    np.testing.assert_allclose(get_weights(actual), get_weights(expected), atol=2e-4)


def test_loaded_ppo_predicts_learned_actions_in_env_units():
    model = PPO("MlpPolicy", HeaterEnv(), normalize=True, gamma=0.5, seed=0).learn(20_000)
    assert np.abs(predict_actions(save_and_load(model, None)).ravel() - [20, 50, 80]).max() < 8


@parametrize_single_process_agents
def test_predict_normalizes_observations_and_rescales_actions(agent, route):
    model = train_model(agent, route=route)
    moments = model.normalizer.state_dict()["observations"]
    normalized = (RAW_OBS - moments["mean"]) / np.sqrt(moments["var"] + 1e-8)
    expected = model.policy.predict(normalized.astype(np.float32), deterministic=True)[0]
    expected = expected if agent is DQN else 50 + 50 * expected
    for obs in (RAW_OBS, RAW_OBS.tolist(), model.normalize_obs(RAW_OBS)):
        np.testing.assert_allclose(predict_actions(model, obs), expected, rtol=1e-5)
    np.testing.assert_allclose(predict_actions(model, RAW_OBS[1]), expected[1], rtol=1e-5)
    assert model.action_space == model.get_env().action_space == make_env(agent).action_space


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predict_refuses_a_non_finite_observation_and_a_wrong_shape(dtype):
    model = make_small_model(A2C, HeaterEnv(dtype=dtype), normalize=True)
    for value in (np.nan, np.inf):
        with pytest.raises(NonFiniteError, match="given to predict: entry 1"):
            model.predict(np.array([1, value], dtype))
    with pytest.raises(ValueError, match=r"shape \(2, 1\); expected \(2,\)"):
        model.predict(np.zeros((2, 1), dtype))


@parametrize_single_process_agents
def test_evaluation_and_inspection_leave_the_statistics_unchanged(agent):
    model = train_model(agent)
    before = get_state(model)
    evaluate_policy(model, model.get_env(), 2)
    state_values(model, RAW_OBS)
    Demonstrations.record(model, make_env(agent), 1)
    assert get_state(model) == before
    callback = EvalCallback(Monitor(make_env(agent)), eval_freq=30, n_eval_episodes=1, verbose=0)
    evaluated = make_small_model(agent, make_env(agent), normalize=True).learn(100, callback)
    assert get_state(evaluated) == before
    assert callback.best_mean_reward < -10  # in the env's units


@parametrize_single_process_agents
def test_copies_and_files_act_and_train_as_the_original(agent):
    model = train_model(agent)
    receiver = make_small_model(agent, make_env(agent), seed=1, normalize=True)
    receiver.set_parameters(save_to_buffer(model))
    for other in (
        save_and_load(model, None),
        save_and_load(model, make_env(agent)),
        copy.deepcopy(model),
        receiver,
    ):
        assert get_state(other) == get_state(model)
        np.testing.assert_array_equal(predict_actions(other), predict_actions(model))
        if other.get_env():
            assert (
                other.learn(20).normalizer.obs_moments.sample_count[0]
                > model.normalizer.obs_moments.sample_count[0]
            )


def test_frozen_statistics_stay_frozen_in_a_file():
    model = train_model(A2C)
    model.normalizer.training = False
    assert get_state(save_and_load(model, HeaterEnv()).learn(20)) == get_state(model)


def test_assigned_gamma_discounts_the_return_statistics():
    model = make_small_model(A2C, env := HeaterEnv(), normalize=True)
    model.gamma = 0.0
    assert model.learn(50).normalizer.reward_std == pytest.approx(np.std(env.rewards))


def test_values_are_in_the_units_of_the_envs_rewards():
    class ConstantRewardEnv(HeaterEnv):
        def step(self, action):
            obs, *_ = super().step(action)
            return obs, 1000.0 + 1000 * action, True, False, {}

    options = {"learning_rate": 1e-2, "learning_starts": 200, "train_freq": 1, "exploration_final_eps": 1}
    model = DQN("MlpPolicy", ConstantRewardEnv(spaces.Discrete(2)), normalize=True, seed=0, **options).learn(
        1500
    )
    np.testing.assert_allclose(action_values(model, RAW_OBS), [[1000, 2000]] * 3, rtol=0.1)
    np.testing.assert_allclose(state_values(model, RAW_OBS), [2000] * 3, rtol=0.1)


def test_callbacks_receive_raw_observations_rewards_and_actions():
    env, steps = HeaterEnv(), []

    def record_step(step_locals, _):
        steps.append([step_locals[name][0] for name in ("new_obs", "rewards", "clipped_actions")])
        step_locals["rewards"] *= 2
        return True

    model = make_small_model(A2C, env, normalize=True).learn(5, record_step)
    observations, rewards, actions = zip(*steps, strict=True)
    np.testing.assert_array_equal(observations, env.observations[1:])
    np.testing.assert_allclose(rewards, env.rewards, rtol=1e-6)
    np.testing.assert_array_equal(actions, env.actions)
    assert model.rollout_buffer.rewards[-1] == pytest.approx(
        2 * env.rewards[-1] / model.normalizer.reward_std
    )


@pytest.mark.parametrize(
    "options", [{}, {"prioritized": True}, {"replay_buffer_class": buffers.ReplayBuffer}]
)
def test_dqn_updates_on_normalized_batches_from_every_buffer(options):
    class BatchRecordingDQN(DQN):
        def update(self, online, target, batch):
            self.max_magnitude = max(np.abs(batch.obs).max(), np.abs(batch.rewards).max())
            return super().update(online, target, batch)

    model = make_small_model(BatchRecordingDQN, make_env(DQN), normalize=True, **options).learn(100)
    assert 0 < model.max_magnitude < 3
    samples = model.replay_buffer.sample(16, env=model._vec_normalize_env)  # as SB3's `train` does
    assert samples.observations.abs().max() < 3


def test_demonstrations_hold_the_envs_observations_and_actions():
    model = train_model(PPO)
    demos = Demonstrations.record(model, env := HeaterEnv(), 1)
    assert demos.action_space == POWER_SPACE
    np.testing.assert_array_equal(demos.actions, env.actions)
    np.testing.assert_allclose(
        demos.actions, predict_actions(model, np.array(env.observations[:10])), rtol=1e-5
    )


def test_a_clone_keeps_its_actions_under_normalize():
    demos = Demonstrations.record(lambda obs: obs[:1] / 10, HeaterEnv(), 5, seed=0)
    clone = BC(demos, seed=0).learn(50)
    model = clone.into(PPO, HeaterEnv(), warm_up=64, normalize=True)
    assert model.normalize == "rewards"
    assert model.normalizer.return_moments.sample_count == 64
    np.testing.assert_allclose(predict_actions(model), predict_actions(clone), rtol=1e-5)
    with pytest.raises(ValueError, match="normalize=True"):
        GAIL(demos, actor=make_small_model(A2C, HeaterEnv(), normalize=True))


@parametrize_single_process_agents
def test_load_adopts_the_statistics_and_bounds_of_a_vec_normalize_model(agent):
    env = make_env(agent)
    rescaled = env if agent is DQN else gym.wrappers.RescaleAction(env, np.float32([-1]), np.float32([1]))
    venv = VecNormalize(DummyVecEnv([lambda: rescaled]), clip_obs=np.array([1.0, 5.0]))
    wrapped_model = make_small_model(agent, venv).learn(100)
    expected = predict_actions(wrapped_model, wrapped_model.normalize_obs(RAW_OBS))
    model = save_and_load(wrapped_model, None, normalize=True, action_space=env.action_space)
    for loaded in (model, save_and_load(model, make_env(agent))):
        actual = predict_actions(loaded)
        np.testing.assert_allclose(actual, expected if agent is DQN else 50 + 50 * expected, rtol=1e-5)
        assert loaded.get_vec_normalize_env() is None
    assert loaded.learn(20).normalizer.obs_moments.sample_count[0] > venv.obs_rms.count


def test_load_with_normalize_does_not_add_action_rescaling():
    wrapped_model = make_small_model(A2C, VecNormalize(DummyVecEnv([HeaterEnv]))).learn(50)
    model = save_and_load(save_and_load(wrapped_model, None, normalize=True), None)
    np.testing.assert_allclose(
        predict_actions(model),
        predict_actions(wrapped_model, wrapped_model.normalize_obs(RAW_OBS)),
        atol=1e-6,
    )


def test_conflicting_preprocessing_is_refused():
    model, unnormalized = train_model(A2C), make_small_model(A2C, HeaterEnv())
    VecNormalize(DummyVecEnv([HeaterEnv])).save("statistics.pkl")
    calls = {
        "normalise twice": lambda: model.set_env(VecNormalize(DummyVecEnv([HeaterEnv]))),
        "A3C cannot take normalize=True": lambda: A3C("MlpPolicy", "CartPole-v1", normalize=True),
        "leave out normalize=False": lambda: save_and_load(model, None, normalize=False),
        "statistics are for the parts": lambda: save_and_load(model, None, normalize="rewards"),
        "trained with normalisation": lambda: save_and_load(unnormalized, None, normalize=True),
        "leave out vec_normalize": lambda: save_and_load(model, None, vec_normalize="statistics.pkl"),
        "were rescaled to": lambda: save_and_load(model, None, action_space=spaces.Box(0, 50, (1,))),
        "the same normalize": lambda: unnormalized.set_parameters(save_to_buffer(model)),
        "leave out action_bounds": lambda: export_onnx(model, "policy.onnx", action_bounds=(0, 100)),
        "cannot be changed": lambda: setattr(model, "normalize", False),
        "must be one of": lambda: make_small_model(A2C, HeaterEnv(), normalize="observations"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert model.learn(5).num_timesteps == 5


@pytest.mark.parametrize("options", [{}, {"use_sde": True}])
def test_to_sb3_keeps_the_action_distribution_and_the_values(options):
    model = train_model(PPO, **options)
    with pytest.warns(UserWarning, match="NormalizingExtractor"):
        model.to_sb3().save("sb3_model")
    sb3_model = stable_baselines3.PPO.load("sb3_model", HeaterEnv())
    with torch.no_grad():
        actual = sb3_model.policy.get_distribution(torch.tensor(RAW_OBS)).distribution
        expected = model.policy.get_distribution(torch.tensor(model.normalizer.normalize_obs(RAW_OBS)))
    np.testing.assert_allclose(actual.mean, 50 + 50 * expected.distribution.mean, rtol=1e-5)
    np.testing.assert_allclose(actual.stddev, 50 * expected.distribution.stddev, rtol=1e-4)
    np.testing.assert_allclose(state_values(sb3_model, RAW_OBS), state_values(model, RAW_OBS), rtol=1e-4)
    np.testing.assert_allclose(predict_actions(PPO.load("sb3_model")), predict_actions(model), rtol=1e-5)
    assert sb3_model.learn(10).num_timesteps == 10


@pytest.mark.filterwarnings("ignore:SB3 can load")
@pytest.mark.parametrize(
    ("agent", "policy", "policy_kwargs"),
    [
        (DQN, "MlpPolicy", {}),
        (DQN, DuelingPolicy, {}),
        (A2C, BaselinePolicy, {}),
        (A2C, BaselinePolicy, {"baseline": "mean"}),
        (A2C, "MlpPolicy", {"share_features_extractor": False}),
        (A2C, "MlpPolicy", {"squash_output": True}),
    ],
)
def test_to_sb3_keeps_the_actions_and_values_of_other_policies(agent, policy, policy_kwargs):
    options = {"use_sde": True} if "squash_output" in policy_kwargs else {}
    model = train_model(agent, policy=policy, policy_kwargs=policy_kwargs, **options)
    sb3_model = save_and_load(model.to_sb3(), None)
    np.testing.assert_allclose(predict_actions(sb3_model), predict_actions(model), rtol=1e-5)
    np.testing.assert_allclose(state_values(sb3_model, RAW_OBS), state_values(model, RAW_OBS), rtol=1e-4)


@pytest.mark.parametrize("agent", [DQN, PPO])
def test_dict_boxes_are_normalized_and_images_are_not(agent):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        bytes=spaces.Box(0, 255, (3,), np.uint8),
        doubles=spaces.Box(0, 1e4, (2,), np.float64),
        seed=0,
    )
    env = gym.wrappers.TransformObservation(make_env(agent), lambda _: space.sample(), space)
    model = make_small_model(
        agent, env, policy="MultiInputPolicy", normalize=True, precision="float32"
    ).learn(20)
    assert sorted(model.normalizer.keys) == ["bytes", "doubles"]
    obs = model.get_env().reset()
    expected = model.policy.predict(model.normalizer.normalize_obs(obs), deterministic=True)[0]
    channel_first = obs | {"image": obs["image"].transpose(0, 3, 1, 2)}
    for batch in (obs, channel_first):
        np.testing.assert_allclose(
            predict_actions(model, batch), model.normalizer.rescale_actions(expected), rtol=1e-4
        )


def test_to_sb3_refuses_observations_that_float32_would_round():
    env = gym.wrappers.TransformObservation(
        HeaterEnv(dtype=np.float64), lambda obs: obs + 1e9, spaces.Box(0, 2e9, (2,), np.float64)
    )
    with pytest.raises(ValueError, match=r"to_sb3 cannot keep .* float32"):
        make_small_model(A2C, env, normalize=True).learn(20).to_sb3()


@pytest.mark.parametrize("agent", [DQN, PPO])
def test_to_sb3_keeps_the_vec_normalize_of_a_model_without_an_env(agent):
    model = make_small_model(agent, VecNormalize(make_vec_env("CartPole-v1"))).learn(50)
    with warnings.catch_warnings(action="error"):
        sb3_model = save_and_load(model, None).to_sb3()
    obs = np.float32([[0.1, 0.2, 0.0, -0.3]])
    np.testing.assert_array_equal(
        sb3_model.get_vec_normalize_env().normalize_obs(obs), model.normalize_obs(obs)
    )
    sb3_model.save("sb3_model")
    with pytest.raises(ValueError, match="vec_normalize="):
        agent.load("sb3_model").normalize_obs(obs)
