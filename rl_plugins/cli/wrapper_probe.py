"""Classification of an env's wrappers, from a short random rollout.

The calls into each layer are recorded. A wrapper is transforming unless it passes on the same observation
and action objects that it receives. It is stateful if two replays of the same episodes through it differ.
The replays do not step the env, so the result also holds for an env that is not reproducible from its seed.
"""

import contextlib
import copy
import itertools
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_plugins.experience.env_wrappers import iter_env_layers
from rl_plugins.experience.masks import MASK_METHOD
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.randomness import RandomStreams

SEED, MAX_STEPS, MAX_SECONDS = 2**31 + 1, 500, 1.0
CPU = torch.device("cpu")
DEFAULT_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


class WrapperEffects(NamedTuple):
    """Class names of wrappers, outermost first."""

    transforming: list[str]  # of those added to the registered env
    stateful: list[str]  # of all, the registration's included


class _RecordedCall(NamedTuple):
    method: str  # "reset" or "step"
    args: tuple
    kwargs: dict[str, Any]
    result: tuple
    originals: tuple  # the action and observation objects, of which `args` and `result` hold copies


def has_custom_wrappers(env: gym.Env) -> bool:
    """Return whether `env` has a wrapper other than those that `gym.make` adds by default."""
    return any(type(wrapper) not in DEFAULT_WRAPPERS for wrapper in list(iter_env_layers(env))[:-1])


def probe_wrappers(make_env: Callable[[], gym.Env], wrap_env: Callable[[gym.Env], gym.Env]) -> WrapperEffects:
    """Probe the wrappers of `wrap_env(make_env())`. The envs that it makes are closed."""
    with (
        RandomStreams(SEED).use_as_global(CPU),
        contextlib.closing(wrap_env(registered_env := make_env())) as env,
    ):
        if not has_custom_wrappers(env):
            return WrapperEffects([], [])
        stack = list(iter_env_layers(env))
        call_pairs = list(itertools.pairwise(_record_rollout(stack)))
        added_wrappers = stack[: len(stack) - len(list(iter_env_layers(registered_env)))]
        transforming = [
            type(wrapper).__name__
            for wrapper, calls in zip(added_wrappers, call_pairs, strict=False)
            if _is_transforming(wrapper, *calls)
        ]
    with RandomStreams(SEED).use_as_global(CPU), contextlib.closing(wrap_env(make_env())) as env:
        with contextlib.suppress(Exception):
            env.unwrapped.reset(seed=SEED)  # A wrapper may read the attributes that this sets.
        stateful = [
            type(wrapper).__name__
            for wrapper, calls in zip(iter_env_layers(env), call_pairs, strict=False)
            if isinstance(wrapper, gym.Wrapper) and _is_stateful(wrapper, *calls)
        ]
    return WrapperEffects(transforming, stateful)


def _record_rollout(stack: list[gym.Env]) -> list[list[_RecordedCall]]:
    """Take random actions, and return the calls into each layer of `stack`."""

    def record_method(layer: gym.Env, method: str, calls: list[_RecordedCall]) -> None:
        function = getattr(layer, method)

        def call_and_record(*args: Any, **kwargs: Any) -> tuple:
            args_copy, kwargs_copy = copy_data((args, kwargs))
            result = function(*args, **kwargs)
            calls.append(_RecordedCall(method, args_copy, kwargs_copy, copy_data(result), (*args, result[0])))
            return result

        setattr(layer, method, call_and_record)

    recordings: list[list[_RecordedCall]] = [[] for _ in stack]
    for (layer, calls), method in itertools.product(zip(stack, recordings, strict=True), ("reset", "step")):
        record_method(layer, method, calls)
    env, action_space = stack[0], copy.deepcopy(stack[0].action_space)
    action_space.seed(SEED)
    # An env's error ends the rollout. The check and training report it, with their own context.
    with contextlib.suppress(Exception):
        env.reset(seed=SEED)
        deadline = time.monotonic() + MAX_SECONDS
        for _ in range(MAX_STEPS):
            if any(env.step(_sample_legal_action(env, action_space))[2:4]):
                env.reset()
            if time.monotonic() > deadline:
                break
    return recordings


