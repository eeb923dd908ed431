"""The file names in a run directory, and output paths that overwrite nothing."""

import itertools
from collections.abc import Iterator
from pathlib import Path

SPEC_FILE, LOG_FILE, ERROR_FILE, LOCK_FILE = "run.json", "progress.csv", "error.txt", ".lock"
MODEL_FILE, BEST_MODEL_FILE, REWARD_FILE = "model.zip", "best_model.zip", "reward.zip"


def iter_numbered_paths(stem: Path, suffix: str = "") -> Iterator[Path]:
    """Yield `stem`, `stem`-2, `stem`-3 and so on, each followed by `suffix`."""
    yield stem.with_name(stem.name + suffix)
    yield from (stem.with_name(f"{stem.name}-{number}{suffix}") for number in itertools.count(2))


def find_unused_path(stem: Path, suffix: str) -> Path:
    """Return the first path of `iter_numbered_paths` that does not exist."""
    return next(path for path in iter_numbered_paths(stem, suffix) if not path.exists())


def validate_new_path(path: Path, option: str) -> None:
    """Raise FileExistsError if `path`, the value of the command-line `option`, exists."""
    if path.exists():
        raise FileExistsError(f"{path} exists already: give {option} a new name")
