"""Conversion of a torch network into the tables that the compiled route runs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from rl_plugins.kernels import activations, dense, layer_norm, silu_gelu
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError, validate_cpu_float32
from rl_plugins.policies.dueling import CombineStreams, DuelingQNetwork
from rl_plugins.policies.extractors import RescaleExtractor, SmallImageCombinedExtractor, StandardizeExtractor
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.torch_internals import has_hook

# A sequence of layers that starts from the features, or one bare parameter.
type Tower = Sequence[nn.Module] | nn.Sequential | nn.Parameter

# Modules are matched by exact type, because a subclass may compute anything.
ACTIVATIONS: dict[type, int] = {
    nn.ReLU: activations.RELU,
    nn.LeakyReLU: activations.LEAKY_RELU,
    nn.Tanh: activations.TANH,
    nn.ELU: activations.ELU,
    CombineStreams: activations.DUELING,
}
SILU_GELU_ACTIVATIONS: dict[type, int] = {nn.SiLU: silu_gelu.SILU, nn.GELU: silu_gelu.GELU}
EXTRACTORS = (
    FlattenExtractor,
    CombinedExtractor,
    SmallImageCombinedExtractor,
    RescaleExtractor,
    StandardizeExtractor,
)
CONTAINERS = (QNetwork, DuelingQNetwork, MlpExtractor, *EXTRACTORS, nn.ModuleDict, nn.Sequential)
SUPPORTED_MODULES = (*CONTAINERS, *ACTIVATIONS, *SILU_GELU_ACTIVATIONS, nn.Linear, nn.LayerNorm, nn.Flatten)
# With this many categories, indexing a column of the first layer is faster than a one-hot product.
MIN_CATEGORIES_FOR_LOOKUP = 32


class LayerTables(NamedTuple):
    """A dense network's description. kernels/dense.py gives the columns of `layers` and `inputs`."""

    layers: np.ndarray
    inputs: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    layout: ObservationLayout
    parameters: list[nn.Parameter]
    weight_offsets: dict[int, int]  # each parameter's offset in the flat weights, by its id
    first_output: int  # the index of the first output unit
    layer_counts: list[int]  # for each output, the index after the last layer of its tower
    layer_types: set[int]


def build_layer_tables(
    modules: Iterable[nn.Module],
    owner: Any,
    towers: Sequence[Tower],
    layout: ObservationLayout,
    excluded: Sequence[nn.Module | nn.Parameter] = (),
) -> LayerTables:
    """Return the tables for `towers`, or raise UnsupportedRouteError with the reason.

    `owner` has the attributes `parameters`, `normalize_images` and `features_extractor` of an SB3 network,
    and `modules` are its submodules. The network's outputs are those of the towers, concatenated. The caller
    handles the modules and parameters in `excluded`.
    """
    for module in modules:
        if type(module) not in SUPPORTED_MODULES and id(module) not in map(id, excluded):
            raise UnsupportedRouteError(f"the network contains a {type(module).__name__}")
        validate_unmodified(module)
    if (extractor := owner.features_extractor) is not None:
        validate_extractor(extractor, layout)
    if getattr(owner, "observation_space", layout.space) != layout.space:
        raise UnsupportedRouteError(
            f"the network's observation_space is {owner.observation_space}; expected {layout.space}"
        )
    inputs = _build_input_table(layout, owner.normalize_images)
    feature_count = int(inputs[:, 2].sum())
    if not all(type(tower) in (list, nn.Sequential, nn.Parameter) for tower in towers):
        raise UnsupportedRouteError("the layers are not in a Sequential")
    stacks = [_read_tower(tower, feature_count) for tower in towers]
    input_stacks = [stack for stack in stacks if stack[0].input_size]
    is_one_category = (
        len(inputs) == 1 and inputs[0, 0] == dense.ONE_HOT and feature_count >= MIN_CATEGORIES_FOR_LOOKUP
    )
    if is_one_category and not excluded and all(stack[0].layer_type == dense.DENSE for stack in input_stacks):
        inputs[0, 0], feature_count = dense.CATEGORY_INDEX, 1
        for stack in input_stacks:
            stack[0] = stack[0]._replace(layer_type=dense.LOOKUP)

    parameters = list(owner.parameters())
    validate_cpu_float32(parameters)
    used_ids = [id(tensor) for stack in stacks for layer in stack for tensor in layer.tensors]
    used_ids += [id(part) for part in excluded if isinstance(part, nn.Parameter)]
    if sorted(used_ids) != sorted(map(id, parameters)):
        raise UnsupportedRouteError("layers share their weights, or there are weights outside them")
    offsets = np.cumsum([0, *(parameter.numel() for parameter in parameters)])
    weight_offsets = dict(zip(map(id, parameters), offsets, strict=False))
    layers, first_output, layer_counts = _build_layer_table(stacks, feature_count, weight_offsets)

    scale, shift = np.ones(feature_count, np.float32), np.zeros(feature_count, np.float32)
    if isinstance(extractor, RescaleExtractor | StandardizeExtractor):
        scale, shift = extractor.scale.numpy(), extractor.shift.numpy()
    layer_types = {layer.layer_type for stack in stacks for layer in stack}
    tables = layers, inputs, scale, shift
    return LayerTables(*tables, layout, parameters, weight_offsets, first_output, layer_counts, layer_types)


