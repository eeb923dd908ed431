"""Envs in raw units with scripted experts, and wrappers that inject bugs into them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Inventory(gym.Env):
    """Order 0 to 400 units a day, which arrive the next day. Rewards are in dollars."""

    observation_space = spaces.Box(
        np.float32([0, 0, 0, 0, 0, -2e5]), np.float32([2e3, 400, 1e3, 6, 100, 2e5])
    )
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.ordered, self.sold, self.day = self.np_random.uniform(0, 300), 0, 0, 0
        self.cash, self.price = 1e5, self.np_random.uniform(18, 22)
        return self._get_observation(), {}

    def step(self, action):
        self.stock = min(self.stock + self.ordered, 2000)
        demand = self.np_random.poisson(260 if self.day % 7 > 4 else 110)
        self.sold, self.ordered, self.day = min(demand, self.stock), 100 * int(action), self.day + 1
        self.stock -= self.sold
        profit = self.price * self.sold - 12 * self.ordered - 1.5 * self.stock
        self.cash = float(np.clip(self.cash + profit, -2e5, 2e5))
        return self._get_observation(), profit, False, False, {}

    def _get_observation(self):
        return np.float32([self.stock, self.ordered, self.sold, self.day % 7, self.price, self.cash])

    @staticmethod
    def select_expert_action(obs):
        shortfall = (560 if obs[3] in (4, 5) else 380 if obs[3] in (3, 6) else 260) - obs[0] - obs[1]
        return int(np.clip(shortfall // 100, 0, 4))


class Boiler(gym.Env):
    """Heat and vent a boiler, to hold a set pressure in pascals. It bursts if that is far off."""

    observation_space = spaces.Box(np.float32([0, 1e5, 0]), np.float32([1e6, 3e5, 100]))
    action_space = spaces.Box(np.float32([0, 0]), np.float32([5000, 100]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.load = self.np_random.uniform(1.5e5, 2.5e5), self.np_random.uniform(10, 50)
        self.pressure = self.target + self.np_random.normal(0, 1e4)
        return self._get_observation(), {}

    def step(self, action):
        watts, vent = np.clip(action, 0, [5000, 100]).tolist()
        self.pressure += 4 * watts - 60 * vent - 250 * self.load + self.np_random.normal(0, 500)
        self.load = float(np.clip(self.load + self.np_random.normal(0, 2), 10, 50))
        error = abs(self.pressure - self.target)
        return self._get_observation(), 1000 - error / 60 - watts / 50, bool(error > 6e4), False, {}

    def _get_observation(self):
        return np.float32([self.pressure, self.target, self.load])

    @staticmethod
    def select_expert_action(obs):
        watts = (obs[1] - obs[0] + 250 * obs[2]) / 4
        return np.float32([np.clip(watts, 0, 5000), np.clip(-watts / 15, 0, 100)])


class Loading(gym.Env):
    """Pick one of six parcels for a van, or send it off. A parcel that does not fit is masked."""

    observation_space = spaces.Dict(
        kilograms=spaces.Box(0, 500, (6,)),
        fees=spaces.Box(0, 4000, (6,)),
        room=spaces.Box(0, 1000, (1,)),
        is_weekend=spaces.Discrete(2),
    )
    action_space = spaces.Discrete(7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.is_weekend = 1000.0, int(self.np_random.integers(2))
        return self._draw_parcels(), {}

    def step(self, action):
        if action == 6:
            self.room, fee = 1000.0, -1500.0 - 500 * self.is_weekend
        else:
            assert self.action_masks()[action]
            self.room, fee = self.room - self.kilograms[action], self.fees[action]
        return self._draw_parcels(), float(fee), False, False, {}

    def action_masks(self):
        return np.append(self.kilograms <= self.room, True)

    def _draw_parcels(self):
        self.kilograms, self.fees = self.np_random.uniform([[50], [100]], [[500], [4000]], (2, 6)).astype(
            np.float32
        )
        arrays = {
            "kilograms": self.kilograms.copy(),
            "fees": self.fees.copy(),
            "room": np.float32([self.room]),
        }
        return arrays | {"is_weekend": self.is_weekend}

    @staticmethod
    def select_expert_action(obs):
        return 6 if obs["room"][0] < 500 else int(np.argmax(obs["fees"] - 4 * obs["kilograms"]))


class Cliff(gym.Env):
    """A grid walk that rewards steps to the east. The north and south edges end the episode."""

    observation_space, action_space = spaces.MultiDiscrete([20, 9]), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.array([self.np_random.integers(20), 4])
        return self.position.copy(), {}

    def step(self, action):
        move = [(1, 0), (-1, 0), (0, 1), (0, -1)][action if self.np_random.random() > 0.1 else 0]
        self.position = (self.position + move) % (20, 9)
        return self.position.copy(), 0.2 + 0.1 * move[0], bool(self.position[1] in (0, 8)), False, {}


ENVS = {"Inventory": (Inventory, 60), "Boiler": (Boiler, 100), "Loading": (Loading, 40), "Cliff": (Cliff, 30)}
for name, (env_class, limit) in ENVS.items():
    if f"{name}-v0" not in gym.registry:
        gym.register(f"{name}-v0", env_class, max_episode_steps=limit, disable_env_checker=True)


def map_boxes(space, transform, obs):
    """Apply `transform(array, box)` to each Box of an observation."""
    if isinstance(space, spaces.Dict):
        return {key: map_boxes(subspace, transform, obs[key]) for key, subspace in space.items()}
    return transform(obs, space) if isinstance(space, spaces.Box) else obs


def rescale_observations(env, factor=1.0, dtype=np.float32):
    """Rescale each Box of the observations to the range from 0 to `factor`."""
    space = map_boxes(
        env.observation_space, lambda box, _: spaces.Box(0, factor, box.shape, dtype), env.observation_space
    )
    return gym.wrappers.TransformObservation(
        env,
        lambda obs: map_boxes(
            env.observation_space, lambda x, box: factor * (x - box.low) / (box.high - box.low), obs
        ),
        spaces.Dict(space) if isinstance(space, dict) else space,
    )


def make_bug_free_env(name):
    """Make the env `name` in units near 1, so that `diagnose_env` has no finding."""
    env = rescale_observations(gym.make(f"{name}-v0"))
    if name == "Boiler":
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env if name == "Cliff" else gym.wrappers.TransformReward(env, lambda reward: reward / 2000)


class ModifyStepResult(gym.Wrapper):
    """A wrapper that lets `modify(result, step)` edit each step's result, as a list."""

    def __init__(self, env, modify):
        super().__init__(env)
        self.modify, self.step_count = modify, 0

    def step(self, action):
        self.step_count += 1
        self.modify(result := list(self.env.step(action)), self.step_count)
        return tuple(result)


