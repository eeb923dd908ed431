"""Reading SB3's model files as the fields of ours, without running any code in them."""

import base64
import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common import buffers

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.spaces.observations import keep_channel_order
from rl_plugins.storage import sb3_migration, schedules
from rl_plugins.storage.archive import MAX_DOCUMENT_BYTES, ArchiveReader, PathOrFile, is_sb3_archive
from rl_plugins.storage.counters import COUNTER_KEYS
from rl_plugins.storage.pickles import UnsafePickleError, read_pickle, read_tensors
from rl_plugins.storage.values import Unavailable
from rl_plugins.storage.zips import validate_expansion, wrap_file_errors
from rl_plugins.utils import sb3_internals

# Each algorithm, by the attributes that identify its files. The first match decides.
ALGORITHM_MARKERS = {
    "cg_max_steps": "TRPO",
    "n_quantiles": "QRDQN",
    "target_entropy": "SAC",
    "policy_delay": "TD3",
    "target_update_interval exploration_rate": "DQN",
    "clip_range": "PPO",
    "normalize_advantage": "A2C",
}
# SB3's attributes that have no counterpart here, or that are derived from others.
UNUSED_ATTRIBUTES = {"batch_norm_stats", "batch_norm_stats_target", "use_sde_at_warmup", "_last_original_obs"}
UNUSED_ATTRIBUTES |= {sb3_internals.NEEDS_VEC_NORMALIZE}
UNUSED_ATTRIBUTES |= {"_last_dones", "actor", "eval_env", "remove_time_limit_termination"}  # from SB3 1.x
SPACE_NAMES = ("observation_space", "action_space")
# The attributes that determine a network's inputs.
INPUT_ATTRIBUTES = {"observation_space", "policy_class", "policy_kwargs"}
# Each unreadable field can take as long to reject as the largest allowed pickle.
MAX_UNREADABLE_FIELDS = 8
MASKABLE_CLASSES = (MaskableActorCriticPolicy, MaskableRolloutBuffer, MaskableDictRolloutBuffer)
MISSING_STATISTICS_MESSAGE = (
    "the model learnt under VecNormalize, whose statistics SB3 keeps in a file of their own: "
    "give that as vec_normalize=, or as --vec-normalize"
)
DEFAULT_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class ModelReader(ArchiveReader):
    """A reader of our model files and those of SB3, which lack the settings that only we have."""

    is_sb3_file = False

    def __init__(
        self, path: PathOrFile, file_format: str, max_version: int, supplied: dict[str, Any]
    ) -> None:
        """Open `path`. SB3's pickles of the attributes that the caller has `supplied` are not read."""
        self._supplied, self._unreadable_count = supplied, 0
        self._replacements: dict[str, dict[str, Any]] = {}
        super().__init__(path, file_format, max_version)

    def replace_entries(self, field: str, entries: dict[str, Any]) -> None:
        """Make `read_field(field)`, which yields a dict, yield these `entries` instead of the saved ones."""
        self._replacements.setdefault(field, {}).update(entries)

    @override
    def _read_document(self, file_format: str, max_version: int, file_size: int) -> dict[str, Any]:
        if not is_sb3_archive(self._archive):
            return super()._read_document(file_format, max_version, file_size)
        self.is_sb3_file = True
        with wrap_file_errors(self.name):
            validate_expansion(self._archive, file_size)
            if self._archive.getinfo("data").file_size > max(file_size, MAX_DOCUMENT_BYTES):
                raise ValueError(f"its data unpack to more than {MAX_DOCUMENT_BYTES:,} bytes")
            entries = dict(json.loads(self._archive.read("data")))
            data = {name: self._decode_entry(name, entry) for name, entry in entries.items()}
            release = sb3_migration.parse_release(self._archive.read("_stable_baselines3_version").decode())
            algorithm, parameters = _identify_algorithm(data, entries), _read_parameters(self._archive)
            data["policy_kwargs"] = sb3_migration.migrate_policy_kwargs(data.get("policy_kwargs", {}))
            weights = sb3_migration.migrate_weights(parameters["policy"], release, "gae_lambda" in data)
            if algorithm == "DQN":
                sb3_migration.migrate_dqn_optimizer(parameters["optimizer"], release)
            fields = {
                "version": max_version,
                "algorithm": algorithm,
                "settings": _convert_settings(data, parameters),
            }
            attributes = data | {
                name: self._supplied[name] for name in self._supplied.keys() & INPUT_ATTRIBUTES
            }
            fields["lacks_statistics"] = sb3_internals.lacks_statistics(
                attributes, parameters.get("optimizer")
            )
            return _convert_fields(data) | fields | parameters | {"policy": weights}

    def _decode_entry(self, name: str, entry: Any) -> Any:
        """Decode an entry of SB3's JSON. An unreadable one is `Unavailable`, an error only if needed."""
        if not (isinstance(entry, dict) and ":serialized:" in entry):
            return entry
        if name in self._supplied:
            return Unavailable("it was not read, since the caller supplies it")
        try:
            with wrap_file_errors(f'field "{name}" of {self.name}'):
                return read_pickle(base64.b64decode(entry[":serialized:"]))
        except ModelFileError as error:
            self._unreadable_count += 1
            if (
                isinstance(error.__cause__, UnsafePickleError)
                or self._unreadable_count > MAX_UNREADABLE_FIELDS
            ):
                raise
            return Unavailable(f"its pickle cannot be read ({error.__cause__!r})")

    @override
    @contextlib.contextmanager
    def read_field(self, name: str, *default: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            if self.is_sb3_file:
                stack.enter_context(wrap_file_errors(f'field "{name}" of {self.name}'))
                value = default[0] if default and name not in self else self._document[name]
            else:
                value = stack.enter_context(super().read_field(name, *default))
            yield value | self._replacements[name] if name in self._replacements else value


def read_vec_normalize(path: PathOrFile) -> dict[str, Any]:
    """Read a file from `VecNormalize.save`, and return it in the form of `vec_normalize_state.get_state`."""
    name, content = (
        ("the file", path.read()) if hasattr(path, "read") else (str(path), Path(path).read_bytes())
    )
    with wrap_file_errors(f"the VecNormalize in {name}"):
        if isinstance(state := read_pickle(content), Unavailable):
            raise ValueError(state.reason)
        state = {"norm_obs_keys": None} | state  # SB3 before 1.4 lacks it.
        moments = state["obs_rms"] if state["norm_obs"] else {}
        moments = {"": moments} if "count" in moments and not isinstance(moments["count"], dict) else moments
        description = {
            "settings": {name: state[name] for name in vec_normalize_state.SETTINGS},
            "statistics": {"returns": state["ret_rms"]}
            | {f"obs/{key}": each for key, each in moments.items()},
        }
        vec_normalize_state.validate_state(description)
    return description


def _read_parameters(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the policy's weights, and the state of its optimiser or, for SAC and TD3, of the actor's."""
    parameters = {"policy": read_tensors(archive.read("policy.pth"))}
    if "policy.optimizer.pth" in archive.namelist():
        parameters["optimizer"] = read_tensors(archive.read("policy.optimizer.pth"))
    else:  # The actor's is only evidence for `lacks_statistics`.
        with contextlib.suppress(ModelFileError), wrap_file_errors("the actor's optimiser"):
            parameters["optimizer"] = read_tensors(archive.read("actor.optimizer.pth"))
    return parameters


def _identify_algorithm(data: dict[str, Any], entries: dict[str, Any]) -> str:
    """Return the algorithm's name. `entries` is the JSON that `data` was decoded from."""
    algorithm = next(
        (name for markers, name in ALGORITHM_MARKERS.items() if data.keys() >= {*markers.split()}), None
    )
    if algorithm is None:
        raise ValueError(f"its algorithm is unknown; expected one of {', '.join(ALGORITHM_MARKERS.values())}")
    # MaskablePPO has PPO's fields. A user's own policy may be unknown here, and early files name no buffer.
    for name in {"policy_class", "rollout_buffer_class"} & data.keys() if algorithm == "PPO" else ():
        # SB3 writes a class's attributes beside its pickle, so these serve for one that was not read.
        module = str(entries[name].get("__module__")) if isinstance(entries[name], dict) else ""
        is_subclass = isinstance(data[name], type) and issubclass(data[name], MASKABLE_CLASSES)
        if is_subclass or module.startswith("sb3_contrib.common.maskable."):
            return "MaskablePPO"
    return algorithm


def convert_sb3_space(space: Any) -> Any:
    """Return the space as SB3's models treat it: they ignore `start`, and count every category from 0."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, convert_sb3_space(entry)) for key, entry in space.items()])
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n, dtype=space.dtype or np.int64)
    if isinstance(space, spaces.MultiDiscrete) and space.start.any():
        return spaces.MultiDiscrete(space.nvec, dtype=space.dtype or np.int64)
    return space


def _convert_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a model file, apart from settings and weights, for SB3's attributes `data`."""

    def get_entry(name: str, default: Any) -> Any:
        """Return an optional attribute, or `default` if `save` excluded it or it cannot be read."""
        return default if (value := data.get(name)) is None or isinstance(value, Unavailable) else value

    observation_space, action_space = (
        convert_sb3_space(data.get(name, Unavailable("the file does not hold it"))) for name in SPACE_NAMES
    )
    counters = {name: get_entry(name, 0) for name in COUNTER_KEYS}
    counters["_first_total"] = counters["_total_timesteps"] = int(counters["_total_timesteps"])
    return {
        "env_id": None,
        "budget": None,
        "normalization": None,
        # SB3 has already transposed each space that it treats as an image.
        "spaces": (keep_channel_order(observation_space), action_space, get_entry("n_envs", 1)),
        "counters": {key: counters[name] for name, key in COUNTER_KEYS.items()},
        "episodes": {
            "count": get_entry("_episode_num", 0),
            "infos": get_entry("ep_info_buffer", []),
            "successes": get_entry("ep_success_buffer", []),
        },
        "progress": {
            "n_calls": get_entry("_n_calls", 0),
            "rollout_length": 0,
            "rollout_start": counters["num_timesteps"],
            "exploration_rate": get_entry("exploration_rate", 0.0),
            "exploration_schedule": None,
        },
        "attributes": {
            name: {"value": value} for name, value in data.items() if name not in UNUSED_ATTRIBUTES
        },
    }


def _convert_settings(data: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Return our constructor's arguments for SB3's attributes `data` and its saved `parameters`."""
    policy_class = data.get("policy_class", Unavailable("the file does not hold it"))
    settings = data | {"policy": policy_class, "precision": "float32"}
    settings["stats_window_size"] = data.get("_stats_window_size", 100)
    # SB3's A2C writes its RMSprop into the policy's arguments.
    if isinstance(data["policy_kwargs"], dict):
        settings["use_rms_prop"] = "optimizer_class" in data["policy_kwargs"]
    elif "optimizer" in parameters:
        settings["use_rms_prop"] = "alpha" in parameters["optimizer"]["param_groups"][0]
    buffer_kwargs = data.get("replay_buffer_kwargs") or {}
    if has_default_buffer := data.get("replay_buffer_class") in DEFAULT_BUFFERS:
        settings["replay_buffer_class"] = None
    if has_default_buffer and isinstance(buffer_kwargs, dict):
        other_kwargs = {
            name: value for name, value in buffer_kwargs.items() if name not in ("n_steps", "gamma")
        }
        settings["replay_buffer_kwargs"] = other_kwargs
        settings["n_steps"] = buffer_kwargs.get("n_steps", data.get("n_steps", 1))
    for name in {"learning_rate", "clip_range", "clip_range_vf"} & data.keys():
        value = data[name]
        settings[name] = (
            {"missing": True} if isinstance(value, Unavailable) else schedules.encode_builtin_schedule(value)
        )
    return settings
