"""Converting one of our agents to an SB3 model."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule

from rl_plugins.experience.envs import EnvSpaces, has_reset_only_steps
from rl_plugins.experience.normalizer import get_normalizer
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.policies.sharing import unshare_target
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage import schedules, structure
from rl_plugins.storage.classes import is_package_class
from rl_plugins.storage.export.sb3_preprocessing import embed_normalizer
from rl_plugins.utils import sb3_internals
from rl_plugins.utils.randomness import RandomStreams
from rl_plugins.utils.torch_internals import strip_compile_prefix


def validate_sb3_spaces(spaces: EnvSpaces) -> None:
    """Raise ValueError if a space has a nonzero `start`, which SB3 ignores."""
    if (
        ObservationLayout(spaces.observation_space).has_nonzero_start
        or ActionLayout(spaces.action_space).start.any()
    ):
        raise ValueError(
            "SB3 counts actions and categories from 0, so it cannot act the same in the spaces "
            f"{spaces.observation_space} and {spaces.action_space}"
        )


def convert_to_sb3[Model: BaseAlgorithm](
    agent: BaseAlgorithm,
    spaces: EnvSpaces,
    algorithm: type[Model],
    settings: dict[str, Any],
    changes: dict[str, Any],
) -> Model:
    """Return an instance of SB3's `algorithm` with `settings` and the agent's weights and counters.

    `changes` is the result of `structure.find_changes` for the agent's policy.
    """
    validate_sb3_spaces(spaces)
    accepted_names = inspect.signature(algorithm).parameters
    # The learning rate is set below, since building the policy would call its schedule.
    settings = copy.deepcopy(
        {n: settings[n] for n in settings if n in accepted_names} | {"learning_rate": 0.0}
    )
    # SB3 would train on the reset steps of next-step autoreset, so it does not get such an env.
    env = None if agent.env is None or has_reset_only_steps(agent.env) else agent.env
    # With a seed, SB3 would seed our env again.
    settings |= {"env": env, "seed": None, "device": agent.device}
    settings["_init_setup_model"] = False
    sb3_model = algorithm(**settings)
    if env is None:
        sb3_model.observation_space, sb3_model.action_space = agent.observation_space, agent.action_space
        sb3_model.n_envs = agent.n_envs
    weights = {strip_compile_prefix(name): tensor for name, tensor in agent.policy.state_dict().items()}
    parameters: dict[str, Any] = copy.deepcopy(
        {"policy": weights, "policy.optimizer": agent.policy.optimizer.state_dict()}
    )
    with RandomStreams(0).use_as_global(agent.device):
        sb3_internals.set_up_model(sb3_model)
        unshare_target(sb3_model.policy)
        sb3_model.policy = structure.apply_changes(sb3_model.policy, changes, parameters)
        sb3_model.set_parameters(parameters, device=agent.device)
        if normalizer := get_normalizer(agent):
            embed_normalizer(sb3_model, normalizer)
        if sb3_model.use_sde:
            cast(ActorCriticPolicy, sb3_model.policy).reset_noise(sb3_model.n_envs)
    lr_schedule = get_exportable_schedule(agent.lr_schedule, agent.policy.optimizer.param_groups[0]["lr"])
    sb3_model.learning_rate = lr_schedule(1.0) if schedules.is_constant(lr_schedule) else lr_schedule
    sb3_model.lr_schedule, sb3_model.seed = FloatSchedule(lr_schedule), agent.seed
    sb3_internals.copy_counters(agent, sb3_model)
    if env_config := getattr(agent, "env_config", None):  # `export_onnx` reads the wrappers from it.
        vars(sb3_model)["env_config"] = copy.deepcopy(env_config)
    if statistics := agent.get_vec_normalize_env():
        if env is None:
            statistics = vec_normalize_state.make_vec_normalize(
                vec_normalize_state.get_state(statistics), spaces
            )
        sb3_internals.set_vec_normalize(sb3_model, statistics)
    if class_names := sorted(
        set(_find_package_classes([settings, list(map(type, sb3_model.policy.modules()))]))
    ):
        warnings.warn(
            f"SB3 can load this model only where rl_plugins is installed, for its {', '.join(class_names)}",
            stacklevel=4,
        )
    return sb3_model


def get_exportable_schedule(schedule: Schedule, last_value: float) -> Schedule:
    """Return `schedule`, or warn and return the constant `last_value` if it is a MissingSchedule."""
    if not schedules.is_missing(schedule):
        return schedule
    warnings.warn(
        f"the file could not hold a schedule, so SB3 keeps to its last value of {last_value:g}", stacklevel=3
    )
    return ConstantSchedule(float(last_value))


def _find_package_classes(value: object) -> Iterator[str]:
    """Yield the name of each class of rl_plugins in `value` or in its nested containers."""
    if isinstance(value, type) and is_package_class(value):
        yield value.__name__
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _find_package_classes(part)
