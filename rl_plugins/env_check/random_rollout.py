"""A rollout of random actions, with copies of all that the env returned."""

import copy
import functools
import itertools
import math
import operator
import re
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.passive_env_checker import env_reset_passive_checker, env_step_passive_checker

from rl_plugins.env_check.global_generators import seed_global_generators, were_global_generators_used
from rl_plugins.spaces.actions import ActionLayout

MAX_STEPS, MAX_OBSERVATION_ENTRIES = 20_000, 2**24
NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
type NumericSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class InvalidMaskError(ValueError):
    """`action_masks()` returned a mask from which no action can be sampled."""


class SpaceLeaf(NamedTuple):
    """An array within an observation, which may be a Dict or a Tuple."""

    keys: tuple
    space: NumericSpace

    @property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape or ()

    def select_value(self, obs: Any) -> Any:
        return functools.reduce(operator.getitem, self.keys, obs)

    def format_name(self, entry: int | np.integer | None = None) -> str:
        """Return the expression for this array, or for its flat index `entry`, such as "obs['arm'][2]"."""
        index = () if entry is None else np.unravel_index(entry, self.shape)
        return "obs" + "".join(f"[{key!r}]" for key in (*self.keys, *map(int, index)))

    @property
    def is_image(self) -> bool:
        """Whether SB3 treats the array as an image, which it divides by 255."""
        space = self.space
        if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3):
            return False
        return not space.low.any() and bool((space.high == 255).all())


def list_leaves(space: gym.Space, keys: tuple = ()) -> list[SpaceLeaf]:
    """Return the numeric spaces nested in `space`, each with its path of keys after `keys`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, subspace in items for leaf in list_leaves(subspace, (*keys, key))]
    return [SpaceLeaf(keys, space)] if isinstance(space, NUMERIC_SPACES) else []


def is_numeric(space: gym.Space) -> bool:
    """Return whether the space holds arrays of numbers and nothing else."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        entries = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return bool(entries) and all(map(is_numeric, entries))
    return isinstance(space, NUMERIC_SPACES)


