"""Making each A3C worker's env like the parent's."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import methodcaller
from typing import Any, cast, override

import gymnasium as gym
from gymnasium.envs.registration import EnvCreator, load_env_creator
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from rl_plugins.experience.envs import AnyEnv, EnvSpaces, convert_to_vec_env
from rl_plugins.training.a3c.monitor_files import MonitorRow, redirect_monitors
from rl_plugins.utils.copying import copy_data

# A3C's `env` argument. A model that was loaded without an env has only its spaces.
type EnvSource = str | Callable[[], AnyEnv] | EnvSpaces


def make_worker_env(env: EnvSource) -> VecEnv:
    """Make an env from A3C's `env` argument."""
    if not (isinstance(env, str) or callable(env)):
        raise ValueError(
            f"each A3C worker makes its own env: give an id or a function that makes one, not {env!r}"
        )
    return convert_to_vec_env(env if isinstance(env, str) else env())


class ForwardingEnv(VecEnvWrapper):
    """The parent's env. It records the `calls` that may change it, for the workers to repeat."""

    def __init__(self, venv: VecEnv) -> None:
        if unwrap_vec_normalize(venv):
            raise ValueError("A3C cannot use VecNormalize: each worker would have different statistics")
        super().__init__(venv)
        self.calls: list[methodcaller] = []

    @override
    def reset(self) -> Any:
        return self.venv.reset()

    @override
    def step_wait(self) -> Any:
        return self.venv.step_wait()

    @override
    def set_attr(self, *args: Any, **kwargs: Any) -> None:
        self._record_call("set_attr", args, kwargs)

    @override
    def env_method(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self._record_call("env_method", args, kwargs)

    def __reduce__(self) -> tuple:
        """Support copying, which recurses without end for SB3's wrappers."""
        return ForwardingEnv, (self.venv,), {"calls": self.calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.calls = state["calls"]

    def _record_call(self, method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = methodcaller(method, *copy_data(args), **copy_data(kwargs))
        result = getattr(self.venv, method)(*args, **kwargs)
        self.calls.append(call)
        return result


class WorkerEnv:
    """All that a worker needs to make its env. The coordinator builds it, and sends it."""

    def __init__(
        self,
        make_env: EnvSource,
        env_id: str | None,
        calls: list[methodcaller],
        start_times: dict[str, float | None],
    ) -> None:
        # A new process knows neither the envs that a script has registered nor the script's classes.
        self._specs = [gym.registry[env_id]] if env_id in gym.registry else []
        for spec in gym.registry.values():
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                with contextlib.suppress(AttributeError):  # This run may not use that env.
                    creator = cast(EnvCreator, load_env_creator(spec.entry_point))
                    self._specs.append(replace(spec, entry_point=creator))
        self._make_env, self._calls, self._start_times = make_env, calls, start_times

    @contextlib.contextmanager
    def open_env(self) -> Iterator[VecEnv]:
        gym.registry.update({spec.id: spec for spec in self._specs})
        with contextlib.closing(make_worker_env(self._make_env)) as self._venv:
            self._rows = redirect_monitors(self._venv, self._start_times)
            self.apply_calls(self._calls)
            yield self._venv

    def apply_calls(self, calls: list[methodcaller]) -> None:
        for call in calls:
            call(self._venv)

    def take_rows(self) -> list[MonitorRow]:
        """Return the rows that the env's Monitors have written since the last call."""
        rows = self._rows.copy()
        self._rows.clear()
        return rows
