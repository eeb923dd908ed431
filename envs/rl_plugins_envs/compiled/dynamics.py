"""The definition of a compiled env: its functions, spaces and parameters. See docs/compiled-envs.md."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins_envs import checks


class Params:
    """An immutable set of an env's numbers and arrays, as attributes. `replace` returns a modified copy."""

    def __init__(self, /, **values: Any) -> None:
        for name, value in values.items():
            if (array := np.array(value, order="C")).dtype.kind not in "biuf" or not array.size:
                raise ValueError(f"the parameter {name} must be a number or an array of them, not {value!r}")
            # Use 64-bit dtypes, so that the functions give the same results compiled and in Python.
            # A boolean array becomes an integer array, since NumPy's sum of two booleans is a logical or.
            array = array.astype({"b": int if array.ndim else bool, "f": float}.get(array.dtype.kind, int))
            array.flags.writeable = False
            vars(self)[name] = array if array.ndim else array.item()

    def replace(self, /, **changes: Any) -> Params:
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"the env has no parameter {', '.join(sorted(unknown))}; it has {[*vars(self)]}")
        # Replacing a float with an int would change the type of the params, and force a recompilation.
        floats = {
            name: float(value)
            for name, value in changes.items()
            if type(value) is int and type(vars(self)[name]) is float
        }
        return Params(**vars(self) | changes | floats) if changes else self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the env has no parameter {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"params cannot be changed: write env.params = env.params.replace({name}=...)")

    def __setstate__(self, values: dict[str, Any]) -> None:
        """Validate a copy again, since copying makes a read-only array writable."""
        Params.__init__(self, **values)

    def __repr__(self) -> str:
        return f"Params({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def get_params_dtype(params: Params) -> np.dtype:
    """Return the names, dtypes and shapes of `params`. Envs with equal ones can share compiled code."""
    fields = [(name, np.asarray(value).dtype, np.shape(value)) for name, value in vars(params).items()]
    return np.dtype(fields or [("unused", np.dtype(int), ())], align=True)


def observe_state(state: np.ndarray, params: Params, obs: np.ndarray) -> None:
    """Copy the first elements of `state` to `obs`. This is the default of `Dynamics.observe`."""
    for i in range(len(obs)):
        obs[i] = state[i]


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """The functions and spaces that define an env. The functions modify `state`, a float64 array, in place.

    :param reset: `reset(state, params, rng)` writes the initial state to `state`, which is zeroed first
    :param step: `step(state, action, params, rng)` advances the state, and returns (reward, terminated)
    :param observation_space: A Box of floats with one axis, a Discrete or a MultiDiscrete
    :param action_space: A Discrete, whose action is an int, or a Box with one axis
    :param state_size: The length of `state`. The default is the size of an observation
    :param observe: `observe(state, params, obs)` writes the observation. The default is a prefix of `state`
    :param action_masks: `action_masks(state, params, masks)` sets the illegal actions' entries to False
    :param params: The defaults of the numbers and arrays that the functions read from `params`
    """

    reset: Callable[..., Any]
    step: Callable[..., tuple[float, bool]]
    observation_space: spaces.Space
    action_space: spaces.Space
    state_size: int = 0
    observe: Callable[..., None] = observe_state
    action_masks: Callable[..., None] | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        observation_space, action_space = self.observation_space, self.action_space
        is_categorical = (
            isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete)
            and np.ndim(observation_space.start) < 2
        )
        if not (is_categorical or _is_flat_box(observation_space)):
            raise ValueError(
                "observation_space must be a flat Box of floats, Discrete or MultiDiscrete,"
                f" not {observation_space}"
            )
        if not (self.is_discrete or (_is_flat_box(action_space) and self.action_masks is None)):
            raise ValueError(
                "action_space must be Discrete, or without action_masks a flat Box of floats,"
                f" not {action_space}"
            )
        min_size = self.observation_size if self.observe is observe_state else 1
        size = checks.validate_int("state_size", self.state_size or self.observation_size, min_size)
        object.__setattr__(self, "state_size", size)
        Params(**self.params)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.action_space, spaces.Discrete)

    @property
    def mask_size(self) -> int:
        """The length of an action mask, or 0 if the env has no `action_masks`."""
        space = self.action_space
        return int(space.n) if self.action_masks and isinstance(space, spaces.Discrete) else 0

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_space.shape or ())


def _is_flat_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64)
