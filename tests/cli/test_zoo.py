import re
from pathlib import Path

import pytest

from probes import ROOT, run_python
from rl_plugins import DQN

pytestmark = pytest.mark.slow


def test_zoo_trains_and_enjoys_our_dqn_with_the_documented_settings():
    """The commands run in a subprocess, because importing the Zoo patches Gymnasium."""
    page = (ROOT / "docs" / "zoo.md").read_text(encoding="utf-8")
    Path("settings.yml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    code = """
from rl_plugins.cli.main import main
common = "--algo dqn --env TravelTD-v0 -f logs --seed 0 --num-threads 1"
options = "--conf-file settings.yml --save-replay-buffer -params double:True"
assert main(f"zoo train {common} {options}".split()) == 0
assert main(f"zoo enjoy {common} --no-render -n 30".split()) == 0
"""
    output = run_python(code)
    assert "error_abs" in output and "Mean reward: -860.00" in output
    model = DQN.load("logs/dqn/TravelTD-v0_1/TravelTD-v0.zip")
    assert (model.double, model.num_timesteps, len(model.replay_buffer)) == (True, 20_000, 0)
    model.load_replay_buffer("logs/dqn/TravelTD-v0_1/replay_buffer.pkl")
    assert len(model.replay_buffer) == 20_000
