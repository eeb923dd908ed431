"""The options of the preprocessing, and the protocols that set several at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from rl_plugins_envs import checks

PROTOCOLS: dict[str, dict[str, Any]] = {
    # Mnih et al. (2015), with the FIRE that Baselines and SB3 add.
    "dqn": {"sticky": 0.0},
    # Machado et al. (2018).
    "sticky": {"sticky": 0.25, "noop_max": 0, "fire": False, "end_on_life_loss": False},
}
EVALUATION_OPTIONS: dict[str, Any] = {"end_on_life_loss": False, "clip_reward": False}
MAX_SCREEN_SIZE, MAX_FRAMES = 1024, 2**31 - 1


@dataclass
class Options:
    """The validated options of docs/atari.md. None keeps the env's own setting."""

    noop_max: int = 30
    frame_skip: int = 4
    max_pool: bool = True
    grayscale: bool = True
    screen_size: int | Sequence[int] = 84  # `screen_shape` has it as (height, width).
    frame_stack: int = 4
    padding: str = "zero"
    fire: bool = True
    end_on_life_loss: bool = True
    clip_reward: bool = True
    sticky: float | None = None
    max_frames: int | None = None

    @classmethod
    def from_keywords(
        cls, protocol: str | None = None, evaluation: bool = False, **overrides: Any
    ) -> Options:
        """Return the options of `protocol` and `evaluation`. `overrides` take precedence over both."""
        if protocol not in (None, *PROTOCOLS):
            raise ValueError(f"protocol must be one of {tuple(PROTOCOLS)}, not {protocol!r}")
        names = [field.name for field in fields(cls)]
        if unknown := sorted(overrides.keys() - set(names)):
            raise TypeError(
                f"{unknown[0]} is not an Atari option; expected protocol, evaluation, {', '.join(names)}"
            )
        evaluation_options = EVALUATION_OPTIONS if checks.validate_bool("evaluation", evaluation) else {}
        return cls(**PROTOCOLS.get(protocol or "", {}) | evaluation_options | overrides)

    def __post_init__(self) -> None:
        for name in ("max_pool", "grayscale", "fire", "end_on_life_loss", "clip_reward"):
            checks.validate_bool(name, getattr(self, name))
        self.noop_max = checks.validate_int("noop_max", self.noop_max, 0, 10_000)
        self.frame_skip = checks.validate_int("frame_skip", self.frame_skip, 1, 1000)
        self.frame_stack = checks.validate_int("frame_stack", self.frame_stack, 1, 256)
        size = self.screen_size
        sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
        height, width = (checks.validate_int("screen_size", side, 1, MAX_SCREEN_SIZE) for side in sides)
        self.screen_shape = height, width
        if self.padding not in ("zero", "reset"):
            raise ValueError(f'padding must be "zero" or "reset", not {self.padding!r}')
        if self.max_frames is not None:
            self.max_frames = checks.validate_int("max_frames", self.max_frames, 1, MAX_FRAMES)
        if self.sticky is not None:
            if isinstance(self.sticky, bool) or not (isinstance(self.sticky, Real) and 0 <= self.sticky < 1):
                raise ValueError(f"sticky must be a probability below 1, such as 0.25, not {self.sticky!r}")
            self.sticky = float(self.sticky)
