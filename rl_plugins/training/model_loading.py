"""Building a model from a model file and the arguments of `load`."""

import contextlib
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.envs import MAX_ENVS, AnyEnv, EnvSpaces
from rl_plugins.storage import schedules, structure
from rl_plugins.storage.archive import ArchiveReader, PathOrFile
from rl_plugins.storage.model_file import open_model_file
from rl_plugins.storage.optimizers import load_optimizer
from rl_plugins.storage.sb3_files import SPACE_NAMES, ModelReader, convert_sb3_space
from rl_plugins.storage.values import Unavailable, find_unavailable
from rl_plugins.storage.weights import limit_parameter_count
from rl_plugins.storage.zips import wrap_file_errors
from rl_plugins.training import load_overrides, user_attributes
from rl_plugins.training.settings import is_assignable
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins_envs import checks


class LoadableModel(Protocol):
    """The part of `Agent` that loading uses."""

    name: ClassVar[str]
    on_policy: ClassVar[bool]
    scheduled: ClassVar[tuple[str, ...]]
    also_loadable: ClassVar[tuple[str, ...]]
    policy: BasePolicy
    env: VecEnv | None
    seed: int | None
    num_timesteps: int

    def set_env(self, env: AnyEnv) -> None: ...

    def _setup_model(self) -> None: ...

    def _restore_state(
        self, file: ModelReader, overrides: dict[str, Any], vec_normalize: PathOrFile | None
    ) -> None: ...

    def _restore_file_fields(self, file: ArchiveReader, overrides: dict[str, Any]) -> None: ...


