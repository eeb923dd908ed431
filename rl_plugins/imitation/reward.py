"""A learned reward r(s, a), which can be saved and can replace an env's own."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_plugins.imitation.packing import pack_actions, pack_observations
from rl_plugins.imitation.reward_networks import InputEncoder, ScalarNetwork
from rl_plugins.imitation.validation import get_spaces, is_same_space, validate_values
from rl_plugins.storage import archive
from rl_plugins.storage.archive import ArchiveReader, PathOrFile
from rl_plugins.storage.weights import limit_parameter_count
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins_envs import checks

FILE_FORMAT, VERSION = "rl_plugins reward", 1


class LearnedReward:
    """A reward network. The reward after termination is 0, so `offset` determines the value of surviving."""

    def __init__(self, env: Any, hidden: Sequence[int], learning_rate: float = 0.0) -> None:
        self.observation_space, self.action_space = get_spaces(env)
        self.inputs = InputEncoder(self.observation_space, self.action_space)
        self.function, self.offset = ScalarNetwork(self.inputs.width, hidden, learning_rate), 0.0

    def __call__(self, observations: Any, actions: Any) -> np.ndarray:
        """Return the reward of each step in a batch."""
        step_count, locate_step = len(actions), "step {}".format
        observations = validate_values(
            "observations", observations, self.observation_space, step_count, locate_step
        )
        return self._compute_unvalidated(
            observations, validate_values("actions", actions, self.action_space, step_count, locate_step)
        )

    def compute_from_rows(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.function(self.inputs(obs, actions)) + self.offset

    def wrap(self, env: Any) -> gym.Env:
        """Return a Gymnasium env with this reward. The env's own reward is in `info["true_reward"]`."""
        env = gym.make(env) if isinstance(env, str) else env
        if not isinstance(env, gym.Env):
            raise ValueError(
                "wrap takes one Gymnasium env; for several, use make_vec_env(..., wrapper_class=reward.wrap)"
            )
        if not all(map(is_same_space, get_spaces(env), get_spaces(self), strict=True)):
            raise ValueError(
                f"the reward was learned for the spaces {get_spaces(self)}, not {get_spaces(env)}"
            )
        return LearnedRewardWrapper(env, self)

    def save(self, path: PathOrFile) -> None:
        archive.write_archive(path, FILE_FORMAT, VERSION, {"reward": self._get_state()})

    @classmethod
    def load(cls, path: PathOrFile) -> LearnedReward:
        with ArchiveReader(path, FILE_FORMAT, VERSION) as file, file.read_field("reward") as state:
            return cls._restored(state)

    def __reduce__(self) -> tuple:
        return self._restored, (self._get_state(),)

    def _compute_unvalidated(self, observations: Any, actions: Any) -> np.ndarray:
        return self.compute_from_rows(
            pack_observations(self.inputs.layout, observations), pack_actions(self.inputs.actions, actions)
        )

    def _get_state(self) -> dict[str, Any]:
        return {
            "spaces": get_spaces(self),
            "hidden": self.function.widths[1:],
            "weights": self.function.module.state_dict(),
            "units": np.array([self.inputs.mean, self.inputs.std]),
            "offset": self.offset,
        }

    @classmethod
    def _restored(cls, state: dict[str, Any]) -> LearnedReward:
        """Build a reward from the result of `_get_state`. Pickled rewards refer to this method by name."""
        with lock_global_generators(), torch.random.fork_rng([]), limit_parameter_count(state["weights"]):
            # A string would be taken for an env id, which can import a module.
            reward = cls(tuple(state["spaces"]), state["hidden"])
        reward.function.module.load_state_dict(state["weights"])
        reward.inputs.mean[:], reward.inputs.std[:] = state["units"]
        reward.offset = checks.validate_number("offset", state["offset"], -1e30, 1e30)
        return reward


class LearnedRewardWrapper(gym.Wrapper):
    """An env whose reward is replaced by a LearnedReward."""

    def __init__(self, env: gym.Env, reward: LearnedReward) -> None:
        super().__init__(env)
        self._reward = reward

    def reset(self, **options: Any) -> tuple[Any, dict]:
        obs, info = super().reset(**options)
        self._obs = _copy_as_batch(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, true_reward, terminated, truncated, info = super().step(action)
        reward = self._reward._compute_unvalidated(self._obs, [action]).item()
        self._obs = _copy_as_batch(obs)
        return obs, reward, terminated, truncated, info | {"true_reward": true_reward}


def _copy_as_batch(obs: Any) -> Any:
    """Return `obs` as a batch of one. It is a copy, since the env may overwrite its observation."""
    return {key: np.array([part]) for key, part in obs.items()} if isinstance(obs, dict) else np.array([obs])
