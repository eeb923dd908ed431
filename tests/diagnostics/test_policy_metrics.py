"""AdvantageCallback logs the policy's entropy, action shares and largest input."""

import pytest
import stable_baselines3 as sb3
import torch
from scipy import stats

from probes import CounterEnv
from rl_plugins import PPO, AdvantageCallback
from sb3_models import make_small_sb3_model


@pytest.mark.parametrize("algorithm", [PPO, sb3.PPO])
def test_on_policy_entropy_and_action_shares_match_policy(algorithm):
    model = algorithm(
        "MlpPolicy", CounterEnv(60), learning_rate=0, n_steps=1000, n_epochs=1, batch_size=500, seed=0
    )
    model.policy.action_net.weight.data[:], model.policy.action_net.bias.data[:] = (
        0,
        torch.tensor([0.8, 0.2]).log(),
    )
    model.learn(1000, callback := AdvantageCallback(1000))
    record = callback.history[-1]
    assert record["policy/entropy"] == pytest.approx(stats.entropy([0.8, 0.2]), abs=0.05)
    assert record["actions/top_share"] == record["actions/0"] == pytest.approx(0.8, abs=0.04)
    assert record["policy/largest_input"] == 1000 % 60


def test_off_policy_action_shares_follow_current_policy():
    dqn, sac = make_small_sb3_model("DQN", learning_rate=0), make_small_sb3_model("SAC", learning_rate=0)
    dqn.q_net.q_net[-1].bias.data[1], sac.actor.mu.bias.data[0] = 100, -100
    for model, key in ((dqn, "actions/1"), (sac, "actions/lowest")):
        model.learn(20, callback := AdvantageCallback(20))
        assert callback.history[-1][key] == callback.history[-1]["actions/top_share"] == 1
