"""Scripts that call `collect_rollouts` and `train` themselves, as SB3's `learn` does."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from probes import SPACES, CounterEnv, MaskedRandomEnv, get_weights
from rl_plugins import A2C, A3C, DQN, PPO, REINFORCE, AdvantageCallback, MaskablePPO, TDErrorCallback
from small_models import make_small_model


def collect_rollout(model, callback):
    """Return whether training continues."""
    if hasattr(model, "rollout_buffer"):
        return model.collect_rollouts(
            model.env, callback, model.rollout_buffer, n_rollout_steps=model.n_steps
        )
    arguments = model.env, callback, model.train_freq, model.replay_buffer
    return model.collect_rollouts(*arguments, learning_starts=model.learning_starts).continue_training


def run_custom_loop(model, total_timesteps, callback=None):
    total_timesteps, callback = model._setup_learn(total_timesteps, callback)
    callback.on_training_start(locals(), globals())
    while model.num_timesteps < total_timesteps and collect_rollout(model, callback):
        model._update_current_progress_remaining(model.num_timesteps, total_timesteps)
        if hasattr(model, "rollout_buffer"):
            model.train()
        elif model.num_timesteps > model.learning_starts:
            model.train(model.gradient_steps, model.batch_size)
    callback.on_training_end()
    return model


class EventRecorder(BaseCallback):
    def __init__(self, max_timesteps):
        super().__init__()
        self.events, self.max_timesteps = [], max_timesteps

    def _on_rollout_start(self):
        self.events.append("start")

    def _on_step(self):
        values = (self.locals[name].item() for name in ("new_obs", "dones"))
        self.events.append((self.num_timesteps, self.locals["total_timesteps"], *values))
        return self.num_timesteps < self.max_timesteps

    def _on_rollout_end(self):
        self.events.append("end")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "TravelTD-v0"])
@pytest.mark.parametrize("agent", [DQN, A2C, PPO])
def test_custom_loop_gives_the_weights_of_learn(agent, env_id, route):
    options = {"route": route, "learning_rate": LinearSchedule(1e-2, 1e-3, 1.0)}
    actual, expected = (make_small_model(agent, make_vec_env(env_id, 2), **options) for _ in range(2))
    run_custom_loop(actual, 200)
    expected.learn(200)
    assert (actual._n_updates, actual._episode_num) == (expected._n_updates, expected._episode_num)
    np.testing.assert_array_equal(get_weights(actual), get_weights(expected))
    assert actual.logger.name_to_value["train/n_updates"] == actual._n_updates > 0


def test_custom_loop_of_maskable_ppo_uses_the_masks():
    actual, expected = (make_small_model(MaskablePPO, MaskedRandomEnv(SPACES["box"])) for _ in range(2))
    run_custom_loop(actual, 100)
    assert not actual.rollout_buffer.action_masks.all()
    np.testing.assert_array_equal(get_weights(actual), get_weights(expected.learn(100)))


@pytest.mark.parametrize("max_timesteps", [7, 100])
@pytest.mark.parametrize("agent", [DQN, A2C])
def test_custom_loop_gives_callbacks_the_events_of_sb3(agent, max_timesteps):
    actual, expected = EventRecorder(max_timesteps), EventRecorder(max_timesteps)
    run_custom_loop(agent("MlpPolicy", CounterEnv(3)), 20, actual)
    run_custom_loop(getattr(sb3, agent.name)("MlpPolicy", CounterEnv(3), device="cpu"), 20, expected)
    assert actual.events == expected.events


@pytest.mark.parametrize(("agent", "callback_class"), [(DQN, TDErrorCallback), (A2C, AdvantageCallback)])
def test_custom_loop_gives_the_diagnostics_of_learn(agent, callback_class):
    run_custom_loop(make_small_model(agent), 200, actual := callback_class(50))
    make_small_model(agent).learn(200, expected := callback_class(50))
    assert len(actual.history) >= 4
    np.testing.assert_equal(actual.history, expected.history)


def test_collect_rollouts_counts_steps_and_episodes(library):
    model = library.DQN("MlpPolicy", CounterEnv(3), device="cpu")
    _, callback = model._setup_learn(100)
    two_episodes = TrainFreq(2, TrainFrequencyUnit.EPISODE)
    assert model.collect_rollouts(model.env, callback, two_episodes, model.replay_buffer) == (6, 2, True)
    assert (model.replay_buffer.size(), model._n_updates) == (6, 0)


def test_collect_rollouts_refuses_what_it_would_ignore():
    dqn, a2c = make_small_model(DQN), make_small_model(A2C)
    with pytest.raises(ValueError, match="_setup_learn"):
        dqn.collect_rollouts(dqn.env, None, dqn.train_freq, dqn.replay_buffer)
    _, callback = dqn._setup_learn(10)
    other_dqn = make_small_model(DQN)
    for message, collect in {
        "env must be": lambda: dqn.collect_rollouts(a2c.env, callback, 4, dqn.replay_buffer),
        "replay_buffer must be": lambda: dqn.collect_rollouts(dqn.env, callback, 4, other_dqn.replay_buffer),
        "action_noise": lambda: dqn.collect_rollouts(dqn.env, callback, 4, dqn.replay_buffer, object()),
        "rollout_buffer must be": lambda: a2c.collect_rollouts(a2c.env, callback, None, 5),
        "use_masking": lambda: a2c.collect_rollouts(a2c.env, callback, a2c.rollout_buffer, 5, True),
    }.items():
        with pytest.raises(ValueError, match=message):
            collect()
    assert dqn.num_timesteps == a2c.num_timesteps == 0


@pytest.mark.parametrize("agent", [REINFORCE, A3C])
def test_collect_rollouts_is_refused_where_learn_has_no_such_step(agent):
    model = make_small_model(agent)
    with pytest.raises(ValueError, match="call learn"):
        model.collect_rollouts(model.env, None, model.rollout_buffer, 5)
