"""An agent's replay buffer: selecting its class, replacing it, and its files."""

import math
import sys
import warnings
from typing import Any, Protocol

from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.buffers.frames import (
    MIN_FRAME_PIXELS,
    FrameStore,
    get_available_memory,
    is_frame_space,
    require_memory,
)
from rl_plugins.experience.buffers.prioritized_replay import PrioritizedReplayBuffer
from rl_plugins.experience.buffers.replay_buffer import ReplayBuffer
from rl_plugins.experience.buffers.replay_view import ReplayView
from rl_plugins.experience.buffers.sb3_replay import SB3ReplayAdapter
from rl_plugins.experience.frame_replay_buffer import FrameReplayBuffer
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage import archive
from rl_plugins.storage.archive import ArchiveReader, PathOrFile
from rl_plugins.utils import interrupts
from rl_plugins_envs import checks, optional

VERSION = 3
# The replay of a larger model file is read when it is first needed. Windows cannot replace an open file.
MAX_EAGER_READ_BYTES = math.inf if sys.platform == "win32" else 2**20
# HER makes a dict for every slot at the start. Other buffers take memory only as they fill.
HER_BYTES_PER_SLOT = 200
BUILTIN_REPLAY_MESSAGE = (
    "n_steps, prioritized and masked need the built-in replay buffer: leave out replay_buffer_class, "
    "replay_buffer_kwargs and optimize_memory_usage"
)


class ReplayOwner(Protocol):
    """The public attributes of a model that determine its replay buffer."""

    observation_space: Any
    action_space: Any
    env: VecEnv | None
    policy: BasePolicy
    n_envs: int
    buffer_size: int
    n_steps: int
    gamma: float
    masked: bool
    prioritized: bool
    priority_alpha: float
    priority_beta: float
    optimize_memory_usage: bool
    replay_buffer_class: type[sb3_buffers.ReplayBuffer] | None
    replay_buffer_kwargs: dict[str, Any]


class ReplayStore:
    """Holds `buffer`, whose transitions may still be in an unread file. `get_loaded` reads that first."""

    def __init__(self, model: ReplayOwner, layout: ObservationLayout) -> None:
        self.buffer = _create_buffer(model, layout)
        self._unread_file: ArchiveReader | None = None

    def get_loaded(self) -> ReplayBuffer | SB3ReplayAdapter:
        if file := self._unread_file:
            try:
                self._read_file(file)
            except ModelFileError:
                self._close_unread_file()  # Once reported, the corruption must not block training or saving.
                raise
            self._close_unread_file()
        return self.buffer

    def adapt_to_env(self, model: ReplayOwner, layout: ObservationLayout) -> None:
        """Convert or rebuild the buffer after the model has got another env."""
        if isinstance(old := self.buffer, ReplayBuffer):
            if old.layout.dtypes != layout.dtypes:
                new = _create_buffer(model, layout)
                new.load_state_dict(old.state_dict())
                self.buffer = new
        elif old.buffer.n_envs != model.n_envs and not len(self.get_loaded()):
            self.buffer = _create_buffer(model, layout)
        elif isinstance(old.buffer, HerReplayBuffer):
            old.buffer.env = model.env

    def assign_buffer(self, model: ReplayOwner, buffer: ReplayView | sb3_buffers.ReplayBuffer) -> None:
        if not isinstance(buffer, ReplayView):
            self.buffer = _adapt_sb3_buffer(model, buffer)
            self._close_unread_file()
            return
        current, new = self.get_loaded(), buffer.replay
        if isinstance(current, SB3ReplayAdapter) or not new.layout.matches(current.layout):
            expected = current.buffer if isinstance(current, SB3ReplayAdapter) else current
            raise ValueError(
                f"replay_buffer is the built-in {type(new).__name__} for {new.layout.space}; "
                f"expected a {type(expected).__name__} for {model.observation_space}"
            )
        if new is not current:
            current.load_state_dict(new.state_dict())

    def save(self, model: ReplayOwner, path: PathOrFile) -> None:
        fields = {"observation_space": model.observation_space, "replay": self.get_loaded().state_dict()}
        archive.write_archive(path, archive.REPLAY_FORMAT, VERSION, fields)

    @interrupts.defer_signals()
    def load(self, model: ReplayOwner, path: PathOrFile) -> None:
        with ArchiveReader(path, archive.REPLAY_FORMAT, VERSION) as file:
            with file.read_field("observation_space") as space:
                if not ObservationLayout(space).matches(ObservationLayout(model.observation_space)):
                    raise ValueError(f"it is {space}, and the model's is {model.observation_space}")
            with file.read_field("replay") as state:
                if not self.buffer.accepts_state(state):
                    raise ValueError("it is of another type or size than the model's")
                self.buffer.load_state_dict(state)
        self._close_unread_file()

    def read_from_model_file(self, model_file: ArchiveReader) -> None:
        if model_file.path and model_file.path.stat().st_size > MAX_EAGER_READ_BYTES:
            self._unread_file, model_file.keep_open = model_file, True
        else:
            self._read_file(model_file)

    def get_sb3_settings(self, model: ReplayOwner) -> dict[str, Any]:
        """Return the arguments that give SB3's DQN the most similar buffer."""
        if isinstance(self.buffer, ReplayBuffer) and self.buffer.frames:
            fits_in_memory = 8 * self.buffer.layout.width * model.buffer_size <= get_available_memory()
            if model.replay_buffer_class or model.replay_buffer_kwargs or not fits_in_memory:
                window = {"n_steps": model.n_steps, "gamma": model.gamma} if model.n_steps > 1 else {}
                options = model.replay_buffer_kwargs | window
                buffer = {"replay_buffer_class": FrameReplayBuffer, "replay_buffer_kwargs": options}
                return buffer | {"n_steps": 1}
        # SB3 has no n-step buffer for a Dict.
        return {"n_steps": 1} if ObservationLayout(model.observation_space).is_dict else {}

    def __getstate__(self) -> dict[str, Any]:
        return {"buffer": self.get_loaded(), "_unread_file": None}  # An open file cannot be copied.

    @interrupts.defer_signals()
    def _read_file(self, file: ArchiveReader) -> None:
        with file.read_field("replay") as state:
            if self.buffer.accepts_state(state):
                self.buffer.load_state_dict(state)
            else:
                warnings.warn("the saved replay is of another type or size, so it is left out", stacklevel=2)

    def _close_unread_file(self) -> None:
        file, self._unread_file = self._unread_file, None
        if file:
            file.close()


