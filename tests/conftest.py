import gc
import importlib
import multiprocessing
import os
import sys

import pytest
import torch
from hypothesis import settings

from rl_plugins.parallel import processes

os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
SLOW_FILES = {"a3c", "atari_vector_envs", "cli", "on_policy", "package", "ppo", "ray", "zoo"}
torch.set_num_threads(1)
# Importing torch in every worker would take a third of the suite's time. Tests that run a script or a
# command in a subprocess still use the spawn start method, as users do.
if "forkserver" in multiprocessing.get_all_start_methods():
    processes.CONTEXT = multiprocessing.get_context("forkserver")
    processes.CONTEXT.set_forkserver_preload(
        ["torch._dynamo", "rl_plugins.agents.a3c", "rl_plugins.cli.train"]
    )
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run many more examples of each randomized test")


def pytest_configure(config):
    settings.load_profile("thorough" if config.getoption("--thorough") else "quick")


def pytest_collection_modifyitems(items):
    # Start the slow files first, so that no core is idle while the last file runs.
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)
    gc.freeze()  # Otherwise every full garbage collection traverses all of torch's objects.


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(params=["compiled", "torch"])
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The CLI adds the working directory to it.


@pytest.fixture(params=["stable_baselines3", "rl_plugins"])
def library(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "default log"))
    return importlib.import_module(request.param)


@pytest.fixture(params=["DQN", "A2C"])
def agent(library, request):
    """Return SB3's class or ours, for a test that must pass with both."""
    return getattr(library, request.param)
