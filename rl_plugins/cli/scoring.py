"""Scoring a model during and after `train`, and keeping the best one."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple, override

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

from rl_plugins.cli.episodes import iter_episode_steps, make_time_limited_env
from rl_plugins.cli.model_files import read_attribute
from rl_plugins.cli.paths import BEST_MODEL_FILE
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.storage.model_file import read_model_summary
from rl_plugins.storage.zips import wrap_file_errors
from rl_plugins.training.agent import Agent
from rl_plugins.utils.randomness import RandomStreams

BEST_SCORE = "best_mean_reward"  # an attribute of the model in best_model.zip
EVALUATION_SEED = 2**31


def compute_score(model: Agent, env: gym.Env, episode_count: int, stop_signals: list[int]) -> float | None:
    """Return the deterministic policy's mean return from EVALUATION_SEED, or None after a stop signal."""
    rewards: list[float] = []
    # An env that uses the global generators also repeats its episodes, and does not affect training.
    with RandomStreams(EVALUATION_SEED).use_as_global(model.device):
        for index in range(episode_count):
            for _ in iter_episode_steps(model, env, None if index else EVALUATION_SEED, False, rewards):
                if stop_signals:
                    return None
    return sum(rewards) / episode_count


def compute_final_score(model: Agent, spec: RunSpec, stop_signals: list[int]) -> float | None:
    with contextlib.closing(make_time_limited_env(spec, **spec.eval_env_arguments)) as env:
        return compute_score(model, env, spec.eval_episodes, stop_signals)


class BestScore(NamedTuple):
    mean_return: float
    timestep: int


def read_best_score(directory: Path) -> BestScore | None:
    """Read the score from best_model.zip itself, since model.zip may have been saved before it."""
    if not (path := directory / BEST_MODEL_FILE).exists():
        return None
    with wrap_file_errors(f"{BEST_SCORE} of {path}"):
        return BestScore(float(read_attribute(path, BEST_SCORE)), read_model_summary(path).steps)


def format_score(score: float, spec: RunSpec, directory: Path) -> str:
    text = f"mean return {score:.2f} over {spec.eval_episodes} episodes"
    if spec.eval_env_arguments:
        text += " with " + " ".join(f"{name}={value}" for name, value in spec.eval_env_arguments.items())
    if best := read_best_score(directory):
        text += f"; the best model, of step {best.timestep:,}, scored {best.mean_return:.2f}"
    return text


class BestModelCallback(BaseCallback):
    """A callback that evaluates every `spec.eval_every` steps and at the end, and saves the best model."""

    model: Agent

    passive = True

    def __init__(self, env: gym.Env, spec: RunSpec, directory: Path, stop_signals: list[int]) -> None:
        super().__init__()
        self._env, self._spec, self._stop_signals, self._best_path = (
            env,
            spec,
            stop_signals,
            directory / BEST_MODEL_FILE,
        )
        best = read_best_score(directory)
        self._best_return = best.mean_return if best else -math.inf
        self.last_score: float | None = None

    @override
    def _on_training_start(self) -> None:
        self._last_eval_step = self.num_timesteps
        if not self._best_path.exists():  # A fine-tune may never exceed its source's score.
            self._evaluate_model()

    @property
    def due_at(self) -> int:
        return (self._last_eval_step // self._spec.eval_every + 1) * self._spec.eval_every

    @override
    def _on_step(self) -> bool:
        if self.num_timesteps >= self.due_at:
            self._evaluate_model()
        return True

    @override
    def _on_training_end(self) -> None:
        self._evaluate_model()  # An update may have followed the last step.

    def _evaluate_model(self) -> None:
        self._last_eval_step = self.model.num_timesteps
        score = self.last_score = compute_score(
            self.model, self._env, self._spec.eval_episodes, self._stop_signals
        )
        if score is None:
            return
        self.logger.record("eval/mean_reward", score)
        self.model.dump_logs()
        if score > self._best_return:
            self._best_return = score
            setattr(self.model, BEST_SCORE, score)
            self.model.save(self._best_path, exclude=["replay_buffer"])
