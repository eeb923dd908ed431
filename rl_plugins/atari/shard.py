"""The Atari envs of one process. Workers import this module, so it imports neither torch nor SB3."""

import contextlib
from collections.abc import Buffer, Callable, Iterator
from typing import Any

import numpy as np

from rl_plugins_envs.atari import games
from rl_plugins_envs.atari.options import Options
from rl_plugins_envs.atari.preprocessing import Preprocessing

# By env index, a tuple (function, *arguments). The call is `function(env, obs_out, *arguments)`, where
# `obs_out` is the env's row of the shared batch of observations.
type EnvCalls = dict[int, tuple]


class AtariEnvFactory:
    """A picklable factory of envs, which validates `game` and `options` before any worker starts."""

    def __init__(
        self,
        game: str,
        render_mode: str | None = "rgb_array",
        full_action_space: bool = False,
        mode: int | None = None,
        difficulty: int | None = None,
        **options: Any,
    ) -> None:
        games.get_game_spec(game)
        config = Options.from_keywords(**options)
        self._game, self._options = game, options
        self._settings = {
            "render_mode": render_mode,
            "full_action_space": full_action_space,
            "mode": mode,
            "difficulty": difficulty,
            # The wrapper would set these too, but would have to load the game again.
            "repeat_action_probability": config.sticky,
            "max_num_frames_per_episode": config.max_frames,
        }

    def make_env(self, wrapper_class: type[Preprocessing] = Preprocessing) -> Preprocessing:
        try:
            env = games.make_ale_env(self._game, **self._settings)
        except RuntimeError as error:  # The emulator raises it for a mode that the game lacks.
            raise ValueError(f"cannot make {self._game}: {error}") from None
        return wrapper_class(env, **self._options)


def run_env_calls(calls: EnvCalls, envs: dict[int, Preprocessing], batch: np.ndarray) -> dict[int, Any]:
    """Run each of `calls` on its env, and return the results by env index."""
    return {i: function(envs[i], batch[i], *arguments) for i, (function, *arguments) in calls.items()}


@contextlib.contextmanager
def open_shard(
    factory: AtariEnvFactory, env_indices: range, batch: np.ndarray
) -> Iterator[Callable[[tuple[int, EnvCalls]], Any]]:
    """Create the envs of one worker, and yield a function from (request id, calls) to (id, results)."""
    with contextlib.ExitStack() as stack:
        envs = {i: stack.enter_context(factory.make_env()) for i in env_indices}
        yield lambda request: (request[0], run_env_calls(request[1], envs, batch))


def view_as_batch(shape: tuple[int, ...], memory: Buffer) -> np.ndarray:
    return np.frombuffer(memory, np.uint8).reshape(shape)


def reset_env(
    env: Preprocessing, obs_out: np.ndarray, seed: int | None, options: dict[str, Any] | None, new_game: bool
) -> dict:
    if new_game:
        env.request_new_game()
    obs_out[:], info = env.reset(seed=seed, options=options)
    return info


def step_env(env: Preprocessing, obs_out: np.ndarray, action: int, autoreset: bool) -> tuple:
    """Step `env`, and return (reward, terminated, truncated, info, autoreset result).

    The last element is (final observation, reset info) after an autoreset, and otherwise None.
    """
    obs, reward, terminated, truncated, info = env.step(action)
    if autoreset and (terminated or truncated):
        return reward, terminated, truncated, info, (obs, reset_env(env, obs_out, None, None, False))
    obs_out[:] = obs
    return reward, terminated, truncated, info, None


def call_and_capture_error(
    env: Preprocessing, obs_out: np.ndarray, function: Callable, *arguments: Any
) -> tuple[Any, Exception | None]:
    """Return (result, None) or (None, exception), so that an error in `function` does not end the worker."""
    try:
        return function(env, *arguments), None
    except Exception as error:
        return None, error


def call_env_method(env: Preprocessing, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
