"""An import of demonstrations never merges episodes whose boundaries the file marks."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from rl_plugins import Demonstrations

SPACE_PAIR = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)
LAST_ROWS, FIRST_ROWS = [0, 0, 1, 0, 0, 0, 1], [1, 0, 0, 1, 0, 0, 0]
LABELS, COUNTER = [0, 0, 0, 1, 1, 1, 1], [0, 1, 2, 0, 1, 2, 3]


def load_table(suffix=".csv", columns=None, **extra_columns):
    table = {"obs": np.linspace(-3, 3, 7), "action": [0, 1, 1, 0, 1, 0, 0], **extra_columns}
    if suffix == ".npz":
        np.savez("steps.npz", **table)
    else:
        rows = [table, *zip(*table.values(), strict=True)]
        Path("steps.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return Demonstrations.load("steps" + suffix, SPACE_PAIR, columns)


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
@pytest.mark.parametrize(
    ("name", "values", "terminated"),
    [
        ("terminal", LAST_ROWS, [True, True]),
        ("Is Terminal", LAST_ROWS, [True, True]),
        ("timeout", LAST_ROWS, None),
        ("is_last", LAST_ROWS, None),
        ("is_first", FIRST_ROWS, None),
        ("episode_index", LABELS, None),
    ],
)
def test_common_boundary_names_are_read(suffix, name, values, terminated):
    demonstrations = load_table(suffix, **{name: values})
    assert demonstrations.lengths.tolist() == [3, 4]
    np.testing.assert_equal(demonstrations.terminated, terminated)


@pytest.mark.parametrize(
    ("values", "field"),
    [
        (LAST_ROWS, "dones"),
        (["", "", "TRUE", "", "", "", ""], "terminated"),
        (FIRST_ROWS, "episode_starts"),
        (LABELS, "episodes"),
        (list("aaabbbb"), "episodes"),
        (COUNTER, "steps"),
        ([0.02 * count for count in COUNTER], "steps"),
    ],
)
def test_unknown_boundary_column_is_rejected_until_mapped(values, field):
    with pytest.raises(ValueError, match=r"column 'marker' of steps.csv seems to mark episodes"):
        load_table(marker=values)
    assert load_table(marker=values, columns={field: "marker"}).lengths.tolist() == [3, 4]
    assert load_table(marker=values, columns={"episodes": None}).lengths.tolist() == [7]


@pytest.mark.parametrize("values", [np.array(LAST_ROWS, bool), LABELS, COUNTER, [3, 4], [3, 7]])
def test_unknown_boundary_array_in_npz_is_rejected(values):
    with pytest.raises(ValueError, match="array 'marker' seems to mark episodes"):
        load_table(".npz", marker=values)


def test_restarting_index_of_concatenated_data_frames_is_detected():
    with pytest.raises(ValueError, match="column '' of"):
        load_table(**{"": COUNTER})
    assert load_table(columns={"steps": ""}, **{"": COUNTER}).lengths.tolist() == [3, 4]


def test_unknown_truncation_column_is_detected_beside_terminations():
    with pytest.raises(ValueError, match="'out_of_time'"):
        load_table(terminated=[0] * 6 + [1], out_of_time=[0, 0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_columns_that_add_no_boundary_are_ignored(suffix):
    extra_columns = {"row": range(7), "speed": [3, 1, 4, 1, 5, 9, 2], "rain": [1, 1, 0, 0, 1, 1, 0]}
    extra_columns |= {"driver": ["a"] * 7, "success": [0] * 6 + [1]}
    assert load_table(suffix, **extra_columns).lengths.tolist() == [7]
    redundant_columns = {"trip": LABELS, "frame": COUNTER, "won": LAST_ROWS, "begin": FIRST_ROWS}
    assert load_table(suffix, terminated=LAST_ROWS, **redundant_columns).lengths.tolist() == [3, 4]


def test_terminal_attribute_of_a_trajectory_is_not_taken_as_termination():
    trajectory = SimpleNamespace(obs=np.zeros((3, 1)), acts=[0, 1], terminal=True)
    assert Demonstrations.from_episodes(SPACE_PAIR, [trajectory]).terminated is None
