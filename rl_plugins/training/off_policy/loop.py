"""The loop of the off-policy algorithms.

at every step:             select actions, step the env, store the transition, `_on_step`
every train_freq steps:    gradient_steps times: sample a batch, update
"""

import math
from collections.abc import Callable
from typing import override

import numpy as np
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule, update_learning_rate

from rl_plugins.experience.buffers.replay_buffer import ReplayBuffer
from rl_plugins.experience.collectors.compiled_steps import MIN_CHUNK_STEPS
from rl_plugins.experience.masks import require_masks
from rl_plugins.kernels.jit import bind, get_compiled_call, require_compiled_call
from rl_plugins.training.chunks import ChunkRunner, make_chunk_runner
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.training.loop import Loop
from rl_plugins.training.off_policy.agent import OffPolicyAgent
from rl_plugins.training.off_policy.compiled_loop import OffPolicyKernels, run_off_policy_chunk
from rl_plugins.training.off_policy.epsilon_greedy import select_actions_with_predict
from rl_plugins.training.step_locals import LocalSources
from rl_plugins.training.updates import Metrics

STEP = TrainFrequencyUnit.STEP
MAX_CHUNK_UPDATES = 2000  # Ctrl-C waits for the end of a chunk.
INITIAL_CHUNK_STEPS = 64


