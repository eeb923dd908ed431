"""Finding runs, and choosing the reader for each one's log."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rl_plugins.report import logger_files
from rl_plugins.report.curves import ALGORITHM_BY_KEY, EVALUATION, Log
from rl_plugins.report.monitor_files import read_monitor_files
from rl_plugins.storage.csv_table import NoHeaderError

type Reader = Callable[[list[Path]], list[Log]]

DESCRIPTION_FILE, ERROR_FILE = "run.json", "error.txt"  # written by `rl-plugins train`
EVALUATIONS_FILE = "evaluations.npz"
MAX_RUNS, MAX_BYTES = 200, 2**30
SEED_PATTERN = re.compile(r"(?<![a-z])seed[-_= ]?\d+", re.I)
# These hold Jupyter's stale copies and macOS's metadata, under names that match a log's.
IGNORED_DIRECTORIES, IGNORED_PREFIX = (".ipynb_checkpoints", "__MACOSX"), "._"
# By file name, in order of preference. Files in one directory are one run if their group `run` is the same.
# That is the logger's `log_suffix`, except that -2, -3 and so on are the parts of a resumed run.
READERS: dict[str, Reader] = {
    r"progress(-\d+|(?P<run>.*))\.csv": logger_files.read_csv_log,
    r"progress(-\d+|(?P<run>.*))\.json": logger_files.read_json_log,
    r"(?P<run>)events\.out\.tfevents\..*": logger_files.read_event_files,
    r"log(-\d+|(?P<run>.*))\.txt": logger_files.read_text_log,
    r"(?P<run>).*monitor\.csv": read_monitor_files,
}
# For a file that is passed by name, these are tried in turn.
TEXT_READERS = (
    logger_files.read_csv_log,
    logger_files.read_text_log,
    read_monitor_files,
    logger_files.read_json_log,
)


class Candidate(NamedTuple):
    """Files that may hold a run's log, and their reader."""

    reader: Reader
    files: list[Path]


def read_logs(paths: Iterable[str | os.PathLike]) -> list[Log]:
    """Read the runs in `paths`. Each is a log file, a run's directory, or a directory with runs below it."""
    runs_by_path = {path: _find_runs(path) for path in map(Path, paths)}
    runs = {run: candidates for path_runs in runs_by_path.values() for run, candidates in path_runs.items()}
    if not runs_by_path:
        raise ValueError("no run was given; expected at least one log file or directory")
    if (run_count := sum(map(bool, runs.values()))) > MAX_RUNS:
        raise ValueError(f"found {run_count} runs; expected at most {MAX_RUNS}")
    logs: dict[Path, list[Log]] = {}
    header_errors: dict[Path, NoHeaderError] = {}
    for run, candidates in runs.items():
        try:
            if run_logs := _read_run(run, candidates):
                logs[run] = run_logs
        except NoHeaderError as error:  # A user's own file may have the name of a log.
            header_errors[run] = error
    for path, path_runs in runs_by_path.items():
        if path_runs.keys().isdisjoint(logs):
            raise next(
                (header_errors[run] for run in path_runs if run in header_errors), None
            ) or FileNotFoundError(
                f"{path} holds no log: no progress.csv, progress.json, TensorBoard events, log.txt or "
                'monitor.csv. SB3 writes one after model.set_logger(configure(directory, ["csv"]))'
            )
    common_directory = os.path.commonpath([run.parent for run in logs])
    for run, run_logs in logs.items():
        for number, log in enumerate(run_logs, start=1):
            log.name = run.relative_to(common_directory).as_posix() + (
                f" #{number}" if len(run_logs) > 1 else ""
            )
    for run in runs:
        is_expected = SEED_PATTERN.search(run.name) or (run / DESCRIPTION_FILE).exists()
        if run in header_errors or (is_expected and not any(other.is_relative_to(run) for other in logs)):
            nearest = max(logs, key=lambda other: len(os.path.commonpath([other, run])))
            name = Path(os.path.relpath(run, common_directory)).as_posix()
            logs[nearest][0].omissions.append(
                f"{name} is left out: {header_errors.get(run, 'it holds no log')}."
            )
    return [log for run_logs in logs.values() for log in run_logs]


