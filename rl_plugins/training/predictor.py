"""`predict`, for observations as a user passes them: one, or a batch of any size."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rl_plugins.experience.masks import MaskWriter
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.experience.transitions import is_in_bounds, validate_observations
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout, ObservationPart

MAX_CACHED_ROWS = 4096

type ActBinder = Callable[[np.ndarray, np.ndarray], Callable[[Any], None]]
type PolicyCaller = Callable[..., np.ndarray]


class BoundBatch(NamedTuple):
    """The arrays and kernels for batches of one size."""

    rows: np.ndarray
    views: list[tuple[ObservationPart, np.ndarray]]
    is_valid: Callable[[], bool]
    act: Callable[[Any], None]
    actions: np.ndarray
    mask_writer: MaskWriter | None


class Predictor:
    """Packs observations into rows, and runs a policy's kernels on them.

    `bind_act(rows, actions)` returns a function of the noise that fills `actions`. The noise is DQN's ε, or
    an actor-critic's `deterministic`.

    `call_policy(observation, noise)` serves inputs that cannot be packed as they are. SB3's policies also
    accept images in the other channel order, and explain the usual mistakes.

    With a `normalizer`, observations and actions are the env's, and those two functions see the policy's.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        actions: ActionLayout,
        bind_act: ActBinder,
        call_policy: PolicyCaller,
        normalizer: Normalizer | None,
    ) -> None:
        if normalizer:
            bind_act = functools.partial(_bind_normalized_act, normalizer, layout, bind_act)
            call_policy = functools.partial(_call_normalized_policy, normalizer, call_policy)
            layout = normalizer.make_raw_layout(layout)
        self._layout, self._actions, self._bind_act, self._call_policy = (
            layout,
            actions,
            bind_act,
            call_policy,
        )
        self._start = actions.start if actions.start.any() else None
        self._single_format = layout.space.shape, layout.space.dtype  # the commonest input
        self._batches: dict[int, BoundBatch] = {}
        # The arrays are reused, and a server may predict from several threads.
        self._lock = threading.Lock()

    def __call__(self, observation: Any, noise: Any, masks: Any = None) -> np.ndarray:
        if self._layout.has_nonzero_start:
            observation = self._layout.subtract_start(observation)
        is_single = (
            type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._single_format
        )
        shape = () if is_single else _get_batch_shape(self._layout, observation)
        if shape is None:
            options = {} if masks is None else {"action_masks": self._validate_masks(masks)}
            return np.asarray(
                self._call_policy(observation, noise, **options) + self._actions.start, self._actions.dtype
            )
        with self._lock:
            size = shape[0] if shape else 1
            rows, views, is_valid, act, actions, writer = self._batches.get(size) or self._bind_batch(size)
            for part, view in views:
                view[...] = part.select_value(observation)
            if not is_valid():
                validate_observations(self._layout, rows, "given to predict")
            if writer and masks is not None:
                writer.write(masks, "given to predict")
            elif writer:
                writer.illegal[:] = False
            act(noise)
            result = actions.reshape(shape + self._actions.shape).copy()
        if self._start is not None:
            result += self._start
        return result

    def _validate_masks(self, masks: Any) -> np.ndarray:
        illegal = np.zeros((max(np.size(masks) // self._layout.n_masks, 1), self._layout.n_masks), dtype=bool)
        MaskWriter(illegal, self._actions).write(masks, "given to predict")
        return ~illegal

    def _bind_batch(self, size: int) -> BoundBatch:
        rows, actions = self._layout.allocate_rows(size), self._actions.allocate_actions(size)
        views = [(part, part.get_view(rows)) for part in self._layout.parts]
        is_valid = bind(_are_rows_in_bounds, rows, self._layout.bounds)
        writer = (
            MaskWriter(self._layout.get_illegal_view(rows), self._actions) if self._layout.n_masks else None
        )
        bound = BoundBatch(rows, views, is_valid, self._bind_act(rows, actions), actions, writer)
        if sum(self._batches) + size > MAX_CACHED_ROWS:
            self._batches.clear()
        if size <= MAX_CACHED_ROWS:
            self._batches[size] = bound
        return bound


def _bind_normalized_act(
    normalizer: Normalizer,
    layout: ObservationLayout,
    bind_act: ActBinder,
    raw_rows: np.ndarray,
    actions: np.ndarray,
) -> Callable[[Any], None]:
    raw_layout, rows = normalizer.make_raw_layout(layout), layout.allocate_rows(len(raw_rows))
    normalize, act = normalizer.bind_rows(raw_layout, raw_rows, layout, rows), bind_act(rows, actions)
    rescale = None if normalizer.action_bounds is None else normalizer.bind_rescale(actions, actions)

    def act_normalized(noise: Any) -> None:
        if not normalize():
            validate_observations(raw_layout, raw_rows, "given to predict")
        act(noise)
        if rescale:
            rescale()

    return act_normalized


def _call_normalized_policy(
    normalizer: Normalizer, call_policy: PolicyCaller, observation: Any, noise: Any, **options: Any
) -> np.ndarray:
    return normalizer.rescale_actions(call_policy(normalizer.normalize_obs(observation), noise, **options))


def _get_batch_shape(layout: ObservationLayout, observation: Any) -> tuple[int, ...] | None:
    """Return () or (batch size,) if `observation` can be packed as it is, and otherwise None."""
    if isinstance(observation, tuple) or isinstance(observation, dict) != layout.is_dict:
        return None
    shape = None
    for part in layout.parts:
        values = np.asarray(part.select_value(observation))
        leading = values.shape[: values.ndim - len(part.shape)]
        has_shape = leading + part.shape == values.shape and len(leading) <= 1 and values.size
        if (
            not has_shape
            or shape not in (None, leading)
            or (part.is_packed and values.dtype != part.space.dtype)
        ):
            return None
        shape = leading
    return shape


@kernel
def _are_rows_in_bounds(rows: np.ndarray, bounds: np.ndarray) -> bool:
    is_valid = True
    for i in range(len(rows)):
        is_valid &= is_in_bounds(rows[i], bounds)
    return is_valid
