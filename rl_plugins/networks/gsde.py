"""gSDE (Raffin et al., 2021) on the compiled route.

    a = μ + h·E        σ² = h²·std² + ε        h is the actor's last hidden layer

No gradient passes back through h. So the layers are compiled, and SB3's distribution supplies E and std.
"""

import math
from collections.abc import Callable
from typing import cast, override

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from rl_plugins.kernels.distributions import compute_gaussian_log_prob
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.networks.actor_critic import ActorCriticRoute, Sampler, get_unsupported_reason
from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.utils.staleness import Cache


class GSDERoute(ActorCriticRoute):
    """A route whose backend outputs μ and V."""

    policy: ActorCriticPolicy
    backend: CompiledBackend

    @override
    def make_sampler(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray, n_steps: int) -> Sampler:
        network = GSDENetwork(self.backend, self.policy, len(obs))
        unclipped, log_probs = self._allocate_samples(len(obs))
        arrays = network.raw, unclipped, actions.reshape(unclipped.shape), log_probs, self.distribution.bounds
        distribution, cached = _get_distribution(self.policy), Cache()

        def sample_step() -> None:
            sampled = distribution.exploration_mat, distribution.exploration_matrices
            noise, variances = cached(
                _get_noise_and_variances, distribution, self.policy.log_std, *sampled, unclipped
            )
            _sample_gsde_actions(network.compute_hidden(obs), noise, variances, distribution.epsilon, *arrays)

        return Sampler([sample_step], unclipped, network.raw[:, -1], log_probs)

    @override
    def bind_predictor(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray) -> Callable[[bool], None]:
        means = np.zeros((len(obs), self.actions.width), dtype=np.float32)
        infer_means = bind(
            self._prediction_backend.make_network(len(obs), slice(self.actions.width)).infer, obs, means
        )
        clip_means = bind(_clip_actions, means, self.distribution.bounds, actions.reshape(means.shape))

        def predict(deterministic: bool) -> None:
            if deterministic:
                infer_means()
                clip_means()
            else:  # The noise is already sampled, so this draws from no generator.
                actions[:] = self.policy.predict(self.layout.unpack_rows(obs))[0]

        return predict

    @override
    def make_actor_critic(self, batch_size: int) -> ActorCritic:
        return self._make_distribution_head(GSDENetwork(self.backend, self.policy, batch_size), batch_size)

    @override
    def _build_compiled_route(self) -> None:
        policy = self.policy
        if reason := get_unsupported_reason(policy, distribution_classes=(StateDependentNoiseDistribution,)):
            raise UnsupportedRouteError(reason)
        if (distribution := _get_distribution(policy)).bijector or distribution.learn_features:
            raise UnsupportedRouteError("gSDE squashes its actions or learns its features")
        actor, _, critic = self._list_towers()
        tables = self._build_tables([actor, critic], self.actions.width + 1, excluded=[policy.log_std])
        self._n_outputs = len(tables.layer_counts)
        backend = CompiledBackend(tables, policy.optimizer)
        self._set_compiled_backend(backend, backend.optimizer)


class GSDENetwork:
    """A DifferentiableNetwork that inserts log σ between the layers' μ and V."""

    def __init__(self, backend: CompiledBackend, policy: ActorCriticPolicy, batch_size: int) -> None:
        layers, tables, self._policy = backend.make_trainable_network(batch_size), backend.tables, policy
        self.raw, self._grad_raw = np.zeros((2, batch_size, len(tables.layer_counts)), dtype=np.float32)
        self._infer = bind(layers.network.infer, example_args=(self.raw, self.raw))
        self._backward, self.step = bind(layers.backward, self._grad_raw), bind(layers.step)
        hidden_start, width = tables.layers[tables.layer_counts[0] - 1, :2]
        self._hidden = layers.network.activations[:, hidden_start : hidden_start + width].transpose(0, 2, 1)
        start = tables.weight_offsets[id(policy.log_std)]
        self._grad_log_std = layers.optimizer.gradient[start : start + policy.log_std.numel()]

    def compute_hidden(self, obs: np.ndarray) -> np.ndarray:
        """Fill `raw` with μ and V for `obs`, and return h."""
        self._infer(np.ascontiguousarray(obs, np.float32), self.raw)
        return self._hidden.reshape(-1, self._hidden.shape[2])[: len(obs)]

    @torch.enable_grad()
    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        distribution, raw, action_size = _get_distribution(self._policy), self.raw, self.raw.shape[1] - 1
        variance = (
            torch.from_numpy(self.compute_hidden(obs) ** 2)
            @ distribution.get_std(self._policy.log_std).square()
        )
        self._log_sigma = (variance + distribution.epsilon).log() / 2
        out[:, :action_size], out[:, action_size:-1], out[:, -1] = (
            raw[:, :action_size],
            self._log_sigma.detach().numpy(),
            raw[:, -1],
        )

    def backward(self, grad_output: np.ndarray) -> None:
        action_size = self.raw.shape[1] - 1
        self._grad_raw[:, :action_size], self._grad_raw[:, -1] = (
            grad_output[:, :action_size],
            grad_output[:, -1],
        )
        self._backward()
        grad_log_sigma = torch.from_numpy(grad_output[:, action_size:-1])
        [gradient] = torch.autograd.grad(self._log_sigma, self._policy.log_std, grad_log_sigma)
        self._grad_log_std[:] = gradient.numpy().ravel()


def _get_distribution(policy: ActorCriticPolicy) -> StateDependentNoiseDistribution:
    return cast(StateDependentNoiseDistribution, policy.action_dist)


def _get_noise_and_variances(
    distribution: StateDependentNoiseDistribution,
    log_std: torch.Tensor,
    shared_noise: torch.Tensor,
    per_env_noise: torch.Tensor,
    actions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return E and std². As in SB3, each env has its own E, unless E was sampled for another env count."""
    noise = per_env_noise if 1 < len(actions) == len(per_env_noise) else shared_noise[None]
    return noise.numpy(force=True), distribution.get_std(log_std).square().numpy(force=True)


@kernel
def _clip_actions(unclipped: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    for env in range(len(out)):
        for component in range(out.shape[1]):
            out[env, component] = min(
                max(unclipped[env, component], bounds[0, component]), bounds[1, component]
            )


@kernel
def _sample_gsde_actions(
    hidden: np.ndarray,
    noise: np.ndarray,
    variances: np.ndarray,
    epsilon: float,
    means: np.ndarray,
    unclipped: np.ndarray,
    clipped: np.ndarray,
    log_probs: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Fill `unclipped` with μ + h·E, `clipped` with that action within `bounds`, and `log_probs`."""
    if noise.shape[1:] != variances.shape or variances.shape != (hidden.shape[1], unclipped.shape[1]):
        raise ValueError("gSDE's std must have shape [units of the last hidden layer, action components]")
    for env in range(len(hidden)):
        log_probs[env] = 0
        for component in range(unclipped.shape[1]):
            offset, variance = 0.0, epsilon
            for unit, h in enumerate(hidden[env]):
                offset += h * noise[env % len(noise), unit, component]
                variance += h * h * variances[unit, component]
            unclipped[env, component] = means[env, component] + offset
            clipped[env, component] = min(
                max(unclipped[env, component], bounds[0, component]), bounds[1, component]
            )
            log_probs[env] += compute_gaussian_log_prob(offset / math.sqrt(variance), math.log(variance) / 2)
