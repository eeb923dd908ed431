"""The log keys that all algorithms share."""

import math
import sys
import time
from operator import itemgetter

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, Logger


def make_logger(verbose: int) -> Logger:
    """Return a logger that at most prints. SB3's default one would create a directory."""
    return Logger(None, [HumanOutputFormat(sys.stdout)] if verbose else [])


def has_log_readers(logger: Logger) -> bool:
    """Return False if nothing can see what `logger` dumps."""
    return not (
        type(logger) is Logger
        and not logger.output_formats
        and vars(logger).keys().isdisjoint(("record", "dump"))
    )


def record_run_statistics(model: BaseAlgorithm, iteration: int) -> None:
    """Record the means over the recent episodes, and the "time/" keys."""
    record, episodes, successes = model.logger.record, model.ep_info_buffer, model.ep_success_buffer
    if episodes:
        record("rollout/ep_rew_mean", math.fsum(map(itemgetter("r"), episodes)) / len(episodes))
        record("rollout/ep_len_mean", math.fsum(map(itemgetter("l"), episodes)) / len(episodes))
    if successes:
        record("rollout/success_rate", math.fsum(successes) / len(successes))
    if iteration:
        record("time/iterations", iteration, exclude="tensorboard")
    elapsed = max((time.time_ns() - model.start_time) / 1e9, 1e-9) if model.start_time else 1e-9
    record("time/episodes", model._episode_num, exclude="tensorboard")
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / elapsed))
    record("time/time_elapsed", int(elapsed), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
