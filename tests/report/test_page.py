"""The page, the figure and the command's output."""

import base64
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from probes import run_python
from report_logs import CSV_LOG, ParsedPage, train_with_diagnostics, write_and_read_curves, write_noisy_log
from rl_plugins import plot_runs, write_report
from rl_plugins.cli.main import main
from rl_plugins.report.curves import RETURN, STEPS
from sb3_models import make_small_sb3_model

MARKUP = '"><script>`x`</script>{{ 7 * 7 }}&amp;'


def test_report_command_writes_self_contained_page(capsys):
    assert (
        main(["train", "dqn", "CartPole-v1", "--steps", "600", "--set", "learning_rate=0", "--out", "runs/a"])
        == 0
    )
    name = '<script>$x^$ & "y"'
    shutil.copytree("runs/a", f"runs/{name}")
    assert main(["report", "runs"]) == 0
    page = ParsedPage("report.html")
    assert name in page.text and "script" not in page.tags
    assert page.text.count("The critic is not learning") == 2
    assert capsys.readouterr().out.count("The critic is not learning") == 2
    assert all(source.startswith("data:") for source in page.sources)
    charts = [base64.b64decode(source.split(",")[1]) for source in page.sources if "svg" in source]
    assert len(charts) >= 6 + 2 and not any(re.search(rb'href="[^#]', chart) for chart in charts)
    assert plot_runs("runs")._repr_png_().startswith(b"\x89PNG")


def test_run_and_group_names_stay_text():
    runs = [write_noisy_log(f"run-{seed}", [0, 0], seed, actions_0=1) for seed in range(3)]
    page = ParsedPage(write_report({f"group {MARKUP}": runs[:2], f"single {MARKUP}": runs[2]}))
    assert "script" not in page.tags and all(source.startswith("data:") for source in page.sources)
    assert f"group {MARKUP} scored" in page.text or f"more than group {MARKUP}." in page.text
    assert f", and likewise group {MARKUP}" in page.text
    assert f"Shares of the actions: single {MARKUP}, over timesteps" in page.alt_texts


def test_error_messages_and_file_contents_stay_text():
    write_noisy_log("runs/a", [0, 50])
    Path("runs/a/run.json").write_text(json.dumps({"format": "rl_plugins run"}))
    Path("runs/a/error.txt").write_text(MARKUP)
    Path("runs/b").mkdir()
    Path("runs/b/progress.csv").write_text("<script>,<b>\n1,2\n")
    page = ParsedPage(write_report("runs"))
    assert page.tags.isdisjoint({"script", "b"})
    assert f"with {MARKUP}" in page.text and "<script>, <b>" in page.text
    assert "<code>rl-plugins train --resume</code>" in Path("report.html").read_text(encoding="utf-8")


def test_plain_sb3_log_lists_skipped_checks_without_importing_torch():
    write_and_read_curves(f"{STEPS},{RETURN}\n10,1\n")
    code = "import sys, rl_plugins.cli.main as c; c.main(['report', '.']); print('torch' in sys.modules)"
    assert run_python(code).endswith("False\n")
    assert (
        "Not checked for not learning, overestimation: the log has nothing from Calib"
        in ParsedPage("report.html").text
    )


def test_report_overwrites_only_an_earlier_report(capsys):
    write_and_read_curves(CSV_LOG)
    Path("mine.html").write_text("<p>mine</p>")
    Path("empty").mkdir()
    assert [main(["report", "."]) for _ in range(2)] == [0, 0]
    for arguments, message in (
        (". --out mine.html", "is not a report"),
        (". --out progress.csv", "must end in .html"),
        ("missing", "does not exist"),
        ("empty", "holds no log"),
    ):
        assert main(["report", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    assert (Path("mine.html").read_text(), Path("progress.csv").read_text()) == ("<p>mine</p>", CSV_LOG)


def test_report_command_prints_on_cp1252_console(monkeypatch):
    write_and_read_curves(CSV_LOG.replace(",7", ",-7"), name="прогон.csv")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["report", "прогон.csv"]) == 0
    console.seek(0)
    assert "Final return -7" in console.read()


def test_plot_runs_combines_callbacks_and_log_files():
    write_and_read_curves(CSV_LOG)
    callbacks = train_with_diagnostics(make_small_sb3_model("A2C"), 320)
    figure = plot_runs({"live": callbacks, "_stored": "progress.csv"})
    assert [text.get_text() for text in figure.legends[0].texts] == ["live", "_stored"]
    values = next(axes for axes in figure.axes if axes.get_title("left") == "Value and baseline")
    assert values.lines[0].get_ydata().tolist() == [record["td/value"] for record in callbacks[0].history]
    with pytest.raises(ValueError, match="a run must be a path"):
        plot_runs(3)
