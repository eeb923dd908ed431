"""A deterministic policy as one ONNX graph, from the env's raw observation to the env's action."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.isolation import isolate_module
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.policies.normalizing_extractor import Standardize
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout, ObservationPart
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.utils import sb3_internals
from rl_plugins.utils.overrides import find_library_base, find_overrides
from rl_plugins.utils.torch_internals import disable_distribution_validation, unwrap_compiled
from rl_plugins_envs import optional

OBS_INPUT, MASKS_INPUT, ACTION_OUTPUT = "obs", "action_masks", "action"


def write_onnx_graph(
    path: str | os.PathLike,
    policy: BasePolicy,
    env_spaces: EnvSpaces,
    statistics: dict[str, Any] | Normalizer | None,
    masked: bool = False,
    action_bounds: Sequence[ArrayLike] | None = None,
) -> None:
    """Write `policy` to the .onnx file `path`, with normalisation by `statistics` and action scaling.

    `statistics` is a Normalizer or the state of a VecNormalize. `masked` adds an input for action masks.
    `action_bounds` is the (low, high) that Box actions are rescaled to.
    """
    optional.require_feature("ONNX")
    import onnx
    from onnx_ir.passes.common import NameFixPass

    if Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"path must end in .onnx, not {Path(path).name!r}")
    policy = unwrap_compiled(policy)
    if hasattr(policy, "lstm_actor"):
        raise ValueError("a recurrent policy cannot be exported: the graph has no input for its state")
    if "predict" in find_overrides(policy, find_library_base(type(policy))):
        raise ValueError(f"{type(policy).__name__} has its own predict, which the graph would leave out")
    graph = DeployedPolicy(
        policy, env_spaces, statistics, masked or isinstance(policy, MaskableActorCriticPolicy)
    )
    if action_bounds is not None:
        graph.set_action_bounds(*action_bounds)
    inputs, batch_dim = graph.make_example_inputs(), torch.export.Dim("batch")
    # The exporter warns about each operator that torchvision would have registered.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with isolate_module(graph), disable_distribution_validation(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            ([*inputs.values()],),
            input_names=[*inputs],
            output_names=[ACTION_OUTPUT],
            dynamic_shapes=([{0: batch_dim}] * len(inputs),),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    NameFixPass()(program.model)  # A key of the observation may be the name of an inner value too.
    proto = program.model_proto
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"{type(policy).__name__} does not give a valid ONNX graph: {error}") from None
    with open_atomic(Path(path)) as file:
        file.write(proto.SerializeToString())


class DeployedPolicy(torch.nn.Module):
    """A policy together with the preprocessing and postprocessing that `predict` does in NumPy."""

    def __init__(
        self,
        policy: BasePolicy,
        env_spaces: EnvSpaces,
        statistics: dict[str, Any] | Normalizer | None,
        masked: bool,
    ) -> None:
        super().__init__()
        self.policy, self._masked, self._space = policy, masked, env_spaces.observation_space
        self._layout, self._actions = ObservationLayout(self._space), ActionLayout(env_spaces.action_space)
        self._action_bounds: list[np.ndarray] = []
        self._transforms = {part.key: _get_transform(part, statistics) for part in self._layout.parts}
        if isinstance(statistics, Normalizer) and statistics.action_bounds is not None:
            self._actions = ActionLayout(statistics.policy_action_space)
            self.set_action_bounds(*statistics.action_bounds)

    def set_action_bounds(self, low: ArrayLike, high: ArrayLike) -> None:
        if not isinstance(space := self._actions.space, spaces.Box):
            raise ValueError(f"action_bounds is for Box actions, not {space}")
        self._action_bounds = [
            np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in (low, high)
        ]

    def make_example_inputs(self) -> dict[str, torch.Tensor]:
        """Return a batch of two for each input of the graph, by the input's name."""
        arrays = {}
        for part in self._layout.parts:
            space = part.select_value(self._space)
            arrays[OBS_INPUT if part.key is None else str(part.key)] = np.full(
                (2, *space.shape), part.start, space.dtype
            )
        if reserved_names := arrays.keys() & {"", ACTION_OUTPUT, *([MASKS_INPUT] if self._masked else [])}:
            raise ValueError(
                f"the input name {reserved_names.pop()!r} is reserved: rename that key of the observation"
            )
        if self._masked:
            arrays[MASKS_INPUT] = np.ones((2, self._actions.choice_counts.sum()), dtype=bool)
        return {name: self._to_tensor(array) for name, array in arrays.items()}

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        parts = {
            part.key: self._preprocess_part(part, x)
            for part, x in zip(self._layout.parts, inputs, strict=False)
        }
        obs = cast(PyTorchObs, parts if self._layout.is_dict else parts[None])
        if self._masked and hasattr(self.policy, "q_net"):
            actions = (
                self.policy.get_submodule("q_net")(obs).masked_fill(~inputs[-1], -torch.inf).argmax(dim=1)
            )
        else:
            masks = {MASKS_INPUT: inputs[-1]} if self._masked else {}
            actions = sb3_internals.predict_deterministic_actions(self.policy, obs, **masks)
        actions, space = actions.reshape(-1, *self._actions.shape), self._actions.space
        start = self._to_tensor(np.asarray(self._actions.start))
        if isinstance(space, spaces.Box):
            low = self._to_tensor(space.low)
            high = self._to_tensor(space.high)
            actions = actions.to(start.dtype)
            actions = (
                low + (actions + 1) / 2 * (high - low)
                if self.policy.squash_output
                else actions.clamp(low, high)
            )
            if not self._action_bounds:
                return actions
            return torch.lerp(
                self._to_tensor(self._action_bounds[0]),
                self._to_tensor(self._action_bounds[1]),
                (actions - low) / (high - low),
            )
        return (actions.long() + start.long()).to(start.dtype)

    def _preprocess_part(self, part: ObservationPart, x: torch.Tensor) -> torch.Tensor:
        """Convert a batch `x` of one raw part of the observation to the policy's input."""
        if part.category_counts:
            return x.long() - self._to_tensor(np.asarray(part.start, np.int64))
        x = x.permute(0, 3, 1, 2) if part.channel_last else x
        if (transform := self._transforms[part.key]) is None:
            return x
        # Many runtimes are slow in float64, so it is used only where float32 would round the raw numbers.
        if not np.can_cast(part.space.dtype, np.float32):
            x = x.double() - self._to_tensor(transform[0])
            transform = np.zeros(part.shape), *transform[1:]
        return Standardize(*transform).to(self.policy.device)(x.float())

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.policy.device)


def _get_transform(
    part: ObservationPart, statistics: dict[str, Any] | Normalizer | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the mean, standard deviation and clip limit of this part of the observation, if it has any."""
    if isinstance(statistics, Normalizer):
        return statistics.get_obs_transform(part.key)
    if statistics is None or not statistics["settings"]["norm_obs"]:
        return None
    settings, name = statistics["settings"], f"obs/{part.key or ''}"
    if part.key and settings["norm_obs_keys"] is not None and part.key not in settings["norm_obs_keys"]:
        return None
    moments = statistics["statistics"].get(name)
    if moments is None or np.shape(moments["mean"]) != part.shape:
        raise ValueError(
            f"VecNormalize has no statistics of shape {part.shape} for the policy's observations: they are "
            "another env's, or a wrapper outside VecNormalize changes the observations"
        )
    return (
        np.asarray(moments["mean"], float),
        np.sqrt(moments["var"] + settings["epsilon"]),
        np.broadcast_to(settings["clip_obs"], part.shape),
    )
