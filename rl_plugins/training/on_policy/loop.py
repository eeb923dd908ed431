"""The loop of the on-policy algorithms.

n_steps times:    sample actions, step the env, store the step
then:             compute the returns and advantages, and train on the rollout
"""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.experience.collectors.compiled_steps import MIN_CHUNK_STEPS
from rl_plugins.kernels.jit import bind, get_compiled_call
from rl_plugins.training.callback_runner import LoopListener
from rl_plugins.training.chunks import ChunkRunner, make_chunk_runner
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.training.loop import Loop
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.compiled_loop import run_on_policy_chunk
from rl_plugins.training.step_locals import LocalSources
from rl_plugins.training.updates import Metrics


class OnPolicyLoop(Loop[OnPolicyAgent]):
    def __init__(self, model: OnPolicyAgent, inputs: LoopInputs) -> None:
        self._use_masking = inputs.arguments.use_masking
        super().__init__(model, inputs)
        self.trainer = model._get_trainer()
        self._compiled_loop: Callable[..., None] | None = None
        self._chunks_include_updates = False

    @override
    def _run(self) -> bool:
        model, runner = self.model, self.runner
        while model.num_timesteps < runner.stop_timestep:
            if not self.collect_rollout(runner):
                return False
            self.train()
            if self.chunks and self._chunks_include_updates:
                self._run_rollout_chunk(self.chunks)
        return True

    def collect_rollout(self, listener: LoopListener, n_steps: int | None = None) -> bool:
        """Fill the buffer. Return False if a callback stops that; the next call then takes the rest."""
        model, buffer = self.model, self.trainer.buffer
        if buffer.full:
            buffer.begin_batch()
        if listener.needs_every_step:
            listener.on_rollout_start()
        while (remaining_count := (n_steps or model.n_steps) - buffer.pos) > 0:
            final_infos = self._take_steps(remaining_count)
            if (listener.needs_every_step or final_infos) and not listener.on_step(final_infos):
                return False
        self._finish_rollout(listener)
        return True

    def _take_steps(self, max_count: int) -> list[dict[str, Any]]:
        """Take one step, or a chunk of up to `max_count`. Return the infos of the episodes that ended."""
        model, collector, rollout_collector = self.model, self.collector, self.trainer.rollout_collector
        if self._use_masking:
            collector.read_masks(model.num_timesteps)
        if chunks := self.chunks:
            step_count = min(max_count, self.runner.count_steps_until_due(), chunks.steps.max_steps)
            if step_count >= MIN_CHUNK_STEPS and rollout_collector.get_kernels(chunks.steps):
                with chunks.open_chunk(model.n_envs, step_count if model.n_steps else 0) as counts:
                    rollout_collector.take_compiled_steps(step_count)
                self.trainer.buffer.pos += int(counts.steps)
                self.runner.skip_steps(int(counts.steps) - 1)
                return chunks.final_infos
        rollout_collector.step(model.num_timesteps)
        model.num_timesteps += collector.valid_count
        return collector.final_infos

    def _finish_rollout(self, listener: LoopListener) -> None:
        self.trainer.rollout_collector.finish_rollout()
        self.model._compute_returns(self.trainer.buffer)
        listener.on_rollout_end(self.trainer.buffer)

    @override
    def _collect_requested_rollout(self, length: TrainFreq, learning_starts: int) -> bool:
        self.trainer.buffer.begin_batch()  # SB3 too discards an unfinished rollout here.
        return self.collect_rollout(self.runner, length.frequency)

    @override
    def _run_updates(self, *sizes: int) -> Metrics | None:
        # With next-step autoreset, all steps of a rollout may only have reset envs.
        return self.model._train_on_rollout(self.trainer) if self.trainer.buffer.n_valid else None

    @override
    def bind_kernels(self) -> None:
        self.trainer, self._compiled_loop = self.model._get_trainer(), None

    @override
    def _prepare(self) -> None:
        super()._prepare()
        self.chunks = self._make_chunk_runner()
        self._chunks_include_updates = bool(
            self.chunks
            and self.chunks.can_plan_updates()
            and self.model._updates_once_per_rollout()
            and not self.trainer.updater.varying_names
        )

    def _make_chunk_runner(self) -> ChunkRunner | None:
        if not self.runner.can_skip_steps:
            return None
        return make_chunk_runner(self.model, self.trainer.route, self.inputs, self._use_masking)

    def _run_rollout_chunk(self, chunks: ChunkRunner) -> None:
        """Run whole rollouts and their updates in the compiled loop, until one in which something is due."""
        model, runner, buffer = self.model, self.runner, self.trainer.buffer
        now, n_steps, size = model.num_timesteps, model.n_steps, model.n_steps * model.n_envs
        rollout_count = min(
            min(runner.count_steps_until_due() - 1, chunks.steps.max_steps) // n_steps,
            runner.count_rollouts_until_due() - 1,
            (runner.stop_timestep - now - 1) // size,
        )
        if rollout_count < 1:
            return
        buffer.begin_batch()
        if not (compiled_loop := self._compiled_loop or self._bind_compiled_loop(chunks)):
            return
        plan = chunks.plan_optimizer_settings(range(now + size, now + (rollout_count + 1) * size, size))
        with chunks.open_chunk(model.n_envs, rollout_count * n_steps) as counts:
            compiled_loop(plan, n_steps, model.gamma, model.gae_lambda)
        if counts.updates:
            self.metrics = self.trainer.updater.get_metrics()
        buffer.pos, buffer.full = n_steps, True
        self.count_episodes(chunks.final_infos)
        self.apply_schedules()
        runner.skip_steps(rollout_count * n_steps, rollout_count)

    def _bind_compiled_loop(self, chunks: ChunkRunner) -> Callable[..., None] | None:
        """Return None if the policy or the update needs Python."""
        rollout_collector = self.trainer.rollout_collector
        batch, reusing, recomputing = self.trainer.get_whole_batch(self.model.n_steps)
        actor_critic = reusing if rollout_collector.compiled_loop_keeps_activations else recomputing
        kernels = rollout_collector.get_kernels(chunks.steps)
        update = get_compiled_call(self.trainer.updater.bind_update(len(batch.obs), actor_critic, batch))
        if kernels and update:
            arrays = chunks.steps.counts, chunks.optimizer_settings
            examples = chunks.optimizer_settings, 1, 1.0, 1.0
            self._compiled_loop = bind(run_on_policy_chunk, kernels, update, *arrays, example_args=examples)
        return self._compiled_loop

    # What the CallbackRunner calls

    @override
    def make_step_locals(self) -> LocalSources:
        model, collector, buffer = self.model, self.collector, self.model.rollout_buffer
        action_layout, use_masking = self.inputs.action_layout, self._use_masking

        def make_tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array.copy()).to(model.device)

        def get_actions() -> dict[str, Any]:
            clipped = collector.actions + action_layout.start
            unclipped = buffer.actions[-1].reshape(clipped.shape).astype(action_layout.dtype)
            return {
                "actions": unclipped + action_layout.start,
                "clipped_actions": model.normalizer.rescale_actions(clipped) if model.normalizer else clipped,
            }

        def get_values() -> dict[str, Any]:
            values = model._get_rollout_collector().last_values if buffer.full else buffer.values[-1]
            return {"values": make_tensor(values[:, None])}

        def get_obs_tensor() -> dict[str, Any]:
            obs = buffer.layout.copy_observations(buffer.rows[buffer.pos - 1])
            return {"obs_tensor": obs_as_tensor(obs, model.device)}

        def get_action_masks() -> dict[str, Any]:
            legal = ~buffer.layout.get_illegal_view(buffer.rows[buffer.pos - 1])
            return {"action_masks": legal if use_masking else None}

        return super().make_step_locals() | {
            "actions": get_actions,
            "clipped_actions": get_actions,
            "values": get_values,
            "log_probs": lambda: {"log_probs": make_tensor(buffer.log_probs[-1])},
            "obs_tensor": get_obs_tensor,
            "n_steps": lambda: {"n_steps": buffer.pos - 1},
            "rollout_buffer": lambda: {"rollout_buffer": buffer},
            **({"action_masks": get_action_masks} if model.masked else {}),
        }

    @override
    def _store_rewards(self, rewards: np.ndarray) -> None:
        normalizer = self.model.normalizer
        self.trainer.buffer.rewards[-1] = normalizer.normalize_reward(rewards) if normalizer else rewards


class EpisodeLoop(OnPolicyLoop):
    """Collects batches of whole episodes. A batch that is unfinished at the end waits for the next run."""

    @override
    def _run(self) -> bool:
        model, runner, buffer = self.model, self.runner, self.trainer.buffer
        while model.num_timesteps < runner.stop_timestep:
            if buffer.full:
                buffer.begin_batch(model._get_episodes_per_batch())
                runner.on_rollout_start()
            final_infos = self._take_steps((runner.stop_timestep - model.num_timesteps) // model.n_envs)
            should_continue = not (runner.needs_every_step or final_infos) or runner.on_step(final_infos)
            if (final_infos or buffer.was_truncated) and buffer.has_all_episodes:
                self._finish_rollout(runner)
                self.train()
            if not should_continue:
                return False
        return True

    @override
    def _collect_requested_rollout(self, length: TrainFreq, learning_starts: int) -> bool:
        raise ValueError(
            f"{self.model.name} learns from whole episodes, not from n_rollout_steps: call learn"
        )
