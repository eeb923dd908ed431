"""Users' envs: raw units, bytes, reused arrays, and evaluation on the training env."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from probes import CounterEnv, RandomEnv, get_policy_name, get_stored_transitions, record_batches
from rl_plugins import A2C, DQN, REINFORCE, Demonstrations, TDErrorCallback
from small_models import CARTPOLE, make_small_model, parametrize_single_process_agents, save_and_load

RAW_SPACES = {
    "bytes": spaces.Box(0, 255, (4,), np.uint8),
    "integers": spaces.Box(-5, 5, (2,), np.int32),
    "timestamps": spaces.Box(1.7e9, 1.7e9 + 50, (1,), np.float64),
    "large integers": spaces.Box(2**40, 2**40 + 50, (1,), np.int64),
    "dict": spaces.Dict(
        ram=spaces.Box(0, 255, (3,), np.uint8), time=spaces.Box(1.7e9, 1.7e9 + 50, (1,), np.float64)
    ),
}


def flatten_obs(obs):
    parts = obs.values() if isinstance(obs, dict) else [obs]
    return np.concatenate([np.asarray(part, float) for part in parts], axis=-1)


def make_normalized_env(space):
    """Return a VecNormalize with frozen statistics, estimated from samples of `space`."""
    env = VecNormalize(make_vec_env(RandomEnv, env_kwargs={"space": space}), training=False)
    space.seed(0)
    samples = [space.sample() for _ in range(50)]
    for key, moments in env.obs_rms.items() if isinstance(space, spaces.Dict) else [(None, env.obs_rms)]:
        values = np.array([sample[key] if key else sample for sample in samples], float)
        moments.mean, moments.var = values.mean(0), values.var(0)
    return env


@pytest.mark.parametrize("name", RAW_SPACES)
def test_dqn_batches_match_vec_normalize_observations(name, route):
    """Compare with SB3's buffer, which stores each space's dtype and normalises when it samples."""

    def get_unique_rows(obs):
        return np.unique(flatten_obs(obs).round(3), axis=0)

    space = RAW_SPACES[name]
    options = {"policy": get_policy_name(space), "buffer_size": 64, "learning_starts": 8, "seed": 0}
    model = make_small_model(DQN, make_normalized_env(space), route=route, batch_size=2000, **options)
    batches = record_batches(model)
    model.learn(40)
    sb3_model = sb3.DQN(env=make_normalized_env(space), **options).learn(40)
    expected = get_unique_rows(
        sb3_model.replay_buffer.sample(2000, sb3_model.get_vec_normalize_env()).observations
    )
    assert len(expected) > 20 and -3 < expected.min() < -1
    np.testing.assert_allclose(
        get_unique_rows(model._layout.unpack_rows(batches[-1].obs)), expected, atol=2e-3
    )
    for candidate in (model, save_and_load(model, make_normalized_env(space))):
        sample = candidate.replay_buffer.sample(2000, candidate.get_vec_normalize_env())
        np.testing.assert_allclose(get_unique_rows(sample.observations), expected, atol=2e-3)
        assert (
            len(get_unique_rows(sample.next_observations)) > 20
            and abs(flatten_obs(sample.next_observations)).max() < 3
        )


@pytest.mark.parametrize("name", RAW_SPACES)
def test_a2c_rollouts_match_vec_normalize_observations(name, route):
    def record_obs(step_locals, _):
        observations.append(flatten_obs(step_locals["new_obs"])[0])
        return True

    space, observations = RAW_SPACES[name], []
    model = make_small_model(
        A2C, make_normalized_env(space), policy=get_policy_name(space), route=route, n_steps=20
    ).learn(20, record_obs)
    np.testing.assert_allclose(
        flatten_obs(model.rollout_buffer.observations)[1:, 0], observations[:-1], atol=1e-6
    )
    assert len(np.unique(observations, axis=0)) > 10 and np.min(observations) < 0
    obs = model.get_env().reset()
    assert save_and_load(model, None).predict(obs, deterministic=True) == model.to_sb3().predict(
        obs, deterministic=True
    )


class ArrayReusingEnv(CounterEnv):
    """An env that returns the same array as every observation, and another one in every info."""

    def __init__(self):
        super().__init__(4)
        self.obs, self.value = np.zeros(1, np.float32), np.zeros(1)

    def reset(self, **options):
        self.obs[:] = self.value[:] = super().reset(**options)[0]
        return self.obs, {}

    def step(self, action):
        self.obs[:], *result, _ = super().step(action)
        self.value[:] = self.obs
        return self.obs, *result, {"value": self.value, "nested": {"value": [self.value]}}


ENV_FACTORIES = {
    "env": ArrayReusingEnv,
    "DummyVecEnv": lambda: DummyVecEnv([ArrayReusingEnv]),
    "wrapped": lambda: VecMonitor(DummyVecEnv([ArrayReusingEnv])),
    **{
        mode.value: lambda mode=mode: SyncVectorEnv([ArrayReusingEnv], autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("agent", [DQN, A2C])
@pytest.mark.parametrize("name", ENV_FACTORIES)
def test_callbacks_and_replay_get_copies_of_reused_arrays(agent, name):
    infos = []
    model = make_small_model(agent, ENV_FACTORIES[name]()).learn(
        4, lambda step_locals, _: infos.append(step_locals["infos"][0]) or True
    )
    assert [info["value"].item() for info in infos[:4]] == [1, 2, 3, 4]
    assert [info["nested"]["value"][0].item() for info in infos[:4]] == [1, 2, 3, 4]
    assert infos[3]["terminal_observation"].item() == 4
    if agent is DQN:
        assert [row[2] for row in get_stored_transitions(model)] == [1, 2, 3, 4]


def test_her_buffer_stores_a_copy_of_each_info():
    class StepCountWrapper(gym.Wrapper):
        count = np.zeros(1)

        def step(self, action):
            self.count += 1
            return *self.env.step(action)[:4], {"count": self.count}

    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = make_small_model(
        DQN, StepCountWrapper(BitFlippingEnv(8)), policy="MultiInputPolicy", **options
    ).learn(4)
    assert [info["count"].item() for info in model.replay_buffer.infos[:4, 0]] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["env", "DummyVecEnv", "wrapped", "SameStep"])
def test_demonstrations_record_the_final_observation(name):
    demos = Demonstrations.record(lambda obs: 0, ENV_FACTORIES[name](), 2)
    assert demos.observations.ravel().tolist() == [0, 1, 2, 3] * 2
    assert demos.final_observations.ravel().tolist() == [4, 4]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_record_episode_statistics_is_correct_in_every_autoreset_mode(mode):
    env = SyncVectorEnv([lambda: CounterEnv(3), lambda: CounterEnv(7)], autoreset_mode=mode)
    model = make_small_model(DQN, gym.wrappers.vector.RecordEpisodeStatistics(env)).learn(80)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 3), (28, 7)}


@parametrize_single_process_agents
@pytest.mark.parametrize("shared", ["VecEnv", "env", "own callback"])
def test_evaluation_on_the_training_env_truncates_running_episodes(agent, shared):
    def evaluate_periodically(step_locals, _):
        if step_locals["self"].num_timesteps % 17 == 0:
            evaluate_policy(step_locals["self"], step_locals["env"], 1, warn=False)
        return True

    model = make_small_model(agent, env := CounterEnv(10))
    callback = EvalCallback(
        env if shared == "env" else model.get_env(), None, None, 1, 17, verbose=0, warn=False
    )
    model.learn(100, [evaluate_periodically if shared == "own callback" else callback, TDErrorCallback()])
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(55, 10)}
    if agent is DQN:
        assert all(
            obs + 1 == reward == next_obs for obs, reward, next_obs, *_ in get_stored_transitions(model)
        )


@pytest.mark.parametrize("wrap", [lambda env: env, Monitor])
def test_reinforce_updates_between_evaluations_on_its_training_env(wrap):
    """Use a batch of four episodes, which is longer than each call of `learn`."""
    model = REINFORCE("MlpPolicy", wrap(CounterEnv(40)), seed=0)
    for _ in range(10):
        model.learn(100, reset_num_timesteps=False)
        evaluate_policy(model, model.get_env(), 1)
    assert model._n_updates >= 5


def test_reinforce_keeps_its_batch_when_learn_restarts_the_count():
    model = REINFORCE("MlpPolicy", CARTPOLE, n_episodes=8, seed=0)
    for _ in range(10):
        model.learn(50)
    assert model._n_updates >= 2
