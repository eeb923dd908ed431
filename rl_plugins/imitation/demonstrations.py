"""An expert's episodes, validated against the env's spaces."""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.imitation import importers, recording
from rl_plugins.imitation.validation import (
    concatenate_steps,
    find_episode_ends,
    get_length,
    get_spaces,
    is_same_space,
    select_steps,
    validate_flags,
    validate_values,
)
from rl_plugins.storage import archive
from rl_plugins.storage.archive import ArchiveReader, PathOrFile

FILE_FORMAT, VERSION = "rl_plugins demonstrations", 1
REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float64)


class Demonstrations:
    """An expert's steps, as arrays in the env's own format. docs/imitation.md describes the arguments.

    `lengths`, `terminated` and `final_observations` have an entry for each episode. The last two, and
    `rewards`, are None if they are unknown.
    """

    def __init__(
        self,
        env: Any,
        observations: Any,
        actions: Any,
        *,
        episodes: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        dones: Any = None,
        rewards: Any = None,
        next_observations: Any = None,
        _locate_step: Callable[[int], str] | None = None,
    ) -> None:
        self.observation_space, self.action_space = get_spaces(env)
        if not (step_count := get_length(actions)):
            raise ValueError("actions is empty: there are no actions to learn from")
        raw_flags = {"terminated": terminated, "truncated": truncated, "dones": dones}
        flags = {
            name: validate_flags(name, values, step_count, _locate_step)
            for name, values in raw_flags.items()
            if values is not None
        }
        last_indices = find_episode_ends(step_count, episodes, flags.values(), _locate_step)
        self.lengths: np.ndarray = np.diff(last_indices, prepend=-1)
        locate_step = _locate_step or self.describe_step

        self.observations = validate_values(
            "observations", observations, self.observation_space, step_count, locate_step
        )
        self.actions = validate_values(
            "actions", actions, self.action_space, step_count, locate_step, bounded=True
        )
        self.rewards = (
            None
            if rewards is None
            else validate_values("rewards", rewards, REWARD_SPACE, step_count, locate_step)
        )
        self.terminated = flags["terminated"][last_indices] if "terminated" in flags else None
        if self.terminated is None and flags.keys() == {"dones", "truncated"}:
            self.terminated = (flags["dones"] & ~flags["truncated"])[last_indices]
        self.final_observations = None
        if next_observations is not None:
            successors = validate_values(
                "next_observations", next_observations, self.observation_space, step_count, locate_step
            )
            self.final_observations = select_steps(successors, last_indices)

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return_text = "" if self.returns is None else f", with a mean return of {self.returns.mean():.2f}"
        return f"{len(self.lengths):,} episodes of {len(self):,} steps in all{return_text}"

    @property
    def starts(self) -> np.ndarray:
        """The index of each episode's first step."""
        return self.lengths.cumsum() - self.lengths

    @property
    def returns(self) -> np.ndarray | None:
        return None if self.rewards is None else np.add.reduceat(self.rewards, self.starts)

    @classmethod
    def from_episodes(cls, env: Any, episodes: Iterable[Any]) -> Demonstrations:
        """Build from dicts or objects that have `observations`, with or without the final one, and `actions`.

        They may also have `rewards` and `terminated`.
        """
        return cls(env, **importers.flatten_episodes(episodes))

    @classmethod
    def record(
        cls,
        teacher: Any,
        env: Any,
        n_episodes: int = 20,
        *,
        deterministic: bool = True,
        seed: int | None = None,
    ) -> Demonstrations:
        """Record `teacher`: a model with SB3's `predict`, or a function from an observation to an action."""
        return cls.from_episodes(*recording.record_episodes(teacher, env, n_episodes, deterministic, seed))

    @classmethod
    def from_minari(cls, dataset: Any) -> Demonstrations:
        """Build from a MinariDataset, or from the id of a local one."""
        dataset = importers.load_minari_dataset(dataset)
        return cls.from_episodes(dataset, dataset.iterate_episodes())

    @classmethod
    def load(cls, path: PathOrFile, env: Any = None, columns: dict[str, Any] | None = None) -> Demonstrations:
        """Read a file from `save`, or a .npz or CSV, which needs `env`. `columns` maps a CSV's headers."""
        suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else ""
        if columns and suffix not in importers.CSV_SUFFIXES:
            raise ValueError(f"columns= is only for a CSV file, not {path}")
        if suffix in (".npz", *importers.CSV_SUFFIXES):
            if env is None:
                raise ValueError(f"a {suffix} file does not store its spaces: pass env=")
            file, env_spaces = Path(os.fspath(path)), get_spaces(env)  # type: ignore[arg-type]
            arrays = (
                importers.read_npz(file)
                if suffix == ".npz"
                else importers.read_csv(file, *env_spaces, columns or {})
            )
            return cls(env_spaces, **arrays)
        with (
            ArchiveReader(path, FILE_FORMAT, VERSION) as reader,
            reader.read_field("demonstrations") as saved,
        ):
            loaded = cls._from_state(**saved)
        return loaded if env is None else loaded.adapt_to_env(env)

    def save(self, path: PathOrFile) -> None:
        if isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in (
            ".npz",
            *importers.CSV_SUFFIXES,
        ):
            raise ValueError(f"demonstrations are saved as a .zip, and {path} names another format")
        archive.write_archive(path, FILE_FORMAT, VERSION, {"demonstrations": vars(self)})

    def adapt_to_env(self, env: Any) -> Demonstrations:
        """Return a shallow copy with the spaces of `env`, whose Dict keys may be in another order."""
        env_spaces = get_spaces(env)
        for space, env_space in zip((self.observation_space, self.action_space), env_spaces, strict=True):
            if not is_same_space(space, env_space):
                raise ValueError(f"the demonstrations have the space {space}, and the env has {env_space}")
        adapted = copy.copy(self)
        adapted.observation_space, adapted.action_space = env_spaces
        return adapted

    def get_next_observations(self) -> tuple[Any, np.ndarray]:
        """Return the observation after each step, and a mask of the steps for which it is known."""
        step_count, last_indices = len(self), self.lengths.cumsum() - 1
        index, is_known = np.arange(1, step_count + 1), np.ones(step_count, dtype=bool)
        if self.final_observations is None:
            index[last_indices], is_known[last_indices] = last_indices, False
            return select_steps(self.observations, index), is_known
        index[last_indices] = step_count + np.arange(len(last_indices))
        return select_steps(concatenate_steps([self.observations, self.final_observations]), index), is_known

    @classmethod
    def _from_state(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lengths: np.ndarray,
        terminated: np.ndarray | None,
        final_observations: Any,
        **arrays: Any,
    ) -> Demonstrations:
        """Validate the attributes that `save` wrote, and build an instance from them."""
        if (
            lengths.min() < 1
            or lengths.max() > len(arrays["actions"])
            or lengths.sum() != len(arrays["actions"])
        ):
            raise ValueError("the episodes' lengths do not add up to the steps")
        episode_count = len(lengths)
        loaded = cls(
            (observation_space, action_space), episodes=np.arange(episode_count).repeat(lengths), **arrays
        )
        if terminated is not None:
            loaded.terminated = validate_flags("terminated", terminated, episode_count, "episode {}".format)
        if final_observations is not None:
            name, locate_step = "final_observations", "episode {}".format
            loaded.final_observations = validate_values(
                name, final_observations, observation_space, episode_count, locate_step
            )
        return loaded

    def describe_step(self, step: int) -> str:
        """Return the episode and the position within it of the step at index `step`, for error messages."""
        episode = int(np.searchsorted(self.starts, step, side="right")) - 1
        return f"episode {episode}, step {step - self.starts[episode]}"