def _find_runs(path: Path) -> dict[Path, list[Candidate]]:
    """Return each run's candidates. A directory that looks like a run but has no log gets an empty list."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    runs = {path: [Candidate(reader, [path]) for reader in _choose_readers(path)]} if path.is_file() else {}
    for directory, subdirectories, names in path.walk():
        subdirectories[:] = [name for name in subdirectories if name not in IGNORED_DIRECTORIES]
        names = sorted((name for name in names if not name.startswith(IGNORED_PREFIX)), key=_get_sort_key)
        if DESCRIPTION_FILE in names or SEED_PATTERN.search(directory.name):
            runs[directory] = []
        runs |= _group_files(directory, names)
    return {Path(os.path.abspath(run)): runs[run] for run in sorted(runs, key=_get_sort_key)}  # noqa: PTH100


def _group_files(directory: Path, names: list[str]) -> dict[Path, list[Candidate]]:
    """Divide the log files among `names` into runs, and return each run's candidates."""
    matches = {name: matched for name in names if (matched := _match_name(name))}
    # Many programs write a log.txt, so one without SB3's tables does not indicate a run.
    matches = {
        name: (run_key, reader)
        for name, (run_key, reader) in matches.items()
        if reader is not logger_files.read_text_log or logger_files.has_text_tables(directory / name)
    }
    logger_keys = {run_key for run_key, reader in matches.values() if reader is not read_monitor_files}
    # Beside the log of a single run, the seeds in Monitor files' names are those of its envs.
    is_single_run = logger_keys == {""} or (not logger_keys and len(set(matches.values())) == 1)
    files_by_run: dict[str, dict[Reader, list[Path]]] = {}
    for name, (run_key, reader) in matches.items():
        files = files_by_run.setdefault("" if is_single_run else run_key, {})
        files.setdefault(reader, []).append(directory / name)
    runs = {}
    for run_key, files in files_by_run.items():
        candidates = [Candidate(reader, files[reader]) for reader in READERS.values() if reader in files]
        runs[candidates[0].files[0] if run_key else directory] = candidates
    return runs


def _match_name(name: str) -> tuple[str, Reader] | None:
    """Return the key of the run that the file `name` belongs to, and its reader, or None for other files."""
    for pattern, reader in READERS.items():
        if match := re.fullmatch(pattern, name, re.I):
            seed = SEED_PATTERN.search(name) if reader is read_monitor_files else None
            return (seed[0] if seed else match["run"] or "").strip("_-. "), reader
    return None


def _choose_readers(file: Path) -> list[Reader]:
    """Return the readers to try, in order, for a file that was passed by name."""
    if file.suffix.lower() == ".npz":
        return [logger_files.read_evaluations]
    is_json = file.suffix.lower() in (".json", ".jsonl")
    _, preferred = _match_name(file.name) or ("", logger_files.read_json_log if is_json else TEXT_READERS[0])
    return [
        preferred,
        *(reader for reader in TEXT_READERS if reader is not preferred and preferred in TEXT_READERS),
    ]


def _get_sort_key(name: Path | str) -> list[str | int]:
    """Return a key for natural order: progress.csv, progress-2.csv, …, progress-10.csv."""
    stem = re.sub(r"\.(csv|json|txt)$", "", str(name).lower())
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", stem)]


def _read_run(run: Path, candidates: list[Candidate]) -> list[Log]:
    """Read the first candidate with any data. SB3 writes the same rows to all its outputs."""
    logs: list[Log] = []
    header_errors: list[NoHeaderError] = []
    for reader, files in candidates:
        if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
            raise ValueError(f"the log {files[0]} has {size:,} bytes; expected at most {MAX_BYTES:,}")
        try:
            # SB3 creates its files before it has anything to write.
            logs = reader([file for file in files if file.stat().st_size])
        except NoHeaderError as error:
            header_errors.append(error)
        if any(log.curves for log in logs) or (run.is_file() and not header_errors):
            break
    else:
        if header_errors and (run.is_file() or not logs):
            raise header_errors[0]
    if logs and run.is_dir():
        logs[-1].notes += [f"A file is left out: {error}" for error in header_errors]
        _add_directory_metadata(logs[-1], run)
    for log in logs:
        log.algorithm = next((name for key, name in ALGORITHM_BY_KEY.items() if key in log.curves), "")
    return logs


def _add_directory_metadata(log: Log, directory: Path) -> None:
    """Add the run.json, error.txt and evaluations.npz in `directory` to `log`."""
    with (
        contextlib.suppress(OSError, ValueError, TypeError),
        (directory / DESCRIPTION_FILE).open("rb") as file,
    ):
        description = dict(json.loads(file.read(2**26)))
        log.description = description if description.get("format") == "rl_plugins run" else {}
    if log.description and (directory / ERROR_FILE).is_file():
        with (directory / ERROR_FILE).open(encoding="utf-8", errors="replace") as lines:
            log.error = lines.readline(500).strip()
    if EVALUATION not in log.curves and (directory / EVALUATIONS_FILE).is_file():
        try:
            log.curves |= logger_files.read_evaluations([directory / EVALUATIONS_FILE])[0].curves
        except ValueError as error:  # EvalCallback rewrites the file in place, so it may be incomplete.
            log.notes.append(f"A file is left out: {error}")
