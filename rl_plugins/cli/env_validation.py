"""Validation of a new run against its env: action masks, evaluation spaces and wrappers."""

import contextlib
from typing import NamedTuple, Self

import gymnasium as gym

from rl_plugins.cli.episodes import validate_game_arguments
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.wrapper_probe import has_custom_wrappers
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.masks import MASK_METHOD


class EnvProperties(NamedTuple):
    """What the set-up of a run reads from its env. One instance serves, since an env may be slow to make."""

    spaces: EnvSpaces
    has_masks: bool
    has_illegal_actions: bool
    has_custom_wrappers: bool

    @classmethod
    def from_env(cls, env: gym.Env) -> Self:
        return cls(
            EnvSpaces(env.observation_space, env.action_space, 1),
            env.has_wrapper_attr(MASK_METHOD),
            has_illegal_actions(env),
            has_custom_wrappers(env),
        )


def inspect_env(spec: RunSpec) -> EnvProperties:
    """Make one env of `spec`, read its properties, and close it."""
    with contextlib.closing(spec.make_env()) as env:
        return EnvProperties.from_env(env)


def has_illegal_actions(env: gym.Env) -> bool:
    """Return whether `env` has action masks, unless it declares that they only mark duplicate actions."""
    if not env.has_wrapper_attr(MASK_METHOD):
        return False
    owner = getattr(env.get_wrapper_attr(MASK_METHOD), "__self__", None)
    return getattr(owner, "masks_mark_illegal_actions", True)


def validate_masks(spec: RunSpec, properties: EnvProperties, is_masked: bool) -> None:
    """Refuse to train a model that would take illegal actions, unless the user has asked for that."""
    name = spec.agent_class.name
    if spec.ignore_masks and is_masked:
        raise ValueError(f"--ignore-masks contradicts this {name}, which applies action masks")
    is_opted_out = spec.ignore_masks or spec.settings.get("masked") is False
    if properties.has_illegal_actions and not (is_masked or is_opted_out):
        raise ValueError(
            f"{spec.env} has {MASK_METHOD}(), and this {name} would take illegal "
            "actions: train a new ppo or dqn, which apply the masks, or add --ignore-masks"
        )


def validate_eval_env(spec: RunSpec, properties: EnvProperties) -> None:
    """Refuse `spec.eval_env_arguments` if the env rejects them, or if they change its spaces."""
    if not spec.eval_env_arguments:
        return
    validate_game_arguments(spec.env, spec.eval_env_arguments)
    with contextlib.closing(spec.make_env(**spec.eval_env_arguments)) as env:
        eval_spaces = EnvSpaces(env.observation_space, env.action_space, 1)
    try:
        properties.spaces.validate_env(eval_spaces)
    except ValueError as error:
        raise ValueError(f"--eval-env-arg must keep the spaces of the training env. {error}") from None