def _sample_legal_action(env: gym.Env, space: gym.Space) -> Any:
    if isinstance(space, spaces.Box) or not env.has_wrapper_attr(MASK_METHOD):
        return space.sample()
    masks = np.ravel(env.get_wrapper_attr(MASK_METHOD)()).astype(bool).astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return space.sample(tuple(np.split(masks, space.nvec.cumsum()[:-1])))
    # A MultiBinary's own mask is 0 or 1 for a fixed bit, and 2 for a free one.
    return space.sample(masks[1::2] * (1 + masks[::2]) if isinstance(space, spaces.MultiBinary) else masks)


def _is_transforming(
    wrapper: gym.Wrapper, outer_calls: list[_RecordedCall], inner_calls: list[_RecordedCall]
) -> bool:
    if type(wrapper) in DEFAULT_WRAPPERS:
        return False
    return (
        isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper)
        or wrapper.observation_space != wrapper.env.observation_space
        or wrapper.action_space != wrapper.env.action_space
        or not 0 < len(outer_calls) == len(inner_calls)
        or not all(
            list(map(id, outer.originals)) == list(map(id, inner.originals))
            and _is_equal((outer.args, outer.result[0]), (inner.args, inner.result[0]))
            for outer, inner in zip(outer_calls, inner_calls, strict=True)
        )
    )


def _is_stateful(
    wrapper: gym.Wrapper, outer_calls: list[_RecordedCall], inner_calls: list[_RecordedCall]
) -> bool:
    if type(wrapper) in DEFAULT_WRAPPERS:
        return False
    first, second = (_replay_calls(wrapper, outer_calls, inner_calls) for _ in range(2))
    return not all(map(_is_equal, first, second, strict=False))


def _replay_calls(
    wrapper: gym.Wrapper, outer_calls: list[_RecordedCall], inner_calls: list[_RecordedCall]
) -> list[Any]:
    """Return all that `wrapper` passes up or down, infos aside, while the layer below it is replayed."""
    outputs: list[Any] = []
    resets, steps = (
        iter([call.result for call in inner_calls if call.method == method]) for method in ("reset", "step")
    )

    def replay_step(action: Any) -> tuple:
        outputs.append(copy_data(action))
        return copy_data(next(steps))

    inner = wrapper.env
    original_methods = {"reset": inner.reset, "step": inner.step}
    _set_methods(inner, reset=lambda **_: copy_data(next(resets)), step=replay_step)
    _seed_generators(wrapper)
    # A wrapper may fail because the env's own attributes do not advance. The outputs so far still count.
    with RandomStreams(SEED).use_as_global(CPU), contextlib.suppress(Exception):
        for call in outer_calls:
            result = getattr(wrapper, call.method)(*copy_data(call.args), **call.kwargs)
            outputs.append(copy_data(result[:-1]))
    _set_methods(inner, **original_methods)
    return outputs


def _set_methods(env: gym.Env, **methods: object) -> None:
    for name, method in methods.items():
        setattr(env, name, method)


def _seed_generators(wrapper: gym.Wrapper) -> None:
    """Seed the generators that `wrapper` may draw from, since noise is not state that a model depends on."""
    wrapper.unwrapped.np_random = np.random.default_rng(SEED)
    for space in (wrapper.observation_space, wrapper.action_space, wrapper.env.action_space):
        space.seed(SEED)
    for name, value in vars(wrapper).items():
        if isinstance(value, np.random.Generator):
            setattr(wrapper, name, np.random.default_rng(SEED))
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(SEED)


def _is_equal(first: Any, second: Any) -> bool:
    """Compare nested containers of arrays. NaN equals NaN."""
    if isinstance(first, dict) and isinstance(second, dict):
        first, second = list(first.items()), list(second.items())
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_is_equal, first, second, strict=True))
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
