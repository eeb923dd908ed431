"""The dueling head for QR-DQN: each quantile has a value and advantages of its own."""

from typing import Any, override

import numpy as np
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from torch import nn

from rl_plugins.policies.dueling import CombineStreams, DuelingNetwork, DuelingOptions, compute_streams


class DuelingQuantileNetwork(DuelingNetwork, QuantileNetwork):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hidden, width = self._make_hidden_layers(self.quantile_net)
        quantile_count, stream_count = self.n_quantiles, 1 + int(self.action_space.n)
        head = (
            nn.Linear(width, quantile_count * stream_count),
            nn.Unflatten(1, (quantile_count, stream_count)),
            CombineStreams(),
        )
        self.quantile_net = nn.Sequential(*hidden, *head)


class DuelingQuantilePolicy(DuelingOptions, QRDQNPolicy):
    """A dueling policy for sb3-contrib's QRDQN."""

    @override
    def make_quantile_net(self) -> DuelingQuantileNetwork:
        return self._make_network(DuelingQuantileNetwork)

    def streams(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return V [quantile] and the centred advantages [quantile, action] for `observation`, as arrays."""
        return compute_streams(self.quantile_net, observation)
