"""`export_onnx`, which finds the spaces and statistics of a model, ours or SB3's, for its ONNX graph."""

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage

from rl_plugins.experience.env_wrappers import iter_env_layers
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.normalizer import Normalizer, get_normalizer
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout, keep_channel_order
from rl_plugins.storage.archive import PathOrFile
from rl_plugins.storage.export.onnx_graph import write_onnx_graph
from rl_plugins.storage.sb3_files import MISSING_STATISTICS_MESSAGE, read_vec_normalize
from rl_plugins.training.agent import Agent
from rl_plugins.utils import sb3_internals
from rl_plugins.utils.overrides import is_library_class
from rl_plugins_envs import checks


def export_onnx(
    model: BaseAlgorithm,
    path: str | os.PathLike,
    vec_normalize: VecNormalize | PathOrFile | None = None,
    action_bounds: Sequence[ArrayLike] | None = None,
    *,
    without_wrappers: bool = False,
) -> None:
    """Write `model.predict(deterministic=True)` on raw observations to the .onnx file `path`.

    `model` is ours or SB3's. The graph takes a batch: "obs", or one input for each key of a Dict, and
    "action_masks" if the model is masked. Its output is "action".

    `vec_normalize` is a VecNormalize, or its file, for a model that lacks its statistics. `action_bounds` is
    the env's (low, high), if the model acted through RescaleAction. The graph holds no other wrapper, so a
    model that `rl-plugins train` gave observation or action wrappers requires `without_wrappers=True`.
    """
    if not isinstance(model, BaseAlgorithm):
        raise ValueError(f"model must be a BaseAlgorithm, ours or SB3's, not a {type(model).__name__}")
    wrappers = getattr(model, "env_config", {}).get("transforming_wrappers")
    if wrappers and not checks.validate_bool("without_wrappers", without_wrappers):
        raise ValueError(
            f"the model was trained with the wrappers {wrappers}, which the graph cannot hold: pass "
            "without_wrappers=True (--without-wrappers on the command line) for a graph between the "
            "wrapped env's observations and actions"
        )
    predict_owner = next(cls for cls in type(model).__mro__ if "predict" in vars(cls))
    if "predict" in vars(model) or not is_library_class(predict_owner):
        raise ValueError(f"{type(model).__name__} has its own predict, which the graph would leave out")
    if normalizer := get_normalizer(model):
        if vec_normalize is not None:
            raise ValueError("the model has its own statistics: leave out vec_normalize")
        if action_bounds is not None and normalizer.action_bounds is not None:
            raise ValueError("the model rescales its own actions: leave out action_bounds")
    source = vec_normalize or model.get_vec_normalize_env()
    lacks_statistics = (
        model._lacks_statistics if isinstance(model, Agent) else sb3_internals.lacks_statistics(vars(model))
    )
    if source is None and lacks_statistics:
        raise ValueError(MISSING_STATISTICS_MESSAGE)
    statistics: dict[str, Any] | Normalizer | None
    if normalizer:
        statistics = normalizer
    elif isinstance(source, VecNormalize):
        statistics = vec_normalize_state.get_state(source)
    else:
        statistics = read_vec_normalize(source) if source else None
    write_onnx_graph(
        path, model.policy, _get_raw_spaces(model), statistics, getattr(model, "masked", False), action_bounds
    )


def _get_raw_spaces(model: BaseAlgorithm) -> EnvSpaces:
    """Return the env's spaces before image transposition. An SB3 model knows those only through its env."""
    if isinstance(model, Agent):
        observation_space, action_space, _ = model._spaces
    else:  # SB3 counts actions and categories from 0, whatever the start of their space.
        observation_space = ObservationLayout(keep_channel_order(model.observation_space)).space
        action_space = ActionLayout(model.action_space).space
    for layer in iter_env_layers(model.env):
        if isinstance(layer, VecTransposeImage) and not layer.skip:
            return EnvSpaces(layer.venv.observation_space, action_space, 1)
    return EnvSpaces(observation_space, action_space, 1)