def load_model[Model: LoadableModel](
    cls: type[Model],
    path: PathOrFile,
    env: AnyEnv | None,
    device: str | torch.device,
    custom_objects: dict[str, Any],
    vec_normalize: PathOrFile | None,
    keywords: dict[str, Any],
) -> Model:
    """Build a model of class `cls` from a file. The arguments are those of `Agent.load`."""
    overrides = load_overrides.merge_overrides(keywords, custom_objects, (*cls.also_loadable, *cls.scheduled))
    supplied = load_overrides.convert_to_sb3_names(overrides)
    # A subclass's argument may have the same name as one of SB3's attributes.
    subclass_arguments = {
        name: overrides.pop(name) for name in user_attributes.list_subclass_arguments(cls) & overrides.keys()
    }
    load_overrides.drop_unused_overrides(overrides, user_attributes.list_setting_names(cls))
    state = load_overrides.pop_state_overrides(overrides, "exploration_schedule" in cls.also_loadable)
    if "n_envs" in overrides:  # As in SB3, a supplied env takes precedence.
        overrides["n_envs"] = checks.validate_int("n_envs", overrides["n_envs"], 1, MAX_ENVS)
    custom_env, custom_device = overrides.pop("env", None), overrides.pop("device", "auto")
    env, device = custom_env if env is None else env, custom_device if device == "auto" else device
    replay_buffer = None if cls.on_policy else overrides.pop("replay_buffer", None)
    overrides |= subclass_arguments
    with open_model_file(path, supplied) as file:
        for field, entries in state.items():
            file.replace_entries(field, entries)
        if file.is_sb3_file:
            overrides |= {
                name: convert_sb3_space(overrides[name]) for name in SPACE_NAMES if name in overrides
            }
        model = _build_model(cls, file, device, overrides)
        model._restore_state(file, overrides, vec_normalize)
        if env is not None:
            model.set_env(env)
        model._restore_file_fields(file, overrides)
    if replay_buffer is not None:
        setattr(model, "replay_buffer", replay_buffer)  # noqa: B010  On-policy models have none.
    if model.env is not None and model.seed is not None:
        # Reusing the original seed would repeat the run's first episodes.
        sequence = np.random.SeedSequence([model.seed, model.num_timesteps])
        model.env.seed(int(sequence.generate_state(1)[0]) // 4 if model.num_timesteps else model.seed)
    return model


def _build_model[Model: LoadableModel](
    cls: type[Model], file: ModelReader, device: str | torch.device, overrides: dict[str, Any]
) -> Model:
    """Return a model with the file's settings, weights, optimiser and user attributes, and `overrides`."""
    with file.read_field("algorithm") as name:
        if name != cls.name:
            raise ValueError(f"it is a {name} model, not {cls.name}")
    with file.read_field("settings") as settings:
        if file.is_sb3_file:
            settings = user_attributes.get_setting_defaults(cls) | settings
        settings = {"masked": False, "normalize": False} | settings  # Older files lack these.
        if file.version == 1:
            settings["precision"] = "float32"
        settings = {name: settings[name] for name in user_attributes.list_setting_names(cls)}
        settings |= {
            name: schedules.decode_schedule(settings[name], name)
            for name in ("learning_rate", *cls.scheduled)
        }
    with file.read_field("constructor", None) as call:
        if call is not None and call["class"] != cls.__name__:
            call = None
        subclass_names = _list_added_arguments(cls, call)
    attribute_names = overrides.keys() - {
        *settings,
        *subclass_names,
        *SPACE_NAMES,
        "n_envs",
        *cls.also_loadable,
    }
    if attribute_names:
        with file.read_field("attributes", {}) as attributes:
            unknown = attribute_names - attributes.keys()
        if unknown:
            raise TypeError(f"{cls.__name__} has no setting named {', '.join(sorted(unknown))}")
    with file.read_field("spaces") as (observation_space, action_space, _):
        required = settings | {"observation_space": observation_space, "action_space": action_space}
    unavailable = {
        name: placeholder for name, value in required.items() if (placeholder := find_unavailable(value))
    }
    for name in sorted(unavailable.keys() - overrides.keys()):
        raise ModelFileError(
            f"cannot load {name} of {file.name}: {unavailable[name].reason}. Pass {name}= to load"
        )

    try:
        model = _build_from_settings(cls, file, settings, call, device, overrides)
    except ModelFileError as error:
        supplied_names = [*overrides, *(() if device == "auto" else ["device"])]
        if not supplied_names:
            raise
        if not unavailable:  # This raises ModelFileError if the file itself is invalid.
            _build_from_settings(
                cls,
                file,
                settings,
                call,
                "auto",
                {name: overrides[name] for name in subclass_names & overrides.keys()},
            )
        cause = error.__cause__
        raise ValueError(
            f"{file.name} cannot be loaded with the given {', '.join(supplied_names)}: {cause}"
        ) from cause
    for name in attribute_names:
        setattr(model, name, overrides[name])
    return model


def _list_added_arguments(cls: type, call: dict[str, Any] | None) -> set[str]:
    """Return the names of the constructor's arguments that a user's subclass has added."""
    return {*(call["own"] if call else ()), *user_attributes.list_subclass_arguments(cls)}


def _build_from_settings[Model: LoadableModel](
    cls: type[Model],
    file: ArchiveReader,
    saved_settings: dict[str, Any],
    call: dict[str, Any] | None,
    device: str | torch.device,
    overrides: dict[str, Any],
) -> Model:
    """Construct a model from `saved_settings` and `overrides`, and load the file's parameters into it."""
    with file.read_field("spaces") as (observation_space, action_space, n_envs):
        n_envs = checks.validate_int("the number of envs", overrides.get("n_envs", n_envs), 1, MAX_ENVS)
        supplied_spaces = {name: overrides[name] for name in SPACE_NAMES if name in overrides}
        spaces = EnvSpaces(observation_space, action_space, n_envs)
        unread_spaces = {
            name: new
            for name, new in supplied_spaces.items()
            if isinstance(getattr(spaces, name), Unavailable)
        }
        spaces = (
            spaces._replace(**unread_spaces).replace_bounds(**supplied_spaces) if supplied_spaces else spaces
        )
    with file.read_field("policy") as weights:
        size_limit = limit_parameter_count(
            {name: torch.as_tensor(tensor) for name, tensor in weights.items()}
        )
    argument_names = {*saved_settings, *_list_added_arguments(cls, call)}
    settings = saved_settings | {name: new for name, new in overrides.items() if name in argument_names}
    with (
        lock_global_generators(),
        wrap_file_errors(f'field "settings" of {file.name}'),
        contextlib.nullcontext() if "policy_kwargs" in overrides else size_limit,
    ):
        model = _call_constructor(cls, settings | {"env": spaces, "device": device}, call, overrides)
    with file.read_field("optimizer") as state, file.read_field("changes", {}) as changes:
        parameters = {"policy": weights, "policy.optimizer": state}
        vars(model)["policy"] = structure.apply_changes(model.policy, changes, parameters)
    with wrap_file_errors(f'field "policy" of {file.name}'):
        structure.load_weights(model.policy, weights)
    with wrap_file_errors(f'field "optimizer" of {file.name}'):
        load_optimizer(model.policy.optimizer, state)
    if "policy_kwargs" in overrides:  # Loading the state has reverted any new optimiser options.
        old, new = (_get_optimizer_kwargs(each["policy_kwargs"]) for each in (saved_settings, settings))
        defaults = model.policy.optimizer.defaults
        for group in model.policy.optimizer.param_groups:
            group |= {name: defaults[name] for name in (old.keys() | new.keys()) & defaults.keys()}
    for name in ("env_id", "budget"):
        with file.read_field(name) as value:
            setattr(model, name, value)
    with file.read_field("attributes", {}) as attributes:
        user_attributes.restore_attributes(model, attributes, overrides)
    return model


def _get_optimizer_kwargs(policy_kwargs: object) -> dict[str, Any]:
    return (policy_kwargs.get("optimizer_kwargs") if isinstance(policy_kwargs, dict) else None) or {}


def _call_constructor[Model: LoadableModel](
    cls: type[Model], arguments: dict[str, Any], call: dict[str, Any] | None, overrides: dict[str, Any]
) -> Model:
    """Instantiate `cls`. A subclass gets the arguments of its saved `call`, and the rest are assigned."""
    assignments: dict[str, Any] = {}
    if call is not None:
        assignable = {name for name in arguments if is_assignable(cls, name)}
        passed_names = {*call["names"], "env", *overrides.keys() - (assignable - {"seed"})}
        passed_names |= set() if arguments["device"] == "auto" else {"device"}
        assignments = {name: arguments[name] for name in assignable - passed_names}
        arguments = {name: value for name, value in arguments.items() if name in passed_names}
        arguments |= user_attributes.restore_arguments(call["own"], overrides)
    learning_rate = (arguments | assignments)["learning_rate"]
    if schedules.is_missing(learning_rate) and "learning_rate" in arguments:  # The policy would call it.
        arguments = arguments | {"learning_rate": 0.0}
        assignments = assignments | {"learning_rate": learning_rate}
    model = cls(**arguments)
    if "policy" not in vars(model):
        model._setup_model()
    for name, value in assignments.items():
        setattr(model, name, value)
    return model