def get_bounds(space: NumericSpace) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest value of each entry of `space`, flattened."""
    if isinstance(space, spaces.Box):
        return space.low.ravel().astype(float), space.high.ravel().astype(float)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(np.prod(space.shape)), np.ones(np.prod(space.shape))
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.ravel(space.start).astype(float)
    return low, low + np.ravel(counts) - 1


class TimeStep(NamedTuple):
    """The result of one reset or step."""

    step: int  # counted over all episodes. A reset has the number of the preceding step.
    episode_step: int  # counted within the episode. It is 0 for a reset.
    obs: list[np.ndarray]  # a copy of each leaf
    action: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False

    def is_different_from(self, other: TimeStep) -> bool:
        own_arrays, other_arrays = (
            [*item.obs, np.array([item.reward, item.terminated, item.truncated])] for item in (self, other)
        )
        return not all(map(_is_equal, own_arrays, other_arrays, strict=True))


class RandomRollout:
    """The timesteps of a random policy in `env`, from `seed` and for at most `seconds`."""

    def __init__(self, env: gym.Env, seed: int, seconds: float) -> None:
        self.env, self.seed, self.leaves = env, seed, list_leaves(env.observation_space)
        is_categorical = isinstance(env.action_space, NUMERIC_SPACES) and not isinstance(
            env.action_space, spaces.Box
        )
        self.has_masks = is_categorical and env.has_wrapper_attr("action_masks")
        self.overwritten: tuple[SpaceLeaf, int] | None = None  # an array that changed after it was returned
        self.replay_result: tuple[int, bool] | None = None  # of `replay_actions` without a change
        self._action_space = copy.deepcopy(env.action_space)
        self._action_space.seed(seed + 1)  # With the env's own seed, the two would draw the same numbers.
        deadline = time.perf_counter() + seconds
        seed_global_generators(seed)
        self.warnings = self._check_interface()
        entry_count = sum(math.prod(leaf.shape) for leaf in self.leaves)
        self.timesteps: list[TimeStep] = []
        for timestep in self._iter_timesteps(lambda step: self.sample_action(), seed):
            self.timesteps.append(timestep)
            is_done = (
                timestep.step >= min(MAX_STEPS, MAX_OBSERVATION_ENTRIES / (entry_count or 1))
                or time.perf_counter() > deadline
            )
            if is_done and timestep.episode_step:
                break
        self.uses_global_generators = were_global_generators_used(seed)
        self.steps = [timestep for timestep in self.timesteps if timestep.episode_step]
        self.rewards = np.array([timestep.reward for timestep in self.steps])
        self.terminal_steps = [
            timestep for timestep in self.steps if timestep.terminated or timestep.truncated
        ]
        self.episode_lengths = np.array(
            [timestep.episode_step for timestep in self.terminal_steps], dtype=int
        )
        self.episode_returns = np.array(
            [self.rewards[end.step - end.episode_step : end.step].sum() for end in self.terminal_steps]
        )

    @functools.cached_property
    def leaf_values(self) -> list[tuple[SpaceLeaf, np.ndarray]]:
        """The values, as [timestep, entry], of each leaf that always had the shape of its space."""
        leaf_arrays = [
            (leaf, [timestep.obs[index] for timestep in self.timesteps])
            for index, leaf in enumerate(self.leaves)
        ]
        return [
            (leaf, np.reshape(arrays, (len(arrays), -1)))
            for leaf, arrays in leaf_arrays
            if all(item.shape == leaf.space.shape and item.dtype.kind in "biuf" for item in arrays)
        ]

    def sample_action(self) -> Any:
        """Return a random action, which is legal if the env has masks."""
        if not self.has_masks:
            return self._action_space.sample()
        layout = ActionLayout(self._action_space)
        masks = np.ravel(self.env.get_wrapper_attr("action_masks")())
        if len(masks) != layout.choice_counts.sum() or masks.dtype.kind not in "biuf":
            raise InvalidMaskError(
                f"action_masks() returned {len(masks)} entries of {masks.dtype}; expected "
                f"{layout.choice_counts.sum()} booleans for {layout.space}."
            )
        legal_choices = [mask.nonzero()[0] for mask in np.split(masks, layout.choice_counts.cumsum()[:-1])]
        if not all(map(len, legal_choices)):
            raise InvalidMaskError("action_masks() allowed no action in a state that is not terminal.")
        choice_indices = [
            choices[self._action_space.np_random.integers(len(choices))] for choices in legal_choices
        ]
        return (np.reshape(choice_indices, layout.shape) + layout.start).astype(layout.dtype)[()]

    def replay_actions(
        self,
        transform_action: Callable[[Any], Any],
        max_steps: int,
        seconds: float,
        same_global_seed: bool = True,
    ) -> tuple[int, bool]:
        """Replay the actions through `transform_action` from the same seed, within both limits.

        Return the last step reached, and whether the env's output differed there.
        """
        deadline, step = time.perf_counter() + seconds, 0
        global_seed = self.seed if same_global_seed else self.seed + 1
        replay = self._iter_timesteps(
            lambda step: transform_action(copy.deepcopy(self.steps[step].action)), global_seed
        )
        for original, replayed in zip(self.timesteps, replay, strict=False):
            if replayed.is_different_from(original):
                return replayed.step, True
            if (step := replayed.step) >= max_steps or time.perf_counter() > deadline:
                break
        return step, False

    def _iter_timesteps(self, get_action: Callable[[int], Any], global_seed: int) -> Iterator[TimeStep]:
        seed_global_generators(global_seed)
        step, previous_arrays = 0, list[tuple[Any, np.ndarray]]()

        def copy_observation(obs: Any) -> list[np.ndarray]:
            for leaf, (array, original) in zip(self.leaves, previous_arrays, strict=False):
                if not (self.overwritten or _is_equal(np.asarray(array), original)):
                    self.overwritten = leaf, step
            previous_arrays[:] = [
                (leaf.select_value(obs), np.array(leaf.select_value(obs))) for leaf in self.leaves
            ]
            return [array for _, array in previous_arrays]

        for episode in itertools.count():
            yield TimeStep(step, 0, copy_observation(self.env.reset(seed=None if episode else self.seed)[0]))
            for episode_step in itertools.count(1):
                obs, reward, terminated, truncated, _ = self.env.step(copy.copy(action := get_action(step)))
                step, reward = step + 1, float(np.asarray(reward).item())
                arrays = copy_observation(obs)
                yield TimeStep(step, episode_step, arrays, action, reward, bool(terminated), bool(truncated))
                if terminated or truncated:
                    break

    def _check_interface(self) -> list[str]:
        """Run Gymnasium's checks, and return their warnings, except those that our own checks cover."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                reset_result: object = env_reset_passive_checker(self.env, seed=self.seed)
                is_valid = isinstance(reset_result, tuple) and len(reset_result) == 2
                is_valid = is_valid and len(env_step_passive_checker(self.env, self.sample_action())) == 5
            except AssertionError as error:
                raise ValueError(f"the env fails a check, its own or Gymnasium's: {error}") from error
        messages = list(
            dict.fromkeys(re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
        )
        if not is_valid:
            raise ValueError(f"the env does not follow Gymnasium's interface. {' '.join(messages)}")
        return [text for text in messages if not re.search(r"obs returned|reward is an? |Casting", text)]


def _is_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()  # NaN equals NaN.
