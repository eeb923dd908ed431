"""Every benchmark imports, and its rows have targets."""

import subprocess
import sys

from benchmarks.harness import ROOT

# This runs in its own process, because some of the modules register envs.
SCRIPT = """
import importlib, importlib.util, sys

for name in sys.argv[1:]:
    if name != "benchmarks.reliability.a3c_shutdown" or importlib.util.find_spec("ray"):
        importlib.import_module(name)

from benchmarks.speed import atari, interface_cases, interfaces, single_calls, training

assert set(interfaces.TRAINING_TARGETS) == {
    f"{row}: {agent}" for row, case in interface_cases.CASES.items() for agent in case.agents
}
assert set(interfaces.CALL_TARGETS) == {
    name for name, call in single_calls.CALLS.items() if call.has_sb3_equivalent
}
assert set(training.TARGETS) - {"median time to solve against sb3"} == {
    comparison.name for family in training.COMPARISONS.values() for comparison in family
}
assert set(atari.TARGETS) == {
    f"{workload}: {library} against {peer}"
    for family in atari.COMPARISONS.values()
    for workload, pairs in family.items()
    for library, peer in pairs
}
"""


def test_benchmark_modules_import_and_their_rows_match_the_targets():
    names = [
        f"benchmarks.{path.parent.name}.{path.stem}" for path in ROOT.glob("benchmarks/[a-z]*/[a-z]*.py")
    ]
    assert "benchmarks.speed.regression" in names
    process = subprocess.run([sys.executable, "-c", SCRIPT, *names], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
