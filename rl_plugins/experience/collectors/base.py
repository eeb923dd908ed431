"""The base classes of collectors, which step envs and produce validated transitions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, override

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.env_wrappers import ExternalUseDetector
from rl_plugins.experience.episode_stats import EpisodeStats
from rl_plugins.experience.masks import FINAL_MASKS, MASK_METHOD, MaskWriter
from rl_plugins.experience.transitions import (
    OBS_OFFSET,
    Transitions,
    get_fields,
    is_in_bounds,
    validate_observations,
    validate_transitions,
)
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils import interrupts


class Collector(ABC):
    """The interface through which an agent steps its env.

    Write each env's action, counted from 0, into `actions`, and call `step`. Afterwards:

    - `transitions` has a row for each env, which holds the action only if that is Discrete. `valid` is False
      where the step only reset the env, and `valid_count` is its sum.
    - `obs` holds the observation rows for the next action.
    - `final_infos` holds the info of each episode that ended in this step.

    The next step overwrites the arrays.
    """

    valid_count: int
    transitions: Transitions
    valid: np.ndarray
    episode_stats: EpisodeStats
    obs: np.ndarray
    actions: np.ndarray

    def __init__(self, venv: VecEnv, layout: ObservationLayout) -> None:
        self.venv, self.layout, self.external_use = venv, layout, ExternalUseDetector(venv)
        self.final_infos: list[dict[str, Any]] = []

    @abstractmethod
    def reset(self, timestep: int) -> Any:
        """Reset the envs, and return the observations as the VecEnv's `reset` would."""

    @abstractmethod
    def step(self, timestep: int) -> None:
        """Step the envs with `actions`. `timestep` is the number of steps so far, for error messages."""

    @abstractmethod
    def read_masks(self, timestep: int) -> None:
        """Write the envs' current action masks into `obs`. A step clears them."""

    @abstractmethod
    def read_next_masks(self, timestep: int) -> None:
        """Call `read_masks`, and also write the masks of `transitions.next_obs`."""

    @abstractmethod
    def keep_final_masks(self) -> None:
        """Add FINAL_MASKS to the info of every later truncated episode, if the env is accessible."""

    @abstractmethod
    def get_last_obs(self, before_step: bool) -> Any:
        """Return a copy of the current observations, or with `before_step` those before the last step."""

    @abstractmethod
    def get_step_result(self) -> VecEnvStepReturn:
        """Return the last step as the VecEnv's `step` would have returned it."""

    def sync_with_env(self) -> bool:
        """Adapt to changes in the env's wrappers. Return False if it now needs another collector."""
        return True

    def iter_final_infos(self) -> Iterable[tuple[int, dict[str, Any]]]:
        """Return (env index, info) for each of `final_infos`."""
        if not self.final_infos:
            return ()
        envs = (self.transitions.terminated + self.transitions.truncated).nonzero()[0]
        return zip(envs.tolist(), self.final_infos, strict=True)


