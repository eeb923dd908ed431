"""Reading and writing model files. docs/files.md describes the format."""

import math
import os
from typing import Any, NamedTuple

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import ConstantSchedule

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.storage import archive
from rl_plugins.storage.archive import PathOrFile
from rl_plugins.storage.optimizers import validate_optimizer_state
from rl_plugins.storage.sb3_files import MISSING_STATISTICS_MESSAGE, ModelReader
from rl_plugins.storage.values import find_unavailable
from rl_plugins.storage.weights import limit_parameter_count
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins.utils.torch_internals import strip_compile_prefix
from rl_plugins_envs import checks

VERSION = 4


class ModelSummary(NamedTuple):
    """The algorithm's name and the number of timesteps in a model file."""

    algorithm: str
    steps: int


def open_model_file(path: PathOrFile, supplied: dict[str, Any] | None = None) -> ModelReader:
    """Open a model file, ours or SB3's. SB3's pickles of the `supplied` attributes are not read."""
    return ModelReader(path, archive.MODEL_FORMAT, VERSION, supplied or {})


def read_model_summary(path: PathOrFile) -> ModelSummary:
    with (
        open_model_file(path) as file,
        file.read_field("algorithm") as name,
        file.read_field("counters") as counters,
    ):
        return ModelSummary(str(name), checks.validate_int("num_timesteps", counters["num_timesteps"]))


def contains_replay(path: PathOrFile) -> bool:
    """Return whether a save to `path` would replace a model file of ours that holds a replay buffer."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = archive.add_default_suffix(path, archive.MODEL_FORMAT)
    try:
        with archive.ArchiveReader(path, archive.MODEL_FORMAT, VERSION) as file:
            return "replay" in file
    except FileNotFoundError, ModelFileError:
        return False


def write_model_file(path: PathOrFile, policy: BasePolicy, fields: dict[str, Any]) -> None:
    """Write `fields`, and the weights and optimiser state of `policy`, to `path`."""
    # These can be modified in place, so no assignment has validated them as `load` will.
    validate_optimizer_state(policy.optimizer)
    validate_episodes(fields["episodes"])
    vec_normalize_state.validate_state(fields["normalization"])
    weights = {strip_compile_prefix(name): value for name, value in policy.state_dict().items()}
    parameters = {"policy": weights, "optimizer": policy.optimizer.state_dict()}
    archive.write_archive(path, archive.MODEL_FORMAT, VERSION, parameters | fields)


def validate_episodes(episodes: dict[str, Any]) -> None:
    """Raise an error unless the "episodes" field has a count, and numeric returns, lengths and successes."""
    checks.validate_int("the count of episodes", episodes["count"])
    for number in [*episodes["successes"], *(info[key] for info in episodes["infos"] for key in "rl")]:
        math.isfinite(number)  # This raises TypeError for anything but a number.


def get_counters(model: object, keys: dict[str, str]) -> dict[str, int]:
    """Return the model's integer attributes by their keys in the file. `keys` maps attribute to key."""
    return {key: checks.validate_int(name, getattr(model, name)) for name, key in keys.items()}


def set_counters(model: object, keys: dict[str, str], saved: dict[str, Any]) -> None:
    """Assign the `saved` result of `get_counters` to the model's attributes."""
    for name, key in keys.items():
        setattr(model, name, checks.validate_int(key, saved[key]))


def read_sb3_policy(file: ModelReader, has_statistics: bool) -> tuple[BasePolicy, EnvSpaces]:
    """Return the policy and spaces in an SB3 file of any algorithm.

    `has_statistics` says whether the caller has the VecNormalize statistics that the policy may need.
    """
    with file.read_field("lacks_statistics", False) as lacks_statistics:
        if lacks_statistics and not has_statistics:
            raise ValueError(MISSING_STATISTICS_MESSAGE)
    with (
        file.read_field("spaces") as saved_spaces,
        file.read_field("policy") as weights,
        file.read_field("settings") as settings,
    ):
        policy_class, policy_kwargs = settings["policy"], settings["policy_kwargs"]
        if unavailable := find_unavailable([policy_class, policy_kwargs, saved_spaces]):
            raise ValueError(f"its policy cannot be built: {unavailable.reason}")
        if not issubclass(policy_class, BasePolicy):
            raise ValueError(
                f"its policy_class is {policy_class.__name__}; expected a subclass of BasePolicy"
            )
        with lock_global_generators(), limit_parameter_count(weights):
            policy = policy_class(*saved_spaces[:2], ConstantSchedule(0.0), **policy_kwargs)
        policy.load_state_dict(weights)
        return policy, EnvSpaces(*saved_spaces)
