"""The off-policy loop for compiled envs, as one kernel. It runs the bound update of any algorithm."""

from typing import NamedTuple

import numpy as np

from rl_plugins.kernels.jit import CompiledCall, kernel, run_call
from rl_plugins_envs.structs import struct


@struct
class OffPolicyKernels(NamedTuple):
    """The kernels that the Python loop calls, and the arrays that they share with it."""

    select_actions: CompiledCall
    step_envs: CompiledCall
    add_transitions: CompiledCall
    sample_indices: CompiledCall
    gather_batch: CompiledCall
    update: CompiledCall
    counts: np.ndarray
    optimizer_settings: np.ndarray
    update_settings: np.ndarray
    metrics: np.ndarray
    rows: np.ndarray  # the collector's latest transitions
    valid: np.ndarray


@kernel
def run_off_policy_chunk(
    kernels: OffPolicyKernels,
    metric_sums: np.ndarray,
    row_history: np.ndarray,
    valid_history: np.ndarray,
    optimizer_plan: np.ndarray,
    settings_plan: np.ndarray,
    epsilons: np.ndarray,
    rollout_length: int,
    train_freq: int,
    gradient_steps: int,
    max_episodes: int,
) -> None:
    """Take a step for each of `epsilons`, with a round of updates after every `train_freq` steps.

    The two plans have an entry for each round, and `metric_sums` gets the sums over the last round. Each
    step's transitions are copied into the histories for the diagnostics, unless those have length 0.
    """
    counts = kernels.counts[0]
    for i, epsilon in enumerate(epsilons):
        if i and (rollout_length + i) % train_freq == 0:
            round_index = counts.updates // gradient_steps
            kernels.optimizer_settings[0] = optimizer_plan[round_index]
            kernels.update_settings[0] = settings_plan[round_index]
            for step in range(gradient_steps):
                run_call(kernels.sample_indices, ())
                run_call(kernels.gather_batch, ())
                run_call(kernels.update, ())
                for j in range(len(metric_sums)):
                    metric_sums[j] = kernels.metrics[j] + (metric_sums[j] if step else 0.0)
                counts.updates, counts.updated_at = counts.updates + 1, counts.timesteps
        run_call(kernels.select_actions, (epsilon,))
        run_call(kernels.step_envs, ())
        run_call(kernels.add_transitions, ())
        if len(row_history):
            for env in range(len(kernels.rows)):
                valid_history[i, env] = kernels.valid[env]
                for column in range(kernels.rows.shape[1]):
                    row_history[i, env, column] = kernels.rows[env, column]
        if counts.episodes >= max_episodes:
            break
