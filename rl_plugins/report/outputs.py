"""The report's three outputs: a list of findings, a figure and an HTML page.

Each run is a path to logs, or the list of callbacks that was passed to `learn`. A dict names its runs.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure

from rl_plugins.report.curves import Log, make_log_from_histories
from rl_plugins.report.findings import Finding, detect_findings
from rl_plugins.report.logs import read_logs
from rl_plugins.report.page import SIGNATURE, render_page
from rl_plugins.report.plots import plot_logs
from rl_plugins.storage.atomic import open_atomic


class CallbackWithHistory(Protocol):
    @property
    def history(self) -> list[dict[str, float]]: ...


class CallbackContainer(Protocol):
    """SB3's CallbackList, which cannot be named here without importing torch."""

    @property
    def callbacks(self) -> Sequence[object]: ...


# A list of callbacks may include others than the diagnostics, so the items of containers are not constrained.
type RunSource = (
    str | os.PathLike | CallbackWithHistory | CallbackContainer | Sequence[object] | Mapping[Any, object]
)
ALGORITHM_BY_ATTRIBUTE = {
    "exploration_rate": "DQN",
    "replay_buffer": "SAC",
    "clip_range": "PPO",
    "gae_lambda": "A2C",
}


def find_faults(*runs: RunSource) -> list[Finding]:
    """Return the findings for all `runs`."""
    return [finding for log in _load_logs_with_warnings(runs) for finding in detect_findings(log)]


def plot_runs(*runs: RunSource) -> Figure:
    """Return a figure with a panel for each metric that `runs` have logged."""
    return plot_logs(_load_logs_with_warnings(runs))


def write_report(*runs: RunSource, path: str | os.PathLike = "report.html") -> Path:
    """Write the report on `runs` to `path`, and return `path`. Only an earlier report is overwritten."""
    return write_page(load_logs(runs), Path(path))


def write_page(logs: Sequence[Log], path: Path) -> Path:
    """Write the report on `logs` to `path` atomically, unless that is a file other than a report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report's path is {path}; it must end in .html")
    if path.exists():
        with path.open("rb") as existing_file:
            if (start := existing_file.read(1000)) and SIGNATURE.encode() not in start:
                raise FileExistsError(f"{path} exists and is not a report: choose another name")
    text = render_page(logs)
    with open_atomic(path) as file:
        file.write(text.encode(errors="replace"))
    return path


def load_logs(runs: Sequence[object]) -> list[Log]:
    """Return the logs of `runs`, flattening lists. In a dict, a key is a name and a list is a group."""
    paths = [run for run in runs if isinstance(run, str | os.PathLike)]
    logs = read_logs(paths) if paths or not runs else []
    for run in runs:
        callbacks = run if isinstance(run, list | tuple) else getattr(run, "callbacks", [run])
        if histories := [callback.history for callback in callbacks if hasattr(callback, "history")]:
            logs.append(make_log_from_histories(f"run {len(logs) + 1}", histories))
            logs[-1].algorithm = _infer_algorithm(getattr(callbacks[0], "model", None))
        elif isinstance(run, Mapping):
            for name, source in run.items():
                named_logs = load_logs([source])
                for log in named_logs:
                    log.name = str(name) if len(named_logs) == 1 else f"{name}: {log.name}"
                    log.group = str(name) if isinstance(source, list | tuple) else log.group
                logs += named_logs
        elif isinstance(run, list | tuple):
            logs += load_logs(run)
        elif not isinstance(run, str | os.PathLike):
            raise ValueError(f"a run must be a path, or callbacks with a history, but got {run!r}")
    return logs


def _load_logs_with_warnings(runs: Sequence[object]) -> list[Log]:
    """Load `runs`, and warn of each omitted run, for the outputs that have no text to name it in."""
    logs = load_logs(runs)
    for log in logs:
        for omission in log.omissions:
            warnings.warn(omission, stacklevel=3)
    return logs


def _infer_algorithm(model: object) -> str:
    """Return the algorithm family of `model`, as `curves.ALGORITHM_BY_KEY` would from its log."""
    return next((name for attribute, name in ALGORITHM_BY_ATTRIBUTE.items() if hasattr(model, attribute)), "")
