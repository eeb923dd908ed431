"""Converting demonstrations in other formats to the arguments of `Demonstrations`."""

import contextlib
import functools
import math
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from gymnasium import spaces

from rl_plugins.imitation.unread_boundaries import find_boundary_column, has_all_boundaries
from rl_plugins.imitation.validation import StepLocator, concatenate_steps, get_length, select_steps
from rl_plugins.storage.csv_table import LINE, NoHeaderError, normalize_column_name, read_header, read_table
from rl_plugins.storage.zips import get_file_size, read_array, validate_expansion, wrap_file_errors
from rl_plugins_envs import optional

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_CSV_BYTES, MAX_NPZ_EXPANSION = 2**30, 2**34
MAX_NPY_HEADER_BYTES = 256
# Our names, and those of Gymnasium, SB3, D4RL, Minari and `imitation`.
FIELD_ALIASES = {
    "observations": "observations observation obs states state",
    "actions": "actions action acts act",
    "next_observations": "next_observations next_observation next_obs next_states next_state",
    "rewards": "rewards reward rews rew",
    "terminated": "terminated terminations termination terminals terminal is_terminal is_terminated",
    "truncated": "truncated truncations truncation timeouts timeout is_truncated",
    "dones": "dones done is_done is_last",
    "episodes": "episodes episode episode_id episode_index episode_idx",
    "episode_starts": "episode_starts episode_start is_first",
    "steps": "steps step",
}
FIELD_BY_ALIAS = {
    spelling: name for name, spellings in FIELD_ALIASES.items() for spelling in spellings.split()
}
FLAG_FIELDS = ("terminated", "truncated", "dones", "episode_starts")
BOUNDARY_FIELDS = ("episodes", "steps", *FLAG_FIELDS)


def flatten_episodes(episodes: Iterable[Any]) -> dict[str, Any]:
    """Concatenate `episodes` into one array for each field, with the episode indices as labels."""
    converted: list[dict[str, Any]] = []
    for index, episode in enumerate(episodes):
        try:
            converted.append(_convert_episode(episode))
        except (ValueError, TypeError) as error:
            raise ValueError(f"episode {index}: {error}") from None
    if not converted:
        raise ValueError("there are no episodes")
    arrays = {"episodes": np.arange(len(converted)).repeat([len(steps["actions"]) for steps in converted])}
    for name in {name for steps in converted for name in steps}:
        is_present = [name in steps for steps in converted]
        if name == "next_observations" and not all(is_present):  # Kept only if all episodes have them.
            continue
        if not all(is_present):
            raise ValueError(
                f"episode {is_present.index(True)} has {name}, and episode {is_present.index(False)} has none"
            )
        shapes = [repr(_get_step_shape(steps[name])) for steps in converted]
        if mismatch_index := next((i for i, shape in enumerate(shapes) if shape != shapes[0]), 0):
            raise ValueError(
                f"the shape of {name} is {shapes[mismatch_index]} in episode {mismatch_index}, and "
                f"{shapes[0]} in episode 0"
            )
        arrays[name] = concatenate_steps([steps[name] for steps in converted])
    return arrays


def read_npz(path: Path) -> dict[str, Any]:
    """Return the known arrays in a .npz. Other arrays are only searched for episode boundaries."""
    size = get_file_size(path)
    with wrap_file_errors(str(path)), zipfile.ZipFile(path) as contents:
        validate_expansion(contents, size, MAX_NPZ_EXPANSION)
        keys = _match_field_names(name.removesuffix(".npy") for name in contents.namelist())
        arrays = {name: read_array(contents, f"{key}.npy") for name, key in keys.items()}
        if not has_all_boundaries(arrays) and (key := _find_boundary_array(contents, keys.values(), arrays)):
            raise ValueError(
                f"its array {key!r} seems to mark episodes, but has an unknown name. Save it as one of "
                f"{', '.join(BOUNDARY_FIELDS)}, with an entry for each step, or leave it out"
            )
        return _resolve_step_numbering(arrays, "step {}".format)


