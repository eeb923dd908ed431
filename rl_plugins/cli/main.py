"""The argument parser and entry point of `rl-plugins`.

A command's module is imported only when it runs, so that --help is fast.
"""

import argparse
import importlib
import io
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_plugins import WorkerError, __version__
from rl_plugins.cli import name_resolution

ALGORITHMS = {
    "dqn": "DQN",
    "reinforce": "REINFORCE",
    "a2c": "A2C",
    "a3c": "A3C",
    "ppo": "PPO",
    "maskableppo": "MaskablePPO",
}
DEMOS = {"td": "demo_td", "baseline": "demo_baseline", "irl": "demo_irl"}
MAX_SEEDS = 1000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    arguments = vars(_build_parser().parse_args(argv))
    module = arguments.pop("module", None) or DEMOS[arguments.pop("topic")]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A Windows console lacks some characters.
    try:
        name_resolution.clear_trusted_modules()
        name_resolution.trust_modules(arguments.pop("modules", ()))
        return importlib.import_module(f"rl_plugins.cli.{module}").run_command(**arguments) or 0
    except (ValueError, OSError, ImportError, MemoryError, WorkerError, gym.error.Error) as error:
        print(f"rl-plugins: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-plugins", description="Demonstrate TD learning, and train, evaluate and diagnose agents."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    assignment_list: dict[str, Any] = {
        "type": _parse_assignment,
        "action": "extend",
        "nargs": "+",
        "default": [],
        "metavar": "NAME=VALUE",
    }

    demo = commands.add_parser("demo", help="show an idea on the drive from New York to Atlanta")
    demo.add_argument("topic", nargs="?", type=str.lower, choices=DEMOS, default="td", help="default: td")
    demo.add_argument("--out", type=Path, help="the plot's file (default: a new .png file)")
    demo.add_argument("--seed", type=_make_integer_parser(0), default=0)

    check = commands.add_parser("check", help="run an env with random actions, and report its problems")
    check.set_defaults(module="check")
    check.add_argument("env", help="a Gymnasium id, or module:id")
    check.add_argument("--env-arg", dest="env_arguments", help="the env's arguments", **assignment_list)
    check.add_argument("--seed", type=_make_integer_parser(0), default=0)
    check.add_argument("--seconds", type=float, default=4.0, help="the approximate time limit (default: 4)")

    train = commands.add_parser("train", help="train an agent and write a run directory")
    train.set_defaults(module="train")
    train.add_argument("algorithm", nargs="?", type=str.lower, choices=ALGORITHMS)
    train.add_argument("env", nargs="?", help="a Gymnasium id, module:id, or an Atari game")
    train.add_argument(
        "--steps", type=_make_integer_parser(1), help="the run's length (default: the preset's, or 100,000)"
    )
    train.add_argument("--seed", type=_make_integer_parser(0), help="default: 0")
    train.add_argument(
        "--seeds", type=_make_integer_parser(1, MAX_SEEDS), help="train this many seeds, from --seed up"
    )
    train.add_argument(
        "--jobs", type=_make_integer_parser(1), help="seeds at a time (default: one for each core)"
    )
    train.add_argument("--ray", action="store_true", help="run the seeds on Ray, at RAY_ADDRESS if it is set")
    train.add_argument(
        "--n-envs", type=_make_integer_parser(1), help="for A3C, in each worker (default: the preset's, or 1)"
    )
    train.add_argument(
        "--set", dest="settings", help="the algorithm's arguments, such as gamma=0.9", **assignment_list
    )
    train.add_argument(
        "--env-arg", dest="env_arguments", help="the env's arguments, such as traffic=0.2", **assignment_list
    )
    train.add_argument(
        "--config", type=Path, metavar="FILE", help="a .toml of these options, or a run's run.json"
    )
    train.add_argument(
        "--normalize", action=argparse.BooleanOptionalAction, help="default: on for an env with no preset"
    )
    train.add_argument("--no-check", dest="check", action="store_false", help="do not check the env first")
    train.add_argument(
        "--eval-every",
        type=_make_integer_parser(1),
        metavar="STEPS",
        help="evaluate at this interval, and keep the best model",
    )
    train.add_argument("--eval-episodes", type=_make_integer_parser(1), metavar="N", help="default: 10")
    train.add_argument(
        "--eval-env-arg",
        dest="eval_env_arguments",
        help="the env's arguments for evaluation only",
        **assignment_list,
    )
    train.add_argument("--device", default="auto")
    train.add_argument("--tensorboard", action="store_true", help="log to TensorBoard as well as CSV")
    train.add_argument("--out", type=Path, help="the run directory (default: a new one under runs/)")
    train.add_argument(
        "--resume", type=Path, metavar="RUN", help="continue this run; with --out, fine-tune a copy of it"
    )

    evaluate = commands.add_parser("eval", help="score a saved model")
    record = commands.add_parser("record", help="save a model's episodes as demonstrations")
    for command, module, episodes in ((evaluate, "evaluate", 10), (record, "record", 20)):
        command.set_defaults(module=module)
        command.add_argument("source", type=Path, metavar="RUN_OR_MODEL")
        command.add_argument("--env", help="default: the env that it was trained on")
        command.add_argument("--env-arg", dest="env_arguments", help="the env's arguments", **assignment_list)
        command.add_argument(
            "--episodes", type=_make_integer_parser(1), default=episodes, help=f"default: {episodes}"
        )
        command.add_argument("--seed", type=_make_integer_parser(0), default=0)
        command.add_argument(
            "--stochastic", action="store_true", help="sample actions, as at the end of training"
        )
        command.add_argument("--device", default="auto")
    export = commands.add_parser("export", help="write a model's policy as an ONNX graph")
    export.set_defaults(module="export")
    export.add_argument("source", type=Path, metavar="RUN_OR_MODEL")
    export.add_argument("--out", type=Path, help="a new .onnx file (default: beside the model)")
    export.add_argument(
        "--without-wrappers", action="store_true", help="allow a graph that lacks the run's --wrapper"
    )
    for command in (evaluate, record, export):
        command.add_argument("--best", action="store_true", help="take the run's best model, not its last")
        command.add_argument(
            "--vec-normalize", type=Path, metavar="FILE", help="the statistics of an SB3 model"
        )
    evaluate.add_argument("--video", type=Path, help="record the first episode as a new .gif or .mp4 file")
    record.add_argument("--out", type=Path, help="a new .zip file (default: demonstrations.zip)")

    imitate = commands.add_parser("imitate", help="learn from demonstrations")
    imitate.set_defaults(module="imitate")
    imitate.add_argument("method", type=str.lower, choices=("bc", "gail", "airl", "maxent"))
    imitate.add_argument("demonstrations", type=Path, help="a file from `record`, a .npz or a .csv")
    imitate.add_argument("env", help="a Gymnasium id, or module:id")
    imitate.add_argument(
        "--steps", type=_make_integer_parser(1), help="env steps; bc's updates; maxent's iterations"
    )
    imitate.add_argument("--seed", type=_make_integer_parser(0), help="default: 0")
    imitate.add_argument("--set", dest="settings", help="the method's arguments", **assignment_list)
    imitate.add_argument("--env-arg", dest="env_arguments", help="the env's arguments", **assignment_list)
    imitate.add_argument("--columns", help="a CSV's own names, such as obs=position,speed", **assignment_list)
    imitate.add_argument("--out", type=Path, help="the run directory; for maxent, a JSON file of the weights")

    string_list: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    for command in (check, train, imitate):
        command.add_argument(
            "--wrapper",
            dest="wrappers",
            metavar="CLASS",
            help="such as 'TimeLimit(200)', or module:Class",
            **string_list,
        )
    # The default is None, so that a --config or a run.json applies unless the flag is given.
    optional_flag: dict[str, Any] = {"action": "store_true", "default": None}
    for command in (train, imitate):
        command.add_argument("--ignore-masks", help="train although actions may be illegal", **optional_flag)
    for command in (train, evaluate, record, imitate):
        command.add_argument(
            "--allow-stateful-wrappers", help="accept that a wrapper's state is not saved", **optional_flag
        )
    for command in (check, train, evaluate, record, export, imitate):
        command.add_argument(
            "--import",
            dest="modules",
            metavar="MODULE",
            help="a module that a stored file may import",
            **string_list,
        )

    report = commands.add_parser("report", help="plot runs on one HTML page, and report problems")
    report.set_defaults(module="report")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a log, or a directory of logs")
    report.add_argument("--out", type=Path, default=Path("report.html"), help="default: report.html")

    zoo = commands.add_parser("zoo", help="run RL Zoo's train or enjoy with our agents")
    zoo.set_defaults(module="zoo")
    zoo.add_argument("script", choices=("train", "enjoy"))
    zoo.add_argument("arguments", nargs=argparse.REMAINDER, help="the Zoo's own, such as --algo and --env")
    return parser


def _parse_assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.replace("-", "_"), name_resolution.parse_value(value)


def _make_integer_parser(low: int, high: float = math.inf) -> Callable[[str], int]:
    """Return an argparse `type` for integers from `low` to `high`."""

    def parse_integer(text: str) -> int:
        number = float(text)  # This accepts 1e5.
        if not (number >= low and number.is_integer()):
            raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {low}")
        if number > high:
            raise argparse.ArgumentTypeError(f"{text} is more than {high:,}")
        return int(number)

    return parse_integer
