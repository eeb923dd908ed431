"""A collector's step on compiled envs as one kernel, for training loops that run without Python."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor

from rl_plugins.errors import NonFiniteError
from rl_plugins.experience.collectors.base import Collector, EnvCollector, complete_step
from rl_plugins.experience.collectors.direct import DirectCollector
from rl_plugins.experience.collectors.gym_vector import GymnasiumCollector
from rl_plugins.experience.collectors.normalizing import NormalizingCollector
from rl_plugins.experience.env_wrappers import (
    get_elapsed_steps,
    get_max_episode_steps,
    iter_env_layers,
    set_elapsed_steps,
)
from rl_plugins.experience.episode_stats import EpisodeStats
from rl_plugins.experience.monitors import InMemoryMonitor
from rl_plugins.experience.transitions import OBS_OFFSET, get_fields
from rl_plugins.kernels.chain import chain_calls
from rl_plugins.kernels.jit import JIT_ENABLED, bind, get_compiled_call, helper, kernel
from rl_plugins.utils.history import append_episode
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.staleness import Cache
from rl_plugins_envs.compiled.dynamics import Dynamics, get_params_dtype
from rl_plugins_envs.compiled.single import CompiledEnv
from rl_plugins_envs.compiled.stepping import NO_LIMIT, EnvBatch, Simulator, step_envs
from rl_plugins_envs.compiled.vector import CompiledVectorEnv

# The maximum number of steps of all envs in one chunk. It bounds the latency of Ctrl-C.
MAX_CHUNK_TIMESTEPS = 2**15
SMALL_NETWORK_WEIGHTS = 20_000  # With more weights, a chunk is proportionally shorter.
MIN_CHUNK_STEPS = 3  # per env. For fewer, copying the envs' state costs more than the kernel saves.
# A chunk's counters. The training loop writes the two for updates. "bad_env" is 1 + an env's index, or 0.
COUNTS_DTYPE = np.dtype(
    (
        np.record,
        [(name, "i8") for name in ("steps", "timesteps", "episodes", "updates", "updated_at", "bad_env")],
    )
)
_SUPPORTED_WRAPPERS = (
    InMemoryMonitor,
    Monitor,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)
_DYNAMICS_FUNCTIONS = ("reset", "step", "observe", "action_masks")  # of Dynamics
# The methods of a compiled env that the kernel does not call.
_BYPASSED_METHODS = {
    "step",
    "reset",
    "_compute_observation",
    "_action_masks",
    "_render_and_convert",
    "_convert_observations",
    "_validate_actions",
}


class CompiledSteps:
    """A collector's step as the kernel `step`, which a compiled loop may call within `open_chunk`.

    A chunk is a sequence of steps without a return to Python. It leaves the collector and the envs in the
    same state as calls of `Collector.step` would. With `masks`, each step also writes the action masks.
    """

    has_reset_only_steps = False  # whether some steps only reset an env

    def __init__(self, collector: EnvCollector, envs: EnvBatch, masks: bool) -> None:
        self._collector, env_count, layout = collector, len(collector.valid), collector.layout
        self.max_steps, self.counts = max(MAX_CHUNK_TIMESTEPS // env_count, 1), np.zeros(1, COUNTS_DTYPE)
        self._episodes = np.zeros((self.max_steps * env_count, 3))  # rows of (env, return, length)
        actions, start = (
            collector.actions.reshape(env_count, -1),
            int(getattr(collector.venv.action_space, "start", 0)),
        )
        [part] = layout.parts
        options = (
            start,
            layout.mask_offset if masks else 0,
            self.has_reset_only_steps,
            bool(part.category_counts),
        )
        views = [
            part.get_view(rows).reshape(env_count, -1)
            for rows in (collector.transitions.next_obs, collector.reset_obs)
        ]
        arguments = actions, np.zeros(actions.shape), *options, self._episodes, self.counts, *views
        self.step = get_compiled_call(bind(_step_compiled_envs, envs, *arguments, *collector.step_arrays))

    def limit_chunk_length(self, n_weights: int) -> None:
        """Set `max_steps` so that a chunk takes a bounded time with a network of `n_weights` weights."""
        max_timesteps = MAX_CHUNK_TIMESTEPS * SMALL_NETWORK_WEIGHTS // max(n_weights, SMALL_NETWORK_WEIGHTS)
        self.max_steps = max(max_timesteps // len(self._collector.valid), 1)

    @contextlib.contextmanager
    def open_chunk(self, timestep: int) -> Iterator[Any]:
        """Yield the counters of a chunk that starts at `timestep`. They stay correct after an error."""
        self.counts[0], collector = 0, self._collector
        self._read_env_state()
        try:
            yield self.counts[0]
        except ValueError as error:
            # A kernel can raise only a constant message, so the env and the step are added here.
            if (env := int(self.counts[0]["bad_env"]) - 1) >= 0:
                timestep += int(self.counts[0]["timesteps"])
                if isinstance(error, NonFiniteError):
                    collector.raise_invalid_step(env, timestep)
                error.add_note(f"The error is in env {env}, after step {timestep}.")
            raise
        finally:
            collector.final_infos = self._write_env_state(
                self._episodes[: self.counts[0]["episodes"]].tolist()
            )

    def _read_env_state(self) -> None:
        """Copy the state of the Python envs into the kernel's arrays."""

    def _write_env_state(self, episodes: list[list[float]]) -> list[dict[str, Any]]:
        """Copy the kernel's state into the Python envs, and return a final info for each of `episodes`."""
        raise NotImplementedError


