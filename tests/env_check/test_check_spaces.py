"""`diagnose_env` reports each space and mask that the agents refuse, and its advice makes the env train."""

import re
import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from probes import ACTIONS, SPACES, CounterEnv, RandomEnv
from rl_plugins import PPO, FlattenAction, diagnose_env
from rl_plugins.cli import name_resolution
from rl_plugins.cli.main import main
from rl_plugins.env_check import random_rollout
from rl_plugins.env_check.space_checks import RESERVED_KEYS
from rl_plugins.policies.extractors import get_policy_name

pytestmark = pytest.mark.filterwarnings("ignore:.*length of a multi-dimensional")

BOX = spaces.Box(-1, 1, (2,))
UNSUPPORTED_ACTIONS = {
    "int8 Box": spaces.Box(-1, 1, (3,), np.int8),
    "wide integer Box": spaces.Box(0, 1000, (2,), np.int64),
    "float16 Box": spaces.Box(-1, 1, (2,), np.float16),
    "2-D MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    "2-D MultiBinary": spaces.MultiBinary((2, 2)),
    "discrete Dict": spaces.Dict(gear=spaces.Discrete(3, start=-1), lights=spaces.MultiBinary(2)),
    "mixed Tuple": spaces.Tuple((spaces.Discrete(3), spaces.Dict(force=BOX))),
}
UNSUPPORTED_OBSERVATIONS = {
    "Tuple": spaces.Tuple((spaces.Discrete(3), BOX)),
    "scalar Box": spaces.Box(-1, 1, ()),
    "2-D MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "nested Dict": spaces.Dict(arm=spaces.Dict(angle=BOX)),
    "Text entry": spaces.Dict(direction=spaces.Discrete(4), mission=spaces.Text(8)),
    "Text and nested entries": spaces.Dict(arm=spaces.Dict(angle=BOX), mission=spaces.Text(8)),
    "key with a dot": spaces.Dict({"arm.angle": BOX}),
    "reserved key": spaces.Dict({"values": BOX}),
}


@pytest.fixture(autouse=True)
def limit_rollout_length(monkeypatch):
    monkeypatch.setattr(random_rollout, "MAX_STEPS", 60)


def get_findings(env):
    return {finding.kind: finding for finding in diagnose_env(env, seconds=60)}


def build_ppo(env):
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "route": "torch", "seed": 0}
    return PPO(get_policy_name(env.observation_space), env, **options)


@pytest.mark.parametrize("name", UNSUPPORTED_ACTIONS)
def test_unsupported_action_space_is_reported_and_trains_with_the_wrapper(name):
    env = CounterEnv(actions=UNSUPPORTED_ACTIONS[name])
    with pytest.raises(ValueError, match="actions of"):
        build_ppo(env)
    assert "FlattenAction" in get_findings(env)["action space"].advice
    assert "action space" not in get_findings(FlattenAction(env))
    env.received.clear()
    build_ppo(FlattenAction(env)).learn(8)
    assert len(env.received) == 8 and all(map(env.action_space.contains, env.received))


@pytest.mark.parametrize("name", ["int8 Box", "2-D MultiDiscrete", "2-D MultiBinary", "discrete Dict"])
def test_flatten_action_maps_categories_one_to_one(name):
    env = FlattenAction(CounterEnv(actions=(space := UNSUPPORTED_ACTIONS[name])))
    actions = [env.action(np.array(index)) for index in np.ndindex(*env.action_space.nvec)]
    expected_count = {"int8 Box": 27, "2-D MultiDiscrete": 48, "2-D MultiBinary": 16, "discrete Dict": 12}[
        name
    ]
    assert len(actions) == len(set(map(repr, actions))) == expected_count
    assert all(map(space.contains, actions))


def test_flatten_action_rounds_the_integer_entries_of_a_mixed_space():
    env = FlattenAction(CounterEnv(actions=UNSUPPORTED_ACTIONS["mixed Tuple"]))
    assert env.action_space == spaces.Box(np.float32([-0.5, -1, -1]), np.float32([2.5, 1, 1]))
    for value, expected in ((-0.5, 0), (0.6, 1), (1.4, 1), (2.5, 2)):
        choice, rest = env.action(np.float32([value, 0.25, -1]))
        assert (choice, rest["force"].tolist()) == (expected, [0.25, -1])


