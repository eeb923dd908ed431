"""The specification of a run: its schema, its file run.json, and the envs that it describes."""

import json
import reprlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import gymnasium as gym
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictStr
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

import rl_plugins
from rl_plugins.atari.single import make_atari
from rl_plugins.cli import name_resolution
from rl_plugins.cli.main import ALGORITHMS
from rl_plugins.cli.paths import SPEC_FILE
from rl_plugins.cli.wrapper_probe import WrapperEffects, probe_wrappers
from rl_plugins.experience.envs import MAX_ENVS
from rl_plugins.experience.monitors import InMemoryMonitor
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.storage.zips import wrap_file_errors
from rl_plugins.training.agent import Agent
from rl_plugins_envs.atari.games import is_game
from rl_plugins_envs.atari.options import EVALUATION_OPTIONS

FILE_FORMAT, VERSION = "rl_plugins run", 3
MAX_FILE_BYTES = 2**26
# The keys that each version of run.json has, besides "format" and "version".
KEYS = {1: {"algorithm", "env", "env_arguments", "n_envs", "steps"}}
KEYS[2] = KEYS[1] | {"seed", "settings", "wrappers", "normalize", "eval_every", "eval_episodes"}
KEYS[2] |= {"action_bounds", "source"}
KEYS[3] = KEYS[2] - {"action_bounds"} | {"eval_env_arguments", "ignore_masks", "allow_stateful_wrappers"}
# The keys whose values a run computes. A user cannot set them.
DERIVED_KEYS = {"format", "version", "action_bounds", "source"}


