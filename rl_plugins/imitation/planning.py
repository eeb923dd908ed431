"""Planning in an env whose transition table is known, for a reward that is linear in some features.

    Qₜ(s, a) = w·φ(s, a) + E Vₜ₊₁(s′)        V is 0 at the horizon, and once the episode has ended
    Vₜ(s) = log Σₐ exp Qₜ(s, a)              πₜ(a|s) = exp(Qₜ(s, a) − Vₜ(s))

That π has the greatest sum of reward and causal entropy (Ziebart et al., 2010).
"""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rl_plugins_envs import checks

# For an env with no time limit.
DEFAULT_HORIZON = 1000
# Planning stores one table for each timestep up to the horizon, or until the values converge.
MAX_CELLS = 500_000_000


class TabularModel:
    """An env's `transitions` and `features`, as sparse matrices with a row for each (state, action).

    A transition that terminates the episode has no successor.
    """

    def __init__(self, env: Any, features: ArrayLike | None = None, horizon: int | None = None) -> None:
        env = gym.make(env) if isinstance(env, str) else env
        unwrapped: Any = getattr(env, "unwrapped", None)
        has_table = hasattr(unwrapped, "P") or hasattr(unwrapped, "feature_names")
        if not (has_table and isinstance(env, gym.Env)):
            raise ValueError(
                f"planning needs TravelTD, or an env with a table P like Gymnasium's toy-text ones, not {env}"
            )
        self.observation_space, self.action_space = unwrapped.observation_space, unwrapped.action_space
        if (env.observation_space, env.action_space) != (self.observation_space, self.action_space):
            raise ValueError("a wrapper changes the env's spaces, so its transition table does not apply")
        self.shape = n_states, n_actions = int(self.observation_space.n), int(self.action_space.n)
        time_limit = env.spec and env.spec.max_episode_steps
        self.horizon = checks.validate_int(
            "horizon", (time_limit or DEFAULT_HORIZON) if horizon is None else horizon, 1
        )
        if self.horizon * n_states * n_actions > MAX_CELLS:
            raise ValueError(
                f"horizon × states × actions may be at most {MAX_CELLS:,}: choose a shorter horizon"
            )

        # `canonical_actions[s, a]` is the first action that is a duplicate of a, or a itself.
        self.canonical_actions = np.tile(np.arange(n_actions), (n_states, 1))
        self.feature_names: list[Any]
        if hasattr(unwrapped, "P"):
            outcomes = [
                (s * n_actions + a, next_state, probability, terminated)
                for s, a in np.ndindex(self.shape)
                for probability, next_state, _, terminated in unwrapped.P[s][a]
            ]
            row, next_state, probability, terminated = map(np.array, zip(*outcomes, strict=True))
            self.feature_names = list(range(n_states))
            default_features = sparse.csr_array(
                (probability, (row, next_state)), (self.canonical_actions.size, n_states)
            )
        else:
            next_state = unwrapped.map.destination.ravel()
            row = np.arange(self.canonical_actions.size)
            probability = np.ones(1)
            terminated = next_state == unwrapped.map.goal
            self.canonical_actions = self.canonical_actions % unwrapped.map.distinct.sum(
                axis=1, keepdims=True
            )
            self.feature_names = unwrapped.feature_names
            default_features = unwrapped.features.reshape(len(row), -1)
        self.transitions = sparse.csr_array(
            (probability * (1 - terminated), (row, next_state)), (self.canonical_actions.size, n_states)
        )
        self.features = sparse.csr_array(
            default_features if features is None else self._validate_features(features)
        )
        if features is not None:
            self.feature_names = list(range(self.features.shape[1]))

    def compute_log_policy(
        self, weights: np.ndarray, reduce: Callable = np.logaddexp.reduce
    ) -> Callable[[int], np.ndarray]:
        """Return a function from t to log πₜ[state, action]. With `reduce=np.max`, the best actions get 0."""
        # Duplicate actions are excluded, since they would double a road's probability.
        rewards = np.where(
            self.canonical_actions == np.arange(self.shape[1]),
            (self.features @ weights).reshape(self.shape),
            -np.inf,
        )
        values, tables = np.zeros(self.shape[0]), list[np.ndarray]()
        while len(tables) < self.horizon:
            q = rewards + (self.transitions @ values).reshape(self.shape)
            next_values, values = values, reduce(q, axis=1)
            tables.append(q - values[:, None])
            if np.abs(values - next_values).max() <= 1e-15 * np.abs(values).max():
                break  # Converged: all earlier timesteps have this table too.
        return lambda t: tables[min(self.horizon - 1 - t, len(tables) - 1)]

    def _validate_features(self, features: ArrayLike) -> np.ndarray:
        """Return `features` as a matrix with a row for each (state, action)."""
        table = np.asarray(features, dtype=float)
        table = table[:, None].repeat(self.shape[1], axis=1) if table.ndim == 2 else table
        if table.ndim != 3 or table.shape[:2] != self.shape or not table.size or not np.isfinite(table).all():
            raise ValueError(
                f"features must be finite, and [state, feature] or [state, action, feature] for "
                f"{self.shape[0]} states and {self.shape[1]} actions; their shape is {np.shape(features)}"
            )
        return table.reshape(self.canonical_actions.size, -1)


class Planner:
    """The policy at an episode's first step for the reward `weights`·features. `weights` may be a dict."""

    def __init__(
        self,
        env: Any,
        weights: ArrayLike | Mapping[Any, float],
        *,
        features: ArrayLike | None = None,
        horizon: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.model = model = env if isinstance(env, TabularModel) else TabularModel(env, features, horizon)
        if isinstance(weights, Mapping):
            if unknown := [name for name in weights if name not in model.feature_names]:
                raise ValueError(f"this env has no feature {unknown[0]!r}; it has {model.feature_names[:20]}")
            weights = [weights.get(name, 0) for name in model.feature_names]
        vector = np.asarray(weights, dtype=float)
        if vector.shape != (len(model.feature_names),) or not np.isfinite(vector).all():
            raise ValueError(f"weights must be {len(model.feature_names)} finite numbers, not {weights!r}")
        self.reward = (model.features @ vector).reshape(model.shape)
        self.policy = np.exp(model.compute_log_policy(vector)(0))
        self.best_actions = model.compute_log_policy(vector, np.max)(0).argmax(axis=1)
        self._rng = np.random.default_rng(seed)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Sample actions from `policy`, or return those with the greatest return if `deterministic`."""
        states = np.asarray(observation)
        if states.dtype.kind not in "iu" or (states < 0).any() or (states >= len(self.policy)).any():
            raise ValueError(
                f"observations must be states from 0 to {len(self.policy) - 1}, not {observation!r}"
            )
        if deterministic:
            return self.best_actions[states], state
        cumulative = self.policy[states].cumsum(axis=-1)
        thresholds = self._rng.random((*states.shape, 1)) * cumulative[..., -1:]
        return (cumulative > thresholds).argmax(axis=-1), state
