"""In onnxruntime, an exported model gives `predict`'s actions for raw observations."""

import copy
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15 yet")

import rl_plugins
from probes import ACTIONS, IMAGE, SPACES, MaskedRandomEnv, get_policy_name
from rl_plugins import DQN, PPO, export_onnx
from rl_plugins.cli.main import main
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.storage.classes import find_class, get_qualified_name
from small_models import CARTPOLE, make_small_model

RAW_SPACE = spaces.Box(np.float32([0, -1, 1e3]), np.float32([6, 1, 2e5]))
OBSERVATION_SPACES = SPACES | {
    "raw": RAW_SPACE,
    "image": IMAGE,
    "clock": spaces.Box(1.7e9, 1.7e9 + 50, (2,), np.float64),
    "shifted": spaces.Discrete(4, start=-2),
    "mixed": spaces.Dict(inventory=RAW_SPACE, day=spaces.Discrete(7), camera=IMAGE),
}
ACTION_SPACES = ACTIONS | {
    "shifted": spaces.Discrete(3, start=5),
    "wide": spaces.Box(np.float32([0, -9]), np.float32([1e3, 1])),
}
SMALL_SETTINGS = {"DQN": {"buffer_size": 9}, "SAC": {"buffer_size": 9}, "TD3": {"buffer_size": 9}}


class FixedMaskEnv(MaskedRandomEnv):
    def _draw_masks(self):
        pass


def make_model(library, name, obs_name, action_name, normalize, policy=None, **settings):
    space = OBSERVATION_SPACES[obs_name]
    env = make_vec_env(lambda: FixedMaskEnv(copy.deepcopy(space), ACTION_SPACES[action_name]), 8, seed=0)
    if normalize:
        env = VecNormalize(env, clip_obs=1.5, norm_obs_keys=["inventory"] if obs_name == "mixed" else None)
        env.reset()
    policy = policy or ("CnnPolicy" if obs_name == "image" else get_policy_name(space))
    if obs_name == "image" and normalize:
        policy = "MlpPolicy"
    model = getattr(library, name)(
        policy, env, seed=0, device="cpu", **SMALL_SETTINGS.get(name, {}) | settings
    )
    if hasattr(model.policy, "action_net"):  # Its first weights are too small to reach the bounds.
        model.policy.action_net.weight.data *= 100
    return model


