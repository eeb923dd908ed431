"""Random numbers inside kernels: SplitMix64 (Steele, Lea and Flood, 2014).

Passing a NumPy generator to a kernel takes longer than a whole training step. An `rng` here is an array of
one uint64, which is the generator's entire state.
"""

import numpy as np

from rl_plugins.kernels.jit import helper, kernel

_INCREMENT, _MIX1, _MIX2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@helper
def sample_uniform(rng: np.ndarray) -> float:
    """Return a uniform sample from [0, 1), and advance `rng`."""
    # The overflow is intended. Without the JIT, NumPy's operators warn about it, but its ufuncs do not.
    rng[0] = z = np.add(rng[0], _INCREMENT)
    z = np.multiply(z ^ (z >> np.uint64(30)), _MIX1)
    z = np.multiply(z ^ (z >> np.uint64(27)), _MIX2)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@kernel
def shuffle(values: np.ndarray, rng: np.ndarray) -> None:
    """Shuffle `values` in place, with the Fisher–Yates algorithm."""
    for i in range(len(values) - 1, 0, -1):
        j = int(sample_uniform(rng) * (i + 1))
        values[i], values[j] = values[j], values[i]
