"""Rounds of updates on batches from a replay buffer."""

import functools
from collections.abc import Callable

import numpy as np

from rl_plugins.experience.batch import Batch
from rl_plugins.networks.protocols import Network, TrainableNetwork
from rl_plugins.networks.q_route import QRoute
from rl_plugins.training.updates import Updater


class ReplayTrainer:
    """The networks and the batch for updates of one size."""

    def __init__(
        self,
        route: QRoute,
        updater: Updater,
        create_networks: Callable[[QRoute, int], tuple[TrainableNetwork, Network]],
        create_outputs: Callable[[QRoute, int], tuple[np.ndarray, ...]],
        batch_size: int,
        n_steps: int,
    ) -> None:
        self.route, self.updater, self.batch_size = route, updater, batch_size
        self.networks, self._outputs = create_networks(route, batch_size), create_outputs(route, batch_size)
        self.batch = Batch.zeros(route.layout, batch_size, n_steps)

    @functools.cached_property
    def update(self) -> Callable[[], None]:
        """The update function, bound to the networks and the batch. It compiles on first use."""
        return self.updater.bind_update(self.batch_size, *self.networks, self._outputs, self.batch)