def _convert_whole_float(value: object) -> object:
    """Convert a float such as 1e5 to int, which a strict field would refuse."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _validate_algorithm(name: str) -> str:
    if (algorithm := name.strip().lower()) not in ALGORITHMS:
        raise ValueError(f"one of {', '.join(ALGORITHMS)}")
    return algorithm


def _make_integer_validators(low: int, high: int = 2**63 - 1) -> tuple[object, object]:
    return Field(strict=True, ge=low, le=high), BeforeValidator(_convert_whole_float)


@pydantic.with_config(extra="forbid")
@dataclass
class RunSpec:
    """The options of one run, as stored in run.json. `from_fields` validates them."""

    algorithm: Annotated[StrictStr, AfterValidator(_validate_algorithm)]
    env: StrictStr
    env_arguments: dict[str, Any] = field(default_factory=dict)
    n_envs: Annotated[int, *_make_integer_validators(1, MAX_ENVS)] = 1
    steps: Annotated[int, *_make_integer_validators(1)] = 1
    seed: Annotated[int, *_make_integer_validators(0, 2**32 - 1)] = 0
    settings: dict[str, Any] = field(default_factory=dict)  # from --set, with classes as their names
    wrappers: list[StrictStr] = field(default_factory=list)
    normalize: StrictBool = False
    eval_every: Annotated[int, *_make_integer_validators(0)] = 0
    eval_episodes: Annotated[int, *_make_integer_validators(1)] = 10
    eval_env_arguments: dict[str, Any] = field(default_factory=dict)  # They override `env_arguments`.
    ignore_masks: StrictBool = False
    allow_stateful_wrappers: StrictBool = False
    action_bounds: list | None = None  # Version 2 only: the env's bounds, if the model acts in [−1, 1].
    source: StrictStr = ""  # the name of the run or the demonstrations that the model started from
    version = VERSION  # A run of version 1 is never upgraded, since its seed and settings are unknown.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Validate `fields`. The ValueError names each invalid key, its value and the expected value."""
        try:
            return pydantic.TypeAdapter(cls).validate_python(fields)
        except pydantic.ValidationError as error:
            raise ValueError(_format_validation_error(error)) from None

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read and validate the run.json in `directory`."""
        path = directory / SPEC_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{directory} is not a run directory: it has no {SPEC_FILE}")
        if not (size := path.stat().st_size):
            raise FileNotFoundError(
                f"{directory} holds no run, because its set-up did not finish: repeat the command that "
                "began it"
            )
        with wrap_file_errors(str(path)):
            if size > MAX_FILE_BYTES:
                raise ValueError(f"it has {size:,} bytes; expected at most {MAX_FILE_BYTES:,}")
            fields = dict(json.loads(path.read_bytes()))
            file_format, version = fields.pop("format", None), fields.pop("version", None)
            if file_format != FILE_FORMAT or version not in list(KEYS):
                raise ValueError(
                    f"its format is {file_format!r} and its version is {version!r}; expected "
                    f"{FILE_FORMAT!r} and a version from 1 to {VERSION}"
                )
            if missing_keys := KEYS[version] - fields.keys():
                raise ValueError(f"{', '.join(sorted(missing_keys))} is missing")
            if unknown_keys := fields.keys() - KEYS[version]:
                raise ValueError(f"the key {min(unknown_keys)!r} is unknown in version {version}")
            spec = cls.from_fields(fields)
        spec.version = version
        return spec

    def to_json(self) -> str:
        """Return the contents of run.json. Raise ValueError if a value is not serialisable."""
        try:
            fields = {key: value for key, value in asdict(self).items() if key in KEYS[self.version]}
            return json.dumps({"format": FILE_FORMAT, "version": self.version, **fields}, indent=2) + "\n"
        except TypeError as error:
            raise ValueError(f"the arguments must fit in JSON: {error}") from None

    def write(self, directory: Path) -> None:
        """Replace the run.json in `directory` atomically."""
        with open_atomic(directory / SPEC_FILE) as file:
            file.write(self.to_json().encode())

    @property
    def agent_class(self) -> type[Agent]:
        return getattr(rl_plugins, ALGORITHMS[self.algorithm])

    def make_env(self, **overrides: Any) -> gym.Env:
        """Make one env, with `overrides` replacing `env_arguments`. An Atari game is in evaluation mode."""
        if not is_game(self.env):
            return name_resolution.make_env(self.env, self.env_arguments | overrides, self.wrappers)
        if self.wrappers:
            raise ValueError("an Atari game takes no --wrapper: give its options with --env-arg")
        try:
            # The training options must not clip the score, or reduce it to that of one life.
            return make_atari(self.env, **self.env_arguments | EVALUATION_OPTIONS | overrides)
        except TypeError as error:
            raise ValueError(f"cannot make {self.env}: {error}") from error

    def make_training_env(self) -> Any:
        """Return the `env` argument of `agent_class` for `n_envs` envs. For A3C that is a factory."""
        if is_game(self.env):
            self.make_env().close()  # This refuses arguments that are no game options, such as a directory.
            return self.agent_class.make_atari_argument(self.env, self.n_envs, **self.env_arguments)
        return self.agent_class.make_env_argument(self._make_envs)

    def _make_envs(self) -> gym.Env | VecEnv:
        if self.n_envs == 1:
            return self.make_env()
        return DummyVecEnv([lambda: InMemoryMonitor(self.make_env())] * self.n_envs)

    def probe_wrappers(self) -> WrapperEffects:
        if is_game(self.env):
            return WrapperEffects([], [])
        return probe_wrappers(
            lambda: name_resolution.make_env(self.env, self.env_arguments),
            lambda env: name_resolution.apply_wrappers(env, self.wrappers),
        )

    def validate_wrappers(self) -> list[str]:
        """Refuse stateful wrappers unless they are allowed. Return the names of the transforming ones."""
        effects = self.probe_wrappers()
        if effects.stateful and not self.allow_stateful_wrappers:
            raise ValueError(
                f"the wrapper {', '.join(effects.stateful)} keeps state across episodes that changes "
                "observations, actions or rewards. No file holds that state, so it restarts at every "
                "evaluation and --resume. Train with --normalize instead of a normalising wrapper, or add "
                "--allow-stateful-wrappers"
            )
        return effects.transforming


def _format_validation_error(error: pydantic.ValidationError) -> str:
    """Return pydantic's errors for a RunSpec as one line."""
    problems, unknown_keys = [], []
    for details in error.errors():
        key, *indices = details["loc"]
        if details["type"] == "unexpected_keyword_argument":
            unknown_keys.append(repr(key))
            continue
        name = f"{key}{''.join(f'[{index!r}]' for index in indices)}"
        expected = details["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
        problems.append(f"{name} must be {expected}, not {reprlib.repr(details['input'])}")
    if unknown_keys:
        known_keys = ", ".join(sorted(KEYS[VERSION] - DERIVED_KEYS))
        problems.append(f"unknown key {', '.join(unknown_keys)}; expected one of {known_keys}")
    return "; ".join(problems)
