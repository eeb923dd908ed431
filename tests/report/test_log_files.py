"""Every output of SB3's logger, Monitor and EvalCallback is read, and an omitted run is named."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger, make_output_format
from stable_baselines3.common.monitor import ResultsWriter

from rl_plugins import find_faults, plot_runs, write_report
from rl_plugins.cli.main import main
from rl_plugins.report.curves import EVALUATION, RETURN, STEPS
from rl_plugins.report.logs import read_logs

LOGGED_RETURNS = [-12.5, 0.25, 2.5e6]


def write_monitor(path, returns, times=None, start_time=1.7e9, append=False):
    writer = ResultsWriter(str(path), {"t_start": start_time, "env_id": "None"}, override_existing=not append)
    for index, value in enumerate(returns):
        writer.write_row({"r": value, "l": 10, "t": (index + 1) / 4 if times is None else times[index]})
    writer.close()


def write_log(directory, output_format, suffix="", returns=LOGGED_RETURNS):
    logger = Logger(directory, [make_output_format(output_format, directory, suffix)])
    for index, value in enumerate(returns, start=1):
        logger.info("Eval num_timesteps=5 | a message | between tables")
        logger.record(RETURN, value)
        logger.record("note", "a|b")
        logger.record(STEPS, 1_000_001 * index)
        logger.dump()
    logger.close()


def read_returns(path):
    (log,) = read_logs([path])
    return log.curves[RETURN].values.tolist()


def compute_running_means(returns):
    return pytest.approx((np.cumsum(returns) / np.arange(1, len(returns) + 1)).tolist())


@pytest.mark.parametrize("name", ["training_monitor.csv", "monitor.csv", "env-0", "my.monitor.csv"])
def test_monitor_file_is_found_under_any_name_that_sb3_gives_it(name):
    write_monitor(Path("run", name), [1, 3])
    assert read_returns("run") == [1, 2]


@given(st.lists(st.integers(3, 25), min_size=2, max_size=4), st.integers(0, 99))
def test_appended_monitor_is_read_in_row_order(tmp_path_factory, episode_counts, seed):
    path, rng, returns = tmp_path_factory.mktemp("run") / "monitor.csv", np.random.default_rng(seed), []
    for index, count in enumerate(episode_counts):
        returns += rng.normal(size=count).tolist()
        write_monitor(path, returns[-count:], rng.uniform(0.9, 1.1, count).cumsum(), append=index > 0)
    assert read_returns(path) == compute_running_means(returns)


def test_appended_monitors_of_several_envs_keep_their_sessions_in_order():
    for rank in (0, 1):
        write_monitor(f"run/{rank}", [0] * 8)
        write_monitor(f"run/{rank}", [10] * 4, append=True)
    assert read_returns("run") == compute_running_means([0] * 16 + [10] * 8)


def test_slightly_unordered_times_are_not_a_restart():
    write_monitor("run/0", [1, 2, 3, 4, 8], times=[10, 20, 19, 30, 70])
    write_monitor("run/1", [5, 6, 7], times=[40, 50, 60])
    assert read_returns("run") == compute_running_means(range(1, 9))


def test_monitor_that_only_appends_has_no_header_and_is_read():
    write_monitor("run/0", [1, 3], append=True)
    assert Path("run/0.monitor.csv").read_text().startswith("1,10,") and read_returns("run") == [1, 2]


@pytest.mark.parametrize("order", ["newest first", "by return", "shuffled"])
@pytest.mark.parametrize("distinct_count", [2, 1000])
def test_monitor_rows_that_a_spreadsheet_reordered_are_sorted_by_time(order, distinct_count):
    rng = np.random.default_rng(0)
    write_monitor("monitor.csv", returns := rng.integers(distinct_count, size=60))
    comment, header, *rows = Path("monitor.csv").read_text().splitlines()
    indices = {
        "newest first": range(59, -1, -1),
        "by return": returns.argsort(kind="stable"),
        "shuffled": rng.permutation(60),
    }[order]
    Path("monitor.csv").write_text("\n".join([comment, header, *(rows[index] for index in indices), ""]))
    assert read_returns(".") == compute_running_means(returns)


def test_concatenated_monitors_are_merged_by_their_start_times():
    write_monitor("parts/0", [2, 4], times=[1, 3], start_time=1001.0)
    write_monitor("parts/1", [1, 3], times=[1, 3], start_time=1000.0)
    Path("all.csv").write_bytes(b"".join(path.read_bytes() for path in sorted(Path("parts").iterdir())))
    assert read_returns("all.csv") == read_returns("parts") == compute_running_means([1, 2, 3, 4])


def test_evaluation_and_unrelated_monitors_are_not_merged_into_training():
    write_monitor("run/train_monitor.csv", [1, 3])
    write_monitor("run/eval_monitor.csv", [500, 500])
    Path("run/gpu_monitor.csv").write_text("time,load\n1,0.5\n")
    (log,) = read_logs(["run"])
    assert log.curves[RETURN].values.tolist() == [1, 2]
    assert "eval_monitor.csv" in " ".join(log.notes) and "gpu_monitor.csv" in " ".join(log.notes)


def test_monitors_of_different_seeds_are_different_runs():
    for seed in (1, 2):
        write_monitor(f"runs/seed{seed}", [seed])
    assert [log.curves[RETURN].values.tolist() for log in read_logs(["runs"])] == [[1], [2]]


def test_seeds_of_one_runs_envs_are_not_separate_runs():
    write_log("run", "csv")
    for seed in (1, 2):
        write_monitor(f"run/env_seed{seed}", [seed])
    assert read_returns("run") == LOGGED_RETURNS


def test_unrelated_text_files_are_not_runs():
    write_log("runs/a", "csv")
    Path("runs/log.txt").touch()
    Path("runs/a/login_notes.txt").write_text("Not a table")
    (log,) = read_logs(["runs"])
    assert (log.notes, log.omissions) == ([], [])


@pytest.mark.parametrize("output_format", ["csv", "json", "log"])
def test_each_log_suffix_is_a_run(output_format):
    write_log("runs", output_format)
    for suffix in ("_seed-1", "_seed-2"):
        write_log("runs", output_format, suffix, [7.0, 8.0])
    logs = read_logs(["runs"])
    assert [log.curves[RETURN].values.tolist() for log in logs] == [LOGGED_RETURNS, [7, 8], [7, 8]]
    assert logs[0].curves[RETURN].steps.tolist() == [1_000_001, 2_000_002, 3_000_003]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("output_format", ["json", "log"])
def test_log_is_read_in_the_encodings_of_windows(output_format, encoding):
    write_log("run", output_format)
    (path,) = Path("run").iterdir()
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_returns("run") == LOGGED_RETURNS


def test_console_output_with_timestamps_is_read_up_to_any_truncation():
    write_log("run", "log")
    text = "".join(f"[12:00:01] {line}" for line in Path("run/log.txt").read_text().splitlines(keepends=True))
    for end in range(text.index("1000001") + 20, len(text) + 1, 7):
        Path("slurm-7.out").write_text(text[:end])
        returns = read_returns("slurm-7.out")
        assert returns == LOGGED_RETURNS[: len(returns)]
    assert returns == LOGGED_RETURNS


def test_utf8_minus_signs_are_not_taken_for_a_legacy_code_page():
    rows = "".join(f"−1096.863467,200,0.0{index}4271\n" for index in range(1, 10))
    text = '#{"t_start": 1799576707.9, "env_id": "Pendulum-v1"}\nr,l,t\n' + rows
    Path("monitor.csv").write_text(text, encoding="utf-8")
    assert read_returns(".") == pytest.approx([-1096.863467] * 9)


@pytest.mark.parametrize(("separator", "decimal_mark"), [(";", ","), ("\t", ".")])
def test_appended_monitor_survives_a_spreadsheet(separator, decimal_mark):
    rows = ["r,l,t", "1.5,10,0.5", "2.5,10,1.25", "0.5,10,2.5", ",,", "7.5,10,0.25", "3,10,1.5"]
    text = "\r\n".join(rows).replace(",", separator).replace(".", decimal_mark)
    comment = separator.join(['"#{""t_start"": 1.7"', '" ""env_id"": ""None""}"', ""])
    Path("monitor.csv").write_text(f"{comment}\r\n{text}", encoding="utf-8-sig", newline="")
    assert read_returns(".") == compute_running_means([1.5, 2.5, 0.5, 7.5, 3])


def test_json_null_is_a_missing_value():
    rows = [{STEPS: 1, RETURN: None}, {STEPS: 2, RETURN: 5}]
    Path("progress.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read_returns(".") == [5]


def test_empty_log_does_not_hide_the_monitor():
    write_log("run", "csv", returns=[])
    write_monitor("run/0", [1, 3])
    assert read_returns("run") == [1, 2]


def test_copies_by_jupyter_and_macos_are_ignored():
    write_monitor("run/0", [1, 3])
    write_log("run/.ipynb_checkpoints", "csv", "-checkpoint")
    Path("run/._0.monitor.csv").write_bytes(b"\0\5\26\7" + bytes(200))
    (log,) = read_logs(["run"])
    assert (log.curves[RETURN].values.tolist(), log.notes, log.omissions) == ([1, 2], [], [])


def test_evaluations_file_adds_the_evaluation_return():
    write_monitor("run/0", [1, 3])
    np.savez("run/evaluations.npz", timesteps=[10, 20], results=[[1.0, 2], [5, 7]], ep_lengths=[[1, 1]] * 2)
    for path in ("run", "run/evaluations.npz"):
        steps, values = read_logs([path])[0].curves[EVALUATION]
        assert (steps.tolist(), values.tolist()) == ([10, 20], [1.5, 6])
    Path("run/evaluations.npz").write_bytes(b"PK")
    assert "evaluations.npz" in read_logs(["run"])[0].notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("progress.csv", "100,1,5\n200,2,6\n"),
        ("progress.csv", ""),
        ("run.json", "{}"),
        ("log.txt", "Started\n"),
    ],
)
def test_seed_without_a_readable_log_is_named(name, content, capsys):
    for seed in range(3):
        write_log(f"runs/seed-{seed}", "csv")
    Path("runs/seed-3").mkdir()
    Path("runs/seed-3", name).write_text(content)
    assert main(["report", "runs"]) == 0
    assert "seed-3" in capsys.readouterr().out
    assert "seed-3" in write_report("runs").read_text(encoding="utf-8")


def test_outputs_without_text_warn_about_an_omitted_run():
    write_log("runs/a", "csv")
    Path("runs/b").mkdir()
    Path("runs/b/progress.csv").write_text("100,1,5\n")
    for function in (find_faults, plot_runs):
        with pytest.warns(UserWarning, match="b is left out: .* no header"):
            function("runs")
    with pytest.raises(ValueError, match="no header"):
        find_faults("runs/b/progress.csv")
