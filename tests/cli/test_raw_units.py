"""Training and cloning on envs whose observations, actions and rewards are in raw units."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from torch import nn

from probes import CounterEnv, get_weights
from raw_envs import Boiler, Inventory, Loading
from rl_plugins import A2C, BC, DQN, GAIL, PPO, Demonstrations, MaskablePPO, state_values
from rl_plugins.cli import scoring
from rl_plugins.cli.main import main
from rl_plugins.env_check import random_rollout


@pytest.fixture(autouse=True)
def limit_rollout_length(monkeypatch):
    monkeypatch.setattr(random_rollout, "MAX_STEPS", 600)


@pytest.fixture
def run_cli(capsys):
    def run_and_capture(line):
        status, output = main(line.split()), capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run_and_capture


def parse_return(output):
    return float(output.split("mean return ")[1].split()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "min_return"), [("ppo", 55_000), ("a2c", 45_000), ("dqn", 35_000)])
def test_train_learns_an_env_in_raw_units_with_default_options(run_cli, algorithm, min_return):
    """A random policy scores −75,000, and a simple rule 62,000."""
    output = run_cli(f"train {algorithm} raw_envs:Inventory-v0 --steps 4e4 --out run")
    assert "random policy scores" in output and "normalising takes care" in output
    assert parse_return(run_cli("eval run --import raw_envs")) > min_return


def test_all_commands_apply_the_rescaling_of_wide_action_bounds(run_cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_cli("train ppo Boiler-v0 --steps 2048 --out run --eval-every 1000 --eval-episodes 2")
    run_cli("train --resume run --steps 4096")
    recorded = run_cli("record run --episodes 10 --out demos.zip")
    assert f"mean return of {parse_return(run_cli('eval run')):.1f}"[:-3] in recorded
    run_cli("export run")
    demos = Demonstrations.load("demos.zip", "Boiler-v0")
    [actions] = onnxruntime.InferenceSession("run/model.onnx").run(None, {"obs": demos.observations})
    np.testing.assert_allclose(actions, demos.actions, rtol=1e-4)
    assert actions[:, 0].mean() > 500


def test_train_applies_the_action_masks_of_a_dict_env(run_cli):
    run_cli("train ppo Loading-v0 --steps 64 --out a --no-check --set n_steps=64")
    run_cli("train ppo --resume a --steps 128")
    run_cli("train dqn Loading-v0 --steps 200 --out b --no-check")
    assert MaskablePPO.load("a/model").normalizer.keys == ["kilograms", "fees", "room"]
    assert DQN.load("b/model").masked and "mean return" in run_cli("eval b --episodes 1")


def test_resume_keeps_the_best_model(run_cli, monkeypatch):
    scores = iter([1, 5, 2, 3, 4, 4, 0])
    monkeypatch.setattr(scoring, "compute_score", lambda *_: next(scores))
    run_cli("train a2c CartPole-v1 --steps 160 --n-envs 1 --eval-every 80 --out run --set n_steps=5")
    run_cli("train --resume run --steps 320")
    assert A2C.load("run/best_model").num_timesteps == 80 and next(scores, None) is None


def test_config_resolves_classes_and_wrappers_and_run_json_reproduces_the_run(run_cli, capsys):
    Path("parts.py").write_text(
        "import gymnasium as gym, torch\nclass Soft(torch.nn.Softsign): pass\n"
        "class Half(gym.RewardWrapper):\n    def reward(self, reward): return reward / 2"
    )
    Path("mine.toml").write_text("""