def _find_boundary_array(
    contents: zipfile.ZipFile, known_keys: Collection[str], arrays: dict[str, Any]
) -> str | None:
    """Return the name of an unknown array that marks episode boundaries which `arrays` lack, or None."""
    step_count, unread = get_length(arrays["actions"]), {}
    if step_count < 2 or any(
        arrays[name].size != step_count for name in arrays.keys() & {*FLAG_FIELDS, "steps"}
    ):
        return None  # `Demonstrations` reports such arrays.
    termination_count = np.count_nonzero(arrays.get("terminated", 0))
    for member in contents.infolist():
        key = member.filename.removesuffix(".npy")
        if key in known_keys or member.file_size > 8 * step_count + MAX_NPY_HEADER_BYTES:
            continue
        with contextlib.suppress(ValueError):  # A pickle is refused before it is read.
            values = read_array(contents, member.filename).ravel()
            if values.size == step_count and values.dtype.kind in "biuf":
                unread[key] = pl.Series(values.astype(float))
            elif (
                values.dtype.kind in "iu"
                and values.size > termination_count + 1
                and step_count in (values.sum(), values[-1])
            ):
                return key  # the episodes' lengths, or their ends
    return find_boundary_column(arrays, unread)


def read_csv(
    path: Path, observation_space: spaces.Space, action_space: spaces.Space, user_columns: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `Demonstrations` in a CSV. `user_columns` has the file's headers by field."""
    if isinstance(observation_space, spaces.Dict):
        raise ValueError("a CSV cannot hold Dict observations")
    if (size := path.stat().st_size) > MAX_CSV_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and a CSV may have {MAX_CSV_BYTES:,}: use a .npz")
    shapes: dict[str, tuple] = dict.fromkeys(FIELD_ALIASES, ())
    shapes |= dict.fromkeys(("observations", "next_observations"), observation_space.shape or ())
    shapes["actions"] = action_space.shape or ()
    columns = {name: [f"{name}_{i}" for i in range(math.prod(shape))] for name, shape in shapes.items()}
    renamed: dict[str, str] = {}
    accepts_unread_boundaries = False
    for name, user_names in user_columns.items():
        if user_names is None and FIELD_BY_ALIAS.get(name) == "episodes":
            accepts_unread_boundaries = True
            continue
        user_names = (
            [user_names] if isinstance(user_names, str) else list(() if user_names is None else user_names)
        )
        field_columns = columns.get(FIELD_BY_ALIAS.get(name, ""), [])
        if not field_columns or len(user_names) not in (1, len(field_columns)):
            raise ValueError(
                f"columns= gives {len(user_names)} names for {name!r}, which takes {len(field_columns)}"
            )
        renamed |= dict(zip(map(normalize_column_name, user_names), field_columns, strict=False))

    requested = [column for group in columns.values() for column in group]
    rename = functools.partial(_normalize_column_names, path, columns, renamed)
    required = [columns["actions"][0], columns["observations"][0]]
    try:
        table = read_table(
            path, required, requested, rename, is_complete=True, text_columns=columns["episodes"]
        )
    except NoHeaderError as error:
        hint = 'Say which of them hold what, as in columns={"obs": [...], "action": [...]}, or with --columns'
        raise NoHeaderError(
            f"{str(error).replace('_0 and ', ' and ').replace('_0. ', '. ')}. {hint}"
        ) from None
    if not len(lines := table[LINE].to_numpy()):
        raise ValueError(f"{path} has no steps under its header")
    arrays = {}
    for name, group in columns.items():
        if present := [column for column in group if column in table.columns]:
            # Users often fill in only the rows where a flag is set.
            cells = table.select(present).fill_null(0) if name in FLAG_FIELDS else table.select(present)
            arrays[name] = _read_column_values(path, name, cells, len(group), lines).reshape(
                len(lines), *shapes[name]
            )
    if not (accepts_unread_boundaries or has_all_boundaries(arrays)):
        _reject_unread_boundaries(path, required, rename, arrays, lines)

    def locate_step(step: int) -> str:
        return f"line {lines[step]} of {path}"

    return _resolve_step_numbering(arrays, locate_step) | {"_locate_step": locate_step}


def _reject_unread_boundaries(
    path: Path, required: list[str], rename: Callable, arrays: dict[str, Any], lines: np.ndarray
) -> None:
    """Raise ValueError if an unknown column marks episode boundaries that `arrays` lack.

    `rename` puts the name of each unknown column in parentheses.
    """
    header = read_header(path, required, rename)
    unknown = [name for name in header if name.startswith("(") and header.count(name) == 1]
    if not unknown:
        return
    table = read_table(
        path, required, [*required, *unknown], rename, is_complete=True, text_columns=[*required, *unknown]
    )
    table = table.filter(pl.col(LINE).is_in(lines.tolist()))
    unread = {name[1:-1]: table[name] for name in unknown}
    if (name := find_boundary_column(arrays, unread)) is not None:
        raise ValueError(
            f"the column {name!r} of {path} seems to mark episodes, but has an unknown name. Say which of "
            f"{', '.join(BOUNDARY_FIELDS)} it holds, as in columns={{'dones': {name!r}}} or with --columns. "
            "If it is none of them, give columns={'episodes': None} or --columns episodes=none"
        )


def _read_column_values(
    path: Path, name: str, cells: pl.DataFrame, size: int, lines: np.ndarray
) -> np.ndarray:
    """Return a [step, size] array from `size` columns of numbers, or from one column of arrays."""
    for column in cells:
        for row in column.is_null().arg_true().head(1):
            raise ValueError(f"line {lines[row]} of {path} has no value for {name}")
    if cells.dtypes == [pl.List(pl.Float64)]:
        sizes = cells.to_series().list.len()
        for row in (sizes != size).arg_true().head(1):
            raise ValueError(
                f"line {lines[row]} of {path} has {sizes[row]} {name}, and this env needs {size}"
            )
        return cells.to_series().list.to_array(size).to_numpy()
    if cells.width != size or pl.List(pl.Float64) in cells.dtypes:
        raise ValueError(f"{path} has {cells.width} columns of {name}, and this env needs {size}")
    return cells.to_numpy(writable=True)


def load_minari_dataset(dataset: Any) -> Any:
    """Load the local Minari dataset with the id `dataset`, or return `dataset` if it is not a string."""
    if not isinstance(dataset, str):
        return dataset
    optional.require_feature("Minari")
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    directory = get_dataset_path(dataset) / "data"
    if not directory.is_dir():
        raise FileNotFoundError(f"there is no Minari dataset {dataset} on this machine: download it first")
    # To find missing spaces, Minari would make the env that the file names, and so run its code.
    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(directory).keys():
        raise ValueError(
            f"{dataset} does not state its spaces. If you trust it, pass minari.load_dataset's result"
        )
    return minari.load_dataset(dataset)


def _match_field_names(keys: Iterable[str]) -> dict[str, str]:
    """Return the key in `keys` for each field that one of them is an alias of."""
    key_by_field: dict[str, str] = {}
    for key in (keys := list(keys)):
        name = FIELD_BY_ALIAS.get(normalize_column_name(key))
        if name and key_by_field.setdefault(name, key) != key:
            raise ValueError(f"both {key_by_field[name]!r} and {key!r} could be the {name}")
    if missing := {"observations", "actions"} - key_by_field.keys():
        raise ValueError(f"it has no {' and no '.join(sorted(missing))}, only {', '.join(keys) or 'nothing'}")
    return key_by_field


def _convert_episode(episode: Any) -> dict[str, Any]:
    """Return the arrays of one episode, which is a mapping or an object, by our field names."""
    # The `terminal` of `imitation`'s trajectories is also true at a time limit.
    fields = episode if isinstance(episode, Mapping) else vars(episode)
    fields = {key: value for key, value in fields.items() if key != "terminal"}
    values_by_field = {
        name: fields[key] for name, key in _match_field_names(fields).items() if fields[key] is not None
    }
    obs, actions = values_by_field["observations"], np.asarray(values_by_field["actions"])
    if len(obs) and not isinstance(obs, Mapping) and isinstance(obs[0], Mapping):
        obs = {key: [step[key] for step in obs] for key in obs[0]}
    obs = (
        {key: np.asarray(part) for key, part in obs.items()} if isinstance(obs, Mapping) else np.asarray(obs)
    )
    step_count = len(actions)
    obs_counts = {len(part) for part in (obs.values() if isinstance(obs, dict) else [obs])}
    if not step_count or obs_counts not in ({step_count}, {step_count + 1}):
        raise ValueError(
            f"it has {step_count} actions and {max(obs_counts)} observations; expected {step_count} or "
            f"{step_count + 1} observations, and at least one action"
        )
    steps = {"observations": select_steps(obs, slice(step_count)), "actions": actions}
    if obs_counts == {step_count + 1}:
        steps["next_observations"] = select_steps(obs, slice(1, None))
    for name in values_by_field.keys() & {"rewards", "terminated"}:
        values = np.asarray(values_by_field[name])
        steps[name] = (
            np.r_[np.zeros(step_count - 1), values] if name == "terminated" and not values.ndim else values
        )
        if steps[name].shape[:1] != (step_count,):
            raise ValueError(f"it has {step_count} actions, and {name} of shape {values.shape}")
    return steps


def _get_step_shape(values: Any) -> Any:
    return (
        {key: _get_step_shape(values[key]) for key in sorted(values)}
        if isinstance(values, dict)
        else values.shape[1:]
    )


def _resolve_step_numbering(arrays: dict[str, Any], locate_step: StepLocator) -> dict[str, Any]:
    """Replace "episode_starts" and "steps" in `arrays` by episode labels, and validate the steps' order."""
    starts, steps = arrays.pop("episode_starts", None), arrays.pop("steps", None)
    if starts is not None:
        arrays.setdefault("episodes", np.cumsum(starts != 0))
    if steps is not None and len(steps):
        is_increasing = np.diff(steps) > 0
        if not arrays.keys() & {"episodes", *FLAG_FIELDS}:
            arrays["episodes"] = np.r_[0, np.cumsum(~is_increasing)]
        is_new_episode = arrays["episodes"][1:] != arrays["episodes"][:-1] if "episodes" in arrays else False
        for flag in arrays.keys() & FLAG_FIELDS:
            is_new_episode = is_new_episode | (arrays[flag][:-1] != 0)
        if len(invalid_indices := np.flatnonzero(~(is_increasing | is_new_episode))):
            raise ValueError(
                f"the step number does not increase at {locate_step(invalid_indices[0] + 1)}: sort the steps"
            )
    return arrays


def _normalize_column_names(
    path: Path, columns: dict[str, list[str]], renamed: dict[str, str], names: list[str]
) -> list[str]:
    """Return our name for each header in `names`, with unknown headers in parentheses.

    For example, obs, obs0, obs[0] and Observation 1 become observations_0 if they are the field's first
    column.
    """
    groups: dict[str, list[tuple[int, int]]] = {}
    renamed_fields = {column.rpartition("_")[0] for column in renamed.values()}
    for index, name in enumerate(names):
        parts = re.fullmatch(r"(.*?)[_.\[]*(\d*)\]?", name)
        if (
            parts
            and name not in renamed
            and (field := FIELD_BY_ALIAS.get(parts[1]))
            and field not in renamed_fields
        ):
            groups.setdefault(field, []).append((int(parts[2] or 0), index))
    normalized = [renamed.get(name, f"({name})") for name in names]
    for field, members in groups.items():
        first_number = min(min(members)[0], 1)
        for number, index in members:
            normalized[index] = f"{field}_{number - first_number}"
    is_header = {columns["observations"][0], columns["actions"][0]} <= set(normalized)
    for field, members in groups.items():
        if is_header and len(members) not in (1, len(columns[field])):  # One column may hold arrays.
            raise ValueError(
                f"{path} has {len(members)} columns of {field}, and this env needs {len(columns[field])}"
            )
    return normalized
