"""The base class of routes, and the selection of a policy's route and device."""

import contextlib
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
from stable_baselines3.common.policies import BasePolicy
from threadpoolctl import ThreadpoolController
from torch import nn

from rl_plugins.kernels.threads import enable_second_thread
from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.convolutions import select_dtype
from rl_plugins.networks.flat_optimizer import UNSUPPORTED_OPTIONS, FlatOptimizer, UnsupportedRouteError
from rl_plugins.networks.torch_optimizer import (
    MAX_SMALL_NETWORK_WEIGHTS,
    TorchOptimizer,
    move_state_to_parameters,
)
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils import torch_internals
from rl_plugins.utils.staleness import Fingerprint
from rl_plugins.utils.torch_internals import has_hook, has_tensor_hook

ROUTES = ("auto", "compiled", "image", "torch")
# A subclass may override these methods, because they do not affect a built policy's outputs.
CONSTRUCTION_METHODS = {
    "_build",
    "_build_mlp_extractor",
    "make_q_net",
    "make_features_extractor",
    "init_weights",
    "_update_features_extractor",
    "_get_constructor_parameters",
    "save",
    "load",
    "extra_repr",
}
FINGERPRINTED_OPTIONS = (*UNSUPPORTED_OPTIONS, "eps")


class Route(ABC):
    """A policy's networks, on the fastest route that is known to give torch's results.

    After a user modifies the policy, the route is valid for prediction if `acting_fingerprint` is current,
    and for training if `training_fingerprint` is too.
    """

    optimizer: FlatOptimizer | TorchOptimizer
    _parallel_backend: CompiledBackend | None = None  # set only by routes that use the second thread

    def __init__(self, policy: BasePolicy, layout: ObservationLayout, requested: str, precision: str) -> None:
        self.policy, self.layout = policy, layout
        move_state_to_parameters(policy.optimizer)
        self.name, self.reason = self._build_fastest_route(requested, precision)
        if precision == "bfloat16" and self.name != "image":
            raise ValueError(
                f'precision="bfloat16" needs the image route, not the {self.name} one: {self.reason}'
            )

        acting_modules = self._list_acting_modules()
        other_modules = [module for module in policy.modules() if module not in acting_modules]
        # A torch optimiser may replace its state tensors. A FlatOptimizer needs them to stay its views.
        optimizer, state = policy.optimizer, [*policy.optimizer.state.values()] if self.flat_optimizer else []
        read_addresses = functools.partial(_get_addresses, _list_parameters(acting_modules))
        self.acting_fingerprint = self._make_fingerprint(
            acting_modules, torch_internals.GLOBAL_MODULE_HOOKS, read_addresses
        )
        read_state = functools.partial(
            _read_training_state, optimizer, _list_parameters(other_modules), bool(state)
        )
        self.training_fingerprint = self._make_fingerprint(other_modules, state, read_state)

    @property
    def flat_optimizer(self) -> FlatOptimizer | None:
        return self.optimizer if isinstance(self.optimizer, FlatOptimizer) else self.optimizer.flat

    def is_second_thread_useful(self, batch_size: int, n_passes: int = 1) -> bool:
        """Return whether `n_passes` passes of `batch_size` samples are faster with the second thread."""
        backend = self._parallel_backend
        return backend is not None and backend.is_second_thread_useful(batch_size, n_passes)

    def use_second_thread(self, batch_size: int, n_passes: int = 1) -> contextlib.AbstractContextManager:
        """Return a context in which the second thread is enabled, if `is_second_thread_useful`."""
        is_useful = self.is_second_thread_useful(batch_size, n_passes)
        return enable_second_thread() if is_useful else contextlib.nullcontext()

    def limit_blas_threads(self) -> contextlib.AbstractContextManager:
        """Return a context that limits BLAS to torch's thread count, by which SB3's users allocate cores."""
        if self.name != "compiled":
            return contextlib.nullcontext()
        pools, limit = _get_blas_controller(), torch.get_num_threads()
        paths_over_limit = [pool["filepath"] for pool in pools.info() if pool["num_threads"] > limit]
        return pools.select(filepath=paths_over_limit).limit(limits=limit)

    def _make_fingerprint(
        self, modules: list[nn.Module], extra_tables: list[dict], read_state: Callable[[], object]
    ) -> Fingerprint:
        tables = [*map(vars, modules)]
        distributions = [vars(table["action_dist"]) for table in tables if "action_dist" in table]
        if self.name == "torch":
            return Fingerprint(extra_tables, tables + distributions, read_state)
        return Fingerprint(tables + extra_tables, distributions, read_state)

    def _build_fastest_route(self, requested: str, precision: str) -> tuple[str, str]:
        """Build the `requested` route, or the fastest for "auto". Return its name and the reason for it."""
        has_convolution = any(type(module) is nn.Conv2d for module in self.policy.modules())
        try:
            if requested == "torch":
                raise UnsupportedRouteError('route="torch" was given')
            if requested == "image" or (requested == "auto" and has_convolution):
                self._build_image_route(dtype := select_dtype(precision))
                dtype_name = str(dtype).removeprefix("torch.")
                return "image", f"the features come from a plain CNN on the CPU, which learns in {dtype_name}"
            self._build_compiled_route()
            optimizer_name = type(self.policy.optimizer).__name__
            return "compiled", f"the network has only dense layers on the CPU, with {optimizer_name}"
        except UnsupportedRouteError as error:
            if requested not in ("auto", "torch"):
                raise ValueError(f'route="{requested}" is not possible: {error}') from None
            self._build_torch_route()
            return "torch", str(error)

    @abstractmethod
    def _list_acting_modules(self) -> list[nn.Module]:
        """Return the policy and all of its submodules that are used to select an action."""

    @abstractmethod
    def _build_compiled_route(self) -> None:
        """Create the compiled backends, or raise UnsupportedRouteError before modifying the policy."""

    @abstractmethod
    def _build_image_route(self, dtype: torch.dtype) -> None:
        """Create image backends for `dtype`, or raise UnsupportedRouteError before modifying the policy."""

    @abstractmethod
    def _build_torch_route(self) -> None: ...


