import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rl_plugins
from probes import ROOT, require_feature, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def test_wheel_imports_beside_user_package_named_envs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert {path.name for path in Path("site").iterdir() if "dist-info" not in path.name} == {
        "rl_plugins",
        "rl_plugins_envs",
    }
    assert Path("site/rl_plugins/training/presets.json").exists()
    Path("envs").mkdir()
    Path("envs/__init__.py").write_text("is_user_package = True")
    code = """
import sys, gymnasium as gym, rl_plugins, rl_plugins_envs, envs
env = gym.make("TravelTD-v0")
env.reset()
print(env.step(1)[1], rl_plugins.td_target(1, 1, 1), envs.is_user_package)
print(sorted({"torch", "numba", "stable_baselines3", "scipy", "matplotlib"} & set(sys.modules)))
print(rl_plugins.__file__, rl_plugins_envs.__file__, sep="\\n")
"""
    results, heavy_imports, *files = run_python(
        code, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    ).splitlines()
    assert (results, heavy_imports) == ("-300.0 2.0 True", "[]")
    assert all(Path(file).is_relative_to(tmp_path / "site") for file in files)


@pytest.mark.skipif(sys.platform == "win32", reason="has no forkserver")
def test_async_vector_env_finds_registered_env_with_any_start_method():
    code = """
import warnings, gymnasium as gym
warnings.simplefilter("error", UserWarning)
for method in ("spawn", "forkserver"):
    envs = gym.vector.AsyncVectorEnv([lambda: gym.make("rl_plugins:TravelTD-v0")] * 2, context=method)
    envs.reset()
    print(envs.step([0, 1])[1].tolist())
    envs.close()
import importlib, rl_plugins_envs
importlib.reload(rl_plugins_envs)
"""
    assert run_python(code).splitlines() == ["[-170.0, -300.0]"] * 2


def test_every_public_name_exists():
    assert all(getattr(rl_plugins, name).__name__ == name for name in rl_plugins.__all__)
    assert set(rl_plugins.__all__) <= set(dir(rl_plugins))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_examples_run_and_links_resolve(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    if page.name == "atari.md":
        require_feature("Atari")
    if page.name == "shipping.md":
        pytest.importorskip("onnxruntime")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, namespace)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["command-line.md", "own-env.md"])
def test_documentation_commands_run(name):
    from rl_plugins.cli.main import main

    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    for content, file in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", text, re.DOTALL):
        Path(file).write_text(content, encoding="utf-8")
    commands = re.findall(r"^rl-plugins ([^#\n]*)", text, re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        assert main(shlex.split(command)) == command.startswith("check shop"), command
