"""The reader for the files of SB3's Monitor and VecMonitor, which have a row for each episode."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from rl_plugins.report.curves import EPISODE_WINDOW, LENGTH, RETURN, Curve, Log, do_segments_overlap
from rl_plugins.storage.csv_table import LINE, NoHeaderError, open_text, read_table

# A spreadsheet may have split and quoted the line, and given the number a decimal comma.
START_TIME = re.compile(r't_start"*:\s*(\d+(?:[.,]\d+)?)', re.I)
EVALUATION_NAME = re.compile(r"(?<![a-z])(eval|evaluation|test|val|validation)(?![a-z])", re.I)


def read_monitor_files(files: list[Path]) -> list[Log]:
    """Merge the episodes of one run's envs, each with its own file, in the order in which they ended."""
    log, tables, header_errors = Log(""), dict[Path, pl.DataFrame](), list[NoHeaderError]()
    for file in files:
        try:
            tables[file] = _read_episodes(file, log)
        except NoHeaderError as error:
            header_errors.append(error)
    if header_errors and not tables:
        raise header_errors[0]
    log.notes += [f"A file is left out: {error}" for error in header_errors]
    training_files = [file for file in tables if not EVALUATION_NAME.search(file.name)] or list(tables)
    log.notes += [
        f"{file.name} is left out, since its name suggests evaluation episodes."
        for file in tables
        if file not in training_files
    ]
    if len({re.sub(r"\d+", "", file.name) for file in training_files}) > 1:
        log.notes.append(
            f"{', '.join(file.name for file in training_files)} are merged as the envs of one run. If they "
            "are separate runs, pass each file by its name."
        )
    if not any(len(tables[file]) for file in training_files):
        return [log]
    episodes = pl.concat(tables[file] for file in training_files)
    if not episodes["start_time"].null_count():
        episodes = episodes.with_columns(pl.col("t") + pl.col("start_time"))
    episodes = episodes.sort("t", maintain_order=True).select("r", "l", steps=pl.col("l").cum_sum())
    means = episodes.drop_nulls().with_columns(pl.col("r", "l").rolling_mean(EPISODE_WINDOW, min_samples=1))
    for key, column in ((RETURN, "r"), (LENGTH, "l")) if len(means) else ():
        log.curves[key] = Curve(means["steps"].to_numpy(), means[column].to_numpy())
    return [log]


def _read_episodes(file: Path, log: Log) -> pl.DataFrame:
    """Return the columns r, l, t and start_time. Sorting by t + start_time gives the episodes' order."""
    # Monitor(override_existing=False) writes no header, even into a new file.
    table = read_table(file, "lrt", "lrt", default_header="rlt" if file.name.endswith("monitor.csv") else "")
    if pl.List(pl.Float64) in table.dtypes:
        raise ValueError(f"{file} holds arrays in r, l or t; expected numbers")
    for line in table.filter(pl.col("t").is_null())[LINE].head(1):
        raise ValueError(f"line {line} of {file} has no value for t; expected the time in seconds")
    is_count = pl.col("l").is_between(0, 2**53) & (pl.col("l") % 1 == 0)
    for line, length in table.filter(~is_count).select(LINE, "l").head(1).rows():
        raise ValueError(f"line {line} of {file} has l={length}; expected a number of steps")
    # Files that were concatenated have a start time each.
    with open_text(file) as lines:
        headers = [
            (line_number, float(match[1].replace(",", ".")))
            for line_number, line in enumerate(lines, start=1)
            if "#" in line and (match := START_TIME.search(line))
        ]
    header_lines, start_times = zip((0, None), *headers, strict=True)
    header_indices = np.searchsorted(header_lines, table[LINE].to_numpy(), side="right") - 1
    table = table.with_columns(start_time=pl.Series(start_times, dtype=pl.Float64).gather(header_indices))
    parts = table.partition_by("start_time") or [table]
    parts = [part.with_columns(t=_make_times_monotonic(part, file, log)) for part in parts]
    return pl.concat(parts).select("r", "l", "t", "start_time")


def _make_times_monotonic(episodes: pl.DataFrame, file: Path, log: Log) -> np.ndarray:
    """Return times that sort `episodes` into their true order.

    A run that appends to the file counts t from 0 again, so t is continued there to keep the row order.
    """
    times = episodes["t"].to_numpy()
    if not (decreases := np.diff(times) < 0).any():
        return times
    is_shuffled = decreases.mean() > 0.25 and not do_segments_overlap(times, decreases)
    is_sorted = any(_is_sort_key(episodes[name].to_numpy(), decreases) for name in "rl")
    # Two sessions with a constant return each look sorted too, but their step times are regular as they are.
    if is_shuffled or (is_sorted and _measure_jitter(episodes.sort("t")) < _measure_jitter(episodes)):
        log.notes.append(f"The rows of {file.name} were out of order, and have been sorted by t.")
        return times
    # A3C's workers report their episodes slightly out of order, which is not a restart.
    restarts = times[1:] < times[:-1] / 2
    if restarts.any():
        log.notes.append(f"The time t in {file.name} starts again; its episodes are shown in row order.")
    return np.maximum.accumulate(times + np.r_[0, (times[:-1] * restarts).cumsum()])


def _measure_jitter(episodes: pl.DataFrame) -> float:
    """Return the standard deviation of log(seconds per step), which is least in the true row order."""
    seconds_per_step = np.diff(episodes["t"].to_numpy()) / episodes["l"].to_numpy()[1:].clip(1)
    return float(np.log(seconds_per_step[seconds_per_step >= 0] + 1e-9).std())


def _is_sort_key(values: np.ndarray, time_decreases: np.ndarray) -> bool:
    """Return whether a spreadsheet seems to have sorted the rows by `values`, a column with ties.

    After a stable sort, t rises within each group of equal values.
    """
    changes = np.diff(values)
    is_monotonic = (changes >= 0).all() or (changes <= 0).all()
    return bool(is_monotonic and not changes.all() and changes[time_decreases].all())
