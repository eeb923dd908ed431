"""Helpers for tests of the command line."""

import contextlib
import io
import re
import shlex
from pathlib import Path

from rl_plugins.cli.main import main


def run_command(line, expected_status=0):
    """Run `rl-plugins` in this process, and return its stdout and stderr."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        status = main(shlex.split(line))
    assert status == expected_status, output.getvalue()
    return output.getvalue()


def parse_returns(output):
    return [float(number) for number in re.findall(r"mean return (-?\d+\.\d+)", output)]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}
