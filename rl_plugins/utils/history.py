"""Appending to lists that grow throughout a run, in bounded memory."""

from typing import Any, Protocol

MAX_HISTORY, MAX_EPISODES = 10_000, 100_000


class EpisodeLists(Protocol):
    """The per-episode lists of SB3's Monitor."""

    episode_returns: list[float]
    episode_lengths: list[int]
    episode_times: list[float]


class Downsampler:
    """The state that keeps a history evenly spaced and within MAX_HISTORY records."""

    def __init__(self) -> None:
        self._count, self._stride = 0, 1

    def add[Record](self, history: list[Record], record: Record) -> None:
        """Append `record` to `history`, which always ends with the latest record. Halve a full one."""
        if history and (self._count - 1) % self._stride:
            history.pop()
        if len(history) >= MAX_HISTORY:
            del history[1::2]
            self._stride *= 2
        history.append(record)
        self._count += 1


def append_episode(monitor: EpisodeLists, episode: dict[str, Any], is_bounded: bool = True) -> dict[str, Any]:
    """Append `episode` to the lists of `monitor`, and return it.

    If `is_bounded`, trim the lists to the last MAX_EPISODES whenever they exceed that by 10%.
    """
    monitor.episode_returns.append(episode["r"])
    monitor.episode_lengths.append(episode["l"])
    monitor.episode_times.append(episode["t"])
    if is_bounded and len(monitor.episode_times) > 1.1 * MAX_EPISODES:
        for values in (monitor.episode_returns, monitor.episode_lengths, monitor.episode_times):
            del values[:-MAX_EPISODES]
    return episode
