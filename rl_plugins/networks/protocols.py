"""The interfaces through which an algorithm uses a network, on any route.

The algorithm supplies the gradient of its loss with respect to the network's outputs, and the route computes
the weights' gradient and the optimiser step. Observations are the rows of an `ObservationLayout`, and outputs
are float32 [sample, output]. If the rows hold action masks, the output for an illegal action is −∞, and its
gradient must be 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rl_plugins.kernels.distributions import Evaluation

ALL_OUTPUTS = slice(None)


class Network(Protocol):
    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the outputs, in evaluation mode and with no gradient."""


class DifferentiableNetwork(Protocol):
    """Call `forward`, `backward` and `step` in that order, without changing `obs` in between."""

    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the outputs, in training mode."""

    def backward(self, grad_output: np.ndarray) -> None:
        """Compute ∂loss/∂weights from ∂loss/∂outputs."""

    def step(self) -> float:
        """Clip the gradient and take an optimiser step. Return its norm, or raise NonFiniteError."""


class TrainableNetwork(Network, DifferentiableNetwork, Protocol):
    """A network with both interfaces. Do not call `infer` between `forward` and `backward`."""


class ActorCritic(Protocol):
    """A DifferentiableNetwork whose outputs are log π(a|s), the entropy and V(s)."""

    def evaluate_actions(self, obs: np.ndarray, actions: np.ndarray, out: Evaluation) -> None: ...

    def backward(self, grad_output: Evaluation) -> None: ...

    def step(self) -> float: ...


class ActivationCache(NamedTuple):
    """A network for each step of a rollout, and two for the whole rollout, which round identically."""

    steps: Sequence[Network]
    reusing: TrainableNetwork  # Its forward pass reuses the steps' activations, for unchanged weights.
    recomputing: TrainableNetwork


class Backend(Protocol):
    """A factory of networks for one torch module. They share its weights and own their buffers."""

    def make_network(self, batch_size: int, outputs: slice = ALL_OUTPUTS) -> Network: ...

    def make_trainable_network(self, batch_size: int) -> TrainableNetwork: ...

    def make_activation_cache(self, batch_size: int, n_steps: int) -> ActivationCache | None:
        """Return the networks for a rollout of `n_steps` batches, or None if they cannot be cached."""