def assert_same_actions(model, space, path="policy.onnx", masked=False, sample_count=1000):
    space.seed(0)
    samples, rng = [space.sample() for _ in range(sample_count)], np.random.default_rng(0)
    is_dict = isinstance(space, spaces.Dict)
    raw = {key: np.array([each[key] for each in samples]) for key in space} if is_dict else np.array(samples)
    masks = {}
    if masked:
        draws = [rng.random((sample_count, size)) for size in ActionLayout(model.action_space).choice_counts]
        masks["action_masks"] = np.hstack([draw >= draw.max(1, keepdims=True) / 2 for draw in draws])
    session, inputs = onnxruntime.InferenceSession(path), (raw if is_dict else {"obs": raw}) | masks
    # VecNormalize changes an image's dtype.
    if session.get_inputs()[0].type == "tensor(float)" and not is_dict:
        inputs["obs"] = raw.astype(np.float32)
    [actual] = session.run(["action"], inputs)
    statistics = model.get_vec_normalize_env()
    expected, _ = model.predict(
        statistics.normalize_obs(raw) if statistics else raw, deterministic=True, **masks
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual.shape == expected.shape and actual.dtype == model.action_space.dtype
    assert session.run(None, {name: x[:1] for name, x in inputs.items()})[0].shape == (1, *actual.shape[1:])


def make_case(*arguments, quick=False, **settings):
    name = "-".join(getattr(each, "__name__", str(each)) for each in (*arguments, *settings))
    return pytest.param(arguments, settings, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        make_case(rl_plugins, "PPO", "mixed", "box", True, quick=True),
        make_case(rl_plugins, "MaskablePPO", "dict", "multi-discrete", False, quick=True),
        make_case(rl_plugins, "DQN", "clock", "shifted", True, masked=True, quick=True),
        make_case(sb3, "SAC", "raw", "wide", True, quick=True),
        *(make_case(rl_plugins, "PPO", obs_name, "discrete", False) for obs_name in OBSERVATION_SPACES),
        *(
            make_case(rl_plugins, "A2C", obs_name, "box", True)
            for obs_name in OBSERVATION_SPACES
            if type(OBSERVATION_SPACES[obs_name]) is spaces.Box
        ),
        *(
            make_case(rl_plugins, "PPO", "raw", action_name, normalize)
            for action_name in ACTION_SPACES
            for normalize in (False, True)
        ),
        *(
            make_case(sb3, name, "raw", "discrete", normalize)
            for name in ("DQN", "A2C", "PPO")
            for normalize in (False, True)
        ),
        *(
            make_case(sb3, name, "box", "wide", normalize)
            for name in ("PPO", "SAC", "TD3")
            for normalize in (False, True)
        ),
        make_case(sb3, "DQN", "image", "discrete", False),
        make_case(sb3, "PPO", "mixed", "multi-binary", True),
        make_case(sb3_contrib, "MaskablePPO", "raw", "multi-binary", True),
        make_case(rl_plugins, "DQN", "box", "discrete", False, policy="DuelingPolicy"),
        make_case(rl_plugins, "REINFORCE", "box", "discrete", False),
        make_case(rl_plugins, "PPO", "box", "box", False, policy=rl_plugins.BaselinePolicy),
        make_case(
            rl_plugins, "PPO", "box", "wide", False, use_sde=True, policy_kwargs={"squash_output": True}
        ),
    ],
)
def test_onnx_graph_matches_predict(arguments, settings):
    model = make_model(*arguments, **settings)
    before = torch.get_rng_state()
    export_onnx(model, "policy.onnx")
    assert torch.equal(before, torch.get_rng_state())
    assert_same_actions(
        model, OBSERVATION_SPACES[arguments[2]], masked="Maskable" in arguments[1] or "masked" in settings
    )
    assert find_class(get_qualified_name(type(model.policy))) is type(
        model.policy
    )  # and not torch's proxy for it
    assert b"site-packages" not in Path("policy.onnx").read_bytes()


def test_export_command_exports_sb3_file_and_requires_its_statistics(capsys):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    (model := sb3.TD3("MlpPolicy", env, buffer_size=9, policy_kwargs={"net_arch": [8]}).learn(9)).save("td3")
    sb3.A2C("MlpPolicy", env).learn(0).save("a2c")
    with pytest.raises(ValueError, match="learnt under VecNormalize"):
        export_onnx(sb3.A2C.load("a2c"), "policy.onnx")
    assert main(["export", "a2c.zip"]) == 1 and "--vec-normalize" in capsys.readouterr().err
    env.save("statistics.pkl")
    assert main(["export", "td3.zip", "--vec-normalize", "statistics.pkl"]) == 0
    assert_same_actions(model, env.observation_space, "td3.onnx")


def test_export_rejects_models_that_graph_cannot_represent():
    class CustomPredictDQN(DQN):
        def predict(self, *arguments, **options):
            return 0, None

    for model, path, message in [
        (make_small_model(CustomPredictDQN), "policy.onnx", "its own predict"),
        (make_small_model(PPO), "model.zip", "must end in .onnx"),
        (
            make_small_model(PPO, VecFrameStack(VecNormalize(make_vec_env(CARTPOLE)), 2)),
            "policy.onnx",
            "wrapper outside",
        ),
        (sb3_contrib.RecurrentPPO("MlpLstmPolicy", CARTPOLE), "policy.onnx", "recurrent"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_onnx(model, path)
        assert not Path(path).exists()