@pytest.mark.parametrize("name", UNSUPPORTED_OBSERVATIONS)
def test_unsupported_observation_space_is_reported_and_trains_with_the_advice(name, monkeypatch):
    env = RandomEnv(UNSUPPORTED_OBSERVATIONS[name])
    with pytest.raises((ValueError, KeyError)):
        build_ppo(env)
    code, option = re.findall("`(.*?)`", get_findings(env)["observation space"].advice)
    wrapped_env = eval(code.removeprefix("env = "), {"gym": gym, "env": env})
    assert "observation space" not in get_findings(wrapped_env)
    assert build_ppo(wrapped_env).learn(8).num_timesteps == 8
    monkeypatch.setitem(gym.registry, "Odd-v0", gym.envs.registration.EnvSpec("Odd-v0", lambda: env))
    command_env = name_resolution.make_env("Odd-v0", {}, shlex.split(option)[1:])
    assert command_env.observation_space == wrapped_env.observation_space


def test_evidence_names_only_the_unsupported_dict_entry():
    evidence = get_findings(RandomEnv(UNSUPPORTED_OBSERVATIONS["Text entry"]))["observation space"].evidence
    assert evidence.startswith("obs['mission'] has the space Text") and "direction" not in evidence


def test_train_command_names_the_entry_and_takes_the_recommended_wrappers(monkeypatch, capsys):
    def make_env():
        env = RandomEnv(UNSUPPORTED_OBSERVATIONS["Text entry"], UNSUPPORTED_ACTIONS["int8 Box"])
        return gym.wrappers.TimeLimit(env, 5)

    monkeypatch.setitem(gym.registry, "Odd-v0", gym.envs.registration.EnvSpec("Odd-v0", make_env))
    command = shlex.split("train ppo Odd-v0 --steps 64 --set n_steps=64 route=torch --no-check --out run")
    assert main(command) == 1 and "mission" in capsys.readouterr().err
    assert main([*command, "--wrapper", "FilterObservation(['direction'])", "FlattenAction"]) == 0


def test_spaces_without_numbers_need_a_custom_wrapper():
    findings = get_findings(CounterEnv(actions=spaces.Text(3))) | get_findings(RandomEnv(spaces.Text(3)))
    assert "gym.ActionWrapper" in findings["action space"].advice
    assert "gym.ObservationWrapper" in findings["observation space"].advice
    with pytest.raises(ValueError, match="FlattenAction got the action space Text"):
        FlattenAction(CounterEnv(actions=spaces.Text(3)))


def test_supported_spaces_are_not_reported():
    envs = [*map(RandomEnv, SPACES.values()), *(CounterEnv(actions=space) for space in ACTIONS.values())]
    for env in envs:
        assert get_findings(env).keys().isdisjoint({"observation space", "action space"})


def test_torch_refuses_every_reserved_key():
    for key in RESERVED_KEYS:
        with pytest.raises(KeyError):
            torch.nn.ModuleDict({key: torch.nn.Flatten()})


def make_masked_env(action_space, get_mask):
    env = CounterEnv(actions=action_space)
    env.action_masks = lambda: get_mask(env.count)
    return env


@pytest.mark.parametrize(
    ("action_space", "get_mask", "evidence"),
    [
        (BOX, lambda count: [True, True], "is continuous"),
        (spaces.Discrete(3), lambda count: [True, True], "returned 2 entries of bool; expected 3"),
        (spaces.Discrete(2), lambda count: [count < 2, False], "allowed no action"),
        (spaces.Discrete(1), lambda count: None, "entries of object"),
    ],
)
def test_unusable_action_masks_are_a_finding(action_space, get_mask, evidence):
    diagnosis = diagnose_env(make_masked_env(action_space, get_mask), seconds=60)
    assert diagnosis[0].kind == "action masks" and evidence in diagnosis[0].evidence
    assert evidence in str(diagnosis) and "found nothing" not in str(diagnosis)


def test_masks_are_kept_for_an_action_space_that_needs_flattening():
    env = make_masked_env(spaces.MultiDiscrete([[2], [2]]), lambda count: [False, True, True, False])
    assert "action masks" not in get_findings(env)
    assert {str(action.tolist()) for action in env.received} == {"[[1], [0]]"}
