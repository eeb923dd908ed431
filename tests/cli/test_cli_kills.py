"""`train` under SIGKILL. kill_rounds.py has the random rounds and their checks."""

import ast
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import run_command
from probes import ROOT
from rl_plugins.storage.model_file import read_model_summary

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch"),
]


def test_directory_resumes_or_is_unused_after_each_random_kill(thorough):
    kill_count = 100 if thorough else 12
    arguments = [sys.executable, ROOT / "tests/support/kill_rounds.py", str(kill_count)]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr
    print(outcomes := ast.literal_eval(result.stdout))
    assert outcomes["kills"] == kill_count
    for name in ("unused", "resumable", "within a save", "one seed", "several seeds"):
        assert outcomes.get(name, 0) >= kill_count // 10, outcomes


@pytest.mark.slow
def test_resume_waits_for_the_workers_of_a_killed_command():
    line = "train a2c CartPole-v1 --seeds 1 --steps 1e9 --out run"
    log = Path("run/seed-0/progress.csv")
    with subprocess.Popen([sys.executable, "-m", "rl_plugins", *line.split()]) as process:
        while not (log.exists() and log.stat().st_size) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    # The worker saves after the kill. The refusal shows that `--resume` has read that save.
    assert "has already taken" in run_command("train --resume run --steps 1000", expected_status=1)
    assert read_model_summary("run/seed-0/model").steps >= 5000
