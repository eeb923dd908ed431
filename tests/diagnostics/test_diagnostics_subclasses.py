"""The callbacks never log a parent class's target as that of a subclass with its own update."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

from rl_plugins import A2C, DQN, ReplayCritic, TDErrorCallback, critic_for
from sb3_models import make_diagnostic_callbacks

TARGET = 100.0


def define_constant_target_dqn():
    """Return a new class at each call, since registering an adapter cannot be undone."""

    class ConstantTargetDQN(DQN):
        def update(self, online, target, batch):
            rows = range(len(batch.obs))
            q, grad_q = np.zeros((2, len(rows), 2), np.float32)
            online.forward(batch.obs, out=q)
            batch.td_error[:] = TARGET - q[rows, batch.action]
            grad_q[rows, batch.action] = -batch.td_error / len(rows)
            online.backward(grad_q)
            online.step()
            self.mean_error = float(batch.td_error.mean())
            return self.mean_error

    return ConstantTargetDQN


@pytest.mark.parametrize("index", range(3))
def test_subclass_with_its_own_update_is_refused_before_any_step(index):
    model = define_constant_target_dqn()("MlpPolicy", "CartPole-v1")
    with pytest.raises(ValueError, match=r"ConstantTargetDQN replaces update.*critic_for"):
        model.learn(10, make_diagnostic_callbacks()[index])
    assert model.num_timesteps == 0


def test_registered_adapter_gives_the_subclass_its_own_td_error():
    cls = define_constant_target_dqn()

    @critic_for.register(cls)
    class ConstantTargetCritic(ReplayCritic):
        def state_values(self, obs):
            return self.model.q_net(obs).amax(1)

        def action_values(self, obs, actions):
            return self.model.q_net(obs).gather(1, actions.long())[:, 0]

        def targets(self, batch, next_values):
            return torch.full_like(batch.rewards, TARGET)

        def next_values(self, batch):
            return batch.rewards

    model = cls("MlpPolicy", "CartPole-v1", seed=0).learn(200, callbacks := make_diagnostic_callbacks(200))
    assert callbacks[0].history[-1]["td/error_mean"] == pytest.approx(model.mean_error, rel=0.01)
    assert callbacks[2].history[-1]["calibration/realised"] > 1


@pytest.mark.parametrize(
    ("parent", "env_id"), [(DQN, "CartPole-v1"), (sb3.DQN, "CartPole-v1"), (sb3.DDPG, "Pendulum-v1")]
)
def test_subclass_with_its_own_train_can_adopt_its_parents_adapter(parent, env_id):
    class Subclass(parent):
        def train(self, *arguments, **options):
            super().train(*arguments, **options)

    def get_history(cls):
        options = {"learning_starts": 15, "buffer_size": 50, "policy_kwargs": {"net_arch": [4]}, "seed": 0}
        cls("MlpPolicy", env_id, **options).learn(20, callback := TDErrorCallback(20))
        return callback.history

    with pytest.raises(ValueError, match="Subclass replaces train"):
        get_history(Subclass)
    critic_for.register(Subclass, critic_for.dispatch(parent))
    assert get_history(Subclass) == [pytest.approx(record, rel=1e-4) for record in get_history(parent)]


def test_on_policy_subclass_is_served_from_its_own_rollouts():
    class ZeroAdvantageA2C(A2C):
        def update(self, actor_critic, batch):
            batch.steps["advantage"] = 0
            return super().update(actor_critic, batch)

    histories = []
    for cls in (A2C, ZeroAdvantageA2C):
        cls("MlpPolicy", "CartPole-v1", learning_rate=0, seed=0).learn(
            20, callbacks := make_diagnostic_callbacks(20)
        )
        histories.append([callback.history for callback in callbacks])
    assert histories[0] == histories[1]
