"""Monitor files under A3C. The parent and each worker make the same env, and so open the same files.

Only the parent writes to them. Workers send their rows with their reports.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.experience.env_wrappers import iter_env_layers

type MonitorRow = tuple[str, dict[str, Any]]  # the file's path, and an episode


class MonitorFiles:
    """The Monitor files of the parent's env."""

    def __init__(self, env: VecEnv) -> None:
        writers = [(layer, getattr(layer, name)) for layer, name in _find_writers(env)]
        self._writers = {writer.file_handler.name: writer for _, writer in writers}
        # By path, the start time of the file's episodes, if that is known.
        self.start_times = {writer.file_handler.name: vars(layer).get("t_start") for layer, writer in writers}
        self.start_times |= dict.fromkeys(_find_subprocess_files(env))

    @contextlib.contextmanager
    def preserve_contents(self) -> Iterator[None]:
        """Restore the files after the block, in which each starting worker's Monitor truncates them."""
        contents = {path: Path(path).read_bytes() for path in self._writers if Path(path).is_file()}
        try:
            yield
        finally:
            for path, data in contents.items():
                Path(path).write_bytes(data)

    def write_rows(self, rows: Sequence[MonitorRow]) -> None:
        for path, episode in rows:
            self._writers[path].write_row(episode)


def redirect_monitors(env: VecEnv, start_times: dict[str, float | None]) -> list[MonitorRow]:
    """Make a worker's Monitors append the rows for the parent's files to a list, and return that."""
    if shared := sorted(_find_subprocess_files(env) & start_times.keys()):
        raise ValueError(
            f"all workers' subprocesses would write over each other in {shared[0]}: "
            "put a VecMonitor around the vector env instead of a Monitor inside it"
        )
    rows: list[MonitorRow] = []
    for layer, name in _find_writers(env):
        writer = getattr(layer, name)
        if (path := writer.file_handler.name) in start_times:
            writer.close()
            setattr(layer, name, _RowCollector(path, rows))
            if start_times[path] is not None:
                layer.t_start = start_times[path]
    return rows


class _RowCollector:
    def __init__(self, path: str, rows: list[MonitorRow]) -> None:
        self._path, self._rows = path, rows

    def write_row(self, episode: dict[str, Any]) -> None:
        self._rows.append((self._path, dict(episode)))

    def close(self) -> None:
        pass


def _list_candidate_layers(env: VecEnv) -> list[Any]:
    """Return the Monitors and vector envs. Reading another layer's `vars` would slow each of its steps."""
    return [
        layer
        for layer in iter_env_layers(env)
        if isinstance(layer, Monitor) or not isinstance(layer, gym.Env)
    ]


def _find_writers(env: VecEnv) -> list[tuple[Any, str]]:
    """Return each wrapper that writes a Monitor file, with the attribute name of its writer."""
    return [
        (layer, name)
        for layer in _list_candidate_layers(env)
        for name, value in vars(layer).items()
        if isinstance(value, ResultsWriter) and not value.file_handler.closed
    ]


def _find_subprocess_files(env: VecEnv) -> set[str]:
    """Return the paths of the Monitor files that a SubprocVecEnv or an AsyncVectorEnv has open."""
    processes = [
        process for layer in _list_candidate_layers(env) for process in vars(layer).get("processes", ())
    ]
    files = [file for process in processes for file in psutil.Process(process.pid).open_files()]
    return {file.path for file in files if file.path.endswith(Monitor.EXT)}
