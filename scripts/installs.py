"""Install the last commit as users would, and use it: `python scripts/installs.py [NAME ...]`.

Each install gets a clean environment outside the checkout. The script needs Linux, git and uv, which finds or
downloads the Python versions.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# For each Python version, the extras whose libraries have a build for it.
EXTRAS = {"3.14": "atari,box2d,minari,ray,video,zoo", "3.15": "video,zoo"}
INSTALLS = {f"{source}-{version}": (version, source) for source in ("wheel", "git") for version in EXTRAS}
TRAINING_SCRIPT = """
import sys, rl_plugins
model = getattr(rl_plugins, sys.argv[1]).tuned("TravelTD-v0", seed=0).learn()
assert model.route == "compiled" and model.predict(0, deterministic=True)[0] == 1
"""
# Root ignores file permissions, so the read-only checks run as the user `nobody`.
UNPRIVILEGED_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def start_process(*command, directory, **options):
    environment = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "RAY_ADDRESS")
    }
    environment |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=directory, env=environment, **pipes, **options)


def wait_for_process(process, expected_status=0):
    """Return the output of `process`. Exit if its status is not `expected_status`."""
    output = process.communicate()[0]
    if process.returncode != expected_status:
        command = " ".join(process.args)
        sys.exit(f"{command} exited with {process.returncode}; expected {expected_status}:\n{output[-5000:]}")
    return output


def check_install(directory, version, source):
    def run_command(*command, expected_status=0, **options):
        return wait_for_process(start_process(*command, directory=directory, **options), expected_status)

    python, command = directory / "env/bin/python", directory / "env/bin/rl-plugins"
    run_command("git", "clone", ROOT, "source")
    run_command("uv", "venv", "--python", version, "env")
    run_command("uv", "build", "--wheel", "--out-dir", ".", "source")
    url = (
        f"git+{(directory / 'source').as_uri()}"
        if source == "git"
        else next(directory.glob("*.whl")).as_uri()
    )
    install_command = ["uv", "pip", "install", "--compile-bytecode", "--python", python]
    run_command(*install_command, f"rl_plugins @ {url}")
    versions = run_command("uv", "pip", "freeze", "--python", python).splitlines()
    print(*(line for line in versions if line.startswith(("torch", "numpy", "numba", "gym", "stable"))))
    # Run several processes concurrently, with an empty numba cache and a read-only install.
    home, package = directory / "home", next(directory.glob("env/lib/*/site-packages/rl_plugins"))
    home.mkdir()
    home.chmod(0o777)
    directory.chmod(0o755)
    run_command("find", package, "-type", "d", "-exec", "chmod", "a-w", "{}", "+")
    home_variables = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(home)}
    names = ("DQN", "DQN", "A2C", "REINFORCE")
    for process in [
        start_process(
            python, "-c", TRAINING_SCRIPT, name, directory=home, env=home_variables, **UNPRIVILEGED_USER
        )
        for name in names
    ]:
        wait_for_process(process)
    assert list(home.rglob("*.nbi")) and not list(package.rglob("*.nbi"))
    run_command(
        python,
        "-c",
        TRAINING_SCRIPT,
        "DQN",
        env=home_variables | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(package)),
        **UNPRIVILEGED_USER,
    )
    run_command("find", package, "-type", "d", "-exec", "chmod", "u+w", "{}", "+")
    print("  read-only install: four processes on a cold cache, and one with no writable cache directory")

    assert "860" in run_command(command, "demo")
    for extra, arguments in {
        "atari": "train dqn Pong",
        "ray": "train a2c CartPole-v1 --seeds 2 --ray",
        "zoo": "zoo train",
    }.items():
        assert f'".[{extra}]"' in run_command(command, *arguments.split(), expected_status=1)
    print("  the demo, and the advice for missing extras")

    run_command(*install_command, f"rl_plugins[{EXTRAS[version]}] @ {url}")
    print(run_command(python, "source/scripts/extras.py", *EXTRAS[version].split(",")).splitlines()[-1])


if __name__ == "__main__":
    for name in sys.argv[1:] or INSTALLS:
        start = time.perf_counter()
        print(name, end=": ", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            check_install(Path(directory), *INSTALLS[name])
        print(f"  passed in {time.perf_counter() - start:.0f} s", flush=True)
