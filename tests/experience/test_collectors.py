"""Collecting from every supported kind of env and vector env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from stable_baselines3.her import HerReplayBuffer

from probes import (
    IMAGE,
    SPACES,
    CounterEnv,
    CueMatchingEnv,
    EndlessEnv,
    RandomEnv,
    compute_q_values,
    get_policy_name,
    get_stored_transitions,
    get_weights,
)
from rl_plugins import DQN

ENV_FACTORIES = [partial(CounterEnv, 3), partial(CounterEnv, 5, truncate=True)]
VEC_ENV_FACTORIES = {
    "dummy": lambda: DummyVecEnv(
        [lambda make_env=make_env: Monitor(make_env()) for make_env in ENV_FACTORIES]
    ),
    "wrapped": lambda: VecMonitor(DummyVecEnv(ENV_FACTORIES)),
    "subprocess": lambda: VecMonitor(SubprocVecEnv(ENV_FACTORIES, "spawn")),
    "normalised": lambda: VecNormalize(VecMonitor(DummyVecEnv(ENV_FACTORIES))),
    **{mode.value: partial(SyncVectorEnv, ENV_FACTORIES, autoreset_mode=mode) for mode in AutoresetMode},
    "reused arrays": partial(SyncVectorEnv, ENV_FACTORIES, copy=False, autoreset_mode=AutoresetMode.DISABLED),
    "async": partial(AsyncVectorEnv, ENV_FACTORIES, context="spawn", shared_memory=False),
}
EXPECTED_TRANSITIONS = {(i, i + 1, i + 1, 0, 0) for i in range(4)} | {(2, 3, 3, 1, 0), (4, 5, 5, 0, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("vec_env_name", VEC_ENV_FACTORIES)
def test_every_vector_env_yields_the_same_transitions(vec_env_name):
    model = DQN("MlpPolicy", VEC_ENV_FACTORIES[vec_env_name](), train_freq=1)
    # The first call stops just as an episode ends, when an autoreset may be pending.
    step_count = model.learn(6).num_timesteps + model.learn(60).num_timesteps
    model.get_env().close()
    assert {tuple(np.round(row, 4)) for row in get_stored_transitions(model)} == EXPECTED_TRANSITIONS
    assert len(get_stored_transitions(model)) == step_count
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(6, 3), (15, 5)}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_get_env_works_with_evaluate_policy_in_every_autoreset_mode(mode):
    model = DQN("MlpPolicy", VEC_ENV_FACTORIES[mode.value]())
    returns, lengths = evaluate_policy(model, model.get_env(), 4, return_episode_rewards=True)
    assert sorted(zip(returns, lengths, strict=True)) == [(6, 3), (6, 3), (15, 5), (15, 5)]


def test_autoreset_mode_is_not_read_from_shared_metadata():
    env, _ = VEC_ENV_FACTORIES["NextStep"](), VEC_ENV_FACTORIES["SameStep"]()
    assert set(get_stored_transitions(DQN("MlpPolicy", env).learn(40))) == EXPECTED_TRANSITIONS


def test_dqn_learns_from_a_native_vector_env():
    model = DQN.tuned(gym.make_vec("TravelTD-v0", 4), seed=0, gradient_steps=4).learn()
    assert compute_q_values(model, 0).max() == pytest.approx(-860, rel=0.01)


def test_episode_statistics_exclude_outer_reward_wrappers():
    env = gym.wrappers.vector.RecordEpisodeStatistics(VEC_ENV_FACTORIES["NextStep"]())
    model = DQN("MlpPolicy", gym.wrappers.vector.ClipReward(env, 0, 1)).learn(40)
    assert {info["r"] for info in model.ep_info_buffer} == {6, 15}


def test_in_memory_monitor_records_returns_and_steps():
    monitor = DQN("MlpPolicy", CounterEnv(4)).learn(12).get_env().envs[0]
    assert (monitor.get_episode_rewards(), monitor.get_total_steps()) == ([10, 10, 10], 12)


def test_direct_collector_gives_the_same_weights_as_a_wrapped_env():
    direct, wrapped = (
        make_vec_env("CartPole-v1", 3),
        VecNormalize(make_vec_env("CartPole-v1", 3), False, False, False),
    )
    np.testing.assert_array_equal(
        *(get_weights(DQN("MlpPolicy", env, seed=0).learn(1000)) for env in (direct, wrapped))
    )


def test_transitions_are_correct_if_the_env_reuses_its_observation_array():
    buffer = np.zeros(1, np.float32)
    env = gym.wrappers.TransformObservation(CounterEnv(2), lambda obs: np.add(obs, 0, out=buffer), None)
    assert set(get_stored_transitions(DQN("MlpPolicy", env).learn(8))) == {(0, 1, 1, 0, 0), (1, 2, 2, 1, 0)}


@pytest.mark.parametrize("n_steps", [1, 3])
def test_dqn_bootstraps_at_a_time_limit(route, n_steps):
    settings = {
        "gamma": 0.5,
        "learning_rate": 3e-3,
        "target_update_interval": 50,
        "train_freq": 2,
        "exploration_final_eps": 1,
    }
    model = DQN(
        "MlpPolicy", gym.wrappers.TimeLimit(EndlessEnv(), 2), n_steps=n_steps, route=route, seed=0, **settings
    )
    np.testing.assert_allclose(compute_q_values(model.learn(1000), np.ones(1)), 2, atol=0.02)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        *[(get_policy_name(space), space) for space in SPACES.values()],
        ("MlpPolicy", spaces.Discrete(5, start=-7)),
        ("MultiInputPolicy", spaces.Dict(a=spaces.MultiDiscrete([3, 4], start=[5, -1]))),
        ("CnnPolicy", IMAGE),
        ("DuelingPolicy", spaces.Dict(see=IMAGE, feel=spaces.Discrete(3))),
    ],
)
def test_dqn_learns_from_every_observation_space(policy, space, vector):
    env = (
        SyncVectorEnv([partial(CueMatchingEnv, space)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
        if vector
        else CueMatchingEnv(space)
    )
    model = DQN(
        policy, env, learning_rate=1e-3, buffer_size=500, batch_size=16, gradient_steps=-1, seed=0
    ).learn(180)
    assert [model.predict(cue, deterministic=True)[0] for cue in CueMatchingEnv(space).cues] == [0, 1]


def test_discrete_actions_are_offset_by_start(route):
    env = CounterEnv(actions=spaces.Discrete(3, start=-1))
    model = DQN("MlpPolicy", env, route=route, seed=0, exploration_final_eps=1).learn(200)
    assert set(env.received) == set(model.predict(np.zeros((100, 1)))[0]) == {-1, 0, 1}
    with pytest.raises(ValueError, match="from 0"):
        model.to_sb3()


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_her_learns_to_flip_bits():
    env = BitFlippingEnv(4, max_steps=4)
    settings = {
        "learning_rate": 2e-3,
        "target_update_interval": 100,
        "gamma": 0.8,
        "buffer_size": 5000,
        "train_freq": 2,
    }
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, seed=0, **settings).learn(2500)
    assert model.route == "compiled"
    assert np.mean(model.ep_success_buffer) > 0.9
    model.save("her")
    assert DQN.load("her", env).learn(100).replay_buffer.size() == 2600


def test_optimize_memory_usage_selects_the_sb3_buffer():
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = DQN("MlpPolicy", CounterEnv(), buffer_size=50, **options).learn(200)
    assert not hasattr(model.replay_buffer, "next_observations")
    assert model._n_updates == 25


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: "Pendulum-v1", "Discrete actions"),
        (lambda: "Blackjack-v1", "FlattenObservation"),
        (lambda: RandomEnv(SPACES["dict"]), "MultiInputPolicy"),
        (lambda: CounterEnv, "env must be"),
        (lambda: VecFrameStack(VecNormalize(DummyVecEnv(ENV_FACTORIES)), 2), "outermost"),
    ],
)
def test_unsupported_env_raises_an_error_that_names_the_cause(make_env, message):
    with pytest.raises(ValueError, match=message):
        DQN("MlpPolicy", make_env())


def test_env_from_an_id_renders_but_steps_without_a_render_mode():
    env = DQN("MlpPolicy", "CartPole-v1").learn(8).get_env()
    assert env.render().shape == (400, 600, 3)
    assert env.envs[0].unwrapped.render_mode is None


@pytest.mark.parametrize("vec_env_name", ["dummy", "wrapped", "NextStep"])
def test_evaluation_between_learn_calls_stores_no_invalid_transition(vec_env_name):
    model = DQN("MlpPolicy", VEC_ENV_FACTORIES[vec_env_name](), train_freq=1).learn(4)
    evaluate_policy(model, model.get_env(), 2)
    assert set(get_stored_transitions(model.learn(40, reset_num_timesteps=False))) == EXPECTED_TRANSITIONS


def test_two_learn_calls_give_the_same_weights_as_one():
    single_call, two_calls = (
        DQN("MlpPolicy", "CartPole-v1", exploration_initial_eps=0.05, seed=0) for _ in range(2)
    )
    two_calls.learn(200).learn(200, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_weights(two_calls), get_weights(single_call.learn(400)))


def test_sb3_buffer_rejects_next_step_autoreset():
    model = DQN("MlpPolicy", VEC_ENV_FACTORIES["dummy"](), replay_buffer_class=ReplayBuffer).learn(8)
    model.set_env(VEC_ENV_FACTORIES["NextStep"]())
    with pytest.raises(ValueError, match="same-step"):
        model.learn(8)


def test_failed_step_leaves_no_stale_done_flag():
    class DropTerminalObservation(VecMonitor):
        is_enabled = True

        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            if self.is_enabled:
                infos[0].pop("terminal_observation", None)
            return obs, rewards, dones, infos

    env = DropTerminalObservation(DummyVecEnv(ENV_FACTORIES[1:]))
    model = DQN("MlpPolicy", env)
    with pytest.raises(ValueError, match="terminal_observation"):
        model.learn(8)
    env.is_enabled = False
    assert set(get_stored_transitions(model.learn(8))) <= EXPECTED_TRANSITIONS
