"""Kernels for action masks. An observation row has one byte for each action, which is 1 if it is illegal."""

import numpy as np

from rl_plugins.kernels.jit import helper, kernel

# A network's output for an illegal action: its softmax is 0, and it is never a maximum.
ILLEGAL = np.float32(-np.inf)


@kernel
def apply_masks(obs: np.ndarray, offset: int, mask_count: int, out: np.ndarray) -> None:
    """Set each output in `out` to ILLEGAL if its mask byte, from `offset` in `obs`, is set."""
    obs_bytes = obs.view(np.uint8)
    for sample in range(len(obs)):
        for i in range(mask_count):
            out[sample, i] = ILLEGAL if obs_bytes[sample, offset + i] else out[sample, i]


@helper
def sample_legal_action(outputs: np.ndarray, uniform: float) -> int:
    """Map `uniform`, a sample from [0, 1), to one of the actions whose output is not ILLEGAL."""
    legal_count = 0
    for output in outputs:
        legal_count += output != ILLEGAL
    remaining_count = int(uniform * legal_count)
    for action, output in enumerate(outputs):
        remaining_count -= output != ILLEGAL
        if remaining_count < 0:
            return action
    return 0


@kernel
def find_row_without_legal_action(illegal: np.ndarray, sizes: np.ndarray) -> int:
    """Return the first row of `illegal` in which an action component has no legal value, or −1."""
    for row in range(len(illegal)):
        start = 0
        for size in sizes:
            illegal_count = 0
            for i in range(start, start + size):
                illegal_count += illegal[row, i]
            if illegal_count == size:
                return row
            start += size
    return -1
