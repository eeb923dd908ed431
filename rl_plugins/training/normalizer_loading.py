"""The Normalizer of a loaded model: the file's own, or one converted from its VecNormalize."""

from typing import Any

from gymnasium.spaces import Box

from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.storage.archive import ArchiveReader
from rl_plugins.storage.sb3_files import MISSING_STATISTICS_MESSAGE


def read_normalizer(
    file: ArchiveReader,
    mode: bool | str,
    spaces: EnvSpaces,
    vec_normalize: dict[str, Any] | None,
    lacks_statistics: bool,
) -> tuple[Normalizer, bool | str] | None:
    """Return the normalizer and its mode, or None if `mode`, the model's `normalize`, is False.

    `vec_normalize` is the state of a VecNormalize, from the file or from the argument of `load`.
    """
    with file.read_field("normalizer", None) as state:
        if state is not None:
            if vec_normalize is not None:
                raise ValueError("the model has its own statistics: leave out vec_normalize")
            if not mode:
                raise ValueError("the model was trained with its own statistics: leave out normalize=False")
            normalizer = _make_normalizer(spaces, mode, rescales_actions=state["action_bounds"] is not None)
            normalizer.load_state_dict(state)
            return normalizer, mode
    if not mode:
        return None
    if vec_normalize is None and lacks_statistics:
        raise ValueError(MISSING_STATISTICS_MESSAGE)
    if vec_normalize is None and mode is True:
        raise ValueError(
            'normalize=True needs a model that was trained with normalisation; "rewards" does not'
        )

    with file.read_field("spaces") as (_, space, _):
        is_unit_box = isinstance(space, Box) and space == Box(-1, 1, space.shape, space.dtype.type)
    rescales_actions = is_unit_box and space != spaces.action_space
    normalizer = _make_normalizer(spaces, mode, rescales_actions)
    if vec_normalize is not None:
        if normalizer.keys and not vec_normalize["settings"]["norm_obs"]:
            normalizer = _make_normalizer(spaces, mode := "rewards", rescales_actions)
        normalizer.load_state_dict(vec_normalize_state.convert_to_normalizer_state(vec_normalize, normalizer))
    return normalizer, mode


def _make_normalizer(spaces: EnvSpaces, mode: bool | str, rescales_actions: bool) -> Normalizer:
    normalizer = Normalizer(spaces.observation_space, spaces.action_space, rewards_only=mode == "rewards")
    normalizer.set_rescaling(rescales_actions)
    return normalizer
