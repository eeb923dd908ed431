"""Advance a game frame by frame, directly or through the user's wrappers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rl_plugins_envs.atari.options import Options

if TYPE_CHECKING:
    from ale_py import AtariEnv

NOOP, FIRE = "NOOP", "FIRE"


class Console:
    """Direct access to the emulator. ale-py's own `step` would also copy an RGB screen at every frame."""

    def __init__(self, env: gym.Env) -> None:
        self._env, self.info = env, dict[str, Any]()
        ale_env: AtariEnv = env.unwrapped
        self._act, self._check_game_over, self._ale = ale_env.ale.act, ale_env.ale.game_over, ale_env.ale
        self._ale_actions = ale_env._action_set
        self.is_game_over = True

    def reset(self, seed: int | None, options: dict | None) -> None:
        self.info, self.is_game_over = self._env.reset(seed=seed, options=options)[1], False

    def play_frames(self, action: int, frame_count: int) -> float:
        """Repeat `action` for `frame_count` frames, or until the game is over. Return the total reward."""
        reward, ale_action = 0.0, self._ale_actions[action]
        for _ in range(0 if self.is_game_over else frame_count):
            reward += self._act(ale_action)
            if self._check_game_over():
                self.is_game_over = True
                break
        return reward

    def get_end_flags(self) -> tuple[bool, bool]:
        """Return (terminated, truncated) for a game that is over."""
        return self._ale.game_over(with_truncation=False), self._ale.game_truncated()

    def pop_info(self) -> dict[str, Any]:
        """Return and clear the info since the last call, with the current lives and frame numbers."""
        ale, info, self.info = self._ale, self.info, {}
        info["lives"], info["frame_number"] = ale.lives(), ale.getFrameNumber()
        info["episode_frame_number"] = ale.getEpisodeFrameNumber()
        return info


class WrappedConsole(Console):
    """A Console that steps the user's wrappers, such as a Monitor, so that they receive every frame."""

    def play_frames(self, action: int, frame_count: int) -> float:
        total_reward = 0.0
        get_frame_number: Callable[[], int] = self._ale.getEpisodeFrameNumber
        for _ in range(0 if self.is_game_over else frame_count):
            previous_frame = get_frame_number()
            _, reward, terminated, truncated, info = self._env.step(action)
            if get_frame_number() > previous_frame + 1:
                raise ValueError(f"a wrapper in {self._env} skips frames already; remove that wrapper")
            total_reward, self._end_flags = total_reward + float(reward), (bool(terminated), bool(truncated))
            self.info |= info
            if terminated or truncated:
                self.is_game_over = True
                break
        return total_reward

    def get_end_flags(self) -> tuple[bool, bool]:
        return self._end_flags


def create_console(env: gym.Env, options: Options) -> Console:
    """Configure `env` to advance one frame per step, with the `options` that the emulator applies."""
    ale_env: AtariEnv = getattr(env, "unwrapped", None)
    if not hasattr(ale_env, "ale"):
        raise ValueError(f"AtariWrapper needs an env of ale-py, not {env!r}; make_atari takes a game's name")
    if not isinstance(env.action_space, gym.spaces.Discrete) or env.action_space != ale_env.action_space:
        raise ValueError(f"AtariWrapper needs the game's own Discrete actions, not {env.action_space}")
    if ale_env._obs_type == "ram" or ale_env.sound_obs:
        raise ValueError("AtariWrapper observes only the screen; remove obs_type='ram' and sound_obs")
    is_direct, layer = True, env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, gym.ObservationWrapper) or layer.observation_space != ale_env.observation_space:
            name = type(layer).__name__
            raise ValueError(
                f"AtariWrapper reads the emulator's screen, so {name} must go outside it or be removed"
            )
        is_direct, layer = is_direct and type(layer) in (OrderEnforcing, PassiveEnvChecker), layer.env

    ale_env._frameskip = 1
    ale, changed = ale_env.ale, False
    if options.sticky is not None and abs(ale.getFloat("repeat_action_probability") - options.sticky) > 1e-6:
        ale.setFloat("repeat_action_probability", options.sticky)
        changed = True
    if options.max_frames not in (None, ale.getInt("max_num_frames_per_episode")):
        ale.setInt("max_num_frames_per_episode", options.max_frames)
        changed = True
    if changed:
        ale_env.load_game()  # The emulator reads its settings only when it loads a game.
    # A subclass of ale-py's env may have a `step` of its own.
    has_default_step = type(ale_env).step.__module__ == "ale_py.env"
    return Console(env) if is_direct and has_default_step else WrappedConsole(env)
