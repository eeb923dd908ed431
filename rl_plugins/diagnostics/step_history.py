"""The latest steps of training, in bounded memory."""

from collections import deque

import numpy as np

from rl_plugins.diagnostics.statistics import Segment

# A record covers at most this many steps, apart from rounding up to whole rollouts.
MAX_STEPS = 100_000
MAX_BLOCKS = 10_000  # This bounds the per-array overhead when each block is a single step.
TERMINATED, TRUNCATED = map(Segment._fields.index, ("terminated", "truncated"))


class StepHistory:
    """A queue of blocks of shape [field, time, env].

    The first fields are those of a Segment. A step source may append its own.
    """

    def __init__(self) -> None:
        self._blocks: deque[np.ndarray] = deque()
        self._stored_count = 0
        self.length = 0  # in vector steps, including discarded ones

    def add(self, block: np.ndarray) -> None:
        """Append `block`, and discard the oldest blocks beyond MAX_STEPS or MAX_BLOCKS."""
        self._blocks.append(block)
        self.length += block.shape[1]
        self._stored_count += block[0].size
        while self._stored_count - self._blocks[0][0].size >= MAX_STEPS or len(self._blocks) > MAX_BLOCKS:
            self._stored_count -= self._blocks.popleft()[0].size

    def truncate_episodes(self) -> None:
        """Mark the last step of each unfinished episode as truncated, as later steps may not follow it."""
        if self._blocks:
            last_step = self._blocks[-1][:, -1]
            last_step[TRUNCATED] = last_step[TERMINATED] == 0

    def get_latest(self, row_count: int) -> np.ndarray:
        """Return up to `row_count` of the latest vector steps, as [field, time, env]."""
        blocks, found_count = [], 0
        for block in reversed(self._blocks):
            blocks.append(block)
            if (found_count := found_count + block.shape[1]) >= row_count:
                break
        return np.concatenate(blocks[::-1], axis=1, dtype=float)[:, -row_count:]

    def get_segment(self, row_count: int, gamma: float) -> Segment:
        """Return the last `row_count` vector steps, extended to 3 episodes or 3 / (1 − γ) steps if fewer.

        The selection must not depend on the steps' outcomes. Waiting for episodes to end, for example, would
        favour short episodes.
        """
        horizon = round(3 / max(1 - gamma, 3e-4))
        fields = self.get_latest(max(row_count, horizon))
        episode_length = fields[0].size / (1 + fields[TERMINATED].sum() + fields[TRUNCATED].sum())
        return Segment(
            *fields[: len(Segment._fields), -max(row_count, min(horizon, round(3 * episode_length))) :]
        )
