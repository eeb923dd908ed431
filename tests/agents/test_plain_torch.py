"""Compare each algorithm's update with the plain torch code on its page in docs/."""

import copy
import re

import numpy as np
import pytest
import torch

from probes import ACTIONS, ROOT, SPACES, RandomEnv, get_weights, record_batches
from rl_plugins import A2C, A3C, DQN, PPO, REINFORCE
from small_models import make_small_model


def load_documented_code(page):
    """Execute the code under "The update in plain torch" in `page`, and return its namespace."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").partition("## The update in plain torch")[2]
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace := {})
    return namespace


def train_and_record(model, steps):
    """Train `model`. Return a copy of its initial policy, and the transitions as time-major tensors."""
    reference, rows = copy.deepcopy(model.policy), []

    def record_step(locals_, _):
        info, done = locals_["infos"][0], locals_["dones"][0]
        truncated = bool(done and info["TimeLimit.truncated"])
        next_obs = info["terminal_observation"] if done else locals_["new_obs"][0]
        outcome = locals_["rewards"][0], next_obs, np.float32(done and not truncated), np.float32(truncated)
        rows.append((locals_["new_obs"][0], locals_["actions"][0], *outcome))
        return True

    model.learn(steps, record_step)
    new_obs, *columns = (torch.tensor(np.array(column)) for column in zip(*rows, strict=True))
    assert columns[-1].any() and columns[-2].any()
    return reference, [torch.cat([torch.zeros(1, 3), new_obs[:-1]]), *columns]


class ZeroStartEnv(RandomEnv):
    def reset(self, **options):
        return 0 * super().reset(**options)[0], {}


def assert_weights_match(model, reference, initial_weights):
    assert np.abs(get_weights(model) - initial_weights).max() > 5e-3
    torch.testing.assert_close(model.policy.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("use_extensions", [False, True])
def test_dqn_update_matches_documented_code(route, use_extensions):
    model = make_small_model(
        DQN,
        RandomEnv(SPACES["box"]),
        route=route,
        learning_rate=0.01,
        double=use_extensions,
        prioritized=use_extensions,
    )
    reference = copy.deepcopy(model.policy)
    initial_weights = get_weights(model)
    batches = record_batches(model)
    model.target_update_interval = 1000
    model.learn(200)
    update = load_documented_code("dqn.md")["update"]
    for batch in batches:
        terminated = np.float32(batch.discounts[:, 0] == 0)
        columns = batch.obs, batch.action, batch.rewards[:, 0], batch.next_obs, terminated, batch.weight
        update(reference, *map(torch.tensor, columns), double=use_extensions)
    assert_weights_match(model, reference, initial_weights)


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "box"])
def test_a2c_update_matches_documented_code(route, actions):
    settings = {"gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.1}
    model = make_small_model(A2C, ZeroStartEnv(SPACES["box"], ACTIONS[actions]), route=route, **settings)
    initial_weights, update = get_weights(model), load_documented_code("a2c.md")["update"]
    reference, steps = train_and_record(model, 100)
    for rollout in zip(*(column.split(5) for column in steps), strict=True):
        update(reference, rollout, **settings)
    assert_weights_match(model, reference, initial_weights)


@pytest.mark.parametrize("weight", ["to_go", "episode"])
def test_reinforce_update_matches_documented_code(route, weight):
    model = make_small_model(
        REINFORCE, ZeroStartEnv(SPACES["box"]), route=route, baseline="none", weight=weight, n_episodes=3
    )
    model.policy.value_net.bias.data.zero_()
    initial_weights, update = get_weights(model), load_documented_code("reinforce.md")["update"]
    reference, (obs, actions, rewards, _, terminated, truncated) = train_and_record(model, 100)
    ends = ((terminated + truncated).nonzero()[:, 0] + 1).tolist()
    episodes = list(zip(*(column.tensor_split(ends)[:-1] for column in (obs, actions, rewards)), strict=True))
    for start_index in range(0, len(episodes) - 2, 3):
        update(reference, episodes[start_index : start_index + 3], weight=weight)
    assert_weights_match(model, reference, initial_weights)


def test_ppo_update_matches_documented_code(route):
    model = make_small_model(
        PPO, RandomEnv(SPACES["box"]), route=route, n_steps=30, batch_size=12, n_epochs=5, learning_rate=0.03
    )
    reference, initial_weights, batches = copy.deepcopy(model.policy), get_weights(model), []
    update = model.update
    model.update = lambda network, batch: batches.append(copy.deepcopy(batch)) or update(network, batch)
    assert model.learn(60).logger.name_to_value["train/clip_fraction"] > 0
    update = load_documented_code("ppo.md")["update"]
    for obs, actions, steps, *_ in batches:
        rollout_columns = (steps[name].copy() for name in ("log_prob", "advantage", "lambda_return"))
        update(reference, *map(torch.tensor, (obs, actions[:, 0], *rollout_columns)))
    assert_weights_match(model, reference, initial_weights)


def test_a3c_update_with_one_worker_matches_documented_code():
    model = make_small_model(A3C, lambda: ZeroStartEnv(SPACES["box"]))
    initial_weights = get_weights(model)
    update = load_documented_code("a3c.md")["update"]
    a2c_loss = load_documented_code("a2c.md")["a2c_loss"]
    shared, steps = train_and_record(model, 100)
    local, rollouts = copy.deepcopy(shared), zip(*(column.split(5) for column in steps), strict=True)
    for _ in range(20):
        update(shared, local, lambda policy: next(rollouts), a2c_loss)
    assert_weights_match(model, shared, initial_weights)
