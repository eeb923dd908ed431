"""Atomic file writes."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

TEMP_FILE_PATTERN = ".rl-plugins-{}.part"
# A temporary file's age is the only sign of a killed save that also holds across machines and containers.
STALE_AFTER_SECONDS = 3600


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once it is complete and synced, or is deleted on error."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_temp_files(path.parent)
    temp_path = path.with_name(TEMP_FILE_PATTERN.format(uuid.uuid4().hex))
    try:
        with temp_path.open("xb") as file:
            if path.exists():
                temp_path.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temp_path)):
            error.filename = str(path)  # A full disk sets no name, and the temporary name is of no use.
        raise
    finally:
        temp_path.unlink(missing_ok=True)


def _remove_stale_temp_files(directory: Path) -> None:
    """Delete the temporary files of processes that were killed during a save, which can be very large."""
    for temp_path in directory.glob(TEMP_FILE_PATTERN.format("*")):
        with contextlib.suppress(OSError):  # Its writer may have just renamed it.
            if time.time() - temp_path.stat().st_mtime > STALE_AFTER_SECONDS:
                temp_path.unlink()
