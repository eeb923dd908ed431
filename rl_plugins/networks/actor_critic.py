"""The route of an actor-critic policy whose action distribution the kernels implement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, override

import numpy as np
import torch
from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from rl_plugins.kernels.dense import DenseNetwork
from rl_plugins.kernels.distributions import (
    GAUSSIAN,
    Distribution,
    Evaluation,
    backpropagate_evaluation,
    evaluate_distribution,
    sample_distribution,
)
from rl_plugins.kernels.jit import any_route, bind, struct_with_methods
from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.eager import TorchBackend
from rl_plugins.networks.flat_optimizer import FlatOptimizer, UnsupportedRouteError, validate_optimizer
from rl_plugins.networks.image import ImageBackend
from rl_plugins.networks.layer_tables import LayerTables, Tower, build_layer_tables, validate_extractor
from rl_plugins.networks.protocols import ActorCritic, Backend, DifferentiableNetwork, Network
from rl_plugins.networks.route import CONSTRUCTION_METHODS, Route
from rl_plugins.networks.torch_optimizer import TorchOptimizer
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.torch_internals import has_hook, unwrap_compiled

KNOWN_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
    sb3_distributions.DiagGaussianDistribution,
    maskable.MaskableCategoricalDistribution,
    maskable.MaskableMultiCategoricalDistribution,
    maskable.MaskableBernoulliDistribution,
)


@struct_with_methods
class DistributionHead(NamedTuple):
    """An `ActorCritic` on a network whose outputs are the distribution's parameters, followed by V."""

    network: DifferentiableNetwork
    distribution: Distribution
    outputs: np.ndarray
    grad_outputs: np.ndarray
    grad_log_prob: np.ndarray  # ∂log π/∂outputs
    grad_entropy: np.ndarray  # ∂H/∂outputs

    def evaluate_actions(self, obs: np.ndarray, actions: np.ndarray, out: Evaluation) -> None:
        self.network.forward(obs, self.outputs)
        evaluate_distribution(
            self.distribution, self.outputs, actions, out, self.grad_log_prob, self.grad_entropy
        )

    def backward(self, grad_output: Evaluation) -> None:
        backpropagate_evaluation(grad_output, self.grad_log_prob, self.grad_entropy, self.grad_outputs)
        self.network.backward(self.grad_outputs)

    def step(self) -> float:
        return self.network.step()


@any_route
def sample_actions(
    network: Network,
    distribution: Distribution,
    obs: np.ndarray,
    outputs: np.ndarray,
    rng: np.ndarray,
    unclipped: np.ndarray,
    clipped: np.ndarray,
    log_probs: np.ndarray,
    deterministic: bool,
) -> None:
    network.infer(obs, outputs)
    sample_distribution(distribution, outputs, rng, unclipped, clipped, log_probs, deterministic)


def bind_sampling(
    network: Network, distribution: Distribution, obs: np.ndarray, *arrays: np.ndarray
) -> Callable[[bool], None]:
    """Return `sample_actions` with all but `deterministic` bound. An unbound kernel is slow to call.

    `arrays` are its arguments from `outputs` to `log_probs`.
    """
    if isinstance(network, DenseNetwork):
        return bind(sample_actions, network, distribution, obs, *arrays, example_args=(True,))
    sample_outputs = bind(sample_distribution, distribution, *arrays, example_args=(True,))

    def infer_and_sample(deterministic: bool) -> None:
        network.infer(obs, arrays[0])
        sample_outputs(deterministic)

    return infer_and_sample


class Sampler(NamedTuple):
    """The functions that sample a rollout's actions, and the arrays that they fill.

    Each of `steps` fills the env's actions and the three arrays. A rollout cycles through `steps`.
    """

    steps: Sequence[Callable[[], None]]
    unclipped_actions: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    reusing: ActorCritic | None = None  # as in ActivationCache
    recomputing: ActorCritic | None = None


