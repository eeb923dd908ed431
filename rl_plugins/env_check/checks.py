"""The checks of a random rollout. docs/own-env.md states each rule.

A `detect_` function returns its evidence, or "" if it finds nothing. It raises InsufficientDataError if the
rollout is too short to decide. One that replays the rollout may take about `seconds`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_plugins.env_check.random_rollout import NUMERIC_SPACES, RandomRollout, get_bounds
from rl_plugins.spaces.actions import find_awkward_bounds

LARGE_MAGNITUDE, SMALL_MAGNITUDE = 50, 1e-3
MIN_STEPS, MIN_EPISODES = 100, 5
MAX_ACTION_ENTRIES = 16  # the largest action whose entries are tested separately


class InsufficientDataError(Exception):
    """A check has too little data to decide. The message says what is missing."""


def detect_non_finite_values(rollout: RandomRollout, seconds: float) -> str:
    for leaf, values in rollout.leaf_values:
        for row, entry in np.argwhere(~np.isfinite(values))[:1]:
            return f"{leaf.format_name(entry)} was {values[row, entry]} {_format_timestep(rollout, row)}."
    for step in np.flatnonzero(~np.isfinite(rollout.rewards))[:1]:
        return f"The reward was {rollout.rewards[step]} at step {step + 1:,}."
    return ""


def detect_observation_outside_space(rollout: RandomRollout, seconds: float) -> str:
    for index, leaf in enumerate(rollout.leaves):
        for row, timestep in enumerate(rollout.timesteps):
            if (obs := timestep.obs[index]).shape != leaf.space.shape or obs.dtype.kind not in "biuf":
                return (
                    f"{leaf.format_name()} was {obs.dtype} of shape {obs.shape} "
                    f"{_format_timestep(rollout, row)}, and its space is {leaf.space}."
                )
    for leaf, values in rollout.leaf_values:
        low, high = get_bounds(leaf.space)
        # float64 that is declared as float32 may round past a bound, which does no harm.
        tolerance = 1e-6 * np.abs(values, dtype=float) if leaf.space.dtype.kind == "f" else 0
        outside = np.isfinite(values) & ((values < low - tolerance) | (values > high + tolerance))
        for row, entry in np.argwhere(outside)[:1]:
            return (
                f"{leaf.format_name(entry)} was {values[row, entry]:.6g} {_format_timestep(rollout, row)}, "
                f"outside [{low[entry]:.6g}, {high[entry]:.6g}]. Of all observations, "
                f"{outside.any(axis=1).mean():.1%} were outside."
            )
        if leaf.space.dtype.kind != "f" and values.dtype.kind == "f":
            for row, entry in np.argwhere(np.isfinite(values) & (values != values.round()))[:1]:
                return (
                    f"{leaf.format_name(entry)} was {values[row, entry]:.6g} "
                    f"{_format_timestep(rollout, row)}, and its space holds {leaf.space.dtype}, so the "
                    "fraction will be cut off."
                )
    return ""


def detect_reused_buffer(rollout: RandomRollout, seconds: float) -> str:
    if rollout.overwritten is None:
        return ""
    return (
        f"An array that was returned as {rollout.overwritten[0].format_name()} had changed by step "
        f"{rollout.overwritten[1]:,}."
    )


def detect_bad_action_bounds(rollout: RandomRollout, seconds: float) -> str:
    if not isinstance(space := rollout.env.action_space, spaces.Box):
        return ""
    low, high = get_bounds(space)
    for entry in np.flatnonzero(find_awkward_bounds(space) | ~np.isfinite(high - low) | (low == high))[:1]:
        return (
            f"Entry {entry} of the action runs from {low[entry]:.6g} to {high[entry]:.6g}, and a new "
            "policy's actions are about 0 ± 1."
        )
    return ""


def detect_bad_observation_scale(rollout: RandomRollout, seconds: float) -> str:
    problems = []
    for leaf, values in rollout.leaf_values:
        if isinstance(leaf.space, spaces.Box) and not leaf.is_image:
            values = np.where(np.isfinite(values), values, 0).astype(float)
            magnitudes = np.quantile(np.abs(values), 0.95, axis=0)
            # An entry that is mostly constant, or only rounding error, carries no signal to rescale.
            is_too_small = (
                (np.abs(values).max(axis=0) < SMALL_MAGNITUDE)
                & (magnitudes > 1e-10)
                & ((np.diff(values, axis=0) != 0).mean(axis=0) > 0.5)
            )
            for entry in np.flatnonzero(
                (magnitudes >= LARGE_MAGNITUDE) | (is_too_small & (len(values) > MIN_STEPS))
            ):
                range_text = (
                    f"{leaf.format_name(entry)} ran from {values[:, entry].min():,.6g} to "
                    f"{values[:, entry].max():,.6g}"
                )
                problems.append((abs(np.log(magnitudes[entry])), range_text))
    if not problems:
        _require_steps(rollout, MIN_STEPS)
        return ""
    ranges = "; ".join(range_text for _, range_text in sorted(problems, reverse=True)[:3])
    remainder = f", and {len(problems) - 3} more entries are out of scale" if len(problems) > 3 else ""
    return f"{ranges}{remainder}. A network needs numbers near 1."


def detect_bad_reward_scale(rollout: RandomRollout, seconds: float) -> str:
    rewards = rollout.rewards[np.isfinite(rollout.rewards)]
    if len(rewards) and (
        np.sqrt(np.mean(rewards**2)) >= LARGE_MAGNITUDE or 0 < np.abs(rewards).max() < SMALL_MAGNITUDE
    ):
        return (
            f"The rewards ran from {rewards.min():.4g} to {rewards.max():.4g}, with a root mean square of "
            f"{np.sqrt(np.mean(rewards**2)):.3g}. A critic starts near 0, and learns numbers near 1 best."
        )
    _require_steps(rollout, MIN_STEPS)
    return ""


def detect_missing_reward(rollout: RandomRollout, seconds: float) -> str:
    first_reward = rollout.rewards[0]
    # A constant reward is a signal too, if some episodes are longer than others.
    if (rollout.rewards != first_reward).any() or (first_reward and len(set(rollout.episode_lengths)) > 1):
        return ""
    _require_steps(rollout, 5 * MIN_STEPS)
    if first_reward and len(rollout.terminal_steps) < 2:
        raise InsufficientDataError("every reward was the same, and fewer than two episodes ended")
    length_text = ", and every episode was as long" if first_reward else ""
    return f"In {len(rollout.steps):,} random steps, every reward was {first_reward:g}{length_text}."


def detect_time_limit_as_termination(rollout: RandomRollout, seconds: float) -> str:
    _require_episodes(rollout)
    max_length = max(timestep.episode_step for timestep in rollout.steps)
    at_limit = [
        final_step
        for final_step in rollout.terminal_steps
        if final_step.episode_step == max_length and final_step.terminated and not final_step.truncated
    ]
    mean_count_below_limit = np.isin(rollout.episode_lengths, range(max_length - 3, max_length)).sum() / 3
    if (
        max_length < 10
        or len(at_limit) < max(3, 5 * mean_count_below_limit + 2)
        or _is_time_observable(rollout, max_length)
    ):
        return ""
    return (
        f"{len(at_limit)} of {len(rollout.terminal_steps)} episodes were terminated at exactly step "
        f"{max_length:,}, none ran longer, and the observation does not show the time."
    )


def detect_rewarded_early_termination(rollout: RandomRollout, seconds: float) -> str:
    _require_episodes(rollout)
    lengths, returns = rollout.episode_lengths, rollout.episode_returns
    max_length = lengths.max()
    early = [
        final_step
        for final_step in rollout.terminal_steps
        if final_step.terminated and final_step.episode_step < max_length
    ]
    nonterminal_rewards = np.delete(
        rollout.rewards, [final_step.step - 1 for final_step in rollout.terminal_steps]
    )
    if (
        len(early) < max(MIN_EPISODES, len(rollout.terminal_steps) / 4)
        or not np.isfinite(rollout.rewards).all()
    ):
        return ""
    # Episodes that all end in one state, or with a bonus, have reached a goal.
    has_goal = len({b"".join(array.tobytes() for array in final_step.obs) for final_step in early}) == 1
    if (
        has_goal
        or np.mean([final_step.reward for final_step in early]) > 0
        or np.mean(nonterminal_rewards < 0) < 0.9
    ):
        return ""
    short_returns = returns[lengths < np.quantile(lengths, 0.25) + 1]
    long_returns = returns[lengths >= np.quantile(lengths, 0.75)]
    if short_returns.mean() - long_returns.mean() <= returns.std():
        return ""
    return (
        f"{np.mean(nonterminal_rewards < 0):.0%} of steps are penalised, and a random policy can end an "
        f"episode. The shortest quarter of episodes scored {short_returns.mean():.4g}, and the longest "
        f"{long_returns.mean():.4g}."
    )


def detect_ignored_seed(rollout: RandomRollout, seconds: float) -> str:
    step, differed = _replay_unchanged(rollout, seconds)
    cause = ", although the global generators were seeded too"
    if not differed and rollout.uses_global_generators:
        step, differed = rollout.replay_actions(
            lambda action: action, 10 * MIN_STEPS, seconds, same_global_seed=False
        )
        cause = (
            ", unless the global generators of `random`, NumPy and torch were seeded too. A model's `seed` "
            "does that for training in its own process"
        )
    location = f"by step {step:,}" if step else "from the first observation"
    evidence = f"Two runs with the seed {rollout.seed} and the same actions differed {location}{cause}."
    return evidence if differed else ""


def detect_ignored_action(rollout: RandomRollout, seconds: float) -> str:
    if _replay_unchanged(rollout, seconds)[1]:
        raise InsufficientDataError("the env is not reproducible from its seed")
    space = rollout.env.action_space
    changed = []

    def sample_other_action(action: Any) -> Any:
        changed.append(not np.array_equal(new_action := rollout.sample_action(), action))
        return new_action

    steps, differed = rollout.replay_actions(sample_other_action, 10 * MIN_STEPS, seconds)
    if not differed:
        if sum(changed) < MIN_STEPS / 2:
            raise InsufficientDataError(f"only {sum(changed)} other actions were tried")
        return (
            f"From one seed, two different sequences of {steps:,} actions gave the same observations and "
            "rewards."
        )
    if rollout.has_masks or not isinstance(space, NUMERIC_SPACES):
        return ""
    if not 1 < np.prod(space.shape or 1) <= MAX_ACTION_ENTRIES:
        return ""
    for entry, (low, high) in enumerate(zip(*get_bounds(space), strict=True)):
        steps, differed = rollout.replay_actions(
            functools.partial(_resample_entry, rollout, entry), 10 * MIN_STEPS, seconds / 2
        )
        if low < high and not differed and steps >= 5 * MIN_STEPS:
            return (
                f"Changing entry {entry} of the action changed no observation or reward in {steps:,} steps."
            )
    return ""


class EnvCheck(NamedTuple):
    """A detector, with the text of its finding."""

    detect: Callable[[RandomRollout, float], str]
    title: str
    advice: str
    is_handled_by_normalize: Callable[[RandomRollout], bool] = lambda rollout: False


def _can_rescale_actions(rollout: RandomRollout) -> bool:
    assert isinstance(rollout.env.action_space, spaces.Box)  # No other space gets the finding.
    low, high = get_bounds(rollout.env.action_space)
    return bool((np.isfinite(high - low) & (low < high)).all())


NORMALIZE_ADVICE = (
    "pass `normalize=True` to our agents, as `rl-plugins train` does for an env with no preset."
)
SCALE_ADVICE = (
    f"To normalise them, {NORMALIZE_ADVICE} With SB3's agents, use "
    "`env = VecNormalize(make_vec_env(lambda: env))`."
)
# The checks by the kind of their finding, the most severe first.
CHECKS = {
    "non-finite": EnvCheck(
        detect_non_finite_values,
        "The env returns NaN or infinity",
        "One such number ruins every weight. Look for a division by 0, or the log or root of a negative "
        "number. To stop where it arises: `np.seterr(all='raise')`",
    ),
    "outside space": EnvCheck(
        detect_observation_outside_space,
        "An observation is outside its space",
        "Buffers take their shape and type from the space. Declare what the env really returns, as in "
        "`self.observation_space = gym.spaces.Box(-np.inf, np.inf, obs.shape, np.float32)`",
    ),
    "action ignored": EnvCheck(
        detect_ignored_action,
        "The action has no effect",
        "No policy can then do better than another. See that `step` uses its argument, and that no cast or "
        "clip makes all actions the same: `print(action)` where it is applied.",
    ),
    "no reward": EnvCheck(
        detect_missing_reward,
        "A random policy finds no reward to learn from",
        "Learning starts from differences between random episodes. If the reward is meant to be sparse, "
        "start nearer the goal, clone an expert first, or reward progress: `reward += old_distance - "
        "new_distance`",
    ),
    "quitting pays": EnvCheck(
        detect_rewarded_early_termination,
        "Ending an episode early increases the return",
        "Unless ending is the goal, the agent will learn to fail quickly. Reward each step survived, as in "
        "`reward += worst_cost_of_a_step`, or make failing cost more than all the remaining steps.",
    ),
    "time limit as termination": EnvCheck(
        detect_time_limit_as_termination,
        "A time limit is reported as termination",
        "The critic then learns that nothing follows states which look like any other. Report the limit as "
        "truncation: `return obs, reward, failed, self.t >= limit, info`. If it is part of the task, put the "
        "time left into the observation.",
    ),
    "action bounds": EnvCheck(
        detect_bad_action_bounds,
        "The action's bounds are far from −1 and 1",
        f"Give each entry finite bounds with low below high, and then {NORMALIZE_ADVICE} With A3C or SB3's "
        "agents, use `env = gym.wrappers.RescaleAction(env, -1.0, 1.0)`.",
        _can_rescale_actions,
    ),
    "observation scale": EnvCheck(
        detect_bad_observation_scale,
        "Observations are far from 1 in size",
        SCALE_ADVICE,
        lambda rollout: True,
    ),
    "reward scale": EnvCheck(
        detect_bad_reward_scale,
        "Rewards are far from 1 in size",
        SCALE_ADVICE,
        lambda rollout: True,
    ),
    "reused buffer": EnvCheck(
        detect_reused_buffer,
        "An observation is changed after it was returned",
        "Code that stores it, as SB3 does a final observation, then holds a later one. Return a copy: "
        "`return self.state.copy(), ...`",
    ),
    "seed ignored": EnvCheck(
        detect_ignored_seed,
        "The env is not reproducible from its seed",
        "`reset(seed=...)` does not reproduce an episode, so evaluations from one seed play different "
        "episodes. Begin `reset` with `super().reset(seed=seed)`, set all state there, and draw from "
        "`self.np_random`, not from `np.random` or `random`.",
    ),
}


def _replay_unchanged(rollout: RandomRollout, seconds: float) -> tuple[int, bool]:
    """Return the cached result of replaying the rollout with the same actions."""
    rollout.replay_result = rollout.replay_result or rollout.replay_actions(
        lambda action: action, 10 * MIN_STEPS, seconds
    )
    return rollout.replay_result


def _resample_entry(rollout: RandomRollout, entry: int, action: np.ndarray) -> np.ndarray:
    action.flat[entry] = rollout.sample_action().flat[entry]
    return action


def _is_time_observable(rollout: RandomRollout, limit: int) -> bool:
    """Return whether an observation entry has one value at step `limit`, and never has it earlier."""
    episode_steps = np.array([timestep.episode_step for timestep in rollout.timesteps])
    for _, values in rollout.leaf_values:
        last = values[episode_steps == limit]
        if (
            (last == last[0]).all(axis=0)
            & ~(values[(episode_steps > 0) & (episode_steps < limit)] == last[0]).any(axis=0)
        ).any():
            return True
    return False


def _format_timestep(rollout: RandomRollout, row: int) -> str:
    timestep = rollout.timesteps[row]
    return (
        f"at step {timestep.step:,}"
        if timestep.episode_step
        else f"in the reset after step {timestep.step:,}"
    )


def _require_steps(rollout: RandomRollout, min_step_count: int) -> None:
    if len(rollout.steps) < min_step_count:
        raise InsufficientDataError(f"there was time for only {len(rollout.steps)} steps")


def _require_episodes(rollout: RandomRollout) -> None:
    if len(rollout.terminal_steps) < MIN_EPISODES:
        raise InsufficientDataError(f"only {len(rollout.terminal_steps)} episodes ended")
