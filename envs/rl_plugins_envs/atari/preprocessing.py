"""The preprocessing of Mnih et al. (2015), as the wrapper that all of the package's Atari envs use."""

import functools
import operator
import time
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rl_plugins_envs.atari import games
from rl_plugins_envs.atari.console import FIRE, NOOP, create_console
from rl_plugins_envs.atari.options import Options
from rl_plugins_envs.atari.screen import Screen

if TYPE_CHECKING:
    from ale_py import AtariEnv


class Preprocessing(gym.Wrapper, RecordConstructorArgs):
    """A wrapper whose episode may be one life. `info["episode"]` has the unclipped score of a whole game."""

    def __init__(self, env: gym.Env, **options: Any) -> None:
        games.register_games()
        RecordConstructorArgs.__init__(self, **options)
        self.options = config = Options.from_keywords(**options)
        self._console = create_console(env, config)
        super().__init__(env)
        ale_env: AtariEnv = env.unwrapped
        self._get_lives = ale_env.ale.lives
        self._screen = Screen(ale_env.ale, config.grayscale, config.screen_shape)
        meanings = ale_env.get_action_meanings()
        self._action_count = len(meanings)
        self._noop_action = meanings.index(NOOP) if config.noop_max and NOOP in meanings else None
        self._fire_action = meanings.index(FIRE) if config.fire and FIRE in meanings else None

        self._channel_count, *size = self._screen.shape
        self._stack = np.zeros((config.frame_stack * self._channel_count, *size), dtype=np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self._stack.shape, np.uint8)
        self.metadata = env.metadata | {"render_fps": max(round(60 / config.frame_skip), 1)}
        self._is_episode_running = self._is_between_lives = False
        self._lives, self._score, self._length = 0, 0.0, 0
        self._start_time = time.time()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Continue the game if a life has just been lost and `seed` is None. Otherwise start a new game."""
        if seed is not None or not self._is_between_lives:
            self._start_game(seed, options)
            self._latest_frame = self._screen.read_frame(pooled=False)
        self._is_episode_running, self._is_between_lives = True, False
        self._stack.reshape(-1, *self._latest_frame.shape)[:] = (
            self._latest_frame if self.options.padding == "reset" else 0
        )
        return self._push_latest_frame(), self._console.pop_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action, options, console = validate_action(action, self._action_count), self.options, self._console
        if not self._is_episode_running:
            raise gym.error.ResetNeeded("call reset before the first step, and after an episode has ended")
        reward, pooled = self._repeat_action(action)
        lives = self._get_lives()
        # Some games report 0 lives for several frames before they end.
        life_lost, self._lives = 0 < lives < self._lives, lives
        # Press FIRE here and not in `reset`, so that a game that ends meanwhile still reports its score.
        if life_lost and self._fire_action is not None and not console.is_game_over:
            fire_reward, pooled = self._repeat_action(self._fire_action)
            reward, self._lives = reward + fire_reward, self._get_lives()
        self._latest_frame = self._screen.read_frame(pooled)
        self._score, self._length = self._score + reward, self._length + 1

        info = console.pop_info()
        if console.is_game_over:
            (terminated, truncated), self._is_episode_running = console.get_end_flags(), False
            terminated |= life_lost and options.end_on_life_loss
            # The statistics of an inner Monitor take precedence.
            info["episode"] = self._finish_game() | info.get("episode", {})
        else:
            terminated, truncated = life_lost and options.end_on_life_loss, False
            self._is_episode_running, self._is_between_lives = not terminated, terminated
            if terminated:
                info["only_a_life_ended"] = True
        if options.clip_reward:
            reward = float((reward > 0) - (reward < 0))
        return self._push_latest_frame(), reward, terminated, truncated, info

    def request_new_game(self) -> None:
        """Make the next reset start a new game, even after a lost life."""
        self._is_between_lives = False

    def __reduce__(self) -> tuple:
        """Pickle the constructor's arguments. As with ale-py's env, a copy needs a reset."""
        return functools.partial(type(self), **self._saved_kwargs), (self.env,)

    def _start_game(self, seed: int | None, options: dict[str, Any] | None) -> None:
        console, self._score, self._length = self._console, 0.0, 0
        console.reset(seed, options)
        if self._noop_action is not None:
            self._score += console.play_frames(
                self._noop_action, int(self.np_random.integers(1, self.options.noop_max + 1))
            )
        if self._fire_action is not None:
            self._score += console.play_frames(self._fire_action, self.options.frame_skip)
        if console.is_game_over:  # Restart without no-ops or FIRE, which could end the game again.
            console.pop_info()
            console.reset(None, options)
            self._score = 0.0
        self._lives = self._get_lives()

    def _repeat_action(self, action: int) -> tuple[float, bool]:
        """Play `action` for `frame_skip` frames. Return the reward, and whether to max-pool the frame."""
        console, skip = self._console, self.options.frame_skip
        reward = console.play_frames(action, skip - 1)
        if pooled := (self.options.max_pool and skip > 1 and not console.is_game_over):
            self._screen.store_previous_screen()
        return reward + console.play_frames(action, 1), pooled

    def _push_latest_frame(self) -> np.ndarray:
        """Shift the latest frame into the stack, and return a copy of the stack."""
        self._stack[: -self._channel_count] = self._stack[self._channel_count :]
        self._stack[-self._channel_count :] = self._latest_frame
        return self._stack.copy()

    def _finish_game(self) -> dict[str, Any]:
        """Return the value of `info["episode"]` for the game that has ended."""
        return {"r": self._score, "l": self._length, "t": round(time.time() - self._start_time, 6)}


def validate_action(action: Any, action_count: int) -> int:
    try:
        if 0 <= (index := operator.index(action)) < action_count:
            return index
    except TypeError:
        pass
    raise ValueError(f"action must be an integer from 0 to {action_count - 1}, not {action!r}")
