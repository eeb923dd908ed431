"""Copying weights and optimiser state between models, ours or SB3's."""

import copy
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage.archive import PathOrFile
from rl_plugins.storage.model_file import open_model_file
from rl_plugins.storage.optimizers import load_optimizer
from rl_plugins.storage.structure import load_weights
from rl_plugins.utils.torch_internals import unwrap_compiled


def assign_parameters(model: BaseAlgorithm, parameters: dict[str, Any], exact_match: bool) -> None:
    """Load `parameters`, in the form of `get_parameters`, into `model`. After an error it is unchanged."""
    previous = copy.deepcopy(model.get_parameters())
    if not (parameters.keys() == previous.keys() if exact_match else parameters.keys() <= previous.keys()):
        hint = ": both models need the same normalize" if "normalizer" in parameters.keys() ^ previous else ""
        raise ValueError(f"the parameters' names must be {sorted(previous)}, not {sorted(parameters)}{hint}")
    try:
        for name, state in parameters.items():
            if isinstance(owner := recursive_getattr(model, name), torch.optim.Optimizer):
                # torch would keep the caller's tensors, and two optimisers would then share their moments.
                load_optimizer(owner, copy.deepcopy(state))
            elif isinstance(owner, Normalizer):
                owner.load_state_dict(state)
            else:
                load_weights(owner, state, strict=exact_match)
    except Exception:
        for name, state in previous.items():
            unwrap_compiled(recursive_getattr(model, name)).load_state_dict(state)
        raise


def read_parameters(path: PathOrFile, layout: ObservationLayout) -> dict[str, Any]:
    """Return the parameters in a model file, ours or SB3's, for a model with the observation `layout`."""
    with open_model_file(path) as file:
        with file.read_field("spaces") as (space, *_):
            saved_layout = ObservationLayout(space)
        if saved_layout.space == layout.space and not saved_layout.matches(layout):
            raise ValueError(f"the weights are for observations with their keys in another order: {space}")
        with file.read_field("policy") as weights, file.read_field("optimizer") as state:
            parameters = {"policy": weights, "policy.optimizer": state}
        with file.read_field("normalizer", None) as statistics:
            return parameters if statistics is None else parameters | {"normalizer": statistics}
