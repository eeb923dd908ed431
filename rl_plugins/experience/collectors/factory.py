"""Selection of the fastest collector that supports a VecEnv."""

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, unwrap_vec_normalize

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.direct import DirectCollector
from rl_plugins.experience.collectors.gym_vector import GymnasiumCollector
from rl_plugins.experience.collectors.normalizing import NormalizingCollector
from rl_plugins.experience.collectors.vec_envs import (
    RawVecNormalizeFallbackCollector,
    VecEnvCollector,
    VecNormalizeFallbackCollector,
)
from rl_plugins.experience.envs import has_reset_only_steps
from rl_plugins.experience.gymnasium_vec_env import GymnasiumVecEnv
from rl_plugins.experience.normalizer import Normalizer, has_obs_statistics, make_network_layout
from rl_plugins.experience.sb3_wrappers.vec_frame_stack import (
    VecFrameStackCollector,
    is_supported_frame_stack,
)
from rl_plugins.experience.sb3_wrappers.vec_monitor import VecMonitorCollector
from rl_plugins.experience.sb3_wrappers.vec_normalize_kernels import (
    VecNormalizeCollector,
    is_supported_vec_normalize,
)
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import is_unmodified


def make_collector(
    venv: VecEnv, raw: bool, n_masks: int = 0, normalizer: Normalizer | None = None
) -> Collector:
    """Return a collector for `venv`, with action masks of length `n_masks` and an optional `normalizer`.

    With `raw`, its `transitions` hold observations and rewards from before any normalisation.
    """
    if has_reset_only_steps(venv) and not isinstance(venv, GymnasiumVecEnv):
        raise ValueError("SB3's wrappers, VecNormalize among them, need same-step or disabled autoreset")
    layout = make_network_layout(venv.observation_space, normalizer or unwrap_vec_normalize(venv), n_masks)
    if normalizer is None:
        return _make_env_collector(venv, layout, raw)
    if unwrap_vec_normalize(venv):
        raise ValueError(
            "the model has normalize set and the env has a VecNormalize, which would normalise twice: "
            "pass the env without VecNormalize"
        )
    raw_layout = normalizer.make_raw_layout(layout)
    return NormalizingCollector(_make_env_collector(venv, raw_layout, raw), layout, normalizer, raw)


def _make_env_collector(venv: VecEnv, layout: ObservationLayout, raw: bool) -> Collector:
    """Return a collector for the outermost layer of `venv`, recursing into each supported wrapper."""
    vec_normalize, n_masks = unwrap_vec_normalize(venv), layout.n_masks
    if is_supported_vec_normalize(venv) and not unwrap_vec_normalize(venv.venv):
        raw_layout = ObservationLayout(
            venv.observation_space, exact=has_obs_statistics(venv), n_masks=n_masks
        )
        return VecNormalizeCollector(venv, layout, _make_env_collector(venv.venv, raw_layout, raw), raw)
    if vec_normalize and raw:
        return RawVecNormalizeFallbackCollector(venv, vec_normalize, n_masks)
    if isinstance(venv, VecMonitor) and is_unmodified(venv, VecMonitor):
        return VecMonitorCollector(venv, layout, _make_env_collector(venv.venv, layout, raw))
    if is_supported_frame_stack(venv):
        frame_layout = ObservationLayout(venv.venv.observation_space, exact=True, n_masks=n_masks)
        return VecFrameStackCollector(venv, layout, _make_env_collector(venv.venv, frame_layout, raw))
    if vec_normalize:
        return VecNormalizeFallbackCollector(venv, vec_normalize, layout)
    if isinstance(venv, DummyVecEnv) and is_unmodified(venv, DummyVecEnv):
        return DirectCollector(venv, layout)
    if isinstance(venv, GymnasiumVecEnv):
        return GymnasiumCollector(venv, layout)
    return VecEnvCollector(venv, layout)
