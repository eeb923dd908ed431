"""The preprocessing of a model with `normalize=True`. kernels/normalization.py has the formulas."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.experience.batch import Batch
from rl_plugins.kernels import normalization as kernels
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.kernels.normalization import RAW_DTYPES, SETTINGS, RowMapping, RunningMoments, normalize_rows
from rl_plugins.spaces.actions import find_awkward_bounds
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins_envs import checks
from rl_plugins_envs.structs import struct

type Statistics = VecNormalize | Normalizer
CLIP, EPSILON = 10.0, 1e-8  # VecNormalize's defaults
STORED_MOMENTS = ("sample_count", "mean", "var", "clip")


def validate_mode(name: str, value: Any) -> bool | str:
    """Validate the `normalize` argument of an agent."""
    if isinstance(value, str):
        return checks.validate_choice(f"{name}, unless it is True or False,", value, ("rewards",))
    return checks.validate_bool(name, value)


class Normalizer:
    """Running statistics of observations and discounted returns, and the map from [−1, 1] to Box actions.

    With `rewards_only`, observations and actions pass unchanged. Kernels hold the addresses of the arrays,
    so every change is made in place.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, rewards_only: bool
    ) -> None:
        self._env_action_space = action_space
        # The range of each normalised part in `obs_moments`. The key of a bare Box is None.
        self._slices: dict[str | None, slice] = {}
        self._shapes: dict[str | None, tuple[int, ...]] = {}
        entry_count = 0
        for part in () if rewards_only else ObservationLayout(observation_space).parts:
            if isinstance(part.space, spaces.Box) and not is_image_space(part.space):
                self._slices[part.key] = slice(entry_count, entry_count + part.size)
                self._shapes[part.key], entry_count = part.shape, entry_count + part.size
        self.obs_moments, self.return_moments = _make_moments(entry_count), _make_moments(1)
        self.settings = np.array([(0.99, EPSILON, True, True)], SETTINGS)
        # The env's (low, high) as one float64 array, if the policy acts in [−1, 1] instead.
        self.action_bounds = None if rewards_only else _choose_action_bounds(action_space)

    @property
    def keys(self) -> list[str | None]:
        """The normalised parts of an observation."""
        return list(self._slices)

    @property
    def training(self) -> bool:
        """Whether `learn` updates the statistics."""
        return self.settings["training"].item()

    @training.setter
    def training(self, value: bool) -> None:
        self.settings["training"] = checks.validate_bool("training", value)

    @property
    def reward_std(self) -> float:
        """The standard deviation by which rewards are divided, in the env's units."""
        return 1 / self.return_moments.scale.item()

    @property
    def policy_action_space(self) -> spaces.Space:
        space = self._env_action_space
        if self.action_bounds is None or not isinstance(space, spaces.Box):
            return space
        return spaces.Box(-1, 1, space.shape, space.dtype.type)

    def make_raw_layout(self, layout: ObservationLayout) -> ObservationLayout:
        """Return the layout of the raw rows that are normalised into rows of the network's `layout`."""
        return ObservationLayout(layout.env_space, exact=bool(self.keys), n_masks=layout.n_masks)

    def get_obs_transform(self, key: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the mean, the standard deviation and the clip limit of a part, if it is normalised."""
        return self._get_part_moments(key) if key in self._slices else None

    def normalize_obs(self, obs: Any) -> Any:
        """Return one raw observation, or a batch, as the policy takes it. The statistics do not change."""
        if self.keys == [None]:
            return self._normalize_part(None, obs)
        if self.keys and not isinstance(obs, dict):
            raise ValueError(f"the observation is a {type(obs).__name__}; expected a dict with {self.keys}")
        return obs | {key: self._normalize_part(key, obs[key]) for key in self.keys} if self.keys else obs

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        if not self.settings["scales_rewards"].item():
            return reward
        limit = self.return_moments.clip.item()
        return np.clip(np.asarray(reward, float) / self.reward_std, -limit, limit).astype(np.float32)

    def rescale_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return one action of the policy, or a batch, as the env takes it."""
        if self.action_bounds is None:
            return actions
        rescaled = np.array(actions, self._env_action_space.dtype, order="C")
        self.bind_rescale(rescaled, rescaled)()
        return rescaled

    def bind_rescale(self, actions: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """Return a kernel that writes `actions`, rescaled to `action_bounds`, into `out`."""
        assert self.action_bounds is not None
        bounds = self.action_bounds.reshape(2, -1)
        width = bounds.shape[1]
        return bind(kernels.rescale_actions, actions.reshape(-1, width), bounds, out.reshape(-1, width))

    def make_mapping(
        self, raw_layout: ObservationLayout, layout: ObservationLayout, in_place: bool = False
    ) -> RowMapping:
        """Return the tables with which kernels convert a row of `raw_layout` into a row of `layout`."""
        boxes, copies = [], []
        for raw, part in zip(raw_layout.parts, layout.parts, strict=True):
            if part.key in self._slices:
                offset = raw.byte_offset // raw.dtype.itemsize
                boxes.append((RAW_DTYPES.index(raw.dtype), offset, part.offset, part.size))
            else:
                copies.append((raw.byte_offset, part.byte_offset, part.size * part.dtype.itemsize))
        if layout.n_masks:
            copies.append((raw_layout.mask_offset, layout.mask_offset, layout.n_masks))
        tables = np.array(boxes, np.int64).reshape(-1, 4), np.array(() if in_place else copies, np.int64)
        return RowMapping(tables[0], tables[1].reshape(-1, 3), self.obs_moments)

    def bind_rows(
        self, raw_layout: ObservationLayout, raw_rows: np.ndarray, layout: ObservationLayout, out: np.ndarray
    ) -> Callable[[], bool]:
        """Return a kernel that fills `out` from `raw_rows`, and reports whether they were finite."""
        mapping = self.make_mapping(raw_layout, layout)
        return bind(normalize_rows, mapping, raw_rows, np.zeros(len(self.obs_moments.mean)), out)

    def bind_batch(
        self, raw_layout: ObservationLayout, raw: Batch, layout: ObservationLayout, out: Batch
    ) -> Callable[[], None]:
        """Return a kernel that fills the observations of `out` from `raw`, and scales `out.rewards`."""
        mapping = self.make_mapping(raw_layout, layout, in_place=raw is out)
        arrays = (
            raw.obs,
            raw.next_obs,
            out.obs,
            out.next_obs,
            out.rewards,
            np.zeros(len(self.obs_moments.mean)),
        )
        return bind(_normalize_batch, _BatchState(mapping, self.return_moments, self.settings, *arrays))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, as a model file holds it."""
        return {
            "keys": self.keys,
            "observations": {name: getattr(self.obs_moments, name).copy() for name in STORED_MOMENTS},
            "returns": {name: getattr(self.return_moments, name).copy() for name in STORED_MOMENTS},
            "action_bounds": None if self.action_bounds is None else self.action_bounds.copy(),
        } | {name: self.settings[name].item() for name in ("epsilon", "training", "scales_rewards")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load `state`, which must be for the same parts and bounds. After an error nothing has changed."""
        if list(state["keys"]) != self.keys:
            raise ValueError(f"the statistics are for the parts {state['keys']}; expected {self.keys}")
        if not np.array_equal(state["action_bounds"], self.action_bounds):  # type: ignore[arg-type]
            raise ValueError(
                f"the actions were rescaled to {np.asarray(state['action_bounds']).tolist()}; "
                f"expected {np.asarray(self.action_bounds).tolist()}"
            )
        epsilon = checks.validate_number("epsilon", state["epsilon"], 0, 1e30)
        flags = {name: checks.validate_bool(name, state[name]) for name in ("training", "scales_rewards")}
        obs_moments = _read_moments(
            "observations", state["observations"], len(self.obs_moments.mean), epsilon
        )
        return_moments = _read_moments("returns", state["returns"], 1, epsilon)
        if not flags["scales_rewards"]:
            return_moments.scale[:] = 1
        for array, values in zip(
            self.obs_moments + self.return_moments, obs_moments + return_moments, strict=True
        ):
            array[:] = values
        for name, value in (flags | {"epsilon": epsilon}).items():
            self.settings[name] = value

    def set_rescaling(self, is_enabled: bool) -> None:
        """Set whether the policy acts in [−1, 1]. Call this before any kernel is bound."""
        space = self._env_action_space
        if not is_enabled:
            self.action_bounds = None
        elif _has_finite_range(space):
            self.action_bounds = _get_bounds(space)
        else:
            raise ValueError(f"actions cannot be rescaled to {space}; expected a Box with finite bounds")

    def _normalize_part(self, key: str | None, values: Any) -> np.ndarray:
        values, shape = np.asarray(values), self._shapes[key]
        if values.shape[-len(shape) :] != shape:
            name = "the observation" if key is None else f"observation {key!r}"
            raise ValueError(f"{name} has the shape {values.shape}; expected {shape} or a batch of it")
        mean, std, clip = self._get_part_moments(key)
        return np.clip((values - mean) / std, -clip, clip).astype(np.float32)

    def _get_part_moments(self, key: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        arrays = self.obs_moments.mean, 1 / self.obs_moments.scale, self.obs_moments.clip
        mean, std, clip = (array[self._slices[key]].reshape(self._shapes[key]).copy() for array in arrays)
        return mean, std, clip


def _make_moments(entry_count: int) -> RunningMoments:
    return RunningMoments(np.zeros(1), *(np.full(entry_count, value) for value in (0.0, 1.0, CLIP, 1.0)))


def _read_moments(name: str, stored: dict[str, Any], entry_count: int, epsilon: float) -> RunningMoments:
    moments = _make_moments(entry_count)
    for field in STORED_MOMENTS:
        values, out = np.asarray(stored[field], float), getattr(moments, field)
        if values.shape != out.shape:
            raise ValueError(f"the {field} of the {name} has the shape {values.shape}; expected {out.shape}")
        is_valid = (np.isfinite(values) | (field == "clip")) & ((values >= 0) | (field == "mean"))
        if not is_valid.all():
            raise ValueError(f"the {field} of the {name} holds the invalid value {values[~is_valid][0]}")
        out[:] = values
    if not (moments.var + epsilon).all():
        raise ValueError(f"the var of the {name} and epsilon are both 0; expected a positive sum")
    if moments.sample_count.item():
        moments.scale[:] = 1 / np.sqrt(moments.var + epsilon)
    return moments


def _get_bounds(space: spaces.Box) -> np.ndarray:
    return np.array([space.low, space.high], float)


def _has_finite_range(space: spaces.Space) -> TypeGuard[spaces.Box]:
    if not isinstance(space, spaces.Box):
        return False
    with np.errstate(over="ignore", invalid="ignore"):  # Many envs write "no bound" as the largest float.
        return bool(np.isfinite(space.high - space.low).all() and (space.low < space.high).all())


def _choose_action_bounds(space: spaces.Space) -> np.ndarray | None:
    return _get_bounds(space) if _has_finite_range(space) and find_awkward_bounds(space).any() else None


@struct
class _BatchState(NamedTuple):
    mapping: RowMapping
    return_moments: RunningMoments
    settings: np.ndarray
    raw_obs: np.ndarray
    raw_next_obs: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray
    rewards: np.ndarray
    values: np.ndarray


@kernel
def _normalize_batch(state: _BatchState) -> None:
    if state.settings[0].scales_rewards:
        scale, limit = state.return_moments.scale[0], state.return_moments.clip[0]
        for i in range(state.rewards.shape[0]):
            for step in range(state.rewards.shape[1]):
                state.rewards[i, step] = kernels.scale_and_clip(state.rewards[i, step], scale, limit)
    normalize_rows(state.mapping, state.raw_obs, state.values, state.obs)
    normalize_rows(state.mapping, state.raw_next_obs, state.values, state.next_obs)


def get_normalizer(model: object) -> Normalizer | None:
    """Return the Normalizer of `model`, or None. SB3's models have none."""
    normalizer = getattr(model, "normalizer", None)
    return normalizer if isinstance(normalizer, Normalizer) else None


def get_statistics(model: BaseAlgorithm) -> Statistics | None:
    """Return the Normalizer or VecNormalize that normalises the replay samples of `model`, or None."""
    return get_normalizer(model) or model.get_vec_normalize_env()


def has_obs_statistics(statistics: Statistics | None) -> bool:
    """Return whether `statistics` can normalise observations, even if `norm_obs` is currently False."""
    if isinstance(statistics, Normalizer):
        return bool(statistics.keys)
    return statistics is not None and "obs_rms" in vars(statistics)


def make_network_layout(
    space: spaces.Space, statistics: Statistics | None, n_masks: int = 0
) -> ObservationLayout:
    """Return the layout of the network's input: observations of `space`, normalised by `statistics`."""
    return ObservationLayout(space, normalized=has_obs_statistics(statistics), n_masks=n_masks)
