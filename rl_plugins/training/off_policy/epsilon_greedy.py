"""ε-greedy action selection, for collecting and for `predict`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.kernels.activations import argmax
from rl_plugins.kernels.jit import any_route, bind, kernel
from rl_plugins.kernels.masks import ILLEGAL, sample_legal_action
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.networks.protocols import Network
from rl_plugins.networks.q_route import QRoute
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.training.predictor import Predictor


@kernel
def select_epsilon_greedy(q: np.ndarray, epsilon: float, rng: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with a random legal action with probability `epsilon`, and otherwise with argmax `q`."""
    for i in range(len(q)):
        explores = epsilon > 0 and sample_uniform(rng) < epsilon
        out[i] = sample_legal_action(q[i], sample_uniform(rng)) if explores else argmax(q[i])


@any_route
def select_actions(
    network: Network,
    obs: np.ndarray,
    q: np.ndarray,
    rng: np.ndarray,
    out: np.ndarray,
    masked: bool,
    epsilon: float,
) -> None:
    if epsilon < 1 or masked:
        network.infer(obs, out=q)
    select_epsilon_greedy(q, epsilon, rng, out)


def bind_select_actions(
    route: QRoute, rng: np.ndarray, obs: np.ndarray, actions: np.ndarray
) -> Callable[[float], None]:
    """Return a function of ε that fills `actions` for the rows in `obs`."""
    q = np.zeros((len(obs), route.n_actions), dtype=np.float32)
    network, masked = route.make_acting_network(len(obs)), route.layout.n_masks > 0
    return bind(select_actions, network, obs, q, rng, actions, masked, example_args=(1.0,))


def make_predictor(
    route: QRoute, action_layout: ActionLayout, rng: np.ndarray, normalizer: Normalizer | None
) -> Predictor:
    def call_policy(observation: Any, epsilon: float, action_masks: np.ndarray | None = None) -> np.ndarray:
        greedy_actions = route.policy.predict(observation, deterministic=True)[0]
        q = np.eye(route.n_actions, dtype=np.float32)[greedy_actions.ravel()]
        if action_masks is not None:
            q = route.policy.q_net(route.policy.obs_to_tensor(observation)[0]).numpy(force=True)
            q[~action_masks] = ILLEGAL
        actions = np.zeros(greedy_actions.size, dtype=np.int64)
        select_epsilon_greedy(q, float(epsilon), rng, actions)
        return actions.reshape(greedy_actions.shape)

    bind_act = functools.partial(bind_select_actions, route, rng)
    return Predictor(route.layout, action_layout, bind_act, call_policy, normalizer)


def has_custom_sample(action_space: Any, masked: bool) -> bool:
    """Return whether the user has replaced the `sample` method of `action_space`."""
    is_custom = getattr(action_space.sample, "__func__", None) is not Discrete.sample
    if is_custom and masked:
        raise ValueError("masked=True explores by the masks, and would ignore the action space's own sample")
    return is_custom


def select_actions_with_predict(
    model: BaseAlgorithm, layout: ObservationLayout, collector: Collector, is_random: bool
) -> None:
    """Fill the collector's actions as SB3 does: by `model.predict`, or by the action space's `sample`."""
    space = model.action_space
    assert isinstance(space, Discrete)
    masks: dict[str, Any] = layout.get_mask_kwargs(collector.obs)
    if is_random and masks:
        actions = np.array([space.sample(row.view(np.int8)) for row in masks["action_masks"]])
    elif is_random:
        actions = np.array([space.sample() for _ in range(model.n_envs)])
    else:
        obs = collector.get_last_obs(before_step=False)
        actions = np.reshape(model.predict(obs, deterministic=False, **masks)[0], model.n_envs)
    if not np.isin(actions - space.start, range(space.n)).all():
        raise ValueError(f"predict chose {actions}, which is outside {space}")
    collector.actions[:] = actions - space.start
    if masks and not masks["action_masks"][range(model.n_envs), collector.actions].all():
        raise ValueError(f"predict chose {actions}, which the action masks do not allow")
