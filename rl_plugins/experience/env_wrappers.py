"""Inspection of an env's wrappers. This is the only module that uses Gymnasium's private API."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from rl_plugins.experience.masks import get_final_mask_info
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.interrupts import interruptible

# In-process envs can be reset after any interrupt. Envs in subprocesses cannot while a reply is unread.
for _method in (DummyVecEnv.reset, DummyVecEnv.step_wait, SyncVectorEnv.reset, SyncVectorEnv.step):
    interruptible(_method)


def iter_env_layers(env: Any) -> Iterator[Any]:
    """Yield `env` and every wrapper and env inside it in this process, depth first."""
    yield env
    # `vars` is avoided: once an object's dict is materialised, Python sets its attributes more slowly.
    name = "venv" if isinstance(env, VecEnvWrapper) else "env"
    for inner in env.envs if isinstance(env, DummyVecEnv | SyncVectorEnv) else [getattr(env, name, None)]:
        if isinstance(inner, gym.Env | VectorEnv | VecEnv):
            yield from iter_env_layers(inner)


def restart_env_checks(env: Any) -> None:
    """Reset each unfinished PassiveEnvChecker in `env`.

    If one of the first calls that it checks was interrupted, every later step would fail.
    """
    for layer in iter_env_layers(env):
        if isinstance(layer, gym.wrappers.PassiveEnvChecker) and not layer.checked_data_reuse:
            layer.checked_reset = layer.checked_step = False


def get_elapsed_steps(time_limit: gym.wrappers.TimeLimit) -> int | None:
    return time_limit._elapsed_steps


def set_elapsed_steps(time_limit: gym.wrappers.TimeLimit, step_count: int) -> None:
    time_limit._elapsed_steps = step_count  # type: ignore[assignment]  # Gymnasium declares it as None.


def get_max_episode_steps(time_limit: gym.wrappers.TimeLimit) -> int:
    return time_limit._max_episode_steps


class ExternalUseDetector:
    """A detector of steps and resets by code other than the collector, such as `evaluate_policy`."""

    def __init__(self, venv: VecEnv) -> None:
        self._base, layers = venv.unwrapped, list(iter_env_layers(venv))
        # The same Gymnasium env may be inside another VecEnv too, which only its wrappers' counters reveal.
        self._counter_readers = [
            functools.partial(getattr, layer, name)
            for wrapper_class, name in ((Monitor, "total_steps"), (gym.wrappers.TimeLimit, "_elapsed_steps"))
            for layer in [layer for layer in layers if isinstance(layer, wrapper_class)][:1]
        ]
        self._recorded_info: dict[str, Any] | None = None

    def record_state(self) -> None:
        """Record the env's step counters and reset info, for `was_env_used` to compare."""
        infos = self._get_reset_infos()
        if infos[0] is not self._recorded_info and type(self._base) is DummyVecEnv:
            infos[0] = copy.copy(infos[0])  # Its env may return the same dict from every reset.
        self._recorded_info, self._recorded_counts = (
            infos[0],
            [read_counter() for read_counter in self._counter_readers],
        )

    def was_env_used(self) -> bool:
        """Return whether the env has been stepped or reset since `record_state`."""
        counts = [read_counter() for read_counter in self._counter_readers]
        return self._get_reset_infos()[0] is not self._recorded_info or counts != self._recorded_counts

    def _get_reset_infos(self) -> list[Any]:
        return getattr(self._base, "reset_infos", [None])  # SuperSuit's VecEnv has none.


def preserve_final_steps(
    step: Callable[[Any], Any], base: object, masks: bool = False
) -> Callable[[Any], Any]:
    """Wrap `step`, of a vector env around `base`, to copy final observations and infos before a reset.

    DummyVecEnv and SyncVectorEnv reset an env before they copy those, and the env may reuse its arrays. With
    `masks`, the info of a truncated episode also gets the final action mask.
    """
    if not isinstance(base, DummyVecEnv | SyncVectorEnv):
        return step
    proxied_envs: list[gym.Env] = []
    proxies: list[Any] = []

    def step_through_proxies(actions: Any) -> Any:
        envs = base.envs
        if envs != proxied_envs:
            proxied_envs[:], proxies[:] = envs, [_FinalStepCopier(env, masks) for env in envs]
        try:
            base.envs = proxies
            return step(actions)
        finally:
            base.envs = envs

    return step_through_proxies


class _FinalStepCopier:
    """A proxy that copies an env's final step, and forwards all other access by a VecEnv's wrappers."""

    def __init__(self, env: gym.Env, masks: bool) -> None:
        vars(self).update(_proxied=env, _keeps_final_masks=masks)

    def step(self, action: Any) -> tuple:
        result = self._proxied.step(action)
        if not (result[2] or result[3]):
            return result
        if self._keeps_final_masks and not result[2]:
            result = *result[:4], result[4] | get_final_mask_info(self._proxied)
        return copy_data(result)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxied, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxied, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._proxied)
