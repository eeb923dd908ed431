"""`rl-plugins check`: diagnose an env before training."""

from typing import Any

from rl_plugins.cli.name_resolution import make_env, trust_modules_of
from rl_plugins.env_check.diagnosis import diagnose_env


def run_command(
    env: str, env_arguments: list[tuple[str, Any]], wrappers: list[str], seed: int, seconds: float
) -> int:
    """Print the diagnosis of `env`. Return the exit status, which is 1 if there is a finding."""
    trust_modules_of([env, *wrappers])
    diagnosis = diagnose_env(lambda: make_env(env, dict(env_arguments), wrappers), seed, seconds)
    print(diagnosis)
    return int(bool(diagnosis))
