"""Conversion of every supported kind of env into a VecEnv, and validation of its spaces."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage

from rl_plugins.atari.single import make_atari
from rl_plugins.experience.env_wrappers import iter_env_layers
from rl_plugins.experience.gymnasium_vec_env import GymnasiumVecEnv
from rl_plugins.experience.monitors import InMemoryMonitor, LazyRenderMonitor
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout, keep_channel_order
from rl_plugins_envs.atari.games import is_game

type AnyEnv = str | gym.Env | gym.vector.VectorEnv | VecEnv
# The largest `n_envs` accepted on load.
MAX_ENVS = 2**20
_START_HINT = (
    ". They differ only in start, which SB3's models ignore: wrap the env so that its space has the model's"
)


class EnvSpaces(NamedTuple):
    """The spaces and the size of a model's env, which remain available if it is loaded without one."""

    observation_space: gym.Space
    action_space: gym.Space
    num_envs: int

    def validate_env(self, venv: VecEnv | EnvSpaces) -> None:
        """Raise ValueError unless `venv` has these spaces. Images may have either channel order."""
        layout, env_layout = (
            ObservationLayout(self.observation_space),
            ObservationLayout(venv.observation_space),
        )
        if not layout.matches(env_layout) or layout.starts != env_layout.starts:
            raise ValueError(
                f"Observation spaces do not match: {self.observation_space} != {venv.observation_space}"
                + (_START_HINT if layout.matches(env_layout) else "")
            )
        actions, env_actions = ActionLayout(self.action_space), ActionLayout(venv.action_space)
        if not actions.matches(env_actions):
            raise ValueError(
                f"Action spaces do not match: {self.action_space} != {venv.action_space}"
                + (_START_HINT if actions.space == env_actions.space else "")
            )

    def replace_bounds(self, **new_spaces: Any) -> EnvSpaces:
        """Return a copy with `new_spaces`, which may differ only in the bounds of float Boxes.

        CartPole's bounds, for example, have changed between Gymnasium releases.
        """
        new = self._replace(**new_spaces)
        expected, actual = (
            EnvSpaces._make(map(_erase_float_bounds, env_spaces)) for env_spaces in (self, new)
        )
        expected.validate_env(actual)
        return new


def _erase_float_bounds(space: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _erase_float_bounds(part)) for key, part in space.items()])
    is_float_box = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"
    return gym.spaces.Box(-1, 1, space.shape, space.dtype) if is_float_box else space


def get_env_id(env: Any) -> str | None:
    """Return the registered id of `env`, which is an id, an env or an env factory, or None."""
    if isinstance(env, str):
        return env
    if callable(env):
        with contextlib.closing(convert_to_vec_env(env())) as venv:
            return get_env_id(venv)
    with contextlib.suppress(AttributeError):
        return (env.get_attr("spec", 0)[0] if isinstance(env, VecEnv) else env.spec).id
    return None


def _make_env(env_id: str) -> gym.Env:
    if is_game(env_id):
        return make_atari(env_id)
    # SB3 also requests rgb_array, so that scripts can render through get_env().
    try:
        env = gym.make(env_id, render_mode="rgb_array")
    except TypeError:
        return gym.make(env_id)
    if env.spec is None or not type(env.unwrapped).__module__.startswith("gymnasium.envs."):
        return env
    # Gymnasium's own envs need no checker, nor a render mode while they step. The Monitor enforces order.
    env.close()
    return LazyRenderMonitor(gym.make(replace(env.spec, disable_env_checker=True, order_enforce=False)))


def convert_to_vec_env(env: object) -> VecEnv:
    """Return `env`, which is any `AnyEnv`, as a VecEnv. A single env without a Monitor gets one."""
    if isinstance(env, str):
        env = _make_env(env)
    if isinstance(env, gym.Env):
        ObservationLayout(env.observation_space)  # Unlike DummyVecEnv's, its error names the Dict entry.
        return DummyVecEnv([lambda: env if is_wrapped(env, Monitor) else InMemoryMonitor(env)])
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv(env)
    if isinstance(env, VecEnv):
        # As in SB3, a VecTransposeImage determines the channel order.
        if any(isinstance(layer, VecTransposeImage) for layer in iter_env_layers(env)):
            env.observation_space = keep_channel_order(env.observation_space)
        return env
    raise ValueError(f"env must be an id, a Gymnasium env or vector env, or an SB3 VecEnv, not {env!r}")


def has_reset_only_steps(venv: VecEnv) -> bool:
    """Return whether `venv` uses next-step autoreset, in which some steps only reset an env."""
    inner = venv.unwrapped
    return isinstance(inner, GymnasiumVecEnv) and inner.mode is gym.vector.AutoresetMode.NEXT_STEP
