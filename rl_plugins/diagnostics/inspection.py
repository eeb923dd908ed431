"""Functions that return a model's value estimates for given observations."""

from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.adapters import critic_for, get_batch_size
from rl_plugins.diagnostics.critic import Critic, ReplayCritic
from rl_plugins.diagnostics.discrete import DiscreteCritic, MaskedObs
from rl_plugins.diagnostics.isolation import isolate_module
from rl_plugins.diagnostics.units import normalize_obs, unnormalize_values
from rl_plugins.experience.masks import MaskWriter
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins_envs import checks


def state_values(
    model: BaseAlgorithm, obs: Any, *, episode: bool = False, action_masks: ArrayLike | None = None
) -> np.ndarray:
    """Return V(s) for `obs`, which is one observation or a batch, as for `model.predict`.

    If the model has `normalize=True`, the result is in the env's reward units. A recurrent model treats each
    observation as the start of an episode or, with `episode=True`, the batch as the steps of one. A masked
    DQN needs `action_masks`, since its V is the largest Q of a legal action.
    """
    critic = critic_for(model)
    evaluate = critic.episode_values if checks.validate_bool("episode", episode) else critic.state_values
    tensors, is_batch = critic.to_tensors(normalize_obs(model, obs))
    if action_masks is not None or (isinstance(critic, DiscreteCritic) and getattr(model, "masked", False)):
        # A DiscreteCritic, the only adapter that gets here, takes MaskedObs wherever it takes observations.
        tensors = cast(PyTorchObs, _attach_masks(critic, tensors, action_masks))
    with isolate_module(model.policy):
        return _to_env_units(model, evaluate(tensors), is_batch)


def action_values(model: BaseAlgorithm, obs: Any, actions: ArrayLike | None = None) -> np.ndarray:
    """Return Q(s, a) for `obs` and `actions`, which has one action per observation, as the env takes it.

    Without `actions`, return Q for every discrete action along the last axis, or for the policy's
    deterministic continuous action.
    """
    critic = critic_for(model)
    if not isinstance(critic, ReplayCritic):
        raise ValueError(f"{type(model).__name__} learns V(s) and has no Q(s, a): use state_values")
    tensors, is_batch = critic.to_tensors(normalize_obs(model, obs))
    with isolate_module(model.policy):
        if actions is not None:
            batch_shape = (get_batch_size(tensors),) if is_batch else ()
            replay_actions = _to_replay_actions(model, np.asarray(actions), batch_shape)
            return _to_env_units(model, critic.action_values(tensors, replay_actions), is_batch)
        if isinstance(critic, DiscreteCritic):
            return _to_env_units(model, critic.compute_q(tensors), is_batch)
        if isinstance(model.action_space, spaces.Box):
            return _to_env_units(model, critic.state_values(tensors), is_batch)
    raise ValueError(f"actions is None, but {type(critic).__name__} cannot evaluate all actions at once")


def _attach_masks(critic: Critic, obs: PyTorchObs, action_masks: ArrayLike | None) -> MaskedObs:
    model_name, space = type(critic.model).__name__, critic.model.action_space
    if not isinstance(critic, DiscreteCritic):
        raise ValueError(f"action_masks was given for a {model_name}; expected it only for a DQN or QRDQN")
    if action_masks is None:
        raise ValueError(f"action_masks is None; expected a mask per observation for a masked {model_name}")
    illegal = np.zeros((get_batch_size(obs), space.n), dtype=bool)
    MaskWriter(illegal, ActionLayout(space)).write(action_masks, "given to state_values")
    return MaskedObs(obs, illegal)


def _to_replay_actions(
    model: BaseAlgorithm, actions: np.ndarray, batch_shape: tuple[int, ...]
) -> torch.Tensor:
    """Validate the env's `actions`, and return them as the replay buffer stores them: [batch, entry]."""
    space = model.action_space
    expected_shape = batch_shape + (space.shape or ())
    if actions.shape != expected_shape:
        raise ValueError(f"actions has shape {actions.shape}; expected shape {expected_shape}")
    if isinstance(space, spaces.Discrete):
        converted = actions - space.start
        is_valid = np.isin(converted, np.arange(space.n))
    else:
        converted = model.policy.scale_action(actions)
        is_valid = np.abs(converted) <= 1 + 1e-6
    if not is_valid.all():
        raise ValueError(f"actions contains {actions[~is_valid][0]}, which is outside {space}")
    rows = converted.reshape(*batch_shape or (1,), -1)
    return torch.as_tensor(rows, dtype=torch.float32, device=model.device)


def _to_env_units(model: BaseAlgorithm, values: torch.Tensor, is_batch: bool) -> np.ndarray:
    """Return `values` as an array in the env's reward units, without the batch axis unless `is_batch`."""
    array = unnormalize_values(model, values.detach().cpu().numpy())
    return array if is_batch else array[0]
