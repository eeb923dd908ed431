"""VecNormalize's settings and statistics as plain data, which a model file stores."""

from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins_envs import checks

SETTINGS = (
    "training",
    "norm_obs",
    "norm_reward",
    "clip_obs",
    "clip_reward",
    "gamma",
    "epsilon",
    "norm_obs_keys",
)


def get_state(vec_normalize: VecNormalize) -> dict[str, Any]:
    return {
        "settings": {name: getattr(vec_normalize, name) for name in SETTINGS},
        "statistics": {name: dict(vars(moments)) for name, moments in get_moments(vec_normalize).items()},
    }


def wrap_env(state: dict[str, Any], venv: VecEnv) -> VecEnv:
    """Return `venv` inside a VecNormalize with the settings of `state`, unless it already has one."""
    settings = {name: state["settings"][name] for name in SETTINGS}
    return venv if unwrap_vec_normalize(venv) else VecNormalize(venv, **settings)


def apply_state(state: dict[str, Any], venv: VecEnv) -> VecEnv:
    """Return `wrap_env(state, venv)` with the statistics of `state`, where those have more samples."""
    vec_normalize = unwrap_vec_normalize(venv := wrap_env(state, venv))
    assert vec_normalize is not None
    for name, moments in get_moments(vec_normalize).items():
        saved = state["statistics"].get(name)
        if saved is not None and saved["count"] > moments.count:
            shape = np.shape(moments.mean)
            if {np.size(saved["mean"]), np.size(saved["var"])} != {np.size(moments.mean)}:
                raise ModelFileError(
                    f"the saved statistics of {name!r} have the shape {np.shape(saved['mean'])}; "
                    f"expected {shape}"
                )
            moments.mean, moments.var = (np.array(saved[key]).reshape(shape) for key in ("mean", "var"))
            moments.count = saved["count"]
    return venv


def make_vec_normalize(state: dict[str, Any], env_spaces: EnvSpaces) -> VecNormalize:
    """Return a VecNormalize with `state`, around a placeholder env that has only `env_spaces`."""
    env = gym.Env[Any, Any]()
    env.observation_space = _infer_inner_space(state, env_spaces.observation_space, "")
    env.action_space = env_spaces.action_space
    return cast(VecNormalize, apply_state(state, DummyVecEnv([lambda: env])))


def _infer_inner_space(state: dict[str, Any], space: spaces.Space, key: str) -> spaces.Space:
    """Return the space that VecNormalize saw, which a wrapper outside it, such as a stack, has changed."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _infer_inner_space(state, part, name)) for name, part in space.items()])
    moments = state["statistics"].get(f"obs/{key}")
    if moments is None or np.shape(moments["mean"]) == space.shape:
        return space
    return spaces.Box(-np.inf, np.inf, np.shape(moments["mean"]), np.float32)


def convert_to_normalizer_state(state: dict[str, Any], normalizer: Normalizer) -> dict[str, Any]:
    """Return the VecNormalize `state` as a `state_dict` for `normalizer`."""
    settings, saved = state["settings"], state["statistics"]
    names = [f"obs/{key or ''}" for key in normalizer.keys]
    if {*names} != (actual := saved.keys() - {"returns"}):
        raise ValueError(
            f"VecNormalize has statistics of {sorted(actual)}; normalize=True expects {sorted(names)}"
        )

    def concatenate_moments(names: list[str], clip: float | np.ndarray) -> dict[str, np.ndarray]:
        parts = [np.broadcast_arrays(saved[name]["mean"], saved[name]["var"], clip) for name in names]
        arrays = {
            field: np.concatenate([np.zeros(0), *(part[i].ravel() for part in parts)])
            for i, field in enumerate(("mean", "var", "clip"))
        }
        return arrays | {"sample_count": np.array([max((saved[name]["count"] for name in names), default=0)])}

    return normalizer.state_dict() | {
        "observations": concatenate_moments(names, settings["clip_obs"]),
        "returns": concatenate_moments(["returns"], settings["clip_reward"]),
        "epsilon": settings["epsilon"],
        "training": settings["training"],
        "scales_rewards": settings["norm_reward"],
    }


def get_moments(vec_normalize: VecNormalize) -> dict[str, RunningMeanStd]:
    """Return the running moments of `vec_normalize` by name: "returns", and "obs/" plus each key."""
    moments_by_name = {"returns": vec_normalize.ret_rms}
    if vec_normalize.norm_obs:
        parts = (
            vec_normalize.obs_rms if isinstance(vec_normalize.obs_rms, dict) else {"": vec_normalize.obs_rms}
        )
        moments_by_name |= {f"obs/{key}": moments for key, moments in parts.items()}
    return moments_by_name


def validate_state(state: dict[str, Any] | None) -> None:
    """Raise ValueError unless `state` is None or has every setting and finite statistics."""
    if state is None:
        return
    if set(state["settings"]) != set(SETTINGS):
        raise ValueError(f"the settings are {sorted(state['settings'])}; expected {sorted(SETTINGS)}")
    for name in ("clip_obs", "clip_reward", "gamma", "epsilon"):
        for value in np.ravel(state["settings"][name]).tolist():  # A clip limit may be an array.
            checks.validate_number(name, value)
    for name, moments in state["statistics"].items():
        checks.validate_number("count", moments["count"])
        if not all(np.isfinite(moments[key]).all() for key in ("mean", "var")):
            raise ValueError(f"the statistics of {name!r} are not finite")