class EnvCollector(Collector):
    """A collector that steps the envs itself, not through another collector."""

    _keeps_final_masks = False

    def __init__(self, venv: VecEnv, layout: ObservationLayout, valid: np.ndarray | None = None) -> None:
        super().__init__(venv, layout)
        self.valid_count = env_count = venv.num_envs
        self.transitions = Transitions.zeros(self.layout, env_count)
        self.valid = np.ones(env_count, dtype=bool) if valid is None else valid
        self.episode_stats, self._rewards = EpisodeStats.zeros(env_count), np.zeros(env_count)
        self.obs = self._current_obs = self.layout.allocate_rows(env_count)
        actions = ActionLayout(venv.action_space)
        self.actions = actions.allocate_actions(env_count)
        # Adding `start` also copies the actions, in case the env keeps a reference to its array.
        self._start = None if actions.is_discrete and not actions.start else actions.start
        self._done_flags = self.transitions.rows[:, 2:OBS_OFFSET]  # terminated and truncated
        self.reset_obs = self.layout.allocate_rows(env_count)  # the first observation of the next episode
        self._reset_obs_writer = self.layout.make_writer(self.reset_obs)
        self._next_obs_writer = self.layout.make_writer(self.transitions.next_obs)
        recorded_actions = self.actions if actions.is_discrete else np.zeros(env_count, dtype=np.int64)
        arrays = (
            self.transitions.rows,
            recorded_actions,
            self._rewards,
            self.valid,
            self._current_obs,
            self.reset_obs,
        )
        self.step_arrays = *arrays, self.layout.bounds, self.episode_stats  # for `complete_step`
        self._complete_step = bind(complete_step, *self.step_arrays)
        validated = self.transitions.next_obs, self.reset_obs
        self._float64_views = [
            part.get_view(rows) for part in self.layout.float64_parts for rows in validated
        ]
        self._mask_writer = (
            MaskWriter(layout.get_illegal_view(self._current_obs), actions) if layout.n_masks else None
        )

    @override
    def reset(self, timestep: int) -> Any:
        self._done_flags.fill(0)  # A step that failed halfway may have set a flag but no final info.
        self.episode_stats.restart_episodes()
        self.layout.get_illegal_view(self._current_obs)[:] = False
        self.layout.make_writer(self._current_obs)[:] = obs = self._reset_envs()
        validate_observations(self.layout, self._current_obs, f"from the reset at step {timestep}")
        return obs

    @override
    def step(self, timestep: int) -> None:
        if interrupts.pending:
            interrupts.deliver_signals()
        if self.final_infos:
            self.final_infos = []
            self._done_flags.fill(0)
        self._step(self.actions if self._start is None else self.actions + self._start)
        if (env := self._complete_step()) >= 0 or (
            self._float64_views and (env := self._find_non_finite_float64()) >= 0
        ):
            self.raise_invalid_step(env, timestep)
        if self.final_infos:
            self._on_episodes_ended()

    def raise_invalid_step(self, env: int, timestep: int) -> None:
        """Raise an error that names the invalid value in the latest step of the env at index `env`."""
        context = f"at step {timestep + self.valid_count}" + (f" in env {env}" if len(self.valid) > 1 else "")
        validate_transitions(self.layout, Transitions(self.transitions.rows[env : env + 1]), context)
        validate_observations(self.layout, self.reset_obs[env : env + 1], f"from the reset {context}")

    @override
    def read_masks(self, timestep: int) -> None:
        assert self._mask_writer is not None
        self._mask_writer.write(
            self.venv.env_method(MASK_METHOD), f"after step {timestep}", self._get_reset_only_envs()
        )

    @override
    def keep_final_masks(self) -> None:
        self._keeps_final_masks = True

    @override
    def read_next_masks(self, timestep: int) -> None:
        self.read_masks(timestep)
        illegal = self.layout.get_illegal_view(self.transitions.next_obs)
        illegal[:] = self.layout.get_illegal_view(self._current_obs)
        for env, info in self.iter_final_infos():
            if self.transitions.terminated[env]:
                illegal[env] = False
                continue
            # "action_mask" is the key of Gymnasium's own envs.
            if (masks := info.get(FINAL_MASKS, info.get("action_mask"))) is None:
                raise ValueError(
                    f"env {env} hit its time limit, and this vector env has reset it before its action mask "
                    'could be read: use a DummyVecEnv, or put the mask into each info as "action_mask"'
                )
            writer = MaskWriter(illegal[env : env + 1], ActionLayout(self.venv.action_space))
            writer.write(masks, f"at the time limit after step {timestep}")

    @override
    def get_last_obs(self, before_step: bool) -> Any:
        return self.layout.copy_observations(self.transitions.obs if before_step else self._current_obs)

    def _get_reset_only_envs(self) -> np.ndarray | None:
        """Return a boolean mask of the envs that will ignore their next action, or None."""
        return None

    def _find_non_finite_float64(self) -> int:
        """Return the index of an env with a non-finite float64, or −1. `complete_step` reads only float32."""
        for values in self._float64_views:
            if not (finite := np.isfinite(values)).all():
                return np.argwhere(~finite).item(0)
        return -1

    def _on_episodes_ended(self) -> None:
        """Handle `final_infos`, after `episode_stats` has counted those episodes."""

    def _reset_envs(self) -> Any:
        return self.venv.reset()

    @abstractmethod
    def _step(self, actions: np.ndarray) -> None:
        """Step the envs, and write `_rewards` and `transitions.next_obs`.

        For an episode that ends, also write its done flags, `reset_obs` and `final_infos`.
        """


@kernel
def complete_step(
    rows: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    valid: np.ndarray,
    current_obs: np.ndarray,
    reset_obs: np.ndarray,
    bounds: np.ndarray,
    episode_stats: EpisodeStats,
) -> int:
    """Write the action, reward and obs of each of `rows`, and advance `current_obs`.

    Return the index of the first env with a non-finite reward or a value outside `bounds`, or −1.
    """
    width = current_obs.shape[1]
    for env in range(len(rows)):
        row, step = rows[env], get_fields(rows[env])
        next_obs, done = row[OBS_OFFSET + width :], step.terminated > 0 or step.truncated > 0
        new_obs = reset_obs[env] if done else next_obs
        step.action, step.reward = actions[env], rewards[env]
        for i in range(width):
            row[OBS_OFFSET + i] = current_obs[env, i]
            current_obs[env, i] = new_obs[i]
        if not (
            is_in_bounds(next_obs, bounds) and is_in_bounds(new_obs, bounds) and math.isfinite(step.reward)
        ):
            return env
        if valid[env]:
            episode_stats.count_step(env, rewards[env], done)
    return -1