class ActorCriticRoute(Route):
    """A route whose backend outputs the distribution's parameters, followed by V."""

    policy: ActorCriticPolicy  # or a MaskableActorCriticPolicy, which has the same attributes except gSDE's
    backend: Backend
    _prediction_backend: Backend  # always in float32, so that `predict` agrees with SB3's

    def __init__(
        self,
        policy: ActorCriticPolicy,
        layout: ObservationLayout,
        requested: str,
        precision: str,
        requires_flat: bool,
    ) -> None:
        self.actions, self._requires_flat = ActionLayout(policy.action_space), requires_flat
        self.distribution = Distribution.from_space(policy.action_space, masked=layout.n_masks > 0)
        self._n_outputs = self.distribution.n_parameters + 1
        super().__init__(policy, layout, requested, precision)

    def make_sampler(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray, n_steps: int) -> Sampler:
        """Create a Sampler from `obs` to `actions`, for rollouts of `n_steps` (0 if it varies)."""
        outputs = np.zeros((len(obs), self._n_outputs), dtype=np.float32)
        unclipped, log_probs = self._allocate_samples(len(obs))
        arrays = obs, outputs, rng, unclipped, actions.reshape(unclipped.shape), log_probs
        cache = self.backend.make_activation_cache(len(obs), n_steps) if n_steps else None
        networks = cache.steps if cache else [self.backend.make_network(len(obs))]
        steps = [partial(bind_sampling(network, self.distribution, *arrays), False) for network in networks]
        rollout_networks = (cache.reusing, cache.recomputing) if cache else ()
        heads = [self._make_distribution_head(network, n_steps * len(obs)) for network in rollout_networks]
        return Sampler(steps, unclipped, outputs[:, -1], log_probs, *heads)

    def bind_predictor(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray) -> Callable[[bool], None]:
        """Return a function of `deterministic` that fills `actions` from `obs`."""
        outputs = np.zeros((len(obs), self._n_outputs - 1), dtype=np.float32)
        network = self._prediction_backend.make_network(len(obs), slice(self._n_outputs - 1))
        unclipped, log_probs = self._allocate_samples(len(obs))
        arrays = obs, outputs, rng, unclipped, actions.reshape(unclipped.shape), log_probs
        return bind_sampling(network, self.distribution, *arrays)

    def bind_critic(self, obs: np.ndarray) -> tuple[Callable[[], None], np.ndarray]:
        """Return a function that computes V(obs), and the array that it writes to."""
        values = np.zeros((len(obs), 1), dtype=np.float32)
        network = self.backend.make_network(len(obs), slice(self._n_outputs - 1, None))
        return bind(network.infer, obs, values), values[:, 0]

    def make_actor_critic(self, batch_size: int) -> ActorCritic:
        return self._make_distribution_head(self.backend.make_trainable_network(batch_size), batch_size)

    def _allocate_samples(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return zeroed arrays for the unclipped actions and their log π."""
        return np.zeros((batch_size, self.actions.width), np.float32), np.zeros(batch_size, np.float32)

    def _make_distribution_head(self, network: DifferentiableNetwork, batch_size: int) -> DistributionHead:
        arrays = np.zeros((4, batch_size, self.distribution.n_parameters + 1), dtype=np.float32)
        return DistributionHead(network, self.distribution, *arrays)

    @override
    def _list_acting_modules(self) -> list[nn.Module]:
        policy, mlp_extractor = self.policy, self.policy.mlp_extractor
        actor = [
            policy.pi_features_extractor,
            getattr(mlp_extractor, "policy_net", mlp_extractor),
            policy.action_net,
        ]
        return [policy, mlp_extractor, *(module for part in actor for module in part.modules())]

    @override
    def _build_compiled_route(self) -> None:
        if reason := get_unsupported_reason(self.policy):
            raise UnsupportedRouteError(reason)
        tables = self._build_tables(self._list_towers(), self._n_outputs)
        self._parallel_backend = backend = CompiledBackend(tables, self.policy.optimizer)
        self._set_compiled_backend(backend, backend.optimizer)

    def _set_compiled_backend(self, backend: Backend, optimizer: FlatOptimizer) -> None:
        self.backend = self._prediction_backend = backend
        self.optimizer = optimizer

    def _list_towers(self) -> list[Tower]:
        """Return the actor's layers, a Gaussian's log σ if there is one, and the critic's layers."""
        policy = self.policy
        actor, critic = (getattr(policy.mlp_extractor, name, ()) for name in ("policy_net", "value_net"))
        if not all(type(stack) is nn.Sequential for stack in (actor, critic)):
            raise UnsupportedRouteError(
                f"the network contains a {type(policy.mlp_extractor).__name__} of another shape"
            )
        pi, vf = policy.pi_features_extractor, policy.vf_features_extractor
        if type(pi) is not type(vf) or not all(map(torch.equal, pi.buffers(), vf.buffers(), strict=True)):
            raise UnsupportedRouteError("the actor and the critic have different features")
        validate_extractor(vf, self.layout)
        log_std = [policy.log_std] if self.distribution.family == GAUSSIAN else []
        if log_std and not policy.use_sde and policy.log_std.shape != (self.actions.width,):
            raise UnsupportedRouteError(
                f"log_std has shape {tuple(policy.log_std.shape)}; expected {(self.actions.width,)}"
            )
        return [[*actor, policy.action_net], *log_std, [*critic, policy.value_net]]

    def _build_tables(
        self, towers: list[Tower], n_outputs: int, excluded: Sequence[nn.Module | nn.Parameter] = ()
    ) -> LayerTables:
        tables = build_layer_tables(
            list(self.policy.modules())[1:], self.policy, towers, self.layout, excluded
        )
        critic = self.policy.value_net
        if len(tables.layer_counts) != n_outputs or (type(critic) is nn.Linear and len(critic.weight) != 1):
            raise UnsupportedRouteError(
                f"the network's outputs do not match {self.actions.space} and one value"
            )
        validate_optimizer(self.policy.optimizer, tables.parameters)
        return tables

    @override
    def _build_image_route(self, dtype: torch.dtype) -> None:
        if reason := get_unsupported_reason(self.policy):
            raise UnsupportedRouteError(reason)
        if not self.policy.share_features_extractor:
            raise UnsupportedRouteError("the actor and the critic each have their own features")
        common = self.policy, self._compute_outputs, self.layout, self._n_outputs
        self._prediction_backend = ImageBackend(*common, torch.float32)
        self._set_torch_backend(ImageBackend(*common, dtype))

    @override
    def _build_torch_route(self) -> None:
        policy, compute_outputs = self.policy, self._compute_outputs
        self._prediction_backend = backend = TorchBackend(
            policy, lambda obs: compute_outputs(policy.extract_features(obs)), self.layout, self._n_outputs
        )
        self._set_torch_backend(backend)

    def _set_torch_backend(self, backend: TorchBackend) -> None:
        optimizer = TorchOptimizer(self.policy.optimizer, list(self.policy.parameters()), self._requires_flat)
        self.backend, self.optimizer, backend.optimizer = backend, optimizer, optimizer

    def _compute_outputs(self, features: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        policy, mlp_extractor = self.policy, self.policy.mlp_extractor
        if policy.share_features_extractor:
            latent_pi, latent_vf = mlp_extractor(features)
        else:
            latent_pi = mlp_extractor.forward_actor(features[0])
            latent_vf = mlp_extractor.forward_critic(features[1])
        z = policy.action_net(latent_pi)
        log_std = [policy.log_std.expand_as(z)] if self.distribution.family == GAUSSIAN else []
        outputs = torch.cat([z, *log_std, values := policy.value_net(latent_vf)], dim=1)
        if (outputs.shape[1], values.shape[1]) != (self._n_outputs, 1):
            raise ValueError(
                f"action_net has {z.shape[1]} outputs and value_net has {values.shape[1]}; expected "
                f"{self._n_outputs - 1 - len(log_std) * self.actions.width} and 1 for {self.actions.space}"
            )
        return outputs


def uses_sde(policy: ActorCriticPolicy) -> bool:
    return getattr(policy, "use_sde", False)  # sb3-contrib's maskable policies lack it.


def get_unsupported_reason(
    policy: ActorCriticPolicy,
    allowed_overrides: Sequence[str] = (),
    distribution_classes: tuple = KNOWN_DISTRIBUTIONS,
) -> str:
    """Return why `policy` may compute different results from the kernels, or "" if it does not.

    It may override the methods in `allowed_overrides`, and use any of `distribution_classes`.
    """
    distribution, mlp_extractor = policy.action_dist, policy.mlp_extractor
    if type(distribution) not in distribution_classes or find_overrides(distribution, type(distribution)):
        return f"the actions come from a {type(distribution).__name__} of your own"
    base_class: type
    expected_class: type
    if isinstance(unwrap_compiled(policy), MaskableActorCriticPolicy):
        base_class = MaskableActorCriticPolicy
        expected_class = type(maskable.make_masked_proba_distribution(policy.action_space))
    else:
        base_class = ActorCriticPolicy
        expected_class = type(sb3_distributions.make_proba_distribution(policy.action_space, policy.use_sde))
    if type(distribution) is not expected_class:
        return f"action_dist is a {type(distribution).__name__}; expected a {expected_class.__name__}"
    for name in sorted(find_overrides(policy, base_class) - CONSTRUCTION_METHODS - set(allowed_overrides)):
        return f"{type(policy).__name__} has its own {name}"
    if has_hook(policy) or has_hook(mlp_extractor) or find_overrides(mlp_extractor, type(mlp_extractor)):
        return "the policy has a hook or a replaced method"
    shared = [policy.vf_features_extractor] if policy.share_features_extractor else []
    if any(
        extractor is not policy.features_extractor for extractor in (policy.pi_features_extractor, *shared)
    ):
        return "features_extractor is not the actor's and the critic's"
    return ""
