"""Action masks, by sb3-contrib's convention: an env's `action_masks()` is True for each legal choice."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.kernels.jit import bind
from rl_plugins.kernels.masks import find_row_without_legal_action
from rl_plugins.spaces.actions import ActionLayout

MASK_METHOD = "action_masks"
# The info key for the mask of a truncated episode's final state, which is unavailable after the reset.
FINAL_MASKS = "terminal_action_masks"


class MaskWriter:
    """A validator of action masks, which writes them into a view from `get_illegal_view`."""

    def __init__(self, illegal: np.ndarray, actions: ActionLayout) -> None:
        self.illegal, self._choice_counts = illegal, actions.choice_counts
        self._find_empty_mask = bind(find_row_without_legal_action, illegal, self._choice_counts)

    def write(self, masks: ArrayLike, context: str, ignored: np.ndarray | None = None) -> None:
        """Validate `masks` and store their negation. Rows selected by `ignored` allow every action.

        `context` is inserted into error messages, for example "after step 2".
        """
        masks, (row_count, width) = np.asarray(masks), self.illegal.shape
        if (
            masks.size != row_count * width
            or masks.dtype.kind not in "biuf"
            or (masks.ndim > 1 and row_count not in (1, len(masks)))
        ):
            raise ValueError(
                f"the action masks {context} must be {width} booleans for each of {row_count} observations, "
                f"not {masks.dtype} of shape {masks.shape}"
            )
        np.logical_not(masks.reshape(row_count, width), self.illegal)
        if ignored is not None:
            self.illegal[ignored] = False
        if (row := self._find_empty_mask()) >= 0:
            dimension = " for one part of the action" if len(self._choice_counts) > 1 else ""
            location = context + (f", in row {row} of the masks" if row_count > 1 else "")
            raise ValueError(
                f"there is no legal action {location}: the mask is all False{dimension}. "
                "End the episode in such a state, or allow an action that does nothing"
            )


def get_final_mask_info(env: gym.Env) -> dict[str, np.ndarray]:
    """Return the info entry that holds a copy of the current action mask of `env`."""
    return {FINAL_MASKS: np.array(env.get_wrapper_attr(MASK_METHOD)())}


def require_masks(venv: VecEnv) -> None:
    if not venv.has_attr(MASK_METHOD):
        raise ValueError(
            "the env has no action_masks(): add it, or wrap the env in sb3-contrib's ActionMasker"
        )


def get_predict_kwargs(model: object, env: gym.Env | VecEnv) -> dict[str, Any]:
    """Return the `action_masks` keyword for `model.predict` in the current state of `env`.

    The result is empty if `model` takes no masks.
    """
    if not (
        getattr(model, "masked", False)
        or isinstance(getattr(model, "policy", None), MaskableActorCriticPolicy)
    ):
        return {}
    return {
        MASK_METHOD: np.stack(env.env_method(MASK_METHOD))
        if isinstance(env, VecEnv)
        else env.get_wrapper_attr(MASK_METHOD)()
    }
