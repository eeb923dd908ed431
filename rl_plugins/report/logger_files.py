"""Readers for the outputs of SB3's logger, and for the file of its EvalCallback."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import polars as pl

from rl_plugins.report.curves import (
    EVALUATION,
    ITERATIONS,
    KEYS,
    STEPS,
    Log,
    append_curves,
    extract_curves,
    make_table,
)
from rl_plugins.storage.csv_table import LINE, NoHeaderError, normalize_column_name, open_text, read_table
from rl_plugins.storage.zips import read_array, validate_expansion, wrap_file_errors

COLUMNS = (STEPS, ITERATIONS, *KEYS)
EVENT_FRAME_BYTES = 16  # bytes of length and checksums around each of TensorBoard's records
MAX_TEXT_LINE_LENGTH = 1000  # Longer lines of a console's output are not rows of SB3's tables.
TEXT_PROBE_LENGTH = 2**20  # characters
# A terminal or a job scheduler may put a prefix, such as a timestamp, before each line.
TEXT_ROW = re.compile(r"\|([^|]+)\|([^|]*)\|\s*$")
TEXT_BORDER = re.compile(r"-{10}\s*$")


def read_csv_log(files: list[Path]) -> list[Log]:
    """Read the parts of one run's progress.csv."""
    log = Log("")
    for file in files:
        append_curves(log, extract_curves(read_table(file, [STEPS], COLUMNS), file, log))
    return [log]


def read_json_log(files: list[Path]) -> list[Log]:
    """Read the parts of one run's progress.json, ignoring an incomplete last line."""
    log = Log("")
    for file in files:
        rows, is_log = [], False
        with open_text(file) as lines:
            for line_number, line in enumerate(lines, start=1):
                try:
                    row = dict(json.loads(line)) if line.strip() else {}
                    is_log |= any("/" in key for key in row)
                    row = {
                        normalize_column_name(key): value for key, value in row.items() if value is not None
                    }
                    if STEPS in row:
                        rows.append(
                            {key: float(row[key]) for key in row.keys() & COLUMNS} | {LINE: line_number}
                        )
                except (ValueError, TypeError, OverflowError, RecursionError) as error:
                    is_unfinished = not line.endswith("\n") and line.startswith("{")
                    if is_log and not is_unfinished:
                        raise ValueError(f"cannot read line {line_number} of {file}: {error}") from None
                    is_log |= is_unfinished
                if line.strip() and not is_log:
                    raise NoHeaderError(f"{file} is not an SB3 log; expected one JSON object per line")
        append_curves(log, extract_curves(make_table(rows), file, log))
    return [log]


def has_text_tables(file: Path) -> bool:
    """Return whether the start of a file has a row of SB3's text tables that gives the timesteps."""
    with open_text(file) as text:
        return bool(re.search(r"\| +total[_ ]timesteps +\|", text.read(TEXT_PROBE_LENGTH)))


def read_text_log(files: list[Path]) -> list[Log]:
    """Read the tables that SB3 writes to log.txt and to the console, among any other output."""
    log = Log("", notes=["Its numbers come from SB3's text output, which keeps 3 significant digits."])
    for file in files:
        rows: list[dict[str, float]] = [{}]
        section = ""
        with open_text(file) as lines:
            for line_number, line in enumerate(lines, start=1):
                line = line[-MAX_TEXT_LINE_LENGTH:]
                if TEXT_BORDER.search(line):
                    rows += [{}] if rows[-1] else []
                elif match := TEXT_ROW.search(line):
                    name, value = normalize_column_name(match[1]), match[2].strip()
                    if name.endswith("/"):
                        section = name
                    elif (key := section + name) in COLUMNS:
                        try:
                            rows[-1] |= {key: float(value), LINE: line_number}
                        except ValueError:
                            raise ValueError(
                                f"line {line_number} of {file} has {key}={value[:40]!r}; expected a number"
                            ) from None
        if not (rows := [row for row in rows if STEPS in row]):
            raise NoHeaderError(f"{file} has no SB3 text table with a total_timesteps row")
        append_curves(log, extract_curves(make_table(rows), file, log))
    return [log]


def read_evaluations(files: list[Path]) -> list[Log]:
    """Read EvalCallback's evaluations.npz, whose `results` are [evaluation, episode]."""
    log = Log("")
    for file in files:
        with wrap_file_errors(str(file)), zipfile.ZipFile(file) as archive:
            validate_expansion(archive, file.stat().st_size)
            steps, returns = (read_array(archive, f"{name}.npy") for name in ("timesteps", "results"))
            table = pl.DataFrame({STEPS: steps, EVALUATION: returns.reshape(len(steps), -1).mean(axis=1)})
            append_curves(log, extract_curves(table.with_row_index(LINE, 1).cast(pl.Float64), file, log))
    return [log]


def read_event_files(files: list[Path]) -> list[Log]:
    """Read TensorBoard's event files, and return a log for each run that starts from the beginning."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ImportError:
        raise ImportError(f"reading {files[0].parent} needs TensorBoard: pip install tensorboard") from None
    logs = [Log("")]
    for file in files:
        rows: list[dict[str, float]] = []
        unread_bytes = file.stat().st_size
        for event in LegacyEventFileLoader(str(file)).Load():
            unread_bytes -= event.ByteSize() + EVENT_FRAME_BYTES
            for value in event.summary.value:
                if value.tag in KEYS:
                    if not rows or rows[-1][STEPS] != event.step:
                        rows.append({LINE: len(rows) + 1, STEPS: event.step})
                    rows[-1][value.tag] = value.simple_value
        # A file that restarts near step 0 is a new run, not a resumed one.
        previous_steps = np.unique(np.concatenate([[], *(curve.steps for curve in logs[-1].curves.values())]))
        if (
            rows
            and len(previous_steps)
            and rows[0][STEPS]
            <= max(previous_steps[: 2 if len(previous_steps) > 2 else 1][-1], previous_steps[-1] / 10)
        ):
            logs.append(Log(""))
        if unread_bytes > 0:  # TensorBoard stops at the first bad record, without an error.
            logs[-1].notes.append(
                f"The last {unread_bytes:,} bytes of {file.name} are damaged or unfinished, and left out."
            )
        append_curves(logs[-1], extract_curves(make_table(rows), file, logs[-1]))
    return logs