def validate_unmodified(module: nn.Module) -> None:
    """Raise UnsupportedRouteError if `module` has a hook, or a method replaced on the instance."""
    if has_hook(module) or find_overrides(module, type(module)):
        raise UnsupportedRouteError(f"a {type(module).__name__} has a hook or a replaced method")


def is_plain_flatten(module: object) -> bool:
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)


def validate_key_order(extractor: nn.Module, keys: Iterable[str | None], layout: ObservationLayout) -> None:
    """Raise UnsupportedRouteError unless `keys`, which `extractor` concatenates, are those of `layout`."""
    if (actual := list(keys)) != layout.keys:
        name = type(extractor).__name__
        raise UnsupportedRouteError(f"the {name} takes the keys {actual}; expected {layout.keys}")


def validate_extractor(extractor: nn.Module, layout: ObservationLayout) -> None:
    """Raise UnsupportedRouteError unless `extractor` only flattens observations, and perhaps scales them."""
    if type(extractor) not in EXTRACTORS:
        raise UnsupportedRouteError(f"the features come from a {type(extractor).__name__}")
    if isinstance(extractor, RescaleExtractor | StandardizeExtractor):
        validate_key_order(extractor, getattr(extractor, "keys", ()) or [None], layout)
        is_supported = _has_supported_scaling(extractor, layout)
    else:
        parts = (
            extractor.extractors if isinstance(extractor, CombinedExtractor) else {None: extractor.flatten}
        )
        validate_key_order(extractor, parts, layout)
        is_supported = all(map(is_plain_flatten, parts.values()))
    if not is_supported:
        raise UnsupportedRouteError(f"the {type(extractor).__name__} has been altered")


def _has_supported_scaling(
    extractor: RescaleExtractor | StandardizeExtractor, layout: ObservationLayout
) -> bool:
    """Return whether `scale` and `shift` have a float32 for each input, and leave one-hot inputs unscaled."""
    sizes = [sum(part.category_counts) or part.size for part in layout.parts]
    if any((x.shape, x.dtype) != ((sum(sizes),), torch.float32) for x in (extractor.scale, extractor.shift)):
        return False
    is_one_hot = np.repeat([bool(part.category_counts) for part in layout.parts], sizes)
    return bool((extractor.scale[is_one_hot] == 1).all() and not extractor.shift[is_one_hot].any())


class _Layer(NamedTuple):
    tensors: tuple[torch.Tensor, ...]
    input_size: int
    output_size: int
    activation: int
    layer_type: int

    @property
    def is_linear(self) -> bool:
        return self.layer_type != dense.SILU_GELU and self.activation == activations.LINEAR


