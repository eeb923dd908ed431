"""The command lines that `train` and `imitate` suggest as the next step."""

import shlex
import subprocess
import sys
from pathlib import Path

from rl_plugins.cli.name_resolution import list_trusted_modules


def format_run_arguments(directory: Path) -> str:
    """Return the arguments with which `eval` and `--resume` open the run in `directory`."""
    modules = list_trusted_modules()
    return join_arguments([str(directory), *(["--import", *modules] if modules else [])])


def join_arguments(arguments: list[str]) -> str:
    """Quote `arguments` for the user's shell. cmd.exe does not understand single quotes."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)
