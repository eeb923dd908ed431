"""Replacing the rewards of the actor's env by a learned reward."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from rl_plugins.experience.collectors.factory import make_collector
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.packing import pack_actions, pack_observations
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout

EPISODE_WINDOW_SIZE = 20


class StepBatch(NamedTuple):
    """A batch of steps as rows. It has no rewards, so the env's cannot reach a learner by mistake."""

    obs: np.ndarray
    actions: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray

    def sample(self, count: int, rng: np.random.Generator) -> StepBatch:
        index = rng.integers(len(self.obs), size=count)
        return StepBatch(*(field.take(index, axis=0) for field in self))

    def concatenate(self, *others: StepBatch) -> StepBatch:
        return StepBatch(*map(np.concatenate, zip(self, *others, strict=True)))


def make_expert_batch(demos: Demonstrations) -> StepBatch:
    """Return the demonstrated steps that terminated an episode or whose next observation is known."""
    if demos.terminated is None:
        raise ValueError(
            "the demonstrations do not say which episodes terminated and which were truncated, and the "
            "actor would imitate a wrong guess: give them `terminated`"
        )
    layout = ObservationLayout(demos.observation_space)
    (next_observations, is_known) = demos.get_next_observations()
    terminated = np.zeros(len(demos), dtype=np.float32)
    terminated[demos.lengths.cumsum() - 1] = demos.terminated
    obs, next_obs = (pack_observations(layout, each) for each in (demos.observations, next_observations))
    fields = obs, pack_actions(ActionLayout(demos.action_space), demos.actions), next_obs, terminated
    if not (is_usable := is_known | (terminated > 0)).any():
        raise ValueError("no step of the demonstrations has a known outcome: give them `next_observations`")
    return StepBatch(*(field[is_usable] for field in fields))


class VecRewardRelabeler(VecEnvWrapper):
    """A VecEnv whose rewards come from `compute_rewards`.

    After every `round_steps` steps, it calls `on_round_end` with those steps, and with the mean length and
    mean true return of the latest episodes.
    """

    def __init__(
        self,
        venv: VecEnv,
        compute_rewards: Callable[[StepBatch], np.ndarray],
        on_round_end: Callable[[StepBatch, float, float], None],
        round_steps: int,
    ) -> None:
        super().__init__(venv)
        self._compute_rewards = compute_rewards
        self._on_round_end = on_round_end
        self._round_steps = round_steps
        self._collector, self._actions = make_collector(venv, raw=False), ActionLayout(venv.action_space)
        self._round_batches: list[StepBatch] = []
        self._step_count = 0
        self._episodes: deque[tuple] = deque(maxlen=EPISODE_WINDOW_SIZE)  # each one's length and true return

    def reset(self) -> Any:
        return self._collector.reset(self._step_count)

    def step_async(self, actions: np.ndarray) -> None:
        self._collector.actions[:] = actions - self._actions.start
        self._action_rows = pack_actions(self._actions, actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self._collector.step(self._step_count)
        obs, _, dones, infos = self._collector.get_step_result()
        transitions = self._collector.transitions
        step = StepBatch(
            transitions.obs.copy(),
            self._action_rows,
            transitions.next_obs.copy(),
            transitions.terminated.copy(),
        )
        rewards = self._compute_rewards(step).astype(np.float32)

        if self._collector.final_infos:
            episode_stats = self._collector.episode_stats
            self._episodes.extend(
                zip(episode_stats.last_lengths[dones], episode_stats.last_returns[dones], strict=True)
            )
        self._round_batches.append(step)
        self._step_count += self.num_envs
        if len(self._round_batches) * self.num_envs >= self._round_steps:
            round_batch, self._round_batches = StepBatch.concatenate(*self._round_batches), []
            self._on_round_end(
                round_batch,
                *np.mean(self._episodes, axis=0).tolist() if self._episodes else (math.nan, math.nan),
            )
        return obs, rewards, dones, infos
