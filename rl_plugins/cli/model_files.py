"""Loading and saving the models of runs, and upgrading run directories of earlier releases."""

import dataclasses
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.cli.paths import BEST_MODEL_FILE, MODEL_FILE, SPEC_FILE
from rl_plugins.cli.run_spec import VERSION, RunSpec
from rl_plugins.storage.model_file import open_model_file, read_model_summary
from rl_plugins.storage.zips import wrap_file_errors
from rl_plugins.training.agent import Agent

# ENV_CONFIG is an attribute of the model, saved in its file: a dict of ENV_FIELDS and TRANSFORMING_WRAPPERS.
ENV_CONFIG, TRANSFORMING_WRAPPERS = "env_config", "transforming_wrappers"
ENV_FIELDS = ("env", "env_arguments", "wrappers", "allow_stateful_wrappers")


def store_env_config(model: Agent, spec: RunSpec, transforming_wrappers: list[str]) -> None:
    """Store the env of `spec` in `model`, so that `eval`, `record` and `export` work on a copied file."""
    fields = dataclasses.asdict(spec)
    config = {name: fields[name] for name in ENV_FIELDS}
    setattr(model, ENV_CONFIG, config | {TRANSFORMING_WRAPPERS: transforming_wrappers})


def read_model_spec(path: Path) -> RunSpec:
    """Return the specification of the run that contains `path`, or else the part that the file stores."""
    if path.name in (MODEL_FILE, BEST_MODEL_FILE) and path.with_name(SPEC_FILE).exists():
        return RunSpec.read(path.parent)
    algorithm, config = read_model_summary(path).algorithm.lower(), read_attribute(path, ENV_CONFIG)
    with open_model_file(path) as file, file.read_field("env_id", None) as env_id:
        # Python code may since have given the model another env, by its id.
        if config is None or env_id not in (None, config["env"]):
            return RunSpec(algorithm, env_id or "")
    with wrap_file_errors(f"{ENV_CONFIG} of {path}"):
        return RunSpec.from_fields({"algorithm": algorithm} | {name: config[name] for name in ENV_FIELDS})


def read_attribute(path: Path, name: str) -> Any:
    """Return an attribute that was set on the model in the file `path`, or None."""
    with open_model_file(path) as file, file.read_field("attributes", {}) as attributes:
        return attributes[name]["value"] if name in attributes else None


def load_model(spec: RunSpec, path: Path, **arguments: Any) -> Agent:
    """Load a model of the run `spec`, with all of its preprocessing. `arguments` are those of `load`."""
    return spec.agent_class.load(path, **_get_upgrade_arguments(spec, path) | arguments)


def save_model(model: Agent, path: Path) -> None:
    """Save `model`, without its replay buffer if that does not fit, and elsewhere if `path` is unwritable."""
    if hasattr(type(model), "replay_buffer"):
        try:
            return model.save(path, include=["replay_buffer"])
        except (OSError, MemoryError) as error:
            print(f"Cannot save the replay buffer, so {path} will lack it: {error!r}", file=sys.stderr)
    try:
        return model.save(path, exclude=["replay_buffer"])
    except OSError as error:
        fallback_path = Path(tempfile.gettempdir(), f"rl-plugins-{uuid.uuid4().hex}.zip")
        try:
            model.save(fallback_path, exclude=["replay_buffer"])
        except OSError:
            raise error from None
        raise OSError(f"{error}. The model was saved as {fallback_path}: move it to {path}") from error


def upgrade_run(spec: RunSpec, directory: Path) -> None:
    """Move an older run's preprocessing and ENV_CONFIG into its model files, and update `spec` to match.

    The caller writes run.json afterwards. Until then its bounds apply to each file that is not upgraded.
    """
    if spec.version == VERSION:
        return
    transforming_wrappers = spec.probe_wrappers().transforming
    for path in filter(Path.exists, (directory / BEST_MODEL_FILE, directory / MODEL_FILE)):
        if read_attribute(path, ENV_CONFIG) is None:
            model = load_model(spec, path, device="cpu")
            store_env_config(model, spec, transforming_wrappers)
            model.save(path, exclude=["replay_buffer"] if path.name == BEST_MODEL_FILE else [])
    if spec.version == 2:
        spec.version, spec.action_bounds = VERSION, None


def _get_upgrade_arguments(spec: RunSpec, path: Path) -> dict[str, Any]:
    """Return the arguments of `load` that adopt the VecNormalize and RescaleAction of a version 2 run."""
    if spec.version != 2 or not spec.normalize:
        return {}
    with (
        open_model_file(path) as file,
        file.read_field("settings") as settings,
        file.read_field("spaces") as saved_spaces,
    ):
        if settings.get("normalize"):  # It is upgraded already.
            return {}
        dtype = saved_spaces[1].dtype
    if spec.action_bounds is None:
        return {"normalize": True}
    with wrap_file_errors(f"action_bounds of {path.with_name(SPEC_FILE)}"):
        low, high = np.array(spec.action_bounds, dtype)
        return {"normalize": True, "action_space": spaces.Box(low, high, dtype=dtype)}
