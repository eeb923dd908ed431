"""The on-policy loop as kernels. They run the bound update of any algorithm.

`take_steps` is the loop over a rollout's steps, and `run_minibatches` that over an epoch.
`run_on_policy_chunk` alternates whole rollouts with one update each.
"""

from typing import NamedTuple

import numpy as np

from rl_plugins.experience.buffers.rollout_buffer import compute_returns, set_next_values
from rl_plugins.kernels.jit import CompiledCall, helper, kernel, run_call
from rl_plugins_envs.structs import struct


@struct
class RolloutKernels(NamedTuple):
    """The kernels that a RolloutCollector calls, and the arrays that they share with it."""

    sample_actions: tuple[CompiledCall, ...]  # one for each step of a rollout that keeps its activations
    step_envs: CompiledCall
    add_step: CompiledCall
    predict_values: CompiledCall  # of `final_obs`, into `values`
    predict_first_value: CompiledCall  # of its first row, into `first_value`
    obs: np.ndarray
    next_obs: np.ndarray
    final_obs: np.ndarray
    values: np.ndarray
    first_value: np.ndarray
    # The rollout buffer's arrays.
    steps: np.ndarray
    episodes_to_start: np.ndarray
    running_episodes: np.ndarray
    valid_count: np.ndarray


@kernel
def take_steps(kernels: RolloutKernels, start: int, stop: int) -> None:
    """Fill the buffer's steps from `start` to `stop`, or until a batch of whole episodes is complete."""
    for t in range(start, stop):
        run_call(kernels.sample_actions[t % len(kernels.sample_actions)], ())
        run_call(kernels.step_envs, ())
        if run_call(kernels.add_step, (t,)):
            _bootstrap_truncated(kernels, kernels.steps[t])
        if kernels.episodes_to_start[0] == kernels.running_episodes[0] == 0:
            break


@kernel
def run_minibatches(
    gather: CompiledCall,
    update: CompiledCall,
    metrics: np.ndarray,
    indices: np.ndarray,
    stop_column: int,
    stop_limit: float,
    out: np.ndarray,
) -> int:
    """Update on each row of `indices`, and write its metrics to `out`. Return the number of updates.

    It stops after an update whose metric at `stop_column` exceeds `stop_limit`.
    """
    for i in range(len(indices)):
        run_call(gather, (indices[i],))
        run_call(update, ())
        for j in range(len(metrics)):
            out[i, j] = metrics[j]
        if metrics[stop_column] > stop_limit:
            return i + 1
    return len(indices)


@kernel
def run_on_policy_chunk(
    kernels: RolloutKernels,
    update: CompiledCall,
    counts: np.ndarray,
    optimizer_settings: np.ndarray,
    optimizer_plan: np.ndarray,
    n_steps: int,
    gamma: float,
    gae_lambda: float,
) -> None:
    """For each entry of `optimizer_plan`, collect a rollout, compute its returns, and update on it."""
    for i in range(len(optimizer_plan)):
        kernels.episodes_to_start[0], kernels.valid_count[0] = np.iinfo(np.int64).max, 0
        take_steps(kernels, np.int64(0), n_steps)  # type: ignore[arg-type]
        _copy_rows(kernels.obs, kernels.final_obs)
        run_call(kernels.predict_values, ())
        set_next_values(kernels.steps, kernels.values, n_steps)
        compute_returns(kernels.steps, n_steps, gamma, gae_lambda)
        if kernels.valid_count[0]:
            optimizer_settings[0] = optimizer_plan[i]
            run_call(update, ())
            counts[0].updates += 1


@helper
def _bootstrap_truncated(kernels: RolloutKernels, steps: np.ndarray) -> None:
    truncated_count, last_env = 0, 0
    for env, step in enumerate(steps):
        if step.truncated:
            truncated_count, last_env = truncated_count + 1, env
    if truncated_count == 1:
        _copy_rows(kernels.next_obs[last_env : last_env + 1], kernels.final_obs)
        run_call(kernels.predict_first_value, ())
        steps[last_env].next_value = kernels.first_value[0]
        return
    _copy_rows(kernels.next_obs, kernels.final_obs)
    run_call(kernels.predict_values, ())
    for env, step in enumerate(steps):
        if step.truncated:
            step.next_value = kernels.values[env]


@helper
def _copy_rows(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]
