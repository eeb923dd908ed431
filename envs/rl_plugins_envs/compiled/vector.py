"""A Gymnasium vector env for a Dynamics, which steps in compiled code."""

import copy
import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rl_plugins_envs import checks
from rl_plugins_envs.compiled.dependencies import expire_large_arrays
from rl_plugins_envs.compiled.dynamics import Dynamics, Params
from rl_plugins_envs.compiled.single import set_render_mode

if TYPE_CHECKING:
    from rl_plugins_envs.compiled.stepping import EnvBatch


@functools.cache
def _import_stepping() -> ModuleType:
    """Import numba on first use. An import statement in `step` would cost a microsecond on each call."""
    from rl_plugins_envs.compiled import stepping

    return stepping


class CompiledVectorEnv(gym.vector.VectorEnv):
    """The env of `gym.make_vec`. Its sub-envs share one generator and `params`, which keywords override."""

    def __init__(
        self,
        dynamics: Dynamics,
        /,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        *,
        render_mode: str | None = None,
        **params: Any,
    ) -> None:
        set_render_mode(self, render_mode)
        stepping = _import_stepping()
        self.dynamics, self.params = dynamics, Params(**dynamics.params).replace(**params)
        self.num_envs = checks.validate_int("num_envs", num_envs, 1)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = copy.deepcopy(dynamics.observation_space)
        self.single_action_space = copy.deepcopy(dynamics.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        # gym.make reads -1 as "no limit".
        is_limited = max_episode_steps not in (None, -1)
        limit = (
            checks.validate_int("max_episode_steps", max_episode_steps, 1)
            if is_limited
            else stepping.NO_LIMIT
        )
        self.simulator = stepping.Simulator(dynamics, [limit] * self.num_envs)
        self._has_reset = False
        if dynamics.action_masks and not hasattr(self, "action_masks"):
            self.action_masks = self._action_masks  # Libraries detect masks by this attribute.

    @property
    def states(self) -> np.ndarray:
        """The [env, state_size] array of states, which may be modified in place."""
        return self.simulator.states

    @property
    def env_batch(self) -> EnvBatch:
        return self.simulator.get_env_batch([self.params], [self.np_random])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        options = dict(options or {})
        mask = np.array(options.pop("reset_mask", np.ones(self.num_envs, dtype=bool)))
        if options:
            raise ValueError(f"options has the keys {list(options)}; the only reset option is reset_mask")
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must be an array of {self.num_envs} booleans, not {mask!r}")
        super().reset(seed=seed)
        if mask.all():
            expire_large_arrays()
        _import_stepping().run_reset_kernel(envs := self.env_batch, mask)
        self._has_reset = True
        return self._render_and_convert(envs.obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        rows, envs, mode = self._validate_actions(actions), self.env_batch, self.autoreset_mode
        if not self._has_reset:
            raise gym.error.ResetNeeded("call reset before the first step")
        if mode is AutoresetMode.DISABLED and envs.status["is_over"].any():
            indices = envs.status["is_over"].nonzero()[0].tolist()
            raise gym.error.ResetNeeded(f"the episodes of envs {indices} have ended; call reset before step")
        _import_stepping().run_step_kernel(envs, rows, mode is AutoresetMode.SAME_STEP)
        rewards, terminated, truncated = (
            envs.status[name].copy() for name in ("reward", "terminated", "truncated")
        )
        info: dict[str, Any] = {}
        if mode is AutoresetMode.SAME_STEP and (ended := terminated | truncated).any():
            final_obs, obs = np.full(self.num_envs, None), self._convert_observations(envs.final_obs)
            for i in ended.nonzero()[0]:
                final_obs[i] = obs[i]
            info = {"final_obs": final_obs, "_final_obs": ended, "final_info": {}, "_final_info": ended}
        return self._render_and_convert(envs.obs), rewards, terminated, truncated, info

    def _action_masks(self) -> np.ndarray:
        """Return the [env, action] masks of legal actions. Pickled envs refer to this method by name."""
        _import_stepping().run_reset_kernel(envs := self.env_batch, np.zeros(self.num_envs, dtype=bool))
        return envs.masks.copy()

    def _convert_observations(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy of the float64 `rows` with the dtype and the shape of the observation space."""
        space = self.observation_space
        return rows.astype(space.dtype).reshape(space.shape or ())

    def _render_and_convert(self, rows: np.ndarray) -> np.ndarray:
        """Render if `render_mode` is "human", and return `rows` as observations."""
        if self.render_mode == "human":
            self.render()
        return self._convert_observations(rows)

    def _validate_actions(self, actions: Any) -> np.ndarray:
        """Return `actions` as a contiguous float64 array with a row for each env."""
        array, space, env_count = np.asarray(actions), self.single_action_space, self.num_envs
        if isinstance(space, Discrete):
            low, high = space.start, space.start + space.n - 1
            is_valid = array.shape == (env_count,) and array.dtype.kind in "iu"
            # `argmin` and `argmax` have a microsecond less overhead than `min` and `max`.
            if not (is_valid and low <= array[array.argmin()] and array[array.argmax()] <= high):
                raise ValueError(
                    f"actions must be {env_count} integers from {low} to {high}, not {actions!r}"
                )
        elif array.shape != (expected_shape := (env_count, *(space.shape or ()))):
            raise ValueError(f"actions must have the shape {expected_shape}, not {array.shape}")
        return array.astype(float, order="C").reshape(env_count, -1)
