"""A copy of a model file alone, in a new process, gives the env's actions through every interface."""

import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import random_spaces  # noqa: F401  It registers the env.
import rl_plugins
from probes import ROOT, run_python
from rl_plugins import PPO
from rl_plugins.cli.main import main

pytest.importorskip("onnxruntime")
BATCH_SIZE, STEPS = 16, 256
FIXTURES = ROOT / "tests" / "fixtures"
INFERENCE_SCRIPT = """
import pathlib, pickle, warnings
import onnxruntime, rl_plugins
warnings.simplefilter("ignore")
results = {}
for name, (algorithm, obs, masks) in pickle.loads(pathlib.Path("inputs.pkl").read_bytes()).items():
    model = getattr(rl_plugins, algorithm).load(f"copies/{name}.zip")
    results[name, "predict"] = model.predict(obs, deterministic=True, **masks)[0]
    rl_plugins.export_onnx(model, "policy.onnx")
    inputs = (obs if isinstance(obs, dict) else {"obs": obs}) | masks
    [results[name, "onnx"]] = onnxruntime.InferenceSession("policy.onnx").run(["action"], inputs)
    try:
        sb3_model = model.to_sb3()
    except ValueError as error:
        results[name, "to_sb3"] = str(error)
    else:
        sb3_model.save("sb3")
        results[name, "to_sb3"] = type(sb3_model).load("sb3").predict(obs, deterministic=True, **masks)[0]
pathlib.Path("results.pkl").write_bytes(pickle.dumps(results))
"""

pytestmark = pytest.mark.slow


def choose_algorithm(env, space_seed):
    """Return the name of an agent that suits `env`, and its settings."""
    rollouts = {"n_steps": 64, "n_epochs": 2}
    choices = {"PPO": rollouts, "A2C": {}, "REINFORCE": {}, "DQN": {}}
    if env.has_wrapper_attr("action_masks"):
        choices = {"MaskablePPO": rollouts, "DQN": {"masked": True}}
    elif isinstance(env.action_space, spaces.Box):
        del choices["DQN"]
    return list(choices.items())[-1 - space_seed // 3 % len(choices)]


def draw_batch(env):
    observations, masks = [], []
    for seed in range(BATCH_SIZE):
        observations.append(env.reset(seed=seed)[0])
        if env.has_wrapper_attr("action_masks"):
            masks.append(env.get_wrapper_attr("action_masks")())
    space = env.observation_space
    parts = space.keys() if isinstance(space, spaces.Dict) else [None]
    batch = {key: np.array([obs if key is None else obs[key] for obs in observations]) for key in parts}
    return batch.get(None, batch), {"action_masks": np.array(masks)} if masks else {}


def test_copied_file_gives_same_actions_through_predict_onnx_and_to_sb3(thorough):
    Path("copies").mkdir()
    inputs, expectations = {}, {}
    for space_seed in range(48 if thorough else 12):
        env = gym.make("RandomSpaces-v0", space_seed=space_seed)
        algorithm, settings = choose_algorithm(env, space_seed)
        policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
        model = getattr(rl_plugins, algorithm)(policy, env, normalize=True, seed=space_seed, **settings)
        model.learn(STEPS).save(f"copies/python-{space_seed}")
        options = (
            f"--env-arg space_seed={space_seed} --steps {STEPS} --seed {space_seed} --no-check --out run"
        )
        assignments = [f"--set={name}={value}" for name, value in settings.items()]
        assert main(["train", algorithm.lower(), "RandomSpaces-v0", *options.split(), *assignments]) == 0
        shutil.copy("run/model.zip", f"copies/train-{space_seed}.zip")
        shutil.rmtree("run")
        obs, masks = draw_batch(env)
        actions = model.predict(obs, deterministic=True, **masks)[0]
        assert all(env.action_space.contains(action) for action in actions)
        for name in (f"python-{space_seed}", f"train-{space_seed}"):
            inputs[name], expectations[name] = (algorithm, obs, masks), (actions, env.action_space)

    Path("inputs.pkl").write_bytes(pickle.dumps(inputs))
    run_python(INFERENCE_SCRIPT)
    results = pickle.loads(Path("results.pkl").read_bytes())
    error_messages = [result for result in results.values() if isinstance(result, str)]
    print(f"{len(results)} results, of which refused:", *error_messages, sep="\n")
    assert len(results) == 3 * len(inputs)
    for (name, interface), actual in results.items():
        expected, space = expectations[name]
        if isinstance(actual, str):
            assert any(cause in actual for cause in ("no action masks", "from 0", "rounds")), name
        elif isinstance(space, spaces.Box) and interface != "predict":
            # Rounding to float32 is relative to an action's size, which may be far above its range.
            tolerance = 1e-4 * (space.high - space.low) + 3e-7 * np.abs(expected)
            assert (np.abs(actual - expected) <= tolerance).all(), (name, interface)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=f"{name}, {interface}")


@pytest.mark.parametrize("name", ["normalized-v4.zip", "normalized-sb3-v1.zip"])
def test_normalized_model_fixtures_give_recorded_actions(name):
    with np.load(FIXTURES / "normalized-v4-values.npz") as values:
        obs = {key: values[key] for key in ("linear", "price", "z")}
        actual = PPO.load(FIXTURES / name).predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(actual, values["actions"], rtol=1e-5)
