"""`diagnose_env`, which runs all checks on an env, and its result."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_plugins.env_check import space_checks
from rl_plugins.env_check.checks import CHECKS, MIN_STEPS, InsufficientDataError
from rl_plugins.env_check.flatten_action import FlattenAction
from rl_plugins.env_check.global_generators import preserve_global_generators
from rl_plugins.env_check.random_rollout import InvalidMaskError, RandomRollout, is_numeric
from rl_plugins_envs import CompiledEnv, checks

MASK_TITLE = "The action masks cannot be used"


class EnvFinding(NamedTuple):
    kind: str
    title: str
    evidence: str
    advice: str


class Diagnosis(list[EnvFinding]):
    """A list of findings, the most severe first. `notes` names the undecided checks. `print` shows both."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = self.episodes = 0
        self.random_return = self.random_return_std = math.nan
        self.notes: list[str] = []
        self.handled_by_normalize: set[str] = set()  # the kinds of findings that `normalize=True` resolves

    def __str__(self) -> str:
        return self.format_text()

    def format_text(self, normalize: bool = False) -> str:
        """Format the diagnosis. With `normalize`, a finding that `normalize=True` resolves gets no advice."""
        handled = [finding for finding in self if normalize and finding.kind in self.handled_by_normalize]
        lines = []
        if self.episodes:
            lines.append(
                f"A random policy scores {self.random_return:,.6g} ± {self.random_return_std:,.6g}, over "
                f"{self.episodes:,} episodes of {self.steps:,} steps in all."
            )
        elif self.steps:
            lines.append(
                f"No episode ended in {self.steps:,} random steps, so there is no score. Does it need a "
                "time limit?"
            )
        lines += [f"{finding.title}, which normalising takes care of." for finding in handled]
        for finding in self:
            if finding not in handled:
                lines += ["", f"{finding.title} ({finding.kind})"]
                lines += [f"  {finding.evidence}", f"  {finding.advice}"]
        if len(handled) < len(self):
            conclusion = ""
        else:
            conclusion = "The checks found no other problem." if handled else "The checks found nothing."
        return "\n".join([*lines, conclusion, *self.notes]).strip()


def diagnose_env(
    env: gym.Env | str | Callable[[], gym.Env], seed: int = 0, seconds: float = 4.0
) -> Diagnosis:
    """Run `env` with random actions from `seed`, and return the problems that would prevent learning.

    `env` is an env, an id, or a function that makes an env. The call takes at most about `seconds`, or a few
    steps of a slower env. Compiling a compiled env takes extra time.
    """
    seed = checks.validate_int("seed", seed, 0, 2**32 - 2)
    seconds = checks.validate_number("seconds", seconds, exclusive_low=True)
    env_instance = (
        gym.make(env, disable_env_checker=True) if isinstance(env, str) else env() if callable(env) else env
    )
    if not isinstance(env_instance, gym.Env):
        raise ValueError(
            f"diagnose_env takes one Gymnasium env, its id or a function that makes one, not {env_instance!r}"
        )
    diagnosis = Diagnosis()
    with (
        contextlib.nullcontext() if env_instance is env else contextlib.closing(env_instance),
        preserve_global_generators(),
    ):
        # The other checks apply to the env as an agent will get it.
        needs_wrapper = space_checks.describe_unsupported_actions(env_instance.action_space)
        rollout_env = (
            FlattenAction(env_instance)
            if needs_wrapper and is_numeric(env_instance.action_space)
            else env_instance
        )
        compile_findings = list(_check_compiled_form(env_instance, seed))
        diagnosis += [*compile_findings, *_check_spaces(env_instance, rollout_env)]
        try:
            _run_checks(RandomRollout(rollout_env, seed, 0.6 * seconds), 0.12 * seconds, diagnosis)
        except InvalidMaskError as error:
            advice = (
                "Return a boolean for each choice, with at least one True for each entry of the action. End "
                "the episode in a state with no legal action, or allow an action that does nothing."
            )
            diagnosis.insert(0, EnvFinding("action masks", MASK_TITLE, str(error), advice))
            diagnosis.notes.append("The remaining checks need valid action masks, and were not run.")
        except Exception as error:
            if not compile_findings:  # Otherwise the finding may describe this same error, with its line.
                raise
            diagnosis.notes.append(f"The remaining checks were not run, since the env raised {error!r}.")
    return diagnosis


