"""An adapter from Gymnasium's vector envs, in any autoreset mode, to SB3's VecEnv."""

import time
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from rl_plugins.experience.env_wrappers import iter_env_layers, preserve_final_steps
from rl_plugins.experience.episode_stats import EpisodeStats
from rl_plugins.experience.masks import FINAL_MASKS, MASK_METHOD
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.utils.copying import copy_data
from rl_plugins_envs.compiled.vector import CompiledVectorEnv


class GymnasiumVecEnv(VecEnv):
    """A Gymnasium vector env as the VecEnv that SB3's callbacks and `evaluate_policy` expect.

    In next-step mode, the call after an episode's end only resets that env. `valid` is False for it.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        # The attribute comes first because vector envs can share one metadata dict and overwrite its mode.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.valid = np.ones(self.num_envs, dtype=bool)
        self._reset_pending = np.zeros(self.num_envs, dtype=bool)
        self._episode_stats = EpisodeStats.zeros(self.num_envs)
        self.results = np.zeros((3, self.num_envs))  # the latest rewards, terminated and truncated
        self._ended_envs, self._start_time = np.zeros(self.num_envs, dtype=int), time.time()
        self._known_names: set[str] = set()
        self._keeps_final_masks = False
        self._bind_step()

    def reset(self) -> Any:
        # Sub-envs are seeded with seed + index, as in a VecEnv; native vector envs take only one number.
        obs, info = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = [_extract_env_info(info, i) for i in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        self._episode_stats.restart_episodes()
        # Without shared memory, AsyncVectorEnv's workers still carry out a pending autoreset.
        if not isinstance(self.env.unwrapped, AsyncVectorEnv) or self.env.unwrapped.shared_memory:
            self._reset_pending[:] = False
        return obs

    def step_envs(self, actions: np.ndarray) -> tuple[Any, dict[int, dict]]:
        """Step the envs, and update `results`, `valid` and `valid_count`.

        Return the observations, and the final info of each ended episode by env index.
        """
        obs, self._rewards[:], self._terminated[:], self._truncated[:], info = self._step(actions)
        self.valid_count, ended_count = self._count_steps()
        final_infos = {}
        for i in self._ended_envs[:ended_count].tolist() if ended_count else ():
            final_info = _extract_env_info(info, i)
            final_obs = (
                final_info.pop("final_obs") if self.mode is AutoresetMode.SAME_STEP else _copy_env_obs(obs, i)
            )
            episode = self._episode_stats.get_last_episode(i, time.time() - self._start_time)
            final_info |= final_info.pop("final_info", {})
            # An "episode" from the env's own statistics wrapper has the rewards before any reward wrapper.
            final_infos[i] = {"episode": episode, **final_info, "terminal_observation": final_obs}
            if final_info.get("only_a_life_ended"):  # The Atari game continues, so it has no final score.
                del final_infos[i]["episode"]
            final_infos[i]["TimeLimit.truncated"] = not self._terminated[i]
        if final_infos and self._keeps_final_masks and self.mode is not AutoresetMode.SAME_STEP:
            for i, masks in enumerate(self.env_method(MASK_METHOD)):
                final_infos.get(i, {})[FINAL_MASKS] = np.array(masks)
        elif (
            final_infos
            and self._keeps_final_masks
            and isinstance(inner := self.env.unwrapped, CompiledVectorEnv)
        ):
            for i, final_info in final_infos.items():
                final_info[FINAL_MASKS] = inner.env_batch.final_masks[i].copy()
        if final_infos and self.mode is AutoresetMode.DISABLED:
            obs = self._reset_done_envs()
        self._last_step = obs, info, final_infos
        return obs, final_infos

    def get_step_result(self) -> VecEnvStepReturn:
        obs, info, final_infos = self._last_step
        infos = [final_infos.get(i) or _extract_env_info(info, i) for i in range(self.num_envs)]
        return copy_data(obs), self._rewards.astype(np.float32), self._get_dones(), infos

    def load_episode_state(self, episode_stats: EpisodeStats, reset_pending: np.ndarray) -> float:
        """Adopt the state after a compiled loop has stepped the envs. Return the seconds since creation."""
        self._episode_stats.returns[:] = episode_stats.returns
        self._episode_stats.lengths[:] = episode_stats.lengths
        self._reset_pending[:] = reset_pending
        return time.time() - self._start_time

    def keep_final_masks(self) -> None:
        self._keeps_final_masks = True
        self._bind_step()

    def _get_dones(self) -> np.ndarray:
        return np.logical_or(self._terminated, self._truncated)

    def _reset_done_envs(self) -> Any:
        # Gymnasium's envs pop "reset_mask", so its statistics wrapper resets the counters of all envs.
        dones, names = self._get_dones(), ("episode_returns", "episode_lengths", "episode_start_times")
        saved_counters = [
            (wrapper, name, getattr(wrapper, name)) for wrapper in self._statistics_wrappers for name in names
        ]
        obs, _ = self.env.reset(options={"reset_mask": dones})
        for wrapper, name, saved in saved_counters:
            np.copyto(getattr(wrapper, name), saved, where=~dones)
        return obs

    def _bind_step(self) -> None:
        self._statistics_wrappers = [
            layer for layer in iter_env_layers(self.env) if isinstance(layer, RecordEpisodeStatistics)
        ]
        self._mask_providers: list[Any] = [
            layer
            for layer in iter_env_layers(self.env)
            if isinstance(layer, VectorEnv) and hasattr(layer, MASK_METHOD)
        ]
        same_step = self.mode is AutoresetMode.SAME_STEP
        self._step = (
            preserve_final_steps(self.env.step, self.env.unwrapped, self._keeps_final_masks)
            if same_step
            else self.env.step
        )
        self._rewards, self._terminated, self._truncated = self.results
        arrays = self.results, self.valid, self._reset_pending, self._episode_stats, self._ended_envs
        self._count_steps = bind(_count_steps, *arrays, self.mode is AutoresetMode.NEXT_STEP)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_count_steps": None, "_step": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind_step()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.step_envs(self._actions)
        return self.get_step_result()

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        inner = self.env.unwrapped
        if attr_name == MASK_METHOD and self._mask_providers:
            values = (self._mask_providers[0].action_masks,) * self.num_envs
        elif attr_name == "render_mode" or not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            values = (getattr(inner, attr_name),) * self.num_envs
        else:
            values = self._get_sub_env_owner(attr_name).call("get_wrapper_attr", attr_name)
        return [values[i] for i in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        selected = list(self._get_indices(indices))
        if method_name == MASK_METHOD and self._mask_providers:
            masks = self._mask_providers[0].action_masks()  # It returns a row for each env.
            return [masks[i] for i in selected] if indices is not None else masks
        inner = self._get_sub_env_owner(method_name)
        if isinstance(inner, SyncVectorEnv):
            return [inner.envs[i].get_wrapper_attr(method_name)(*args, **kwargs) for i in selected]
        # HER calls compute_reward on one env. It has no side effects, so calling all is equivalent.
        if selected != list(range(self.num_envs)) and method_name != "compute_reward":
            raise ValueError(
                f"indices is {indices}, but AsyncVectorEnv can call only all sub-envs; expected None"
            )
        results = inner.call(method_name, *args, **kwargs)
        return [results[i] for i in selected]

    def _get_sub_env_owner(self, name: str) -> SyncVectorEnv | AsyncVectorEnv:
        """Return the vector env that holds the sub-envs, after checking that they have the attribute `name`.

        An AttributeError in a worker of an AsyncVectorEnv would terminate that worker.
        """
        if not isinstance(inner := self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            raise ValueError(
                f"cannot access {name!r} in the sub-envs of a {type(inner).__name__}; "
                "expected a SyncVectorEnv or an AsyncVectorEnv"
            )
        if name not in self._known_names and not all(inner.call("has_wrapper_attr", name)):
            raise AttributeError(f"the sub-envs have no attribute {name!r}")
        self._known_names.add(name)
        return inner


@kernel
def _count_steps(
    results: np.ndarray,
    valid: np.ndarray,
    reset_pending: np.ndarray,
    episode_stats: EpisodeStats,
    ended_envs: np.ndarray,
    is_next_step_mode: bool,
) -> tuple[int, int]:
    """Update `valid`, `reset_pending` and `episode_stats` from `results`, and list the `ended_envs`.

    Return the number of valid steps and the number of ended episodes.
    """
    valid_count = ended_count = 0
    for env in range(len(valid)):
        reward, terminated, truncated = results[:, env]
        valid[env], done = not reset_pending[env], terminated > 0 or truncated > 0
        if valid[env]:
            episode_stats.count_step(env, reward, done)
            valid_count += 1
        if done:
            ended_envs[ended_count], ended_count = env, ended_count + 1
        reset_pending[env] = done and is_next_step_mode
    return valid_count, ended_count


def _extract_env_info(info: dict[str, Any] | list, index: int) -> dict[str, Any]:
    """Return the info of env `index` from a vector env's `info`, where "_key" marks the envs with "key"."""
    if isinstance(info, list):  # from DictInfoToList
        return copy_data(info[index])
    env_info = {}
    for key, values in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if not is_mask and (f"_{key}" not in info or info[f"_{key}"][index]):
            if isinstance(values, dict):
                env_info[key] = _extract_env_info(values, index)
            else:
                env_info[key] = copy_data(values[index]) if np.ndim(values) else values
    return env_info


def _copy_env_obs(obs: Any, index: int) -> Any:
    if isinstance(obs, dict):
        return {key: part[index].copy() for key, part in obs.items()}
    return obs[index].copy()