class _VectorSteps(CompiledSteps):
    """The steps of a CompiledVectorEnv."""

    def __init__(self, collector: GymnasiumCollector, envs: EnvBatch, masks: bool) -> None:
        self._venv, self._status = collector.venv, envs.status
        self.has_reset_only_steps = self._venv.mode is AutoresetMode.NEXT_STEP
        super().__init__(collector, envs, masks)

    def _write_env_state(self, episodes: list[list[float]]) -> list[dict[str, Any]]:
        seconds = self._venv.load_episode_state(self._collector.episode_stats, self._status["is_over"])
        return [
            {"episode": {"r": episode_return, "l": int(length), "t": seconds}}
            for _, episode_return, length in episodes
        ]


class _DummySteps(CompiledSteps):
    """The steps of a DummyVecEnv of CompiledEnvs."""

    def __init__(self, collector: DirectCollector, envs: EnvBatch, masks: bool) -> None:
        self._envs, self._outer_envs = envs, collector.venv.envs
        self._compiled_envs = _unwrap_compiled_envs(self._outer_envs)
        self._time_limits = list(map(_find_time_limit, self._outer_envs))
        super().__init__(collector, envs, masks)

    def _read_env_state(self) -> None:
        self._envs.states[:] = [env.state for env in self._compiled_envs]
        self._envs.status["elapsed"] = [
            get_elapsed_steps(limit) if limit else 0 for limit in self._time_limits
        ]
        self._envs.status["is_over"] = False

    def _write_env_state(self, episodes: list[list[float]]) -> list[dict[str, Any]]:
        stats, now, final_infos = self._collector.episode_stats, time.time(), list[dict[str, Any]]()
        layers = zip(self._compiled_envs, self._time_limits, self._outer_envs, strict=True)
        for i, (env, time_limit, outer) in enumerate(layers):
            env.state = self._envs.states[i].copy()
            if time_limit:
                set_elapsed_steps(time_limit, self._envs.status["elapsed"].item(i))
            if type(outer) is Monitor:
                # Monitor reads only the sum and the length of the running episode's rewards.
                running_length = stats.lengths.item(i)
                outer.rewards = [stats.returns.item(i), *[0.0] * running_length][:running_length]
                outer.total_steps += int(self.counts[0]["steps"])
        for index, episode_return, length in episodes:
            if not isinstance(monitor := self._outer_envs[int(index)], Monitor):
                final_infos.append({})
                continue
            episode = {"r": episode_return, "l": int(length), "t": now - monitor.t_start}
            if type(monitor) is InMemoryMonitor:
                monitor.total_steps += int(length)
                append_episode(monitor, episode)
            else:
                append_episode(monitor, episode, is_bounded=False)
                episode |= {name: round(episode[name], 6) for name in "rt"}
                if monitor.results_writer:
                    monitor.results_writer.write_row(episode)
            final_infos.append({"episode": episode})
        return final_infos