algorithm = "a2c"
env = "CartPole-v1"
steps = 200
wrappers = ["TimeLimit(max_episode_steps=5)", "parts:Half"]
[settings]
gamma = 0.5
policy_kwargs = { activation_fn = "parts:Soft", optimizer_class = "AdamW", net_arch = [8] }
""")
    assert main(["train", "--config", "mine.toml"]) == 1 and "--import parts" in capsys.readouterr().err
    run_cli("train --config mine.toml --import parts --set ent_coef=0.1 --seed 3 --out a")
    run_cli("train --config a/run.json --import parts --out b")
    first, second = (A2C.load(f"{name}/model") for name in "ab")
    assert (
        np.array_equal(get_weights(first), get_weights(second))
        and type(second.policy.optimizer) is torch.optim.AdamW
    )
    assert (second.gamma, second.ent_coef, second.seed) == (0.5, 0.1, 3)
    assert parse_return(run_cli("eval b --import parts")) == 2.5
    assert main(["eval", "b"]) == 1 and "--import parts" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["dict(activation_fn=nn.ELU,net_arch=[8])", "{'activation_fn':'ELU'}"])
def test_set_resolves_a_class_name(run_cli, text):
    run_cli(f"train dqn CartPole-v1 --steps 8 --out run --set policy_kwargs={text}")
    assert DQN.load("run/model").policy.activation_fn is nn.ELU
    assert json.loads(Path("run/run.json").read_text())["settings"]["policy_kwargs"][
        "activation_fn"
    ].endswith("ELU")


def record_expert_episodes(env_class, episode_count=40):
    return Demonstrations.record(
        env_class.select_expert_action, gym.make(f"{env_class.__name__}-v0"), episode_count, seed=0
    )


def test_bc_scales_its_observations_and_reports_its_accuracy(run_cli):
    record_expert_episodes(Inventory).save("demos")
    output = run_cli("imitate bc demos.zip Inventory-v0 --steps 3000 --out clone")
    accuracy, majority = (
        float(part.split("%")[0]) for part in output.split("agrees with ")[1].split("agree with ")
    )
    assert accuracy > 95 and majority < 80
    clone = A2C.load("clone/model")
    assert clone.route == "compiled"
    obs = Demonstrations.load("demos").observations
    np.testing.assert_array_equal(
        *(model.predict(obs, deterministic=True)[0] for model in (clone, clone.to_sb3()))
    )


def test_bc_gives_the_same_weights_on_both_routes_for_dict_observations():
    demos = record_expert_episodes(Loading, 5)
    compiled, eager = (BC(demos, seed=0, route=route).learn(30).actor for route in ("compiled", "torch"))
    np.testing.assert_allclose(get_weights(compiled), get_weights(eager), atol=1e-4)


@pytest.mark.parametrize("algorithm", [PPO, sb3.PPO])
def test_bc_clones_wide_actions_and_warm_up_trains_only_the_critic(algorithm):
    demos = record_expert_episodes(Boiler, 10)
    clone, obs = BC(demos, seed=0).learn(1000).learn(1000), demos.observations
    actions = clone.predict(obs, deterministic=True)[0]
    assert np.abs(actions - demos.actions)[:, 0].mean() < 50
    model = clone.into(algorithm, "Boiler-v0", gamma=0.8, seed=0, warm_up=4096)
    np.testing.assert_allclose(model.predict(obs, deterministic=True)[0], actions, atol=0.01)
    assert state_values(model, obs).mean() == pytest.approx(demos.rewards.mean() / 0.2, rel=0.1)
    assert model.num_timesteps == 0


def test_gail_actor_standardises_entries_without_usable_bounds():
    space = gym.spaces.Box(np.float32([-np.inf, 0, 0]), np.float32([np.inf, 10, 1e9]))
    obs = np.random.default_rng(0).normal([1e5, 5, 50], [1e3, 1, 10], (500, 3))
    demos = Demonstrations(
        (space, gym.spaces.Discrete(2)), obs, np.zeros(500), terminated=np.arange(500) == 499
    )
    env = CounterEnv()
    env.observation_space = space
    inputs = GAIL(demos, env).actor.policy.features_extractor(torch.tensor(obs, dtype=torch.float32))
    np.testing.assert_allclose([inputs.mean(0), inputs.std(0)], [[0, 0, 0], [1, 0.2, 1]], atol=0.05)
