"""`rl-plugins demo baseline`: what a baseline does for REINFORCE, where the true gradient is known."""

from pathlib import Path
from typing import Any, override

import gymnasium as gym
import numpy as np
from scipy.special import softmax
from stable_baselines3.common.callbacks import BaseCallback

from rl_plugins.agents.reinforce import REINFORCE, WEIGHTS
from rl_plugins.cli.demo_env import make_travel_env
from rl_plugins.cli.demo_plots import resolve_plot_path, save_baseline_plot
from rl_plugins.policies.baseline import BASELINES
from rl_plugins.utils.sb3_internals import get_update_count
from rl_plugins_envs.travel import TravelEnv

WARM_UP_UPDATES, SAMPLE_COUNT = 500, 4000
DRIVER_COUNT, TRIP_COUNT, LEARNING_RATE = 40, 150, 0.05
# It exceeds the longest trip's minutes, so that every return is positive and the best route is unchanged.
ARRIVAL_BONUS = 2000
SGD_STEP_SIZE = 1e-4


def run_command(out: Path | None, seed: int) -> None:
    """Print the variance and error of REINFORCE's gradient with each baseline, and plot them in `out`."""
    out = resolve_plot_path(out, "baseline")
    env = make_travel_env()
    exact_gradient = _compute_exact_gradient(env)
    print("REINFORCE's gradient from one trip, for a driver who tosses a coin in every city")
    norm = np.linalg.norm(exact_gradient)
    print(f"(the first run also compiles it). The true gradient has length {norm:.1f}.\n")
    print(f"  {'weight':<9}{'baseline':<10}{'variance':>10}   error of the mean of {SAMPLE_COUNT:,} trips")
    variances, samples = {}, {}
    for weight in reversed(WEIGHTS):
        for baseline in BASELINES:
            samples[baseline] = _, gradients = _sample_gradients(env, seed, baseline=baseline, weight=weight)
            variances[weight, baseline] = variance = gradients.var(axis=0).sum()
            error = np.linalg.norm(gradients.mean(axis=0) - exact_gradient)
            standard_error = (variance / SAMPLE_COUNT) ** 0.5
            label = f"{weight:<9}{baseline:<10}"
            print(f"  {label}{variance:10,.0f}   {error:4.1f} (by chance: {standard_error:.1f})")

    bonus_samples = _sample_gradients(_ArrivalBonusWrapper(env), seed, baseline="none")
    cases = {
        "no baseline,\nreturns negative": samples["none"],
        "no baseline,\nreturns positive": bonus_samples,
        "baseline V(s),\nreturns negative": samples["value"],
    }
    best_action = int(env.exact_values(np.full(exact_gradient.shape, 0.5))[1][env.map.start].argmax())
    probability_changes = {
        name: _compute_probability_changes(*case, env.map.start, best_action) for name, case in cases.items()
    }
    print(
        f"\nHow one trip moves the chance of the road not taken from {env.cities[env.map.start]}, in points\n"
    )
    print(f"  {'':<32}{'it was worse':>14}{'it was better':>15}")
    for name, (worse, better) in probability_changes.items():
        print(f"  {' '.join(name.split()):<32}{worse:+14.2f}{better:+15.2f}")

    seeds = range(seed * DRIVER_COUNT, (seed + 1) * DRIVER_COUNT)
    curves = {
        baseline: np.array([_compute_learning_curve(baseline, driver_seed) for driver_seed in seeds])
        for baseline in BASELINES
    }
    save_baseline_plot(out, variances, curves, -env.exact_values()[0][env.map.start], probability_changes)
    print(f"\nSaved the plot as {out}")


def _make_tabular_model(env: gym.Env | str, seed: int, **settings: Any) -> REINFORCE:
    """Return a REINFORCE with a uniform tabular policy and a tabular critic, updated after each episode."""
    policy_kwargs: dict[str, Any] = {"net_arch": []}
    model = REINFORCE(
        "MlpPolicy", env, LEARNING_RATE, 1, 1.0, policy_kwargs=policy_kwargs, seed=seed, **settings
    )
    _reset_to_uniform_policy(model)
    return model


def _reset_to_uniform_policy(model: REINFORCE) -> None:
    for parameter in model.policy.action_net.parameters():
        parameter.data.zero_()


def _compute_exact_gradient(env: TravelEnv) -> np.ndarray:
    """Return the gradient of the exact return with respect to each city's logits, by central differences."""

    def compute_return(logits: np.ndarray) -> float:
        return env.exact_values(softmax(logits, axis=1))[0][env.map.start]

    shape = env.map.minutes.shape
    deltas = 1e-4 * np.eye(env.map.minutes.size).reshape(-1, *shape)
    return np.reshape([(compute_return(delta) - compute_return(-delta)) / 2e-4 for delta in deltas], shape)


class _GradientRecorder(BaseCallback):
    """A callback that records each update's first action and gradient, and then resets the policy."""

    model: REINFORCE

    @override
    def _on_training_start(self) -> None:
        self.samples: list[tuple[int, np.ndarray]] = []

    @override
    def _on_rollout_start(self) -> None:
        if get_update_count(self.model) > WARM_UP_UPDATES:  # The baseline has converged by then.
            self.samples.append((self._first_action, -self.model.policy.action_net.weight.grad.numpy().T))
        _reset_to_uniform_policy(self.model)

    @override
    def _on_step(self) -> bool:
        return len(self.samples) < SAMPLE_COUNT

    @override
    def _on_rollout_end(self) -> None:
        self._first_action = int(self.model.rollout_buffer.actions[0, 0, 0])


def _sample_gradients(env: gym.Env, seed: int, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the first action and the [city, action] gradient of each of SAMPLE_COUNT trips."""
    _make_tabular_model(env, seed, **settings).learn(10**9, recorder := _GradientRecorder())
    actions, gradients = zip(*recorder.samples, strict=True)
    return np.array(actions), np.array(gradients, dtype=float)


def _compute_probability_changes(
    actions: np.ndarray, gradients: np.ndarray, start: int, best_action: int
) -> tuple[float, float]:
    """Return the mean change of the untaken action's probability at `start` after one SGD step, in points.

    The first value is for trips on which that action was the worse one, and the second for the others.
    """
    change = 100 * (softmax(SGD_STEP_SIZE * gradients[:, start], axis=1) - 0.5)
    took_best = actions == best_action
    return change[took_best, 1 - best_action].mean(), change[~took_best, best_action].mean()


def _compute_learning_curve(baseline: str, seed: int) -> list[float]:
    """Train with `baseline` for TRIP_COUNT trips, and return the minutes of each trip."""
    model = _make_tabular_model("TravelTD-v0", seed, baseline=baseline, stats_window_size=TRIP_COUNT)
    model.learn(10**9, lambda *_: len(model.ep_info_buffer) < TRIP_COUNT)
    return [-episode["r"] for episode in model.ep_info_buffer]


class _ArrivalBonusWrapper(gym.Wrapper):
    def step(self, action: int) -> tuple:
        city, reward, terminated, truncated, info = self.env.step(action)
        return city, float(reward) + ARRIVAL_BONUS * terminated, terminated, truncated, info
