"""The compiled training loop gives exactly the same results as stepping the env from Python."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from loop_comparison import (
    AGENT_SETTINGS,
    COMPILED_CARTPOLE,
    ENV_FACTORIES,
    assert_compiled_loop_matches_python_loop,
)
from rl_plugins import (
    A2C,
    DQN,
    PPO,
    REINFORCE,
    AdvantageCallback,
    CompiledEnv,
    CompiledVectorEnv,
    Dynamics,
    MaskablePPO,
    NonFiniteError,
)
from rl_plugins.experience.collectors.compiled_steps import CompiledSteps
from rl_plugins_envs.numba_internals import JIT_ENABLED

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is switched off")
LINEAR_DECAY = LinearSchedule(1e-3, 1e-4, 1.0)


@pytest.mark.parametrize("env", ENV_FACTORIES)
@pytest.mark.parametrize("agent_class", [A2C, PPO, REINFORCE, DQN])
def test_compiled_loop_matches_python_loop(agent_class, env):
    assert_compiled_loop_matches_python_loop(agent_class, ENV_FACTORIES[env])


@pytest.mark.parametrize("env", ["id", "same step"])
@pytest.mark.parametrize("agent_class", [A2C, PPO, REINFORCE, DQN])
def test_compiled_loop_logs_match_python_loop_with_schedule(agent_class, env, tmp_path):
    assert_compiled_loop_matches_python_loop(
        agent_class,
        ENV_FACTORIES[env],
        tmp_path,
        learning_rate=LINEAR_DECAY,
        learn=lambda: {"log_interval": 7},
    )


@pytest.mark.parametrize("agent_class", [A2C, PPO])
def test_compiled_loop_matches_python_loop_with_continuous_actions(agent_class):
    assert_compiled_loop_matches_python_loop(
        agent_class, lambda: gym.make_vec("rl_plugins/Pendulum-v1", 2, max_episode_steps=30)
    )


@pytest.mark.parametrize(
    "settings", [{"double": True, "n_steps": 3}, {"train_freq": 1}, {"train_freq": 7, "gradient_steps": 2}]
)
def test_compiled_loop_matches_python_loop_with_dqn_options(settings, tmp_path):
    assert_compiled_loop_matches_python_loop(DQN, ENV_FACTORIES["id"], tmp_path, **settings)


@pytest.mark.parametrize("agent_class", [A2C, PPO, DQN])
def test_compiled_loop_calls_callbacks_at_their_intervals(agent_class, tmp_path):
    def make_learn_kwargs():
        directory = str(tmp_path / f"saved{len([*tmp_path.glob('saved*')])}")
        evaluation = EvalCallback(
            make_vec_env(COMPILED_CARTPOLE, seed=1), n_eval_episodes=1, eval_freq=333, verbose=0
        )
        return {"callback": [CheckpointCallback(401, directory), evaluation]}

    assert_compiled_loop_matches_python_loop(
        agent_class, ENV_FACTORIES["id"], tmp_path, learn=make_learn_kwargs
    )
    filenames = sorted(file.name for file in (tmp_path / "saved0").iterdir())
    assert filenames == ["rl_model_401_steps.zip", "rl_model_802_steps.zip"]


def test_compiled_loop_matches_python_loop_with_diagnostics(tmp_path):
    assert_compiled_loop_matches_python_loop(
        PPO, ENV_FACTORIES["id"], tmp_path, learn=lambda: {"callback": AdvantageCallback(128)}
    )


def test_compiled_loop_updates_monitor_state_and_file(tmp_path):
    env = make_vec_env(COMPILED_CARTPOLE, monitor_dir=str(tmp_path))
    model = A2C("MlpPolicy", env, seed=0).learn(600)
    monitor, rows = env.envs[0], (tmp_path / "0.monitor.csv").read_text().splitlines()[2:]
    assert (
        [int(row.split(",")[1]) for row in rows]
        == monitor.episode_lengths
        == [episode["l"] for episode in model.ep_info_buffer]
    )
    assert sum(monitor.episode_lengths) + len(monitor.rewards) == monitor.total_steps == 600


def reset_masked_env(state, params, rng):
    state[1] = rng.integers(0, 3)


def step_masked_env(state, action, params, rng):
    if action == state[1] and params.is_strict:
        raise RuntimeError("an illegal action")
    state[0], state[1] = state[0] + 0.01, rng.integers(0, 3)
    return (action if state[0] < params.nan_from else np.nan) * 1.0, rng.random() < params.end_probability


def write_action_masks(state, params, legal):
    legal[int(state[1])] = False


PARAMS = {"is_strict": True, "nan_from": np.inf, "end_probability": 0.1}
MASKED_DYNAMICS = Dynamics(
    reset_masked_env,
    step_masked_env,
    spaces.Box(0, 9, (2,)),
    spaces.Discrete(3),
    action_masks=write_action_masks,
    params=PARAMS,
)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize(("agent_class", "settings"), [(MaskablePPO, {}), (DQN, {"masked": True})])
def test_compiled_loop_matches_python_loop_with_masks(agent_class, settings, mode):
    def make_env():
        return (
            CompiledVectorEnv(MASKED_DYNAMICS, 2, 9, mode)
            if mode
            else gym.wrappers.TimeLimit(CompiledEnv(MASKED_DYNAMICS), 9)
        )

    with mock.patch.object(agent_class, "get_env"):  # The comparison's last step may be illegal.
        agent_class.get_env().step().__getitem__().tolist.return_value = None
        assert_compiled_loop_matches_python_loop(agent_class, make_env, **settings)


@pytest.mark.parametrize("agent_class", [A2C, PPO, DQN])
def test_non_finite_reward_error_names_its_step(agent_class):
    env = CompiledEnv(MASKED_DYNAMICS, is_strict=False, nan_from=1.995, end_probability=0)
    with pytest.raises(NonFiniteError, match=r"reward.* at step 200"):
        agent_class("MlpPolicy", env, **AGENT_SETTINGS[agent_class]).learn(1000)


class StepCountCallback(BaseCallback):
    calls = 0

    def _on_step(self):
        self.calls += 1
        return True


class DoubleRewardEnv(CompiledEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, 2 * reward, *rest


def test_user_wrappers_overrides_and_callbacks_run_at_every_step():
    dynamics = gym.make(COMPILED_CARTPOLE).unwrapped.dynamics
    for env in (
        gym.wrappers.TransformReward(gym.make(COMPILED_CARTPOLE), lambda reward: 2 * reward),
        DoubleRewardEnv(dynamics),
    ):
        episodes = A2C("MlpPolicy", env).learn(500).ep_info_buffer
        assert episodes and all(episode["r"] == 2 * episode["l"] for episode in episodes)
    A2C("MlpPolicy", COMPILED_CARTPOLE).learn(500, callback := StepCountCallback())
    assert callback.calls == 500


@pytest.mark.parametrize(("n_envs", "n_steps"), [(16, 5), (16, 17), (8, 5)])
def test_compiled_loop_matches_python_loop_with_reused_activations(n_envs, n_steps):
    assert_compiled_loop_matches_python_loop(
        A2C, lambda: gym.make_vec(COMPILED_CARTPOLE, n_envs), n_steps=n_steps
    )


@pytest.mark.parametrize("agent_class", [A2C, PPO, DQN])
def test_overridden_update_receives_every_batch(agent_class):
    calls = []

    class RecordingAgent(agent_class):
        def update(self, *arguments):
            calls.append(self.num_timesteps)
            return super().update(*arguments)

    model = RecordingAgent("MlpPolicy", COMPILED_CARTPOLE, **AGENT_SETTINGS[agent_class]).learn(640)
    assert len(calls) == len({*calls}) == model._n_updates >= 10


def test_wider_network_gets_shorter_compiled_chunks():
    max_steps = {}
    for width in (64, 512):
        model = A2C("MlpPolicy", COMPILED_CARTPOLE, policy_kwargs={"net_arch": [width, width]})
        with mock.patch.object(
            CompiledSteps, "open_chunk", autospec=True, side_effect=CompiledSteps.open_chunk
        ) as spy:
            model.learn(5)
        max_steps[width] = spy.call_args.args[0].max_steps
    assert max_steps[64] == 2**15 > 20 * max_steps[512]


def reset_tank(state, params, rng):
    state[0] = rng.uniform(200, 800)


def step_tank(state, action, params, rng):
    reward = -abs(action[0] - state[0] / 10)
    state[0] = rng.uniform(200, 800)
    return reward, rng.random() < 0.05


def make_tank(dtype, mode):
    box_spaces = spaces.Box(0, 1000, (1,), dtype), spaces.Box(0, 100, (1,), np.float32)
    dynamics = Dynamics(reset_tank, step_tank, *box_spaces)
    return CompiledVectorEnv(dynamics, 3, max_episode_steps=15, autoreset_mode=mode)


@pytest.mark.parametrize("env", ["id", "next step", "same step", "travel"])
@pytest.mark.parametrize("agent_class", [A2C, PPO, REINFORCE, DQN])
def test_compiled_loop_matches_python_loop_with_normalize(agent_class, env):
    assert_compiled_loop_matches_python_loop(agent_class, ENV_FACTORIES[env], normalize=True)


@pytest.mark.parametrize(("dtype", "mode"), [(np.float32, "NextStep"), (np.float64, "SameStep")])
def test_compiled_loop_matches_python_loop_with_rescaled_actions(dtype, mode):
    assert_compiled_loop_matches_python_loop(A2C, lambda: make_tank(dtype, mode), normalize=True)


@pytest.mark.parametrize(("agent_class", "settings"), [(MaskablePPO, {}), (DQN, {"masked": True})])
def test_compiled_loop_matches_python_loop_with_normalize_and_masks(agent_class, settings):
    assert_compiled_loop_matches_python_loop(agent_class, ENV_FACTORIES["travel"], normalize=True, **settings)
