"""The samples of one update of an on-policy algorithm."""

from typing import NamedTuple

import numpy as np

from rl_plugins.kernels.distributions import Evaluation
from rl_plugins.kernels.jit import kernel


class RolloutBatch(NamedTuple):
    """Steps of a rollout, with one row each, and the update's two buffers."""

    obs: np.ndarray
    actions: np.ndarray
    steps: np.ndarray  # records with the fields of rollout_buffer.STEP_DTYPE
    evaluation: Evaluation  # log π, the entropy and V under the present weights
    grad: Evaluation  # ∂loss/∂evaluation


def make_rollout_batch(obs: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> RolloutBatch:
    return RolloutBatch(obs, actions, steps, Evaluation.zeros(len(obs)), Evaluation.zeros(len(obs)))


@kernel
def gather_minibatch(
    obs: np.ndarray, actions: np.ndarray, steps: np.ndarray, out: RolloutBatch, indices: np.ndarray
) -> None:
    for i, source in enumerate(indices):
        out.steps[i] = steps[source]
        for j in range(obs.shape[1]):
            out.obs[i, j] = obs[source, j]
        for j in range(actions.shape[1]):
            out.actions[i, j] = actions[source, j]