def choose_device(policy: BasePolicy, requested: str | torch.device) -> torch.device:
    """Resolve `requested` to a device. "auto" is a GPU if there is one, except for small dense networks."""
    if requested == "auto":
        is_dense = not any(isinstance(module, torch_internals.Convolution) for module in policy.modules())
        weight_count = sum(p.numel() for group in policy.optimizer.param_groups for p in group["params"])
        is_small = is_dense and weight_count <= MAX_SMALL_NETWORK_WEIGHTS
        requested = "cuda" if torch.cuda.is_available() and not is_small else "cpu"
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise ValueError(f'device must be "auto", "cpu", "cuda" or the like, not {requested!r}') from None
    if device.type == "cuda" and not torch.cuda.is_available():
        warnings.warn(f"torch finds no GPU for {device}, so the CPU is used", stacklevel=2)
        return torch.device("cpu")
    return device


def _list_parameters(modules: list[nn.Module]) -> list[nn.Parameter]:
    return [
        p for module in modules for p in torch_internals.get_parameter_table(module).values() if p is not None
    ]


def _get_addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


def _read_training_state(
    optimizer: torch.optim.Optimizer, other_parameters: list[nn.Parameter], is_flat: bool
) -> list[object]:
    """Return the state outside a Fingerprint's dicts, except the options that `load_settings` reads."""
    state: list[object] = [*_get_addresses(other_parameters)]
    for group in optimizer.param_groups:
        state += [id(group), *map(group.get, FINGERPRINTED_OPTIONS)]
        state += [(id(p), p.requires_grad, has_tensor_hook(p)) for p in group["params"]]
    if is_flat:
        state += [*map(id, optimizer.state.values()), len(vars(optimizer)), has_hook(optimizer)]
    return state


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  numba calls this copy of BLAS, which must be loaded to be found.

    return ThreadpoolController().select(user_api="blas")