class OffPolicyLoop(Loop[OffPolicyAgent]):
    def __init__(self, model: OffPolicyAgent, inputs: LoopInputs) -> None:
        super().__init__(model, inputs)
        self.trainer, self._select_actions = model._get_trainer(), model._bind_select_actions()
        self._compiled_loop: Callable[..., None] | None = None
        self._chunk_length = INITIAL_CHUNK_STEPS
        self._metric_sums = np.zeros(0)
        self._sync_interval = 1
        self._epsilon_end = math.inf  # the timestep after which ε is constant
        self._refill_end = 0  # the timestep at which the replay buffer holds `learning_starts` transitions

    @override
    def _run(self) -> bool:
        model, runner = self.model, self.runner
        while model.num_timesteps < runner.stop_timestep:
            if not self._collect_rollout(None, None):
                return False
            now = model.num_timesteps
            update_count = model.gradient_steps if model.gradient_steps >= 0 else now - model._rollout_start
            model._rollout_length, model._rollout_start = 0, now
            if update_count and now > model.learning_starts and now > self._refill_end:
                self.train(update_count, model.batch_size)
            elif self.is_dirty:
                self.refresh()
        return True

    def _collect_rollout(self, train_freq: TrainFreq | None, learning_starts: int | None) -> bool:
        """Step until the next round of updates is due. An argument of None means the model's setting."""
        model, runner, collector = self.model, self.runner, self.collector
        if runner.needs_every_step:
            runner.on_rollout_start()
        length, unit = train_freq or model.train_freq
        while model._rollout_length < length:
            if (chunks := self.chunks) and self._run_chunk(chunks):
                final_infos = chunks.final_infos
            else:
                now = model.num_timesteps
                is_random = now < (model.learning_starts if learning_starts is None else learning_starts)
                if self._select_actions:
                    self._select_actions(1.0 if is_random else model.exploration_rate)
                else:
                    select_actions_with_predict(model, self.trainer.route.layout, collector, is_random)
                collector.step(now)
                if model.masked:
                    collector.read_next_masks(now + collector.valid_count)
                model._replay.buffer.add()
                model.num_timesteps, final_infos = now + collector.valid_count, collector.final_infos
            model._rollout_length += 1 if unit is STEP else len(final_infos)
            if (
                self.is_dirty
                or model.num_timesteps <= self._epsilon_end
                or (model._n_calls + 1) % self._sync_interval == 0
            ):
                model._on_step()
            else:  # It would do nothing but count.
                model._n_calls += 1
            if (runner.needs_every_step or final_infos) and not runner.on_step(final_infos):
                return False
        if runner.needs_every_step:
            runner.on_rollout_end()
        return True

    @override
    def _collect_requested_rollout(self, length: TrainFreq, learning_starts: int) -> bool:
        model, self.chunks = self.model, None  # A chunk would make updates.
        model._rollout_length = 0
        should_continue = self._collect_rollout(length, learning_starts)
        model._rollout_length, model._rollout_start = 0, model.num_timesteps
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        return should_continue

    @override
    def _run_updates(self, *sizes: int) -> Metrics | None:
        return self.model._run_updates(self.trainer, sizes[0])

    @override
    def bind_kernels(self) -> None:
        self.trainer, self._select_actions = self.model._get_trainer(), self.model._bind_select_actions()
        self._compiled_loop = None

    @override
    def _prepare(self) -> None:
        super()._prepare()
        model, collector, replay = self.model, self.collector, self.model._replay.buffer
        if model.masked:
            require_masks(collector.venv)
            collector.keep_final_masks()
            collector.read_masks(model.num_timesteps)
        # A model that was saved without its replay buffer has to fill it again before it learns.
        missing_count = min(model.learning_starts, replay.capacity - 1) - len(replay)
        self._refill_end = model.num_timesteps + missing_count if model.num_timesteps else 0
        self._sync_interval = model._get_sync_interval()
        if type(schedule := model.exploration_schedule) is LinearSchedule:
            end = max(schedule.end_fraction * model._first_total, model.num_timesteps)
            self._epsilon_end = end + model.n_envs + 1
        if self._can_use_chunks():
            chunks = make_chunk_runner(model, self.trainer.route, self.inputs, model.masked)
            self.chunks = chunks if chunks and chunks.can_plan_updates() else None

    # Chunks

    def _can_use_chunks(self) -> bool:
        model = self.model
        return (
            self.runner.can_skip_steps
            and self.runner.count_rollouts_until_due() > 1
            and type(model._replay.buffer) is ReplayBuffer
            and type(model.exploration_schedule) is LinearSchedule
            and model.train_freq.unit is STEP
            and model.gradient_steps > 0
            and self.trainer.updater.varying_names <= {"exploration_rate"}
            and get_compiled_call(self._select_actions) is not None
        )

    def _run_chunk(self, chunks: ChunkRunner) -> bool:
        """Run the compiled loop up to the next step at which something is due. Return False if it did not.

        The caller counts the chunk's last step, and passes it to the callbacks.
        """
        model, runner, updater = self.model, self.runner, self.trainer.updater
        now, n_envs, train_freq = model.num_timesteps, model.n_envs, model.train_freq.frequency
        step_count = min(
            runner.count_steps_until_due(),
            self._sync_interval - model._n_calls % self._sync_interval,
            -((now - runner.stop_timestep) // n_envs),
            self._chunk_length,
            chunks.steps.max_steps,
        )
        epsilon_varies = now <= self._epsilon_end
        if (
            step_count < MIN_CHUNK_STEPS
            or now <= max(model.learning_starts, self._refill_end)
            or (epsilon_varies and chunks.steps.has_reset_only_steps)
        ):
            return False

        timesteps = range(now, now + step_count * n_envs, n_envs)
        epsilons = np.full(step_count, model.exploration_rate)
        if epsilon_varies:
            epsilons[1:] = [*map(model._compute_exploration_rate, timesteps[1:])]
        rounds = slice(train_freq - model._rollout_length, None, train_freq)
        optimizer_plan = chunks.plan_optimizer_settings(timesteps[rounds])
        settings_plan = updater.settings.repeat(len(optimizer_plan))
        if updater.varying_names:
            settings_plan["exploration_rate"] = epsilons[rounds]
        histories = self._allocate_histories(step_count if runner.recorder else 0)
        limits = model._rollout_length, train_freq, model.gradient_steps, runner.count_episodes_until_due()
        compiled_loop = self._compiled_loop or self._bind_compiled_loop(chunks)
        with chunks.open_chunk(model.batch_size, len(optimizer_plan) * model.gradient_steps) as counts:
            compiled_loop(*histories, optimizer_plan, settings_plan, epsilons, *limits)

        skipped_count = int(counts.steps) - 1
        if counts.updates:
            means = [total / model.gradient_steps for total in self._metric_sums.tolist()]
            self.metrics = dict(zip(updater.log_keys, means))  # noqa: B905
            model._rollout_start = now + int(counts.updated_at)
            update_learning_rate(model.policy.optimizer, chunks.optimizer_settings["learning_rate"].item())
        model._n_calls += skipped_count
        model._rollout_length = (model._rollout_length + skipped_count) % train_freq
        model.exploration_rate = epsilons.item(skipped_count)
        # The log may end the next chunk as early as this one, and a long plan would then be wasted.
        self._chunk_length = min(
            max(2 * (skipped_count + 1), INITIAL_CHUNK_STEPS),
            MAX_CHUNK_UPDATES * train_freq // model.gradient_steps + MIN_CHUNK_STEPS,
        )
        runner.skip_steps(skipped_count)
        if runner.recorder:
            rows, valid = (history[:skipped_count] for history in histories)
            runner.recorder.record_steps(rows, valid, epsilons[1 : skipped_count + 1])
        return True

    def _allocate_histories(self, step_count: int) -> tuple[np.ndarray, np.ndarray]:
        shape = step_count, *self.collector.transitions.rows.shape
        return np.empty(shape, np.float32), np.empty(shape[:2], bool)

    def _bind_compiled_loop(self, chunks: ChunkRunner) -> Callable[..., None]:
        model, trainer, updater = self.model, self.trainer, self.trainer.updater
        replay = model._replay.buffer
        assert isinstance(replay, ReplayBuffer) and chunks.steps.step is not None
        sample_indices, gather_batch = model._get_sample_kernels(replay, trainer.batch)
        kernels = OffPolicyKernels(
            require_compiled_call(self._select_actions),
            chunks.steps.step,
            require_compiled_call(replay.add),
            require_compiled_call(sample_indices),
            require_compiled_call(gather_batch),
            require_compiled_call(trainer.update),
            chunks.steps.counts,
            chunks.optimizer_settings,
            updater.settings,
            updater.metric_values,
            self.collector.transitions.rows,
            self.collector.valid,
        )
        self._metric_sums = np.zeros_like(updater.metric_values)
        plans = chunks.optimizer_settings, updater.settings, np.zeros(1)
        examples = *self._allocate_histories(0), *plans, 1, 1, 1, 1
        self._compiled_loop = bind(run_off_policy_chunk, kernels, self._metric_sums, example_args=examples)
        return self._compiled_loop

    # What the CallbackRunner calls

    @override
    def make_step_locals(self) -> LocalSources:
        model, collector = self.model, self.collector
        return super().make_step_locals() | {
            "buffer_actions": lambda: {"buffer_actions": collector.actions.copy()},
            "replay_buffer": lambda: {"replay_buffer": model.replay_buffer},
        }

    @override
    def check_env(self, was_used: bool) -> bool:
        was_reset = super().check_env(was_used)
        if self.model.masked:  # The user's code may have changed which actions are legal.
            self.collector.read_masks(self.model.num_timesteps)
        return was_reset

    @override
    def _store_rewards(self, rewards: np.ndarray) -> None:
        if self.model.get_vec_normalize_env() is not None:
            raise ValueError(
                'a callback changed locals["rewards"], but under VecNormalize the raw ones are stored'
            )
        self.model._replay.buffer.set_last_rewards(rewards[self.collector.valid])