def _create_buffer(model: ReplayOwner, layout: ObservationLayout) -> ReplayBuffer | SB3ReplayAdapter:
    cls, options = model.replay_buffer_class, dict(model.replay_buffer_kwargs)
    requires_frames = cls is FrameReplayBuffer or (cls is None and "compress" in options)
    if model.masked and (cls or options or model.optimize_memory_usage):
        raise ValueError(BUILTIN_REPLAY_MESSAGE)
    if requires_frames or not (cls or options or model.optimize_memory_usage):
        common = (
            layout,
            model.buffer_size,
            int(model.action_space.n),
            _create_frame_store(model, requires_frames),
        )
        if model.prioritized:
            return PrioritizedReplayBuffer(*common, alpha=model.priority_alpha, beta=model.priority_beta)
        return ReplayBuffer(*common)
    cls = cls or (sb3_buffers.DictReplayBuffer if layout.is_dict else sb3_buffers.ReplayBuffer)
    if not (isinstance(cls, type) and issubclass(cls, sb3_buffers.ReplayBuffer)):
        raise ValueError(f"replay_buffer_class must be a subclass of ReplayBuffer, not {cls!r}")
    if issubclass(cls, HerReplayBuffer):
        options["env"] = model.env
        require_memory(model.buffer_size, model.buffer_size, HER_BYTES_PER_SLOT, "about")
    options |= {name: getattr(model, name) for name in ("device", "n_envs", "optimize_memory_usage")}
    spaces = model.observation_space, model.policy.action_space
    return _adapt_sb3_buffer(model, cls(model.buffer_size, *spaces, **options))


def _create_frame_store(model: ReplayOwner, is_required: bool) -> FrameStore | None:
    """Return FrameReplayBuffer's storage for the built-in buffer, if it is required or saves memory."""
    space, options = model.observation_space, model.replay_buffer_kwargs
    if is_required and not is_frame_space(space):
        raise ValueError(f"only images can be stored as frames, not {space}")
    saves_memory = (
        is_frame_space(space) and not model.masked and math.prod(space.shape[1:]) >= MIN_FRAME_PIXELS
    )
    if not (is_required or (saves_memory and optional.is_installed("Frame storage"))):
        return None
    if unknown := sorted(options.keys() - {"compress"}):
        raise ValueError(
            f"here replay_buffer_kwargs takes compress alone, not {unknown}: "
            "the model's own n_steps and gamma count"
        )
    return FrameStore(
        space.shape, model.buffer_size, checks.validate_bool("compress", options.get("compress", True))
    )


def _adapt_sb3_buffer(model: ReplayOwner, buffer: sb3_buffers.ReplayBuffer) -> SB3ReplayAdapter:
    if isinstance(buffer, FrameReplayBuffer):
        raise ValueError(
            "this DQN stores frames once by itself: "
            "leave the buffer out, or give replay_buffer_class=FrameReplayBuffer"
        )
    if model.n_steps > 1 or model.prioritized or model.masked:
        raise ValueError(BUILTIN_REPLAY_MESSAGE)
    if not isinstance(buffer, sb3_buffers.ReplayBuffer):
        raise ValueError(f"replay_buffer must be a ReplayBuffer, not a {type(buffer).__name__}")
    spaces = ObservationLayout(buffer.observation_space).space, ActionLayout(buffer.action_space).space
    if spaces != (model.observation_space, ActionLayout(model.action_space).space):
        raise ValueError(f"that buffer is for {spaces[0]} and {spaces[1]}, which are not the model's spaces")
    return SB3ReplayAdapter(buffer, model.observation_space)
