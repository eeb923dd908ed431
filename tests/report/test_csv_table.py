"""A CSV log is read as written or after a spreadsheet has saved it, or the error names the line."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from report_logs import CSV_LOG, EXPECTED_CURVES, write_and_read_curves
from rl_plugins.report.curves import RETURN, STEPS
from rl_plugins.storage import csv_table

DECIMAL_COMMA_LOG = CSV_LOG.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "as written": CSV_LOG,
    "semicolons and decimal commas": DECIMAL_COMMA_LOG,
    "the same with thousands": DECIMAL_COMMA_LOG.replace("000", ".000").replace("1234", "1.234"),
    "spaces for thousands": DECIMAL_COMMA_LOG.replace("000", "\u00a0000"),
    "quoted thousands": CSV_LOG.replace("1000", '"1,000"').replace("-1234.5", '"(1,234.5)"'),
    "tabs": CSV_LOG.replace(",", "\t"),
    "Windows": "\ufeff" + CSV_LOG.replace("\n", "\r\n"),
    "title and empty rows": "sep=,\nMy run,,\n\n" + CSV_LOG.replace("\n", "\n,,\n\n"),
    "capitals and spaces": CSV_LOG.upper().replace(",", ", ").replace("_", " "),
    "percent and a dash": CSV_LOG.replace("0.25", "25%").replace("1000,", "1000,-").replace("-1234", "−1234"),
    "newest first": "".join(np.array(CSV_LOG.splitlines(keepends=True))[[0, 3, 2, 1]]),
    "a total at the bottom": CSV_LOG + "-617.25,,3.6\n",
    "no last newline": CSV_LOG.rstrip(),
    "half a line": CSV_LOG + "9.5,40",
    "half a number": CSV_LOG + "9.5,4000,-",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_curves(variant, monkeypatch):
    assert write_and_read_curves(CSV_VARIANTS[variant]) == EXPECTED_CURVES
    monkeypatch.setattr(csv_table, "CHUNK_SIZE", 1)
    assert write_and_read_curves(CSV_VARIANTS[variant]) == EXPECTED_CURVES


def test_utf16_tab_separated_log_is_read():
    assert write_and_read_curves(CSV_VARIANTS["tabs"], "utf-16", "log.txt") == EXPECTED_CURVES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no header with the column time/total_timesteps"),
        (CSV_LOG.replace("0.25", "lots"), "rollout/ep_rew_mean is 'lots' in line 3 .* expected a number"),
        (CSV_LOG.replace("0.25", "0,25"), "line 3 .* more than the header's 3 cells"),
        (CSV_LOG.replace("2000", "-5"), "line 3 .* time/total_timesteps=-5; expected 0 to"),
        (DECIMAL_COMMA_LOG.replace("0,25", "0.25"), "mixes decimal points and commas"),
        (f"{STEPS};td/value\n1.000;2\n", "'1.000' in line 2 .* is ambiguous"),
        (f"{STEPS},td/value,TD/value\n1,2,3\n", "more than one column td/value"),
    ],
)
def test_invalid_csv_error_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        write_and_read_curves(text)


@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=5), st.sampled_from([",.", ";,", "\t,", "\t."])
)
def test_any_float_round_trips_through_csv(values, marks):
    values = [0.5, *values]
    rows = [f"{step}{marks[0]}{repr(value).replace('.', marks[1])}\n" for step, value in enumerate(values)]
    assert write_and_read_curves(f"{STEPS}{marks[0]}td/value\n" + "".join(rows))["td/value"][1] == values


@pytest.mark.parametrize("name", ["progress.csv", "progress.json"])
def test_partially_written_log_gives_prefix_of_curve(name):
    rows = [{STEPS: 1000 * n, "td/value": -1.5e-07 * n, RETURN: 5} for n in (1, 2, 3)]
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    text = "".join(line + "\n" for line in (lines if "csv" in name else map(json.dumps, rows)))
    steps, values = write_and_read_curves(text, name=name)["td/value"]
    for end in range(len(text)):
        partial = write_and_read_curves(text[:end], name=name).get("td/value", ([], []))
        assert partial == (steps[: len(partial[0])], values[: len(partial[0])])


def test_both_spellings_of_timesteps_column_are_read():
    text = f"{RETURN},{STEPS},eval/mean_reward,time/total timesteps\n10,500,,\n,,15,750\n20,1000,,\n"
    assert write_and_read_curves(text) == {RETURN: ([500, 1000], [10, 20]), "eval/mean_reward": ([750], [15])}


def test_concatenated_csv_requires_one_column_order():
    assert write_and_read_curves(CSV_LOG + f"td/value,{STEPS},{RETURN}\n4,4000,\n")["td/value"][1][-1] == 4
    with pytest.raises(ValueError, match=r"line 5 .* second header"):
        write_and_read_curves(CSV_LOG + f"{RETURN},{STEPS},td/value\n4,4000,\n")
