"""The diagnostics' adapter and step source for our policy-gradient agents."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.adapters import RolloutCritic
from rl_plugins.diagnostics.source import StepSource
from rl_plugins.diagnostics.statistics import Estimates, Segment
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.experience.buffers.rollout_buffer import STEP_DTYPE
from rl_plugins.returns import td_target
from rl_plugins.spaces.observations import ObservationLayout

EXTRA_FIELDS = ("baseline", "advantage", "action", "log_prob")
# Maps each history field that is copied unchanged to its field in the rollout buffer.
COPIED_FIELDS = {
    **{name: name for name in ("terminated", "truncated", "valid", *EXTRA_FIELDS)},
    **{"predicted": "value", "rewards": "reward", "first": "episode_start"},
}
HISTORY_FIELDS = (*Segment._fields, *EXTRA_FIELDS)


class OwnRolloutCritic(RolloutCritic):
    """The adapter for our policy-gradient agents."""

    def __init__(self, model: Any, layout: ObservationLayout) -> None:
        super().__init__(model)
        self._layout = layout

    def make_source(self, history: StepHistory, learn_locals: dict[str, Any]) -> StepSource:
        return BufferSource(self, history, learn_locals)

    def to_tensors(self, observation: Any) -> tuple[PyTorchObs, bool]:
        return super().to_tensors(self._layout.subtract_start(observation))


class BufferSource(StepSource):
    """A step source that reads whole rollouts, as STEP records, from the local `rollout_steps`."""

    on_policy, default_log_freq = True, 2500

    def __init__(self, critic: Any, history: StepHistory, learn_locals: dict[str, Any]) -> None:
        super().__init__(critic, history, learn_locals)
        self._pending = bytearray()

    def record_step(self) -> None:
        pass

    def record_rollout(self) -> None:
        self._pending += self.locals["rollout_steps"]
        if len(self._pending) >= self.MAX_SAMPLES * STEP_DTYPE.itemsize:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            steps = np.frombuffer(self._pending, STEP_DTYPE).reshape(-1, self.model.n_envs)
            block, self._pending = (
                np.zeros((len(HISTORY_FIELDS), *steps.shape), dtype=np.float32),
                bytearray(),
            )
            for name, field in COPIED_FIELDS.items():
                block[HISTORY_FIELDS.index(name)] = steps[field]
            block[HISTORY_FIELDS.index("bootstrap_values")] = self.model.gamma * steps["next_value"]
            self.history.add(block)

    def compute_estimates(self, rows: int, batch_size: int) -> Estimates | None:
        if not rows:
            return None
        *fields, baselines, advantages, actions, log_probs = self.history.get_latest(rows)
        steps = Segment(*fields)
        if not (is_valid := steps.valid > 0).any():
            return None
        targets = td_target(steps.rewards, 1, steps.bootstrap_values)
        return Estimates(
            steps.predicted[is_valid, None],
            targets[is_valid],
            baselines[is_valid],
            (baselines + advantages)[is_valid],
            actions[is_valid],
            log_probs[is_valid],
        )
