"""The callbacks' metrics match each algorithm's own loss, and an independent calculation."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from torch.nn import functional

import rl_plugins
from rl_plugins import AdvantageCallback, TDErrorCallback, critic_for, state_values
from rl_plugins.diagnostics.isolation import isolate_module
from sb3_models import (
    CONTINUOUS,
    GOAL_SPACE,
    OFF_POLICY,
    ON_POLICY,
    make_exact_travel_model,
    make_noise_vec_env,
    make_small_sb3_model,
)

SB3_OFF_POLICY = [name for name in OFF_POLICY if name != "our DQN"]
HER = {"replay_buffer_class": HerReplayBuffer}
CASES = {
    **{name: (name, {}, {}) for name in SB3_OFF_POLICY},
    **{
        f"{n}, n-step, normalised": (n, {"n_envs": 2, "normalize": True}, {"n_steps": 3})
        for n in SB3_OFF_POLICY
    },
    **{f"{name}, HER": (name, {"space": GOAL_SPACE}, HER) for name in SB3_OFF_POLICY if name != "CrossQ"},
    **{f"{name}, gSDE": (name, {}, {"use_sde": True}) for name in ("SAC", "TQC", "CrossQ")},
    "SAC, fixed entropy, three critics": ("SAC", {}, {"ent_coef": 0.3, "policy_kwargs": {"n_critics": 3}}),
}


@pytest.fixture
def fixed_noise(monkeypatch):
    """Make every normal draw of a given shape return the same numbers."""
    normal = torch.Tensor.normal_

    def fill_normal(tensor, mean=0, std=1):
        return normal(tensor, mean, std, generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr(torch.Tensor, "normal_", fill_normal)


def take_records(model, *callbacks):
    """Return the merged records of `callbacks` for `model`, without training it."""
    learn_locals = {}
    for callback in callbacks:
        callback.init_callback(model)
        callback.on_training_start(learn_locals, {})
    for callback in callbacks:
        callback.on_training_end()
    return {key: value for callback in callbacks for key, value in callback.history[-1].items()}


@pytest.mark.parametrize("case", CASES)
def test_off_policy_errors_reproduce_the_algorithms_own_loss(case, request):
    name, env, settings = CASES[case]
    model = make_small_sb3_model(
        name, make_noise_vec_env(name, **env), learning_rate=0.02, gamma=0.9, **settings
    ).learn(100)
    batch = model.replay_buffer.sample(32, env=model.get_vec_normalize_env())
    model.replay_buffer.sample = lambda *_, **__: batch
    request.getfixturevalue("fixed_noise")

    record = take_records(model, TDErrorCallback(), AdvantageCallback())
    with isolate_module(model.policy):
        predictions, targets = critic_for(model).loss_inputs(batch)
        baseline = critic_for(model).state_values(batch.observations)
    model.train(gradient_steps=1, batch_size=32)
    loss = model.logger.name_to_value["train/critic_loss" if name in CONTINUOUS else "train/loss"]

    if name == "DQN":
        recomputed_loss = functional.smooth_l1_loss(predictions, targets)
    elif name == "QRDQN":
        recomputed_loss = quantile_huber_loss(predictions[:, 0], targets, sum_over_quantiles=True)
    elif name == "TQC":
        recomputed_loss = quantile_huber_loss(predictions, targets[:, None], sum_over_quantiles=False)
    else:
        mean_square = record["td/error_mean"] ** 2 + record["td/error_std"] ** 2
        recomputed_loss = mean_square * model.critic.n_critics * (1 if name in ("TD3", "DDPG") else 0.5)
    assert float(recomputed_loss) == pytest.approx(loss, rel=1e-5)

    errors = targets.mean(1, keepdim=True) - (predictions.mean(2) if predictions.ndim == 3 else predictions)
    expected = {
        "td/error_mean": errors.mean(),
        "td/error_abs": errors.abs().mean(),
        "td/error_std": errors.std(correction=0),
        "td/value": predictions.mean(),
        "td/target": targets.mean(),
        "advantage/mean": targets.mean() - baseline.mean(),
        "advantage/positive_share": (targets.mean(1) > baseline).float().mean(),
    }
    for key, value in expected.items():
        assert record[key] == pytest.approx(value.item(), abs=1e-5), key


@pytest.mark.parametrize("settings", [{}, {"double": True}, {"n_steps": 3}, HER], ids=str)
def test_our_dqn_errors_reproduce_its_loss(settings, route):
    env = make_noise_vec_env("our DQN", n_envs=2, normalize=True, space=GOAL_SPACE)
    model = make_small_sb3_model("our DQN", env, route=route, learning_rate=0.02, **settings).learn(200)
    # With a single transition to draw, every batch is the same.
    if settings is HER:
        batch = model.replay_buffer.sample(16, env=env)
        model.replay_buffer.sample = lambda *_, **__: batch
    for _ in range(1 if settings is HER else 10):
        if settings is not HER:
            model.replay_buffer.reset()
            obs, next_obs = ({key: np.random.rand(1, 3) for key in GOAL_SPACE} for _ in range(2))
            model.replay_buffer.add(obs, next_obs, [1], [30.0], [False], [{}])
            vars(model)["n_envs"] = 1
        record = take_records(model, TDErrorCallback())
        with isolate_module(model.policy):
            inputs = critic_for(model).loss_inputs(model.replay_buffer.sample(16, env=env))
        model.train(1, 16)
        loss = model.logger.name_to_value["train/loss"]
        assert functional.smooth_l1_loss(*inputs).item() == pytest.approx(loss, rel=1e-4)
        assert record["td/error_mean"] == pytest.approx((inputs[1] - inputs[0]).mean().item(), rel=1e-4)


class ReferenceTDCallback(BaseCallback):
    """A callback that computes each TD error from the network, without the rollout buffer."""

    def __init__(self):
        super().__init__()
        self.errors, self.values, self.ended = [], [], []

    def _on_step(self):
        step, policy = self.locals, self.model.policy
        new_obs = step["new_obs"].copy()
        for env, info in enumerate(step["infos"]):
            new_obs[env] = info.get("terminal_observation", new_obs[env])
        lstm_args = (step["lstm_states"].vf, torch.zeros(len(new_obs))) if "lstm_states" in step else ()
        with torch.no_grad():
            next_values = policy.predict_values(torch.as_tensor(new_obs), *lstm_args)[:, 0].numpy()
        can_bootstrap = ~step["dones"] | [info["TimeLimit.truncated"] for info in step["infos"]]
        values = step["values"][:, 0].numpy()
        self.errors.append(step["rewards"] + self.model.gamma * can_bootstrap * next_values - values)
        self.values.append(values)
        self.ended.append(step["dones"])
        return True


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", ON_POLICY)
def test_on_policy_errors_and_advantages_match_stepwise_reference(name, normalize):
    model = make_small_sb3_model(
        name, make_noise_vec_env(name, 3, normalize), gamma=0.9, gae_lambda=0.8, learning_rate=0.02
    )
    td, advantage, reference = TDErrorCallback(120), AdvantageCallback(60), ReferenceTDCallback()
    model.learn(240, [td, reference, advantage])

    errors, values = np.array(reference.errors), np.array(reference.values)
    for record, chunk, value in zip(td.history, np.split(errors, 2), np.split(values, 2), strict=True):
        expected = [chunk.mean(), np.abs(chunk).mean(), chunk.std(), value.mean(), (value + chunk).mean()]
        assert (record.pop("normalization/reward_scale", None) is not None) == normalize
        assert list(record.values())[1:] == pytest.approx(expected, abs=1e-5)

    gae = errors.copy()
    for t in reversed(range(80)):
        if t % 20 < 19:
            gae[t] += 0.9 * 0.8 * ~reference.ended[t] * gae[t + 1]
    for record, chunk, value in zip(advantage.history, np.split(gae, 4), np.split(values, 4), strict=True):
        return_std = (chunk + value).std()
        expected = [chunk.mean(), chunk.std(), value.mean(), (chunk > 0).mean(), return_std]
        assert list(record.values())[1:7] == pytest.approx(
            [*expected, 1 - chunk.var() / return_std**2], abs=1e-5
        )


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.DQN, rl_plugins.DQN])
def test_td_error_matches_worked_example(algorithm):
    model, callback = make_exact_travel_model(algorithm, minutes=(1000, 600)), TDErrorCallback(log_freq=1)
    assert state_values(model, [0, 2]).tolist() == [-1000, -600]
    model.learn(1, callback)
    assert callback.history == [
        {
            "timesteps": 1,
            "td/error_mean": 100,
            "td/error_abs": 100,
            "td/error_std": 0,
            "td/value": -1000,
            "td/target": -900,
        }
    ]


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.DQN, rl_plugins.DQN])
def test_exact_values_have_no_td_error(algorithm):
    callback = TDErrorCallback(log_freq=20)
    make_exact_travel_model(algorithm, epsilon=0.5).learn(100, callback)
    assert [record["td/error_abs"] for record in callback.history] == [0] * 5
