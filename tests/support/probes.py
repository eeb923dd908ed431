"""Minimal envs with known results, and helpers for inspecting models."""

import copy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from rl_plugins.spaces.actions import ActionLayout
from rl_plugins_envs import optional

ROOT = Path(__file__).parents[2]

SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "matrix of float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "integers": spaces.Box(-5, 5, (2,), np.int32),
    "bytes": spaces.Box(0, 3, (5,), np.uint8),
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([2, 4, 3]),
    "multi-binary": spaces.MultiBinary(5),
    "small image": spaces.Box(0, 255, (5, 6, 3), np.uint8),
    "dict": spaces.Dict(
        {
            "z": spaces.MultiBinary(3),
            "a": spaces.Discrete(4),
            "m": spaces.Box(-1, 1, (2,)),
            "b": spaces.MultiDiscrete([2, 3]),
        }
    ),
}
IMAGE = spaces.Box(0, 255, (36, 38, 3), np.uint8)
ACTIONS = {
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 1, 4]),
    "multi-binary": spaces.MultiBinary(3),
    "box": spaces.Box(-1, 0.5, (2,)),
    "matrix of float64": spaces.Box(-2, 2, (2, 2), np.float64),
}


class CounterEnv(gym.Env):
    """An env whose observation and reward are the step count. An episode has `length` steps."""

    observation_space = spaces.Box(-1e6, 1e6, (1,))

    def __init__(self, length=3, truncate=False, actions=None):
        self.length, self.truncate, self.received = length, truncate, []
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.received.append(action)
        self.count += 1
        is_done = self.count == self.length
        obs = np.full(1, self.count, np.float32)
        return obs, float(self.count), is_done and not self.truncate, is_done and self.truncate, {}


class RandomEnv(gym.Env):
    """An env with random observations from `space`. Only the reward depends on the action."""

    def __init__(self, space, actions=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (bool(x) for x in self.np_random.random(2) < 0.15)
        return (
            self.observation_space.sample(),
            2 * self.np_random.normal() + float(np.sum(action)),
            terminated,
            truncated,
            {},
        )


class EndlessEnv(gym.Env):
    """An env that never terminates and returns a reward of 1 at each step."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


class CueMatchingEnv(gym.Env):
    """A one-step env that observes one of two `cues`, and rewards the action equal to the cue's index."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        space.seed(0)
        self.cues = [space.sample(), space.sample()]
        while repr(self.cues[0]) == repr(self.cues[1]):
            self.cues[1] = space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cues[self.cue], {}

    def step(self, action):
        return self.cues[0], float(action == self.cue), True, False, {}


class AtStepCallback(BaseCallback):
    """A callback that calls `action(model)` at timestep `step`, or stops training if `action` is None."""

    def __init__(self, step, action=None):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        if self.num_timesteps == self.step and self.action is not None:
            self.action(self.model)
        return self.action is not None or self.num_timesteps < self.step


def get_policy_name(space):
    return "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"


def get_weights(model):
    return torch.cat([tensor.ravel().float().cpu() for tensor in model.policy.state_dict().values()]).numpy()


def get_reward_parameters(reward):
    return torch.nn.utils.parameters_to_vector(reward.function.module.parameters()).detach().numpy()


def record_batches(dqn):
    """Patch `dqn.update`, and return a list that receives a copy of the batch after each update."""
    batches, update = [], dqn.update

    def record_update(online, target, batch):
        loss = update(online, target, batch)
        batches.append(copy.deepcopy(batch))
        return loss

    dqn.update = record_update
    return batches


def compute_q_values(model, obs):
    with torch.no_grad():
        return model.q_net(model.policy.obs_to_tensor(obs)[0]).cpu().numpy()


def get_stored_transitions(model):
    """Return a CounterEnv's (obs, reward, next_obs, terminated, truncated) rows in insertion order."""
    replay = model.replay_buffer.replay
    steps = replay.transitions
    columns = (steps.obs[:, 0], steps.reward, steps.next_obs[:, 0], steps.terminated, steps.truncated)
    return [tuple(row) for row in np.stack(columns, axis=1)[: len(replay)].tolist()]


def read_monitor_episodes(path):
    """Return the [return, length] of each episode in the Monitor file at `path`."""
    return np.loadtxt(path, delimiter=",", skiprows=2, usecols=(0, 1), ndmin=2).tolist()


def run_python(code, **options):
    """Run `code` in a subprocess, assert that it succeeds, and return its stdout."""
    code = f"import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n{code}"  # Saves a second.
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


class FrameStackEnv(gym.Env):
    """An env that observes stacks of `depth` constant frames with the values 1, 2, 3, …

    The count continues across episodes, and the reward is the newest frame's value. With `zeros`, the first
    stack of an episode is padded with zeros instead of copies of its first frame.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=True, depth=2, zeros=True, first=0):
        self.observation_space = spaces.Box(0, 255, (depth, 32, 32), np.uint8)
        self.length, self.truncate, self.depth, self.zeros, self.count = length, truncate, depth, zeros, first

    def reset(self, *, seed=None, options=None):
        self.count, self.remaining_steps = self.count % 255 + 1, self.length
        self.frame_values = [0 if self.zeros else self.count] * self.depth
        return self._push_frame(), {}

    def step(self, action):
        self.count, self.remaining_steps = self.count % 255 + 1, self.remaining_steps - 1
        return (
            self._push_frame(),
            float(self.count),
            not (self.remaining_steps or self.truncate),
            not self.remaining_steps and self.truncate,
            {},
        )

    def _push_frame(self):
        self.frame_values = [*self.frame_values[1:], self.count]
        return np.array(self.frame_values, np.uint8)[:, None, None].repeat(32, 1).repeat(32, 2)


def get_cartpole_expert_action(obs):
    """Return the action of a linear controller that solves CartPole."""
    return int(obs @ [0.1, 0.5, 5, 1] > 0)


def require_feature(feature):
    """Skip the running test, or the module that is being imported, if the feature cannot be installed."""
    import pytest  # Imported here because worker processes import this module too.

    if sys.version_info >= (3, 15) and not optional.is_installed(feature):
        pytest.skip(f"for {feature}, {optional.FEATURES[feature][1]}", allow_module_level=True)


class MaskedRandomEnv(RandomEnv):
    """A RandomEnv with random action masks, which counts illegal actions in `n_illegal`."""

    n_illegal = n_steps = 0

    def reset(self, **options):
        result = super().reset(**options)
        self._draw_masks()
        return result

    def step(self, action):
        choices = np.ravel(action) - getattr(self.action_space, "start", 0)
        self.n_illegal += not all(mask[int(choice)] for mask, choice in zip(self.masks, choices, strict=True))
        self.n_steps += 1
        result = super().step(action)
        self._draw_masks()
        return result

    def action_masks(self):
        return np.concatenate(self.masks)

    def _draw_masks(self):
        draws = [self.np_random.random(n) for n in ActionLayout(self.action_space).choice_counts]
        self.masks = [draw >= min(draw.max(), 0.5) for draw in draws]


class BatchNormDropoutExtractor(BaseFeaturesExtractor):
    """A features extractor that has running statistics and draws random numbers in training mode."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, obs):
        return self.layers(obs)


class FailingEnv(CounterEnv):
    """A CounterEnv that calls `fail()` after 2,000 steps."""

    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def step(self, action):
        if len(self.received) == 2000:
            self.fail()
        return super().step(action)


def raise_test_error():
    raise KeyError("test error")