def _check_compiled_form(env: gym.Env, seed: int) -> Iterator[EnvFinding]:
    if not isinstance(env.unwrapped, CompiledEnv):
        return
    # Only this check loads numba.
    from rl_plugins_envs.compiled.env_verification import verify_compiled_env

    try:
        verify_compiled_env(env, seed)
    except ValueError as error:
        yield EnvFinding(
            "compiled env",
            "The env does not compile, or differs from its Python form",
            str(error),
            "Our agents train on the compiled form, and `env.step` runs the Python one. Rewrite that code "
            "within the rules of docs/compiled-envs.md.",
        )


def _check_spaces(env: gym.Env, rollout_env: gym.Env) -> Iterator[EnvFinding]:
    if evidence := space_checks.describe_unsupported_observations(env.observation_space):
        advice = space_checks.suggest_observation_wrappers(env.observation_space)
        yield EnvFinding("observation space", "The agents refuse this observation space", evidence, advice)
    if evidence := space_checks.describe_unsupported_actions(env.action_space):
        advice = space_checks.suggest_action_wrapper(env.action_space)
        yield EnvFinding("action space", "The agents refuse this action space", evidence, advice)
    if env.has_wrapper_attr("action_masks") and isinstance(rollout_env.action_space, spaces.Box):
        yield EnvFinding(
            "action masks",
            MASK_TITLE,
            f"The env has `action_masks()`, and its action space {env.action_space} is continuous.",
            "Masks need Discrete, MultiDiscrete or MultiBinary actions. Make the actions discrete, or remove "
            "`action_masks` and clip the action to its legal range in `step`.",
        )


def _run_checks(rollout: RandomRollout, seconds_per_check: float, diagnosis: Diagnosis) -> None:
    """Add the score, findings and notes of a random rollout to `diagnosis`."""
    diagnosis.steps, diagnosis.episodes = len(rollout.steps), len(rollout.terminal_steps)
    if rollout.terminal_steps:
        with np.errstate(invalid="ignore", over="ignore"):
            diagnosis.random_return = float(rollout.episode_returns.mean())
            diagnosis.random_return_std = float(rollout.episode_returns.std())
    diagnosis.notes += [f"Gymnasium warns: {text}" for text in rollout.warnings]
    undecided_kinds: dict[str, list[str]] = {}
    for kind, check in CHECKS.items():
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                evidence = check.detect(rollout, seconds_per_check)
        except InsufficientDataError as reason:
            undecided_kinds.setdefault(str(reason), []).append(kind)
            continue
        if evidence:
            diagnosis.append(EnvFinding(kind, check.title, evidence, check.advice))
            if check.is_handled_by_normalize(rollout):
                diagnosis.handled_by_normalize.add(kind)
    diagnosis.notes += [
        f"Not judged: {', '.join(kinds)}, since {reason}." for reason, kinds in undecided_kinds.items()
    ]
    if diagnosis.steps < 10 * MIN_STEPS:
        diagnosis.notes.append(
            f"A rare fault would not show in {diagnosis.steps} steps: give it more seconds."
        )
    if (
        rollout.terminal_steps
        and not any(final_step.truncated for final_step in rollout.terminal_steps)
        and (rollout.episode_lengths == rollout.episode_lengths.max()).sum() < 3
    ):
        diagnosis.notes.append(
            f"No random episode reached a time limit, so one beyond step {rollout.episode_lengths.max():,} "
            "has not been seen."
        )
