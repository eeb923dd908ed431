"""Spaces that the agents refuse, and the wrappers that convert them.

`ObservationLayout` imports torch, so its rule is restated here. tests/env_check/test_check_spaces.py compares
the two.
"""

from gymnasium import spaces

from rl_plugins.env_check.random_rollout import is_numeric
from rl_plugins.spaces.actions import ActionLayout

# SB3 stores a Dict's extractors in a torch ModuleDict, which refuses the names of its own attributes.
RESERVED_KEYS = (
    *("", "keys", "values", "items", "update", "pop", "clear", "training", "train", "eval", "forward"),
    *("type", "to", "float", "double", "half", "cpu", "cuda", "apply", "compile"),
    *("children", "modules", "parameters", "buffers"),
)
CUSTOM_WRAPPER = "Convert it to a Box of numbers in a subclass of `gym.{}`."


def describe_unsupported_observations(space: spaces.Space) -> str:
    """Return the evidence, or "" if the agents accept the observation space."""
    if not isinstance(space, spaces.Dict):
        return "" if _is_supported_entry(space) else f"The observation space is {space}."
    return " ".join(
        f"obs[{key!r}] has the space {entry}."
        if _is_valid_key(key)
        else f"The key {key!r} is not a valid name for a torch module."
        for key, entry in space.items()
        if not (_is_valid_key(key) and _is_supported_entry(entry))
    )


def suggest_observation_wrappers(space: spaces.Space) -> str:
    calls = []
    if isinstance(space, spaces.Dict):
        keys = [key for key, entry in space.items() if is_numeric(entry)]
        if 0 < len(keys) < len(space):
            calls.append(("FilterObservation", repr(keys)))
            space = spaces.Dict([(key, space[key]) for key in keys])
    if not is_numeric(space):
        return CUSTOM_WRAPPER.format("ObservationWrapper")
    if describe_unsupported_observations(space):
        calls.append(("FlattenObservation", ""))
    code, options = "env", ""
    for name, arguments in calls:
        code = f"gym.wrappers.{name}({code}{arguments and ', '}{arguments})"
        options += f' "{name}({arguments})"' if arguments else f" {name}"
    return f"Use `env = {code}`, or `--wrapper{options}`."


def describe_unsupported_actions(space: spaces.Space) -> str:
    """Return the evidence, or "" if the agents accept the action space."""
    try:
        ActionLayout(space)
    except ValueError:
        return f"The action space is {space}."
    return ""


def suggest_action_wrapper(space: spaces.Space) -> str:
    if not is_numeric(space):
        return CUSTOM_WRAPPER.format("ActionWrapper")
    return "Use `env = rl_plugins.FlattenAction(env)`, or `--wrapper FlattenAction`."


def _is_valid_key(key: object) -> bool:
    return isinstance(key, str) and "." not in key and key not in RESERVED_KEYS


def _is_supported_entry(space: spaces.Space) -> bool:
    if isinstance(space, spaces.MultiDiscrete):
        return len(space.shape) == 1
    has_axes = isinstance(space, spaces.Box | spaces.MultiBinary) and bool(space.shape)
    return has_axes or isinstance(space, spaces.Discrete)
