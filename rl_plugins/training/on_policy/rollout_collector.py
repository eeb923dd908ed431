"""Running an actor-critic policy in the envs, and storing the steps in a rollout buffer."""

from collections.abc import Callable

import numpy as np

from rl_plugins.experience.buffers.rollout_buffer import RolloutBuffer, set_next_values
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.compiled_steps import CompiledSteps
from rl_plugins.kernels.jit import bind, get_compiled_call, require_compiled_call
from rl_plugins.kernels.threads import enable_second_thread
from rl_plugins.networks.actor_critic import ActorCriticRoute, uses_sde
from rl_plugins.training.interfaces import UNLIMITED
from rl_plugins.training.on_policy.compiled_loop import RolloutKernels, take_steps

MAX_COMPILED_REUSE_STEPS = 16  # Each step whose activations compiled code keeps adds to the compile time.


class RolloutCollector:
    """It keeps the activations of rollouts of `reuse_steps` steps for the update, unless that is 0."""

    def __init__(
        self,
        route: ActorCriticRoute,
        collector: Collector,
        buffer: RolloutBuffer,
        rng: np.ndarray,
        sde_sample_freq: int,
        reuse_steps: int,
    ) -> None:
        self._policy, self._collector, self._buffer = route.policy, collector, buffer
        self._noise_interval = uses_sde(route.policy) and (
            sde_sample_freq if sde_sample_freq > 0 else UNLIMITED
        )
        self.reuse_steps = reuse_steps
        self.sampler = sampler = route.make_sampler(collector.obs, rng, collector.actions, reuse_steps)
        self._samples = sampler.unclipped_actions, sampler.values, sampler.log_probs
        self._sample_actions = sampler.steps
        if route.is_second_thread_useful(len(collector.obs)):
            self._sample_actions = [enable_second_thread()(step) for step in sampler.steps]
        self.compiled_loop_keeps_activations = len(sampler.steps) <= MAX_COMPILED_REUSE_STEPS
        self._final_obs = np.zeros_like(collector.obs)
        self._predict_values, self.last_values = route.bind_critic(self._final_obs)
        self._predict_first_value, self._first_value = route.bind_critic(self._final_obs[:1])
        self._set_next_values = bind(set_next_values, example_args=(buffer.steps, self.last_values, 0))
        self._kernels_key: tuple[object, ...] = ()
        self._kernels: RolloutKernels | None = None
        self._take_steps: Callable[[int, int], None] | None = None

    def step(self, timestep: int) -> None:
        buffer = self._buffer
        if self._noise_interval and buffer.pos % self._noise_interval == 0:
            self._policy.reset_noise(buffer.n_envs)
        self._sample_actions[buffer.pos % len(self._sample_actions)]()
        self._collector.step(timestep)
        actions, values, log_probs = self._samples
        if buffer.add_step(self._collector, actions, values, log_probs):
            self._bootstrap_truncated(buffer.steps[buffer.pos - 1])

    def get_kernels(self, steps: CompiledSteps) -> RolloutKernels | None:
        """Return the kernels for the buffer's present arrays, or None if the policy needs Python."""
        add_step = self._buffer.bind_add_step(self._collector, *self._samples)
        if self._kernels_key != (steps, add_step):
            self._kernels_key, self._kernels = (steps, add_step), self._make_kernels(steps, add_step)
            self._take_steps = self._kernels and bind(take_steps, self._kernels, example_args=(0, 0))
        return self._kernels

    def take_compiled_steps(self, step_count: int) -> None:
        """Take up to `step_count` steps with the result of `get_kernels`, inside an open chunk."""
        buffer = self._buffer
        assert self._take_steps is not None
        buffer.activations_valid &= self.compiled_loop_keeps_activations
        self._take_steps(buffer.pos, min(buffer.pos + step_count, len(buffer.steps)))

    def finish_rollout(self) -> None:
        """Bootstrap from the envs' present observations."""
        self._final_obs[:] = self._collector.obs
        self._predict_values()
        self._set_next_values(self._buffer.steps, self.last_values, self._buffer.pos)
        self._buffer.full = True

    def truncate_episodes(self) -> None:
        """End the running episodes on V of their present observations, before the env is reset."""
        self._final_obs[:] = self._collector.obs
        self._predict_values()
        self._buffer.truncate_episodes(self.last_values)

    def _make_kernels(self, steps: CompiledSteps, add_step: Callable[[int], bool]) -> RolloutKernels | None:
        buffer, collector = self._buffer, self._collector
        sample_actions = self.sampler.steps[: None if self.compiled_loop_keeps_activations else 1]
        if not (steps.step and all(map(get_compiled_call, (*sample_actions, self._predict_values)))):
            return None
        return RolloutKernels(
            tuple(map(require_compiled_call, sample_actions)),
            steps.step,
            require_compiled_call(add_step),
            require_compiled_call(self._predict_values),
            require_compiled_call(self._predict_first_value),
            collector.obs,
            collector.transitions.next_obs,
            self._final_obs,
            self.last_values,
            self._first_value,
            buffer.steps,
            buffer.episodes_to_start,
            buffer.running_episodes,
            buffer.valid_count,
        )

    def _bootstrap_truncated(self, steps: np.ndarray) -> None:
        """Set the `next_value` of each truncated step to V of its final observation."""
        envs, final_obs = steps["truncated"].nonzero()[0], self._collector.transitions.next_obs
        if len(envs) == 1:  # the usual case
            self._final_obs[0] = final_obs[env := envs.item()]
            self._predict_first_value()
            steps["next_value"][env] = self._first_value[0]
        else:
            self._final_obs[:] = final_obs
            self._predict_values()
            steps["next_value"][envs] = self.last_values[envs]
