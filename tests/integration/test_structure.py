"""The structure that docs/architecture.md describes."""

import ast
import graphlib
import inspect
import pydoc
import re

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

from probes import ROOT
from rl_plugins import A2C, DQN, PPO, REINFORCE
from rl_plugins.training.a3c.coordinator import Coordinator
from rl_plugins.training.a3c.worker import Worker
from rl_plugins.training.agent import Agent
from rl_plugins.training.loop import Loop
from rl_plugins.training.off_policy.agent import OffPolicyAgent
from rl_plugins.training.off_policy.loop import OffPolicyLoop
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.loop import EpisodeLoop, OnPolicyLoop
from small_models import parametrize_all_agents

SOURCES = {
    ".".join(file.relative_to(root).with_suffix("").parts): file
    for root, package in ((ROOT, "rl_plugins"), (ROOT / "envs", "rl_plugins_envs"))
    for file in (root / package).rglob("*.py")
}


def iter_imports(module):
    """Yield the dotted names that `module` imports, inside functions too."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_imports_point_one_way():
    """Check imports against the order in docs/architecture.md. Top-level modules are below all packages."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `rl_plugins/(\w+)/`", page, re.MULTILINE)
    assert sorted(order) == sorted(path.parent.name for path in (ROOT / "rl_plugins").glob("*/__init__.py"))
    for module, file in SOURCES.items():
        imported = {name.split(".")[1] for name in iter_imports(module) if name.startswith("rl_plugins.")}
        if file.is_relative_to(ROOT / "envs"):
            assert not imported, module
        elif not file.name.startswith("__"):
            package = file.relative_to(ROOT).parts[1]
            allowed = order[order.index(package) :] if package in order else []
            assert imported & set(order) <= set(allowed), module


def test_import_graph_has_no_cycle():
    graph = {module: SOURCES.keys() & iter_imports(module) for module in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == SOURCES.keys()


def test_one_module_imports_each_librarys_private_modules():
    private = re.compile(r"unittest|numba\.core|(?!rl_plugins).*\._[a-zA-Z]")
    importers = {module for module in SOURCES if any(map(private.match, iter_imports(module)))}
    assert importers == {
        "rl_plugins.utils.torch_internals",
        "rl_plugins_envs.numba_internals",
        "rl_plugins.parallel.cluster",
    }


@pytest.mark.parametrize("agent", [DQN, A2C, PPO, REINFORCE])
def test_algorithms_inherit_from_their_family_alone(agent):
    family = OnPolicyAgent if agent.on_policy else OffPolicyAgent
    assert agent.__mro__[1:4] == (family, Agent, BaseAlgorithm)


@parametrize_all_agents
def test_help_explains_every_argument(agent):
    explained = re.findall(r":param (\w+): \S", pydoc.render_doc(agent, renderer=pydoc.plaintext))
    assert sorted(explained) == sorted(inspect.signature(agent).parameters)


def test_algorithm_files_import_no_plumbing():
    plumbing = re.compile(
        r"rl_plugins\.(storage|utils\.(staleness|interrupts)|experience\.collectors"
        r"|training\.(chunks|callback|model_loading|\w+\.compiled_loop)"
        r"|kernels\.jit\.(?!(kernel|helper|any_route)$))"
    )
    assert all(map(plumbing.match, ["rl_plugins.kernels.jit.bind", "rl_plugins.utils.staleness.Cache"]))
    modules = [module for module in SOURCES if module.startswith("rl_plugins.agents.")]
    assert len(modules) >= 8
    for module in modules:
        assert not list(filter(plumbing.match, iter_imports(module))), module
        assert not re.search(r"\b(_cache|chunk|bind)", SOURCES[module].read_text(encoding="utf-8")), module


@pytest.mark.parametrize("agent", [DQN, A2C, PPO, REINFORCE])
def test_update_functions_share_one_signature(agent):
    assert list(inspect.signature(agent.update_function).parameters)[-3:] == ["batch", "settings", "metrics"]


@pytest.mark.parametrize("loop_class", [OffPolicyLoop, OnPolicyLoop, EpisodeLoop, Coordinator, Worker])
def test_loop_constructors_assign_all_attributes(loop_class):
    classes = [cls for cls in loop_class.__mro__ if issubclass(cls, Loop)]
    constructors = "".join(inspect.getsource(cls.__init__) for cls in classes)
    names = {name for cls in classes for name in cls.__static_attributes__}
    assert names and names <= set(re.findall(r"self\.(\w+)", constructors))