def get_compiled_steps(collector: Collector, masks: bool, cached: Cache) -> CompiledSteps | None:
    """Return the CompiledSteps of `collector`, or None if the kernel would bypass any user code."""
    if type(collector) is NormalizingCollector:
        steps = get_compiled_steps(collector.inner, masks, cached)
        return cached(_add_normalization, steps, collector) if steps else None
    layout = collector.layout
    has_only_floats = layout.float32_parts + layout.float64_parts == layout.parts
    if not JIT_ENABLED or not has_only_floats or layout.has_nonzero_start:
        return None
    if type(collector) is GymnasiumCollector:
        env = collector.venv.env
        if isinstance(env, CompiledVectorEnv) and _is_supported_env(env, CompiledVectorEnv):
            return cached(_VectorSteps, collector, env.env_batch, masks)
    if type(collector) is DirectCollector and all(map(_has_supported_wrappers, collector.venv.envs)):
        return _get_dummy_steps(collector, masks, cached)
    return None


def _get_dummy_steps(collector: DirectCollector, masks: bool, cached: Cache) -> CompiledSteps | None:
    """Return the steps of a DummyVecEnv, or None unless its envs are distinct objects of one dynamics."""
    outer_envs = collector.venv.envs
    envs = _unwrap_compiled_envs(outer_envs)
    signatures = {
        (
            *map(vars(env.dynamics).get, _DYNAMICS_FUNCTIONS),
            env.dynamics.state_size,
            get_params_dtype(env.params),
        )
        for env in envs
    }
    if len(signatures) > 1 or len({*map(id, envs)}) < len(envs):
        return None
    simulator = cached(_make_simulator, collector, envs[0].dynamics)
    simulator.status["limit"] = [
        get_max_episode_steps(limit) if limit else NO_LIMIT for limit in map(_find_time_limit, outer_envs)
    ]
    env_batch = simulator.get_env_batch([env.params for env in envs], [env.np_random for env in envs])
    layers = (layer for env in outer_envs for layer in iter_env_layers(env))
    return cached(_make_dummy_steps, collector, env_batch, masks, *layers)


def _unwrap_compiled_envs(envs: list[gym.Env]) -> list[CompiledEnv]:
    return [cast(CompiledEnv, env.unwrapped) for env in envs]


def _add_normalization(steps: CompiledSteps, collector: NormalizingCollector) -> CompiledSteps:
    """Return steps that share all state with `steps`, and also run the kernels of `collector`."""
    normalized = copy.copy(steps)
    if collector.rescale_actions:
        normalized.step = get_compiled_call(
            chain_calls(get_compiled_call(collector.rescale_actions), normalized.step)
        )
    normalized.step = get_compiled_call(
        chain_calls(normalized.step, get_compiled_call(collector.normalize_step))
    )
    return normalized


def _make_simulator(collector: Collector, dynamics: Dynamics) -> Simulator:
    return Simulator(dynamics, [0] * len(collector.valid))


def _make_dummy_steps(
    collector: DirectCollector, envs: EnvBatch, masks: bool, *wrappers: gym.Env
) -> CompiledSteps:
    """Return new steps. `wrappers` is only part of the cache key."""
    return _DummySteps(collector, envs, masks)


def _is_supported_env(env: CompiledEnv | CompiledVectorEnv, base: type) -> bool:
    """Return whether `env` replaces no method of `base` that the kernel bypasses, and does not render."""
    masks = getattr(env, "action_masks", None)
    has_own_masks = masks != (env._action_masks if env.dynamics.action_masks else None)
    return not (find_overrides(env, base) & _BYPASSED_METHODS or has_own_masks or env.render_mode == "human")


