"""The collectors for VecNormalize, VecFrameStack and VecMonitor, compared with SB3's wrappers."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize, unwrap_vec_normalize

from rl_plugins import DQN, MaskablePPO
from rl_plugins.experience.collectors.factory import make_collector
from rl_plugins.experience.sb3_wrappers.vec_frame_stack import VecFrameStackCollector
from rl_plugins.experience.sb3_wrappers.vec_normalize_kernels import VecNormalizeCollector
from rl_plugins.experience.sb3_wrappers.vec_normalize_state import get_moments

SETTING_STRATEGIES = {
    **dict.fromkeys(("training", "norm_obs", "norm_reward"), st.booleans()),
    **dict.fromkeys(("clip_obs", "clip_reward"), st.sampled_from([0.5, 10])),
    "gamma": st.sampled_from([0.5, 1]),
}


def wrap_in_raw_units(env, dtype, is_dict):
    space = gym.spaces.Box(-np.inf, np.inf, (4,), dtype)
    env = gym.wrappers.TransformObservation(env, lambda obs: (100 * obs + 30).astype(dtype), space)
    if is_dict:
        parts = gym.spaces.Dict(scaled=space, left=space, side=gym.spaces.Discrete(2), too=space)
        split = lambda obs: {"scaled": obs, "left": -obs, "side": int(obs[2] > 30), "too": 2 * obs}  # noqa: E731
        env = gym.wrappers.TransformObservation(env, split, parts)
    return gym.wrappers.TransformReward(gym.wrappers.TimeLimit(env, 14), lambda reward: 50 * reward)


def make_raw_vec_env(n_envs, dtype, is_dict=False):
    options = {"dtype": dtype, "is_dict": is_dict}
    return make_vec_env(
        "CartPole-v1", n_envs, seed=0, wrapper_class=wrap_in_raw_units, wrapper_kwargs=options
    )


def stack_frames(venv):
    return VecFrameStack(venv, 3)


PIPELINES = {
    "flat": lambda *args: VecNormalize(make_raw_vec_env(*args)),
    "monitored": lambda *args: VecNormalize(VecMonitor(make_raw_vec_env(*args))),
    "dict": lambda *args: VecNormalize(make_raw_vec_env(*args, True), norm_obs_keys=["too", "scaled"]),
    "rewards": lambda n, _: VecNormalize(make_raw_vec_env(n, np.float32), norm_obs=False),
    "stack inside": lambda *args: VecNormalize(stack_frames(make_raw_vec_env(*args))),
    "stack outside": lambda *args: stack_frames(VecNormalize(make_raw_vec_env(*args))),
    "stack": lambda *args: stack_frames(make_raw_vec_env(*args)),
}


def get_wrapper_state(venv):
    if isinstance(venv, VecFrameStack):
        return [venv.stacked_obs.stacked_obs, *get_wrapper_state(venv.venv)]
    if not isinstance(venv, VecNormalize):
        return []
    moments = [vars(each) for each in get_moments(venv).values()]
    return [
        moments,
        venv.returns,
        venv.get_original_obs(),
        venv.get_original_reward(),
        *get_wrapper_state(venv.venv),
    ]


def flatten_tree(tree):
    if isinstance(tree, dict):
        return flatten_tree([tree[key] for key in sorted(tree)])
    return [leaf for part in tree for leaf in flatten_tree(part)] if isinstance(tree, list) else [tree]


def assert_trees_close(actual, expected):
    for actual_leaf, expected_leaf in zip(flatten_tree(actual), flatten_tree(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-4)
        assert (
            type(actual_leaf) is type(expected_leaf)
            and np.asarray(actual_leaf).dtype == np.asarray(expected_leaf).dtype
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", PIPELINES)
@settings(max_examples=5)
@given(
    st.fixed_dictionaries(SETTING_STRATEGIES),
    st.sampled_from([1, 5]),
    st.sampled_from([np.float32, np.float64]),
)
def test_collector_step_and_state_match_the_sb3_wrappers(name, new_settings, n_envs, dtype):
    actual_env, expected_env = (PIPELINES[name](n_envs, dtype) for _ in range(2))
    collector, rng = make_collector(actual_env, raw=False), np.random.default_rng(0)
    assert type(collector) in (VecNormalizeCollector, VecFrameStackCollector)
    assert_trees_close(collector.reset(0), previous := copy.deepcopy(expected_env.reset()))
    for t in range(30):
        for venv in (
            map(unwrap_vec_normalize, (actual_env, expected_env)) if t == 15 and name != "stack" else ()
        ):
            vars(venv).update(new_settings | ({"norm_obs": False} if name == "rewards" else {}))
        old_arrays = flatten_tree(get_wrapper_state(actual_env)) if t else []
        copies = copy.deepcopy(old_arrays)
        collector.actions[:] = actions = rng.integers(2, size=n_envs)
        collector.step(t)
        (*actual, infos), (*expected, expected_infos) = (
            collector.get_step_result(),
            expected_env.step(actions),
        )
        final_obs = [
            [info.get("terminal_observation", 0) for info in each] for each in (infos, expected_infos)
        ]
        assert_trees_close(
            [*actual, final_obs[0], get_wrapper_state(actual_env)],
            [*expected, final_obs[1], get_wrapper_state(expected_env)],
        )
        np.testing.assert_equal(old_arrays, copies)  # The wrappers' old arrays were not modified.

        layout, rows = collector.layout, collector.layout.allocate_rows(n_envs)
        layout.make_writer(rows)[:] = previous
        np.testing.assert_allclose(collector.transitions.obs, rows, rtol=1e-4, atol=1e-4)
        layout.make_writer(rows)[:] = previous = expected[0]
        for env in np.flatnonzero(expected[2]):
            layout.make_writer(rows)[env] = final_obs[1][env]
        np.testing.assert_allclose(collector.transitions.next_obs, rows, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["flat", "dict", "rewards"])
def test_replay_normalization_kernels_match_vec_normalize(name, dtype):
    weights = []
    for is_unmodified in (True, False):
        policy, venv = "MultiInputPolicy" if name == "dict" else "MlpPolicy", PIPELINES[name](1, dtype)
        model = DQN(policy, venv, learning_starts=20, seed=0)
        if not is_unmodified:
            venv.normalize_reward = venv.normalize_reward
        model.learn(200)
        assert (type(model._collector) is VecNormalizeCollector) == is_unmodified
        weights.append(model.policy.parameters_to_vector())
    np.testing.assert_allclose(*weights, atol=1e-5)


def make_masked_vec_env():
    return make_vec_env(
        "CartPole-v1", 2, wrapper_class=lambda env: ActionMasker(env, lambda _: [True, False])
    )


@pytest.mark.parametrize("wrapper", [VecNormalize, stack_frames])
def test_masks_pass_through_wrappers_and_are_cleared_by_each_step(wrapper):
    model = MaskablePPO("MlpPolicy", wrapper(make_masked_vec_env()), n_steps=32, n_epochs=1, seed=0).learn(1)
    assert not model.rollout_buffer.actions.any()
    assert model.learn(1, reset_num_timesteps=False, use_masking=False).rollout_buffer.actions.any()

    replay = DQN("MlpPolicy", wrapper(make_masked_vec_env()), masked=True).learn(60)._replay.buffer
    steps = replay.transitions
    illegal, is_non_terminal = replay.layout.get_illegal_view(steps.next_obs)[:60], steps.terminated[:60] == 0
    assert not steps.action.any() and illegal[:, 1].tolist() == is_non_terminal.tolist()


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_vec_monitor_collector_matches_vec_monitor_counters_and_file(tmp_path):
    actual_env, expected_env = (
        VecMonitor(make_vec_env("CartPole-v1", 3, seed=0), str(tmp_path / name)) for name in "ab"
    )
    collector = make_collector(actual_env, raw=False)
    collector.reset(0), expected_env.reset()
    for t, actions in enumerate(np.random.default_rng(0).integers(2, size=(60, 3))):
        collector.actions[:] = actions
        collector.step(t)
        info_lists = collector.get_step_result()[3], expected_env.step(actions)[3]
        np.testing.assert_equal(
            *([info.get("episode", {}) | {"t": 0} for info in infos] for infos in info_lists)
        )
        for name in ("episode_returns", "episode_lengths", "episode_count"):
            np.testing.assert_equal(getattr(actual_env, name), getattr(expected_env, name))
    written = [
        np.loadtxt(tmp_path / f"{name}.monitor.csv", delimiter=",", skiprows=2)[:, :2] for name in "ab"
    ]
    np.testing.assert_equal(*written)
    assert len(written[0]) == actual_env.episode_count > 3