def make_rare_fault(index, corrupt):
    """Return a wrapper factory that applies `corrupt` to item `index` of every 1,777th step's result."""

    def modify_result(result, step):
        if step % 1777 == 0:
            result[index] = corrupt(result[index])

    return lambda env: ModifyStepResult(env, modify_result)


def make_observation_transform(transform):
    """Return a function that applies `transform` to an array observation, or to a Dict's "fees"."""

    def transform_observation(obs):
        return obs | {"fees": transform(obs["fees"])} if isinstance(obs, dict) else transform(obs)

    return transform_observation


class ReuseObservationBuffer(gym.ObservationWrapper):
    buffer = None

    def observation(self, obs):
        return make_observation_transform(self._copy_into_buffer)(obs)

    def _copy_into_buffer(self, array):
        self.buffer = array if self.buffer is None else self.buffer
        self.buffer[:] = array
        return self.buffer


class IgnoreSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


def report_truncation_as_termination(result, step):
    result[2:4] = result[2] or result[3], False


def make_reward_wrapper(transform):
    return lambda env: gym.wrappers.TransformReward(env, transform)


def make_action_wrapper(transform, space=None):
    return lambda env: gym.wrappers.TransformAction(env, transform, space or env.action_space)


def ignore_actions(env):
    fixed_action = {2: np.float32([0.1, 0]), 7: 6}.get(getattr(env.action_space, "n", 2), 0)
    return make_action_wrapper(lambda _: fixed_action)(env)


BOX_ENVS, TERMINATING_ENVS = ("Inventory", "Boiler", "Loading"), ("Boiler", "Cliff")
# For each bug: the kind of finding, the function that injects it, and the envs that it applies to.
BUGS = {
    "large observations": ("observation scale", lambda env: rescale_observations(env, 2e4), BOX_ENVS),
    "observations in the hundreds": (
        "observation scale",
        lambda env: rescale_observations(env, 500),
        BOX_ENVS,
    ),
    "tiny observations": ("observation scale", lambda env: rescale_observations(env, 1e-5), BOX_ENVS),
    "large rewards": ("reward scale", make_reward_wrapper(lambda reward: 2000 * reward), ENVS),
    "tiny rewards": ("reward scale", make_reward_wrapper(lambda reward: reward / 1e5), ENVS),
    "wide actions": (
        "action bounds",
        make_action_wrapper(lambda a: a / 3000, spaces.Box(-3000, 3000, (2,))),
        ["Boiler"],
    ),
    "actions off centre": (
        "action bounds",
        make_action_wrapper(lambda a: a - 21, spaces.Box(20, 22, (2,))),
        ["Boiler"],
    ),
    "low equal to high": (
        "action bounds",
        make_action_wrapper(lambda a: a, spaces.Box(np.float32([-1, 0]), np.float32([1, 0]))),
        ["Boiler"],
    ),
    "floats declared as bytes": (
        "outside space",
        lambda env: rescale_observations(env, 1, np.uint8),
        BOX_ENVS,
    ),
    "now and then out of bounds": (
        "outside space",
        make_rare_fault(0, make_observation_transform(lambda x: x + 30)),
        ENVS,
    ),
    "a wrong shape": (
        "outside space",
        make_rare_fault(0, make_observation_transform(lambda x: x[None])),
        ENVS,
    ),
    "a NaN in the observation": (
        "non-finite",
        make_rare_fault(0, make_observation_transform(lambda x: x * np.nan)),
        BOX_ENVS,
    ),
    "an infinite reward": ("non-finite", make_rare_fault(1, lambda _: -np.inf), ENVS),
    "one array": ("reused buffer", ReuseObservationBuffer, ENVS),
    "no seed": ("seed ignored", IgnoreSeed, ENVS),
    "noise from np.random": (
        "seed ignored",
        make_reward_wrapper(lambda reward: reward + np.random.normal(0, 0.01)),
        ENVS,
    ),
    "one action": ("action ignored", ignore_actions, ENVS),
    "a dead entry": ("action ignored", make_action_wrapper(lambda a: a * np.float32([1, 0])), ["Boiler"]),
    "limit as termination": (
        "time limit as termination",
        lambda env: ModifyStepResult(env, report_truncation_as_termination),
        ENVS,
    ),
    "a cost for each step": (
        "quitting pays",
        make_reward_wrapper(lambda reward: reward - 1),
        TERMINATING_ENVS,
    ),
    "no reward": ("no reward", make_reward_wrapper(lambda _: 0), ENVS),
}
