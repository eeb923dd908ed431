"""The step of an unmodified VecNormalize as kernels, where the normalised parts are flat float Boxes.

    x̂ = clip((x − mean) / √(var + ε))        G ← γ·G + r        r̂ = clip(r / √(var(G) + ε))

Each step reads the VecNormalize's attributes and assigns new arrays to them, as its own `step` does, so the
wrapper is always up to date.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, override

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.batch import Batch
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.layered import ConvertingCollector, copy_step_prefix, is_flat_float_box
from rl_plugins.experience.transitions import get_fields
from rl_plugins.kernels.jit import bind, helper, kernel
from rl_plugins.spaces.observations import ObservationLayout, copy_masks
from rl_plugins.utils.overrides import is_unmodified

_SCALAR_TYPES = (float, int, np.number)
_SHAPE_ERROR_MESSAGE = "VecNormalize's statistics do not have the shapes of its env"


class _PartViews(NamedTuple):
    """The raw and the normalised views of one observation part."""

    raw_obs: np.ndarray
    raw_next_obs: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray

    def copy_raw_obs(self) -> None:
        self.obs[...], self.next_obs[...] = self.raw_obs, self.raw_next_obs


def _get_normalized_keys(venv: VecNormalize) -> list[str | None] | None:
    """Return the keys of the parts for which `venv` has statistics, or None if it is modified."""
    if not is_unmodified(venv, VecNormalize):
        return None
    if not (isinstance(venv.clip_obs, _SCALAR_TYPES) and isinstance(venv.clip_reward, _SCALAR_TYPES)):
        return None
    obs_rms = vars(venv).get("obs_rms", {})
    parts = obs_rms if type(obs_rms) is dict else {None: obs_rms}
    for moments in (*parts.values(), venv.ret_rms):
        # An unmodified RunningMeanStd has only the attributes mean, var and count.
        if type(moments) is not RunningMeanStd or len(vars(moments)) != 3:
            return None
    is_consistent = parts is not obs_rms or not venv.norm_obs or [*parts] == venv.norm_obs_keys
    return [*parts] if is_consistent else None


def is_supported_vec_normalize(venv: VecEnv) -> TypeGuard[VecNormalize]:
    """Return whether `venv` is a VecNormalize whose step the kernels reproduce."""
    if not isinstance(venv, VecNormalize):
        return False
    keys = _get_normalized_keys(venv)
    if keys is None or venv.observation_space != venv.venv.observation_space:
        return False
    layout = ObservationLayout(venv.observation_space, exact=True)
    # `old_obs` is read from the rows, so they must hold the raw observations unchanged.
    is_transposed = any(part.channel_last for part in layout.parts)
    if layout.has_nonzero_start or is_transposed or (layout.float64_parts and not keys):
        return False
    return all(is_flat_float_box(part.space) for part in layout.parts if part.key in keys)


class VecNormalizeCollector(ConvertingCollector[VecNormalize]):
    """A collector that normalises the raw steps of `inner` with the statistics of `venv`.

    With `raw`, only `obs` is normalised, and `transitions` stays raw.
    """

    def __init__(self, venv: VecNormalize, layout: ObservationLayout, inner: Collector, raw: bool) -> None:
        super().__init__(venv, layout, inner)
        if raw:
            self.layout, self.transitions = inner.layout, inner.transitions
        self._keys = _get_normalized_keys(venv) or []
        self._raw_rewards, vector = inner.transitions.reward, np.zeros(1)
        rows = inner.transitions.rows, self._converted.rows, self.obs
        self._step_rewards = bind(
            _step_rewards, *rows, example_args=(vector, *[1.0] * 4, True, True, 1.0, 1.0)
        )
        self._parts, settings = [], (vector, vector, 1.0, True, True, 1.0, 1.0)
        for raw_part, part in zip(inner.layout.parts, layout.parts, strict=True):
            raw_views = raw_part.get_view(inner.obs), raw_part.get_view(inner.transitions.next_obs)
            views = _PartViews(*raw_views, part.get_view(self.obs), part.get_view(self._converted.next_obs))
            normalize = (
                bind(_step_obs_part, *views, example_args=settings) if raw_part.key in self._keys else None
            )
            self._parts.append(
                (raw_part.key, raw_part.select_value(venv.observation_space).dtype, normalize, views)
            )

    @override
    def reset(self, timestep: int) -> Any:
        venv = self.venv
        venv.old_obs, venv.returns = self.inner.reset(timestep), np.zeros(venv.num_envs)
        for key in self._keys if venv.training and venv.norm_obs else ():
            _select_part(venv.obs_rms, key).update(_select_part(venv.old_obs, key))
        return self._write_reset_obs(venv.normalize_obs(venv.old_obs))

    @override
    def step(self, timestep: int) -> None:
        venv = self.venv
        self.inner.step(timestep)  # It raises on a NaN, before the statistics are updated.
        moments, returns = venv.ret_rms, venv.returns.astype(float).ravel()
        old_obs: dict[Any, Any] = {}  # by part key, which is None unless the space is a Dict
        mean, var, moments.count = self._step_rewards(
            returns, moments.mean, moments.var, moments.count, venv.gamma,
            venv.training, venv.norm_reward, venv.clip_reward, venv.epsilon,
        )  # fmt: skip
        # SB3 declares arrays, but its own update also leaves NumPy scalars.
        moments.mean, moments.var = np.float64(mean), np.float64(var)  # type: ignore[assignment]
        venv.returns = returns
        for key, dtype, normalize, views in self._parts:
            old_obs[key] = views.raw_obs.astype(dtype)
            if normalize is None:
                views.copy_raw_obs()
                continue
            moments = _select_part(venv.obs_rms, key)
            mean, var = moments.mean.astype(float).ravel(), moments.var.astype(float).ravel()
            moments.count = normalize(
                mean, var, moments.count, venv.training, venv.norm_obs, venv.clip_obs, venv.epsilon
            )
            moments.mean, moments.var = mean, var
        venv.old_obs, venv.old_reward = old_obs.get(None, old_obs), self._raw_rewards.copy()
        self.final_infos = self.inner.final_infos
        for env, info in self.iter_final_infos() if self.final_infos else ():
            if "terminal_observation" in info:
                info["terminal_observation"] = self._copy_normalized_obs(
                    info["terminal_observation"], "next_obs", env
                )

    @override
    def sync_with_env(self) -> bool:
        return _get_normalized_keys(self.venv) == self._keys and super().sync_with_env()

    @override
    def get_step_result(self) -> VecEnvStepReturn:
        obs, _, dones, infos = self.inner.get_step_result()
        return self._copy_normalized_obs(obs, "obs", slice(None)), self._converted.reward.copy(), dones, infos

    def _copy_normalized_obs(self, raw: Any, view: str, envs: int | slice) -> Any:
        """Return `raw` with its normalised parts copied from the rows `envs` of the view named `view`."""
        if not (self.venv.norm_obs and self._keys):
            return raw
        parts = {
            key: getattr(views, view)[envs].copy() for key, _, normalize, views in self._parts if normalize
        }
        return parts[None] if self._keys == [None] else {**raw, **parts}


def bind_vec_normalize_batch(
    venv: VecNormalize, raw_layout: ObservationLayout, raw: Batch, layout: ObservationLayout, out: Batch
) -> Callable[[], None]:
    """Return a function that normalises the observations of `raw` into `out`, and scales `out.rewards`.

    It runs kernels while `venv` is supported and has the same keys, and otherwise calls its methods.
    """
    keys = _get_normalized_keys(venv) if is_supported_vec_normalize(venv) else None
    run_kernels = None if keys is None else _bind_batch_kernels(venv, keys, raw_layout, raw, layout, out)

    def normalize_batch() -> None:
        if layout.n_masks:
            copy_masks(raw_layout, raw.obs, layout, out.obs)
            copy_masks(raw_layout, raw.next_obs, layout, out.next_obs)
        if run_kernels and _get_normalized_keys(venv) == keys:
            run_kernels()
        else:
            out.rewards[:] = venv.normalize_reward(out.rewards)
            layout.pack_rows(venv.normalize_obs(raw_layout.unpack_rows(raw.obs)), out.obs)
            layout.pack_rows(venv.normalize_obs(raw_layout.unpack_rows(raw.next_obs)), out.next_obs)

    return normalize_batch


def _bind_batch_kernels(
    venv: VecNormalize,
    keys: list[str | None],
    raw_layout: ObservationLayout,
    raw: Batch,
    layout: ObservationLayout,
    out: Batch,
) -> Callable[[], None]:
    scale_rewards, parts = bind(_scale_rewards, out.rewards, example_args=(1.0, 1.0, 1.0)), []
    example_args = np.zeros(1), np.zeros(1), True, 1.0, 1.0
    for raw_part, part in zip(raw_layout.parts, layout.parts, strict=True):
        raw_views = raw_part.get_view(raw.obs), raw_part.get_view(raw.next_obs)
        views = _PartViews(*raw_views, part.get_view(out.obs), part.get_view(out.next_obs))
        normalize = bind(_normalize_obs_part, *views, example_args=example_args) if part.key in keys else None
        parts.append((part.key, normalize, views))

    def run_kernels() -> None:
        if venv.norm_reward:
            scale_rewards(venv.ret_rms.var, venv.clip_reward, venv.epsilon)
        for key, normalize, views in parts:
            if normalize:
                moments = _select_part(venv.obs_rms, key)
                mean, var = moments.mean.astype(float).ravel(), moments.var.astype(float).ravel()
                normalize(mean, var, venv.norm_obs, venv.clip_obs, venv.epsilon)
            elif raw is not out:
                views.copy_raw_obs()

    return run_kernels


def _select_part(value: Any, key: str | None) -> Any:
    return value if key is None else value[key]


@kernel
def _step_rewards(
    raw_rows: np.ndarray,
    rows: np.ndarray,
    current_obs: np.ndarray,
    returns: np.ndarray,
    mean: float,
    var: float,
    count: float,
    gamma: float,
    training: bool,
    is_enabled: bool,
    clip: float,
    epsilon: float,
) -> tuple[float, float, float]:
    """Update `returns` in place and scale the rewards of `rows`. Return the new (mean, var, count)."""
    if len(returns) != len(rows):
        raise ValueError(_SHAPE_ERROR_MESSAGE)
    copy_step_prefix(raw_rows, rows, current_obs)
    if training:
        for env in range(len(rows)):
            returns[env] = gamma * returns[env] + get_fields(rows[env]).reward
        mean, var = _merge_moments(mean, var, count, returns)
        count += len(rows)
    for env in range(len(rows)):
        step = get_fields(rows[env])
        if is_enabled:
            step.reward = _divide_and_clip(step.reward, math.sqrt(var + epsilon), clip)
        if step.terminated or step.truncated:
            returns[env] = 0
    return mean, var, count


@kernel
def _step_obs_part(
    raw_obs: np.ndarray,
    raw_next_obs: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    count: float,
    training: bool,
    is_enabled: bool,
    clip: float,
    epsilon: float,
) -> float:
    """Update `mean` and `var` in place, and write `obs` and `next_obs`. Return the new count."""
    if training and is_enabled and len(mean) == len(var) == obs.shape[1]:
        for i in range(len(mean)):
            mean[i], var[i] = _merge_moments(mean[i], var[i], count, raw_obs[:, i])
        count += len(obs)
    _normalize_obs_part(raw_obs, raw_next_obs, obs, next_obs, mean, var, is_enabled, clip, epsilon)
    return count


@kernel
def _normalize_obs_part(
    raw_obs: np.ndarray,
    raw_next_obs: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    is_enabled: bool,
    clip: float,
    epsilon: float,
) -> None:
    if not len(mean) == len(var) == obs.shape[1]:
        raise ValueError(_SHAPE_ERROR_MESSAGE)
    for i in range(len(mean)):
        centre, std = mean[i], math.sqrt(var[i] + epsilon)
        for row in range(len(obs)):
            x, next_x = raw_obs[row, i], raw_next_obs[row, i]
            obs[row, i] = _divide_and_clip(x - centre, std, clip) if is_enabled else x
            next_obs[row, i] = _divide_and_clip(next_x - centre, std, clip) if is_enabled else next_x


@kernel
def _scale_rewards(rewards: np.ndarray, var: float, clip: float, epsilon: float) -> None:
    for i in range(rewards.size):
        rewards.flat[i] = _divide_and_clip(rewards.flat[i], math.sqrt(var + epsilon), clip)


@helper
def _merge_moments(mean: float, var: float, count: float, batch: np.ndarray) -> tuple[float, float]:
    """Return the mean and variance of `count` earlier values and `batch` (Chan, Golub and LeVeque, 1979)."""
    batch_count, batch_mean, squared_deviations = len(batch), 0.0, 0.0
    for x in batch:
        batch_mean += np.float64(x) / batch_count
    for x in batch:
        squared_deviations += (x - np.float64(batch_mean)) ** 2
    delta, total = batch_mean - mean, count + batch_count
    return mean + delta * batch_count / total, (
        var * count + squared_deviations + delta * delta * count * batch_count / total
    ) / total


@helper
def _divide_and_clip(x: float, std: float, clip: float) -> float:
    return min(max(np.float64(x) / std, -clip), clip)