def _read_tower(tower: Tower, width: int) -> list[_Layer]:
    """Return the layers of `tower` for `width` inputs, each merged with its activation where possible."""
    if isinstance(tower, nn.Parameter):
        return [_Layer((tower,), 0, tower.numel(), activations.LINEAR, dense.DENSE)]
    layers: list[_Layer] = []
    for module in tower:
        cls = type(module)
        has_default_options = (
            getattr(module, "negative_slope", 0.01) == 0.01 and getattr(module, "alpha", 1.0) == 1.0
        )
        if _is_affine_layer(module, width):
            tensors, output_size = (module.weight, module.bias), len(module.weight)
            layer_type = dense.DENSE if cls is nn.Linear else dense.LAYER_NORM
            layers.append(_Layer(tensors, width, output_size, activations.LINEAR, layer_type))
            width = output_size
        elif cls in SILU_GELU_ACTIVATIONS and getattr(module, "approximate", "none") == "none":
            layers.append(_Layer((), width, width, SILU_GELU_ACTIVATIONS[cls], dense.SILU_GELU))
        elif cls in ACTIVATIONS and has_default_options and layers and layers[-1].is_linear:
            layers[-1] = layers[-1]._replace(activation=ACTIVATIONS[cls])
        else:
            raise UnsupportedRouteError(f"the network contains {module}")
    if not layers:
        raise UnsupportedRouteError("the network has no layers")
    return layers


def _is_affine_layer(module: nn.Module, width: int) -> TypeGuard[nn.Linear | nn.LayerNorm]:
    """Return whether `module` is a Linear or a default LayerNorm, with `width` inputs and a bias."""
    if type(module) is nn.Linear:
        is_supported = module.weight.shape[1:] == (width,)
    elif type(module) is nn.LayerNorm:
        is_supported = getattr(module.weight, "shape", None) == (width,) and module.eps == layer_norm.EPSILON
    else:
        return False
    return is_supported and getattr(module.bias, "shape", None) == (len(module.weight),)


def _build_layer_table(
    stacks: list[list[_Layer]], feature_count: int, weight_offsets: dict[int, int]
) -> tuple[np.ndarray, int, list[int]]:
    """Assign units to the layers, and return LayerTables' `layers`, `first_output` and `layer_counts`."""
    next_hidden_unit = layer_norm.SCRATCH_ROWS + feature_count
    first_output = next_hidden_unit + sum(layer.output_size for stack in stacks for layer in stack[:-1])
    table: list[tuple[int, ...]] = []
    layer_counts: list[int] = []
    for stack in stacks:
        input_start = layer_norm.SCRATCH_ROWS
        for layer in stack:
            output_start = first_output + len(layer_counts) if layer is stack[-1] else next_hidden_unit
            next_hidden_unit += 0 if layer is stack[-1] else layer.output_size
            offsets = [weight_offsets[id(tensor)] for tensor in layer.tensors] or [0]
            if len(offsets) == 2 and offsets[1] != offsets[0] + layer.tensors[0].numel():
                raise UnsupportedRouteError("a layer's bias does not follow its weights")
            units = input_start, layer.input_size, output_start, layer.output_size
            table.append((*units, offsets[0], layer.activation, layer.layer_type))
            input_start = output_start
        layer_counts += [len(table)] * stack[-1].output_size
    if layer.activation == activations.DUELING and layer.layer_type != dense.SILU_GELU:
        first_output, layer_counts = first_output + 1, layer_counts[1:]  # The first unit is V, not an output.
    return np.array(table), first_output, layer_counts


def _build_input_table(layout: ObservationLayout, normalize_images: bool) -> np.ndarray:
    table = []
    for part in layout.parts:
        if part.category_counts:
            table += [(dense.ONE_HOT, part.offset + i, n, 0, 0) for i, n in enumerate(part.category_counts)]
        else:
            is_pixels, itemsize = normalize_images and is_image_space(part.space), part.dtype.itemsize
            encoding = dense.PIXELS if is_pixels else dense.INTEGERS if part.is_packed else dense.FLOATS
            sign_bit = (part.dtype.kind == "i") << (8 * itemsize - 1)
            table.append((encoding, part.offset, part.size, itemsize, sign_bit))
    return np.array(table)
