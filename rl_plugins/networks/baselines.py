"""BaselinePolicy on the compiled route: V = mean + scale·f, where the layers compute f, if there is one.

The policy's value head keeps the statistics. On the torch route its gradient hooks update them. This route
has no autograd, so it calls the head's methods directly.
"""

from typing import cast, override

import numpy as np
import torch

from rl_plugins.kernels.dense import DenseNetwork, TrainableDenseNetwork
from rl_plugins.kernels.distributions import Evaluation
from rl_plugins.kernels.jit import any_route, bind
from rl_plugins.networks.actor_critic import ActorCriticRoute, DistributionHead, get_unsupported_reason
from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError
from rl_plugins.networks.protocols import ALL_OUTPUTS, ActorCritic, Network
from rl_plugins.policies.baseline import WithBaseline
from rl_plugins.policies.value_heads import Lighten, NoBaseline, RunningMean, ScaledValue
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.staleness import Cache
from rl_plugins.utils.torch_internals import get_buffer_table


class BaselineRoute(ActorCriticRoute):
    backend: BaselineBackend

    @override
    def make_actor_critic(self, batch_size: int) -> ActorCritic:
        network = self.backend.make_trainable_network(batch_size)
        return BaselineActorCritic(self._make_distribution_head(network, batch_size), network.value_head)

    @override
    def _build_compiled_route(self) -> None:
        policy = self.policy
        if reason := get_unsupported_reason(policy, ["evaluate_actions"]):
            raise UnsupportedRouteError(reason)
        *towers, (*critic, head) = self._list_towers()
        is_known_head = type(head) in (NoBaseline, RunningMean, ScaledValue)
        if "evaluate_actions" in find_overrides(policy, WithBaseline) or not is_known_head:
            raise UnsupportedRouteError(f"{type(policy).__name__} has its own evaluate_actions or value_net")
        # The features have no weights on this route, so scaling their gradient has no effect.
        skipped = critic[:1] if critic and type(critic[0]) is Lighten else []
        if has_critic := type(head) is ScaledValue:
            last_layer = torch.nn.Linear(1, 1, device="meta")
            last_layer.weight, last_layer.bias = head.weight, head.bias
            towers.append([*critic[len(skipped) :], last_layer])
        tables = self._build_tables(towers, self._n_outputs - 1 + has_critic, excluded=[head, *skipped])
        layers = CompiledBackend(tables, policy.optimizer)
        self._set_compiled_backend(BaselineBackend(layers, cast(NoBaseline, head)), layers.optimizer)


class BaselineBackend:
    """A Backend whose networks compute V with `value_head`, from the outputs of the compiled `layers`."""

    def __init__(self, layers: CompiledBackend, value_head: NoBaseline) -> None:
        self._layers, self._value_head = layers, value_head

    def make_network(self, batch_size: int, outputs: slice = ALL_OUTPUTS) -> Network:
        layers = self._layers.make_network(batch_size, outputs)
        includes_value = outputs.stop is None
        return BaselineNetwork(layers, self._value_head, batch_size) if includes_value else layers

    def make_trainable_network(self, batch_size: int) -> TrainableBaselineNetwork:
        layers = self._layers.make_trainable_network(batch_size)
        return TrainableBaselineNetwork(layers, self._value_head, batch_size)

    def make_activation_cache(self, batch_size: int, n_steps: int) -> None:
        return None


@any_route
def _infer_with_baseline(
    layers: DenseNetwork, raw: np.ndarray, obs: np.ndarray, out: np.ndarray, mean: float, scale: float
) -> None:
    """Compute the outputs of `layers` in `raw`, and copy them to `out` with V as the last column."""
    layers.infer(obs, raw)
    value_index = out.shape[1] - 1
    for i in range(len(raw)):
        for j in range(value_index):
            out[i, j] = raw[i, j]
        scaled = np.float32(scale) * raw[i, value_index] if raw.shape[1] > value_index else 0
        out[i, value_index] = np.float32(mean) + scaled


class BaselineNetwork:
    def __init__(self, layers: DenseNetwork, value_head: NoBaseline, batch_size: int) -> None:
        self.value_head, raw = value_head, np.zeros((batch_size, layers.n_outputs), dtype=np.float32)
        self._infer = bind(_infer_with_baseline, layers, raw, example_args=(raw, raw, 1.0, 1.0))

    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        head = self.value_head
        scale = head.scale if type(head) is ScaledValue else 0.0
        mean = cast(torch.Tensor, get_buffer_table(head)["mean"]).item()
        self._infer(np.ascontiguousarray(obs, np.float32), out, mean, scale)


class TrainableBaselineNetwork(BaselineNetwork):
    """A BaselineNetwork whose backward pass also updates the statistics of `value_head`."""

    def __init__(self, layers: TrainableDenseNetwork, value_head: NoBaseline, batch_size: int) -> None:
        super().__init__(layers.network, value_head, batch_size)
        self._grad_raw, self._cached = np.zeros((batch_size, layers.network.n_outputs), np.float32), Cache()
        self._backward, self.step = bind(layers.backward, self._grad_raw), bind(layers.step)

    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        self.infer(obs, out)
        self._outputs = out

    def backward(self, grad_output: np.ndarray) -> None:
        head, value_index = self.value_head, grad_output.shape[1] - 1
        values, grad_values = self._cached(_make_value_tensors, self._outputs, grad_output)
        self._grad_raw[:, :value_index] = grad_output[:, :value_index]
        if type(head) is ScaledValue:
            with head.update_scale(values, grad_values) as grad_f:
                self._grad_raw[:, value_index] = grad_f.numpy()
                self._backward()
        else:
            if type(head) is RunningMean:
                head.update_statistics(values, grad_values)
            self._backward()


def _make_value_tensors(outputs: np.ndarray, grad_outputs: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(outputs[:, -1]), torch.from_numpy(grad_outputs[:, -1])


class BaselineActorCritic:
    """An ActorCritic that also passes the gradient with respect to log π to a ScaledValue head."""

    def __init__(self, distribution_head: DistributionHead, value_head: NoBaseline) -> None:
        self._distribution_head, self._value_head = distribution_head, value_head
        self.evaluate_actions, self.step = distribution_head.evaluate_actions, distribution_head.network.step

    def backward(self, grad_output: Evaluation) -> None:
        self._distribution_head.backward(grad_output)
        if type(self._value_head) is ScaledValue:
            self._value_head.update_actor_gradient_rms(torch.from_numpy(grad_output.log_prob))
