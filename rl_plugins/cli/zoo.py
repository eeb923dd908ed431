"""`rl-plugins zoo`: RL Zoo's own scripts, with our agents under their names. The Zoo has no plugins."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import rl_plugins
from rl_plugins.agents.dqn import DQN
from rl_plugins.cli.main import ALGORITHMS
from rl_plugins_envs import optional


class ZooDQN(DQN):
    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save without the replay buffer, since the Zoo saves at every best score and has its own option."""
        super().save(path, ["replay_buffer", *(exclude or ())], include)


def run_command(script: str, arguments: list[str]) -> None:
    """Run the Zoo's `script` with `arguments`, after registering our algorithms."""
    optional.require_feature("RL Zoo")
    from rl_zoo3 import ALGOS

    ALGOS.update(
        {name: getattr(rl_plugins, class_name) for name, class_name in ALGORITHMS.items()}, dqn=ZooDQN
    )
    sys.argv = [f"rl-plugins zoo {script}", *arguments]
    script_function = getattr(importlib.import_module(f"rl_zoo3.{script}"), script)
    # A copy of the function gets our manager as a global, so the Zoo's modules are not patched.
    FunctionType(
        script_function.__code__, script_function.__globals__ | {"ExperimentManager": _make_manager_class()}
    )()


def _make_manager_class() -> type:
    """Return a subclass of the Zoo's ExperimentManager, which is an optional dependency."""
    from rl_zoo3 import exp_manager

    class Manager(exp_manager.ExperimentManager):
        def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
            """Read the settings, and evaluate their code with `rl_plugins` added to the Zoo's namespace."""
            settings, raw_settings = super().read_hyperparameters()
            for name in ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs"):
                if isinstance(settings.get(name), str):
                    settings[name] = eval(settings[name], vars(exp_manager) | {"rl_plugins": rl_plugins})
            return settings, raw_settings

        def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> Any:
            """Create the envs, or for A3C's training a factory of envs without Monitor files."""
            if self.algo != "a3c" or eval_env:
                return super().create_envs(n_envs, eval_env, no_log)
            manager = copy.copy(self)
            manager.algo, manager.callbacks = "a2c", []
            make_envs = functools.partial(manager.create_envs, n_envs, no_log=True)
            with contextlib.closing(make_envs()) as env:
                vars(make_envs)["action_space"] = env.action_space  # The Zoo reads this attribute.
            return make_envs

    return Manager
