"""The step source for SB3's on-policy algorithms, which needs no call of the network."""

from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rl_plugins.diagnostics.source import ModelAdapter, StepSource, is_timeout
from rl_plugins.diagnostics.statistics import Estimates, Segment
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.returns import td_target
from rl_plugins.utils.sb3_internals import get_last_episode_starts


class RolloutSource(StepSource[OnPolicyAlgorithm]):
    """A step source that copies the rollout buffer. Truncations, which that lacks, come from `infos`."""

    on_policy = True

    def __init__(
        self, critic: ModelAdapter[OnPolicyAlgorithm], history: StepHistory, learn_locals: dict[str, Any]
    ) -> None:
        super().__init__(critic, history, learn_locals)
        self._rollouts: list[np.ndarray] = []
        self._last_dones: list[np.ndarray] = []
        self._time_limits: list[tuple[int, int, int, float]] = []  # rollout, time, env, reward

    def record_step(self) -> None:
        for env_index, info in enumerate(self.locals["infos"]):
            if "terminal_observation" in info and is_timeout(info):
                index = len(self._rollouts), self.model.rollout_buffer.pos, env_index
                self._time_limits.append((*index, self.locals["rewards"][env_index]))

    def record_rollout(self) -> None:
        buffer, rollouts = self.model.rollout_buffer, self._rollouts
        fields = buffer.values, buffer.rewards, buffer.episode_starts, buffer.returns
        rollouts.append(np.array((*fields, buffer.actions[..., 0], buffer.log_probs), dtype=np.float32))
        self._last_dones.append(get_last_episode_starts(self.model))
        if len(rollouts) >= self.MAX_PENDING or len(rollouts) * buffer.values.size >= self.MAX_SAMPLES:
            self.flush()

    def flush(self) -> None:
        if not self._rollouts:
            return
        stacked = np.array(self._rollouts).swapaxes(0, 1)  # [field, rollout, time, env]
        block = np.zeros((len(Segment._fields) + 4, *stacked.shape[1:]), dtype=np.float32)
        values, rewards, _, _, terminated, truncated, bootstrap_values, first, valid, targets, returns = (
            block[:-2]
        )
        (values[:], rewards[:], first[:], returns[:]), block[-2:], valid[:] = stacked[:4], stacked[4:], 1
        terminated[:, :-1], terminated[:, -1] = first[:, 1:], self._last_dones
        discounts = self.model.rollout_buffer.gamma * (1 - terminated[:, :-1])
        targets[:, :-1] = td_target(rewards[:, :-1], discounts, values[:, 1:])
        # The value after a rollout's last step is not stored, but that step's λ-return is its TD target.
        targets[:, -1] = returns[:, -1]
        # At a time limit, SB3 has added γ·V(s′) to the reward and made the step terminal.
        for rollout, time, env_index, reward in self._time_limits:
            if rollout < len(self._rollouts):
                index = rollout, time, env_index
                rewards[index], terminated[index], truncated[index] = reward, 0, 1
        bootstrap_values[:] = targets - rewards
        self.history.add(block.reshape(len(block), -1, block.shape[-1]))
        self._rollouts, self._last_dones, self._time_limits = [], [], []

    def compute_estimates(self, rows: int, batch_size: int) -> Estimates | None:
        if not rows:
            return None
        values, *_, targets, returns, actions, log_probs = (
            field.ravel() for field in self.history.get_latest(rows)
        )
        return Estimates(values[:, None], targets, values, returns, actions, log_probs)
