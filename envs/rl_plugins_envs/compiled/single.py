"""A single Gymnasium env for a Dynamics. Its `step` runs the functions in Python, so a debugger works."""

import copy
import operator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from rl_plugins_envs.compiled.dynamics import Dynamics, Params


def set_render_mode(env: gym.Env | gym.vector.VectorEnv, render_mode: str | None) -> None:
    """Assign `render_mode` unless it is None. Only a subclass that declares `render_modes` renders."""
    if render_mode is None:
        return
    if render_mode not in (render_modes := env.metadata.get("render_modes", [])):
        # SB3's make_vec_env requests "rgb_array", and retries without it after a TypeError.
        raise TypeError(
            f"this env does not render with render_mode={render_mode!r};"
            f" expected one of {[None, *render_modes]}"
        )
    env.render_mode = render_mode


class CompiledEnv(gym.Env):
    """A Gymnasium env that the agents can step in compiled code. Keywords override `dynamics.params`."""

    def __init__(self, dynamics: Dynamics, /, *, render_mode: str | None = None, **params: Any) -> None:
        set_render_mode(self, render_mode)
        self.dynamics, self.params = dynamics, Params(**dynamics.params).replace(**params)
        self.observation_space = copy.deepcopy(dynamics.observation_space)
        self.action_space = copy.deepcopy(dynamics.action_space)
        self.state, self._obs = np.zeros(dynamics.state_size), np.zeros(dynamics.observation_size)
        space = self.action_space
        self._actions = range(space.start, space.start + space.n) if isinstance(space, Discrete) else None
        if dynamics.action_masks and not hasattr(self, "action_masks"):
            self.action_masks = self._action_masks  # Libraries detect masks by this attribute.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if options:
            raise ValueError(f"options has the keys {list(options)}; this env takes no reset options")
        super().reset(seed=seed)
        self.state = np.zeros(self.dynamics.state_size)
        if (result := self.dynamics.reset(self.state, self.params, self.np_random)) is not None:
            raise TypeError(f"reset must write to `state` and return None, not {result!r}")
        return self._compute_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if (actions := self._actions) is None:
            action = np.array(action, dtype=float).reshape(self.action_space.shape or ())
        elif not hasattr(action, "__index__") or (action := operator.index(action)) not in actions:
            raise ValueError(f"action must be an integer from {actions[0]} to {actions[-1]}, not {action!r}")
        reward, terminated = self.dynamics.step(self.state, action, self.params, self.np_random)
        return self._compute_observation(), float(reward), bool(terminated), False, {}

    def _compute_observation(self) -> Any:
        obs, space = self._obs, self.observation_space
        obs.fill(0)
        self.dynamics.observe(self.state, self.params, obs)
        if self.render_mode == "human":
            self.render()
        return obs.astype(space.dtype) if space.shape else int(obs.item())

    def _action_masks(self) -> np.ndarray:
        """Return the mask of legal actions. Pickled envs refer to this method by name."""
        masks = np.ones(len(self._actions or ()), dtype=bool)
        if self.dynamics.action_masks:
            self.dynamics.action_masks(self.state, self.params, masks)
        return masks
