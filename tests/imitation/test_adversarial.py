import copy
import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from probes import (
    ACTIONS,
    IMAGE,
    ROOT,
    SPACES,
    RandomEnv,
    get_cartpole_expert_action,
    get_reward_parameters,
    get_weights,
)
from rl_plugins import A2C, AIRL, DQN, GAIL, REINFORCE, Demonstrations, LearnedReward, ModelFileError
from rl_plugins.cli.main import main
from rl_plugins.networks.custom_policies import compute_log_probs

parametrize_gail_and_airl = pytest.mark.parametrize("method", [GAIL, AIRL])


class CorridorEnv(gym.Env):
    """An env that terminates after action 1 has been taken five times. Action 0 does not move."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = self.time = 0
        return 0, {}

    def step(self, action):
        self.position, self.time = self.position + int(action), self.time + 1
        return self.position, 1.0, self.position == 5, self.time == 50, {}


def get_shortest_route_action(city):
    return int(city == 0)


@pytest.fixture(scope="module")
def cartpole_demos():
    return Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 4, seed=0)


@parametrize_gail_and_airl
@pytest.mark.parametrize(
    ("teacher", "length"),
    [(lambda _: 1, 5), (lambda position: int(position < 4), 50)],
    ids=["leaves", "stays"],
)
def test_actor_terminates_episode_only_if_teacher_does(method, teacher, length):
    learner = method(Demonstrations.record(teacher, CorridorEnv(), 10), CorridorEnv, seed=0).learn(30_000)
    assert Demonstrations.record(
        learner, CorridorEnv(), 20, deterministic=False
    ).lengths.mean() == pytest.approx(length, rel=0.15)


@parametrize_gail_and_airl
def test_dict_key_order_of_demonstrations_does_not_affect_training(method):
    parts = [("a", SPACES["box"]), ("z", spaces.Box(0, 9, (3,)))]
    space = spaces.Dict(parts)
    demos = Demonstrations.record(lambda obs: int(obs["a"][0] > 0), RandomEnv(space), 20, seed=0)
    steps = {"observations": demos.observations, "actions": demos.actions}
    steps["terminated"] = np.zeros(len(demos), bool)
    steps["episodes"] = np.repeat(np.arange(20), demos.lengths)
    same, swapped = (
        method(
            Demonstrations((spaces.Dict(order), demos.action_space), **steps),
            actor=A2C("MultiInputPolicy", RandomEnv(space), seed=0),
            round_steps=50,
            seed=0,
        ).learn(200)
        for order in (parts, parts[::-1])
    )
    assert swapped.history == same.history != []
    np.testing.assert_array_equal(get_weights(swapped.actor), get_weights(same.actor))


@parametrize_gail_and_airl
def test_actor_imitates_optimal_and_suboptimal_routes(method):
    for teacher, minutes in ((get_shortest_route_action, 860), (lambda _: 0, 990)):
        learner = method(Demonstrations.record(teacher, "TravelTD-v0", 5), "TravelTD-v0", seed=0).learn(
            30_000
        )
        assert evaluate_policy(learner, learner.actor.get_env(), 2)[0] == -minutes
        assert learner.history[-1]["imitation/true_return"] == pytest.approx(-minutes, abs=20)


@parametrize_gail_and_airl
@pytest.mark.parametrize("use_sb3_actor", [False, True])
def test_env_reward_does_not_affect_training(method, use_sb3_actor, cartpole_demos):
    def train_and_get_weights(transform_reward):
        def make_env():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1"), transform_reward)

        actor = (
            sb3.PPO("MlpPolicy", make_vec_env(make_env, 2), n_steps=64, n_epochs=1, seed=0)
            if use_sb3_actor
            else None
        )
        learner = method(
            cartpole_demos, None if use_sb3_actor else make_env, actor=actor, round_steps=128, seed=0
        ).learn(600)
        return np.concatenate([get_weights(learner.actor), get_reward_parameters(learner.reward)])

    np.testing.assert_array_equal(
        train_and_get_weights(lambda r: r),
        train_and_get_weights(lambda _: np.random.default_rng().normal(0, 100)),
    )


@parametrize_gail_and_airl
@pytest.mark.parametrize(
    ("space", "actions"),
    [("dict", "discrete"), ("box", "box"), ("discrete", "multi-binary"), ("bytes", "multi-discrete")],
)
def test_classifier_updates_match_autograd(method, space, actions):
    def make_env():
        return RandomEnv(SPACES[space], ACTIONS[actions])

    learner = method(
        Demonstrations.record(lambda _: ACTIONS[actions].sample(), make_env(), 9, seed=0), make_env, seed=0
    )
    steps, inputs = learner._expert_steps, learner.reward.inputs
    scalar_networks = [learner.reward.function, *([learner.potential] if method is AIRL else [])]
    networks = copy.deepcopy(torch.nn.ModuleList(function.module for function in scalar_networks))
    optimizer, labels = (
        torch.optim.Adam(networks.parameters(), learner.learning_rate),
        torch.arange(len(steps.obs)) % 2,
    )
    for _ in range(4):
        z = networks[0](torch.tensor(inputs(steps.obs, steps.actions)))[:, 0]
        if method is AIRL:
            h, next_h = (
                networks[1](torch.tensor(inputs(rows)))[:, 0] for rows in (steps.obs, steps.next_obs)
            )
            log_policy = compute_log_probs(learner.actor.policy, inputs.layout, steps.obs, steps.actions)
            z = (
                z
                + learner.actor.gamma * torch.tensor(1 - steps.terminated) * next_h
                - h
                - torch.tensor(log_policy)
            )
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(z, labels.float()).backward()
        optimizer.step()

        logits = learner.compute_logits(steps, training=True)
        np.testing.assert_allclose(logits, z.detach(), atol=1e-4)
        learner.update(steps, (1 / (1 + np.exp(-logits)) - labels.numpy()) / len(logits))
    assert np.ptp(scalar_networks[0](inputs(steps.obs, steps.actions))) > 1e-3


@parametrize_gail_and_airl
@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
@pytest.mark.parametrize("actor_class", [sb3.A2C, sb3_contrib.TRPO, A2C, REINFORCE])
def test_any_on_policy_actor_trains_with_callbacks_and_logs_metrics(method, actor_class, cartpole_demos):
    actor = actor_class(
        "MlpPolicy", "CartPole-v1", seed=0, **{"n_steps": 128} if actor_class is sb3_contrib.TRPO else {}
    )
    original_env, before, eval_callback = (
        actor.get_env(),
        get_weights(actor),
        EvalCallback(make_vec_env("CartPole-v1"), eval_freq=200, verbose=0),
    )
    learner = method(cartpole_demos, actor=actor, round_steps=100).learn(300, eval_callback)
    assert (learner.actor, actor.get_env()) == (actor, original_env)
    assert (get_weights(actor) != before).any()
    assert eval_callback.last_mean_reward > 5
    names = {"loss", "accuracy", "teacher_return", "actor_return", "true_return"}
    assert learner.history[-1].keys() == {"timesteps", *(f"imitation/{name}" for name in names)}
    assert learner.history[-1]["imitation/teacher_return"] > learner.history[-1]["imitation/actor_return"]


@pytest.mark.slow
def test_gail_learns_from_single_env_instance(cartpole_demos):
    gail = GAIL(cartpole_demos, gym.make("CartPole-v1"), seed=0).learn(100_000)
    assert evaluate_policy(gail, make_vec_env("CartPole-v1", 5, seed=1), 5)[0] > 200
    with pytest.raises(TypeError, match="save its actor"):
        copy.deepcopy(gail)


def test_new_dqn_learns_route_from_saved_airl_reward():
    airl = AIRL(
        Demonstrations.record(get_shortest_route_action, "TravelTD-v0", 5), "TravelTD-v0", seed=0
    ).learn(30_000)
    airl.reward.save("reward")
    reward = pickle.loads(pickle.dumps(LearnedReward.load("reward")))
    np.testing.assert_array_equal(reward([0, 0], [0, 1]), airl.reward([0, 0], [0, 1]))
    env = reward.wrap("TravelTD-v0")
    env.reset()
    assert env.step(1)[1::3] == (pytest.approx(reward([0], [1])[0], abs=1e-5), {"true_reward": -300})
    assert evaluate_policy(DQN.tuned(env, seed=1).learn(), make_vec_env("TravelTD-v0"), 1)[0] == -860


def test_reward_fixture_loads():
    reward = LearnedReward.load(ROOT / "tests" / "fixtures" / "reward-v1.zip")
    expected = json.loads((ROOT / "tests" / "fixtures" / "reward-v1-values.json").read_text())
    np.testing.assert_allclose(reward(np.eye(4), [0, 1, 0, 1]), expected, rtol=1e-4)
    with pytest.raises(ModelFileError, match="its format"):
        LearnedReward.load(ROOT / "tests" / "fixtures" / "demonstrations-v1.zip")
    with pytest.raises(ValueError, match="learned for the spaces"):
        reward.wrap("Acrobot-v1")


def test_unsupported_demonstrations_envs_and_actors_are_rejected(cartpole_demos):
    without_terminated = Demonstrations("CartPole-v1", cartpole_demos.observations, cartpole_demos.actions)
    for arguments, options, message in [
        ((without_terminated, "CartPole-v1"), {}, "give them `terminated`"),
        ((cartpole_demos, "Acrobot-v1"), {}, "the env has"),
        ((cartpole_demos,), {}, "give an env"),
        ((cartpole_demos, VecNormalize(make_vec_env("CartPole-v1"))), {}, "VecNormalize"),
        ((cartpole_demos, gym.make_vec("CartPole-v1", 2)), {}, "same-step"),
        ((cartpole_demos,), {"actor": DQN("MlpPolicy", "CartPole-v1")}, "on-policy"),
        ((cartpole_demos,), {"actor": sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1")}, "recurrent"),
        ((Demonstrations.record(lambda _: 0, RandomEnv(IMAGE), 1), RandomEnv(IMAGE)), {}, "from images"),
    ]:
        with pytest.raises(ValueError, match=message):
            AIRL(*arguments, **options)


def test_cli_records_imitates_evaluates_and_resumes(capsys):
    for command in (
        "train dqn TravelTD-v0 --out teacher",
        "record teacher --episodes 3",
        "imitate bc demonstrations.zip TravelTD-v0 --steps 500 --out bc",
        "imitate airl demonstrations.zip TravelTD-v0 --steps 3e4 --out airl --set hidden=[16]",
        "imitate maxent demonstrations.zip TravelTD-v0 --out weights.json",
    ):
        assert main(command.split()) == 0, command
    for directory in ("bc", "airl"):
        capsys.readouterr()
        assert main(["eval", directory]) == 0
        assert "mean return -860.00" in capsys.readouterr().out
        assert (
            main(["train", "--resume", directory, "--steps", "31000" if directory == "airl" else "100"]) == 0
        )
    assert LearnedReward.load("airl/reward.zip").function.widths[1:] == [16]
    assert json.loads(Path("weights.json").read_text()).keys() == {"minutes", "toll", "scenery"}

    Path("mine.csv").write_text("city;road\n0;1\n2;0\n")
    assert main("imitate bc mine.csv TravelTD-v0 --steps 9 --columns obs=city action=road".split()) == 0  # noqa: SIM905
    for command in (
        "record teacher --out demonstrations.zip",
        "imitate gail demonstrations.zip TravelTD-v0 --set x=1",
    ):
        assert main(command.split()) == 1, command
    assert [path.name for path in Path("runs").iterdir()] == ["bc-TravelTD-v0"]