def _has_supported_wrappers(env: gym.Env) -> bool:
    """Return whether `env` is a supported CompiledEnv inside wrappers whose effect the kernel reproduces."""
    if not (isinstance(inner := env.unwrapped, CompiledEnv) and _is_supported_env(inner, CompiledEnv)):
        return False
    wrappers = [*iter_env_layers(env)][:-1]
    classes = [type(wrapper) for wrapper in wrappers]
    has_duplicates, has_inner_monitor = (
        len({*classes}) < len(classes),
        {*classes[1:]} & {InMemoryMonitor, Monitor},
    )
    if has_duplicates or has_inner_monitor or not {*classes} <= {*_SUPPORTED_WRAPPERS}:
        return False
    has_keywords = type(env) is Monitor and (env.info_keywords or env.reset_keywords)
    return not has_keywords and not any(
        find_overrides(wrapper, type(wrapper)) or "action_masks" in vars(wrapper) for wrapper in wrappers
    )


def _find_time_limit(env: gym.Env) -> gym.wrappers.TimeLimit | None:
    return next((layer for layer in iter_env_layers(env) if type(layer) is gym.wrappers.TimeLimit), None)


@kernel
def _step_compiled_envs(
    envs: EnvBatch,
    actions: np.ndarray,
    env_actions: np.ndarray,
    start: int,
    mask_offset: int,
    has_reset_only_steps: bool,
    is_categorical: bool,
    episodes: np.ndarray,
    counts: np.ndarray,
    next_values: np.ndarray,
    reset_values: np.ndarray,
    rows: np.ndarray,
    recorded_actions: np.ndarray,
    rewards: np.ndarray,
    valid: np.ndarray,
    current_obs: np.ndarray,
    reset_obs: np.ndarray,
    bounds: np.ndarray,
    episode_stats: EpisodeStats,
) -> None:
    for env in range(len(actions)):
        for i in range(actions.shape[1]):
            env_actions[env, i] = actions[env, i] + start
    step_envs(envs, env_actions, not has_reset_only_steps)
    count, width, non_finite_env = counts[0], current_obs.shape[1], -1
    for env, status in enumerate(envs.status):
        step, next_obs = get_fields(rows[env]), rows[env, OBS_OFFSET + width :]
        step.terminated, step.truncated = status.terminated, status.truncated
        rewards[env], valid[env] = status.reward, status.valid
        for i in range(envs.obs.shape[1]):
            final_value, reset_value = envs.final_obs[env, i], envs.obs[env, i]
            next_values[env, i], reset_values[env, i] = (
                (np.trunc(final_value), np.trunc(reset_value))
                if is_categorical
                else (final_value, reset_value)
            )
            if not (math.isfinite(final_value) and math.isfinite(reset_value)):  # `bounds` covers no float64.
                non_finite_env = env
        if mask_offset:  # No action is taken in a terminal state, nor where the next step only resets.
            has_legal_action = _write_mask(envs.final_masks[env], status.terminated, next_obs, mask_offset)
            has_legal_action &= _write_mask(envs.masks[env], status.is_over, reset_obs[env], mask_offset)
            if not has_legal_action:
                count.bad_env = 1 + env
                raise ValueError(
                    "there is no legal action: the mask is all False. "
                    "End the episode in such a state, or allow an action that does nothing"
                )
    count.bad_env = 1 + complete_step(
        rows, recorded_actions, rewards, valid, current_obs, reset_obs, bounds, episode_stats
    )
    count.bad_env = count.bad_env or 1 + non_finite_env
    if count.bad_env:
        raise NonFiniteError("an env returned a non-finite number, or a category outside its space")
    count.steps += 1
    for env, status in enumerate(envs.status):
        count.timesteps += status.valid
        if status.terminated or status.truncated:
            episode = episodes[count.episodes]
            episode[0] = env
            episode[1], episode[2] = episode_stats.last_returns[env], episode_stats.last_lengths[env]
            count.episodes += 1


@helper
def _write_mask(legal: np.ndarray, ignored: bool, row: np.ndarray, offset: int) -> bool:
    """Write the negation of `legal` into `row` at byte `offset`, and return whether any action is legal.

    If `ignored`, every action is legal.
    """
    row_bytes, legal_count = row.view(np.uint8), 0
    for i in range(len(legal)):
        row_bytes[offset + i] = not (legal[i] or ignored)
        legal_count += legal[i] or ignored
    return legal_count > 0
