"""Helpers for comparing the updates of A2C and PPO with SB3's."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from probes import get_weights


class UpdateRecorder(BaseCallback):
    """A callback that records unclipped actions, and the weights and `train/` logs before each rollout."""

    passive = True  # Keeps the model on the fast path, which is the one under test.

    def _on_training_start(self):
        self.actions, self.updates = [], []

    def _on_rollout_start(self):
        getattr(self.model, "_record_progress", int)()
        logged = {
            key: value for key, value in self.model.logger.name_to_value.items() if key.startswith("train/")
        }
        self.updates.append((get_weights(self.model), logged))

    def _on_step(self):
        if hasattr(self.model, "route"):
            self.actions.append(self.model._get_rollout_collector().sampler.unclipped_actions.copy())
        return True


def make_cartpole_vec_env(n_envs=4):
    return make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 17})
