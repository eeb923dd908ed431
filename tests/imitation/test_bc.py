import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from probes import (
    ACTIONS,
    IMAGE,
    SPACES,
    CounterEnv,
    CueMatchingEnv,
    RandomEnv,
    get_cartpole_expert_action,
    get_weights,
)
from rl_plugins import A2C, BC, DQN, REINFORCE, Demonstrations


@pytest.mark.parametrize("actions", ACTIONS.values(), ids=ACTIONS)
def test_bc_updates_match_autograd(actions, route):
    # With one step, every batch is that step.
    obs, expert_actions = np.array([[0.1, -0.5, 0.9]], np.float32), np.array([actions.sample()])
    bc = BC(
        Demonstrations((SPACES["box"], actions), obs, expert_actions),
        ent_coef=0.1,
        seed=0,
        route=route,
        device="cpu",
    )
    policy = copy.deepcopy(bc.actor.policy)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3, eps=1e-5)
    for _ in range(5):
        _, log_probability, entropy = policy.evaluate_actions(
            torch.tensor(obs), torch.tensor(expert_actions).float().flatten(min(expert_actions.ndim - 1, 1))
        )
        optimizer.zero_grad()
        (-log_probability - 0.1 * entropy).mean().backward()
        optimizer.step()
    expected = torch.cat([p.detach().ravel() for p in policy.parameters()])
    np.testing.assert_allclose(get_weights(bc.learn(5).actor), expected, atol=2e-5)
    assert bc.history[-1] == {"updates": 5, "bc/loss": pytest.approx(-log_probability.item(), rel=1e-4)}


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.A2C, A2C, REINFORCE])
def test_bc_actions_are_preserved_by_into_save_and_load(algorithm):
    obs = np.random.default_rng(0).normal(size=(300, 4))
    bc = BC(
        Demonstrations("CartPole-v1", obs, obs[:, 2] > 0), policy_kwargs={"net_arch": [16]}, seed=0
    ).learn(500)
    cloned_actions = bc.predict(obs, deterministic=True)[0]
    assert np.mean(cloned_actions == (obs[:, 2] > 0)) > 0.95
    model = bc.into(algorithm, "CartPole-v1", seed=0, **{"n_steps": 64} if algorithm is sb3.PPO else {})
    model.save("model")
    for each in (model, algorithm.load("model")):
        np.testing.assert_array_equal(each.predict(obs, deterministic=True)[0], cloned_actions)
    before = get_weights(model)
    assert (get_weights(model.learn(2000 if algorithm is REINFORCE else 64)) != before).any()
    np.testing.assert_array_equal(bc.predict(obs, deterministic=True)[0], cloned_actions)


def test_bc_clones_good_and_bad_teachers_on_compiled_route():
    for teacher, low, high in (
        (get_cartpole_expert_action, 475, 500),
        (lambda obs: 1 - get_cartpole_expert_action(obs), 0, 12),
    ):
        bc = BC(Demonstrations.record(teacher, "CartPole-v1", 10, seed=0), seed=0).learn(5000)
        assert bc.actor.route == "compiled"
        assert low <= evaluate_policy(bc, make_vec_env("CartPole-v1", seed=1), 5)[0] <= high


@pytest.mark.parametrize(
    "space", [SPACES["dict"], IMAGE, spaces.Discrete(5, start=3)], ids=["dict", "image", "shifted"]
)
def test_bc_learns_from_dict_image_and_offset_observations(space):
    cues = CueMatchingEnv(space).cues
    demos = Demonstrations((space, spaces.Discrete(2, start=-1)), cues, [-1, 0])
    bc = BC(demos, batch_size=4, seed=0).learn(60)
    assert [bc.predict(cue, deterministic=True)[0] for cue in cues] == [-1, 0]


def test_bc_holds_out_whole_episodes_and_keeps_best_weights():
    rng = np.random.default_rng(0)
    obs, random_actions = rng.normal(size=(100, 3)), rng.integers(3, size=100)
    demos = Demonstrations(RandomEnv(SPACES["box"]), obs, random_actions, episodes=np.arange(100) // 10)
    bc = BC(demos, holdout=0.3, learning_rate=0.01, seed=0).learn(1000)
    assert sorted(bc.held_out.reshape(10, 10).sum(axis=1)) == [0] * 7 + [10] * 3
    losses = [row["bc/holdout_loss"] for row in bc.history]
    assert bc.history[-1]["bc/loss"] < 0.1 < 2 * min(losses) < losses[-1]  # It has overfitted.
    holdout = (torch.tensor(values[bc.held_out]) for values in (obs, random_actions))
    _, holdout_log_probs, _ = bc.actor.policy.evaluate_actions(*holdout)
    assert -holdout_log_probs.mean().item() == pytest.approx(min(losses), rel=1e-4)


def test_bc_rejects_incompatible_algorithms_envs_and_settings():
    bc = BC(Demonstrations.record(lambda _: 0, "CartPole-v1", 1))
    for algorithm, env, message in [
        (DQN, "CartPole-v1", "ActorCriticPolicy"),
        (sb3.PPO, "Acrobot-v1", "do not match"),
        (sb3.PPO, VecNormalize(make_vec_env("CartPole-v1")), "norm_obs=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            bc.into(algorithm, env)
    shifted = CounterEnv(actions=spaces.Discrete(2, start=1))
    with pytest.raises(ValueError, match="counts actions"):
        BC(Demonstrations.record(lambda _: 1, shifted, 1)).into(sb3.PPO, shifted)
    with pytest.raises(TypeError, match="no setting gamma"):
        BC(Demonstrations.record(lambda _: 1, shifted, 1), gamma=0.5)
