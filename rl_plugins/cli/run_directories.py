"""Claiming and locking run directories.

An empty run.json marks a set-up in progress. Replacing it, or for several seeds removing it, commits the
set-up. Until then the directory counts as unused, so an interruption at any point blocks nothing.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from rl_plugins.cli.paths import (
    LOCK_FILE,
    LOG_FILE,
    MODEL_FILE,
    REWARD_FILE,
    SPEC_FILE,
    find_unused_path,
    iter_numbered_paths,
)
from rl_plugins.storage.atomic import TEMP_FILE_PATTERN

ORPHANED_MODEL = "orphaned-model"  # the stem for a trained model that is found beside an empty run.json


@contextlib.contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Exclude other commands from `directory`. The system releases the lock however the process ends."""
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(timeout)
    except filelock.Timeout:
        raise FileExistsError(
            f"another command is training in {directory}: wait for it, or stop it"
        ) from None
    with lock:
        yield


@contextlib.contextmanager
def claim_directory(requested: Path | None, default: Path) -> Iterator[Path]:
    """Lock and yield `requested`, or else the first unused name after `default`, with an empty run.json."""
    for directory in iter_numbered_paths(default) if requested is None else [requested]:
        if not _is_unused(directory):
            continue
        directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(directory))
            except FileExistsError:
                continue
            if not _is_unused(directory):  # Another command has finished its set-up since the first check.
                continue
            _clear_directory(directory)
            (directory / SPEC_FILE).touch()
            yield directory
            return
    raise FileExistsError(
        f"{requested} is in use: give another --out, or continue it with --resume {requested}"
    )


def find_seed_directories(directory: Path) -> list[Path]:
    """Return the runs that a completed set-up of `--seeds` has put in `directory`."""
    paths = [spec_path.parent for spec_path in directory.glob(f"seed-*/{SPEC_FILE}")]
    return [] if _is_unused(directory) else sorted(paths, key=lambda path: (len(path.name), path.name))


def get_default_directory(algorithm: str, env: str) -> Path:
    return Path("runs", algorithm + "-" + re.sub(r"[^\w.-]", "-", env))


def _clear_directory(directory: Path) -> None:
    """Remove what an uncommitted set-up has written. A model with a log has been trained, and is kept."""
    if (directory / MODEL_FILE).exists() and (directory / LOG_FILE).exists():
        for name, stem in ((MODEL_FILE, ORPHANED_MODEL), (REWARD_FILE, f"{ORPHANED_MODEL}-reward")):
            with contextlib.suppress(FileNotFoundError):
                (directory / name).rename(find_unused_path(directory / stem, ".zip"))
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (LOCK_FILE, SPEC_FILE) and not path.name.startswith(ORPHANED_MODEL):
            path.unlink()


def _is_unused(directory: Path) -> bool:
    """Return whether `directory` is absent, or holds only what an uncommitted set-up has written."""
    if not directory.is_dir():
        return not directory.exists()
    names, marker = _list_names(directory), directory / SPEC_FILE
    if not marker.is_file() or marker.stat().st_size:
        return not names
    # Release 0.6.0 could resume the seeds beside an empty run.json. Those have a log, and are in use.
    return all(
        re.fullmatch(r"seed-\d+", name) and path.is_dir() and _list_names(path) <= {SPEC_FILE, MODEL_FILE}
        for name in names - {SPEC_FILE, MODEL_FILE, REWARD_FILE, LOG_FILE}
        if not (path := directory / name).match(f"{ORPHANED_MODEL}*.zip")
    )


def _list_names(directory: Path) -> set[str]:
    """Return the entries of `directory`, apart from its lock and the temporary files of atomic writes."""
    temp_pattern = TEMP_FILE_PATTERN.format("*")
    return {path.name for path in directory.iterdir() if not path.match(temp_pattern)} - {LOCK_FILE}
