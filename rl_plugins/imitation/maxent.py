"""Maximum-causal-entropy inverse RL (Ziebart et al., 2010), exactly, for a reward w·φ(s, a).

    loss(w) = −mean over the episodes of Σₜ log πₜ(aₜ|sₜ)        π is that of planning.py
    ∂loss/∂w = the features that π expects to collect − those that the expert collected

In a stochastic env, π's expected counts are conditioned on the expert's transitions: π restarts from each
state that the expert reached. Otherwise no policy might match the counts of a few atypical episodes, and w
would diverge.
"""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.packing import require_demonstrations
from rl_plugins.imitation.planning import Planner, TabularModel
from rl_plugins_envs import checks


class MaxEntIRL:
    """Learns a linear reward. `weights`, `feature_counts` and `teacher_counts` are dicts by feature name."""

    def __init__(
        self,
        demonstrations: Demonstrations,
        env: Any,
        *,
        features: ArrayLike | None = None,
        horizon: int | None = None,
    ) -> None:
        demos = require_demonstrations(demonstrations)
        self._model = model = TabularModel(env, features, horizon)
        self._has_custom_features = features is not None
        demos = demos.adapt_to_env(model)
        if demos.lengths.max() > model.horizon:
            raise ValueError(
                f"an episode has {demos.lengths.max():,} steps, and the horizon is {model.horizon:,}"
            )
        times = np.arange(len(demos)) - demos.starts.repeat(demos.lengths)
        rows = (
            demos.observations * model.shape[1] + model.canonical_actions[demos.observations, demos.actions]
        )
        self._validate_transitions(demos, rows, times)
        # For each timestep, the model's (state, action) rows that the expert visited.
        self._expert_rows = np.split(rows[np.argsort(times, kind="stable")], np.bincount(times).cumsum()[:-1])
        self._episode_weight = 1 / len(demos.lengths)
        self._expert_counts = (
            model.features.T
            @ np.bincount(rows, minlength=model.canonical_actions.size)
            * self._episode_weight
        )
        self.teacher_counts = self._label_features(self._expert_counts)
        self._set_weights(np.zeros(len(model.feature_names)))

    def compute_loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss at `weights`, and its gradient."""
        model, get_log_policy = self._model, self._model.compute_log_policy(weights)
        incoming = model.transitions.T
        # π's visits to each (state, action) minus the expert's: at time t, and summed over time.
        loss, (excess, total_excess) = 0.0, np.zeros((2, model.canonical_actions.size))
        for t in range(model.horizon):
            state_excess = incoming @ excess
            expert_visits: np.ndarray | float = 0.0
            if t < len(self._expert_rows):
                loss -= get_log_policy(t).take(self._expert_rows[t]).sum() * self._episode_weight
                expert_visits = (
                    np.bincount(self._expert_rows[t], minlength=model.canonical_actions.size)
                    * self._episode_weight
                )
                state_excess += np.reshape(expert_visits, model.shape).sum(axis=1)
            elif np.abs(state_excess).sum() < 1e-15:
                break  # All of π's episodes have ended too.
            excess = (state_excess[:, None] * np.exp(get_log_policy(t))).ravel() - expert_visits
            total_excess += excess
        return loss, model.features.T @ total_excess

    def learn(self, max_iterations: int = 500) -> MaxEntIRL:
        """Minimise the loss by L-BFGS, with each feature scaled to a largest magnitude of 1."""
        scales = abs(self._model.features).max(axis=0).toarray().ravel()
        scales[scales == 0] = 1

        def compute_scaled_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self.compute_loss(scaled / scales)
            return loss, gradient / scales

        options = {
            "maxiter": checks.validate_int("max_iterations", max_iterations, 1),
            "ftol": 0,
            "gtol": 1e-9,
            "maxls": 50,
            "maxcor": 50,
        }
        result = optimize.minimize(
            compute_scaled_loss, self._weights * scales, jac=True, method="L-BFGS-B", options=options
        )
        self._set_weights(result.x / scales)
        if (gap := np.abs(result.jac).max()) > 1e-3:
            warnings.warn(
                f"the feature counts are still {gap:.2g} of a step apart: call learn again", stacklevel=2
            )
        return self

    def on(self, env: Any, **options: Any) -> Planner:
        """Return a Planner with the learned weights and `options` in another `env`, such as a new map."""
        if self._has_custom_features != ("features" in options):
            raise ValueError("give features= here if and only if the weights were learned with features=")
        return Planner(env, self.weights, **options)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        return self.planner.predict(observation, *args, **kwargs)

    def _set_weights(self, weights: np.ndarray) -> None:
        self._weights = weights
        self.weights = self._label_features(weights)
        self.planner = Planner(self._model, weights)
        self.feature_counts = self._label_features(self._expert_counts + self.compute_loss(weights)[1])

    def _label_features(self, values: np.ndarray) -> dict[Any, float]:
        return dict(zip(self._model.feature_names, values.tolist(), strict=True))

    def _validate_transitions(self, demos: Demonstrations, rows: np.ndarray, times: np.ndarray) -> None:
        """Raise ValueError for a step that is impossible in the model, as on another map of equal size."""
        steps = np.flatnonzero(times)
        if not len(steps):
            return
        probabilities = self._model.transitions[rows[steps - 1], demos.observations[steps]]
        if not probabilities.all():
            step = steps[probabilities.argmin()]
            raise ValueError(
                f"in this env, the step before {demos.describe_step(step)} "
                f"cannot lead to state {demos.observations[step]}"
            )
