"""Asynchronous advantage actor-critic (Mnih et al., 2016).

Each worker has its own env and its own copy θ′ of the shared weights θ. Without waiting for the others, it

    copies θ′ ← θ
    collects `n_steps` steps with θ′
    computes g, the gradient of A2C's loss at θ′
    steps the shared optimiser:  v ← α·v + (1 − α)·g²,  θ ← θ − η·g/(√v + ε),  with no lock

A worker's loop is in training/a3c/worker.py. The coordinator, in training/a3c/coordinator.py, divides the run
into small tasks, and passes the workers' reports to the callbacks and the log.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, override

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.agents.a2c import A2C, compute_a2c_gradient
from rl_plugins.atari.vec_env import make_atari_vec
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.networks.actor_critic import ActorCriticRoute
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.parallel.backends import BACKENDS
from rl_plugins.parallel.pool import MAX_WORKERS
from rl_plugins.policies.value_heads import ScaledValue
from rl_plugins.training.a3c.coordinator import Coordinator
from rl_plugins.training.a3c.worker import Worker
from rl_plugins.training.a3c.worker_envs import EnvSource, ForwardingEnv, make_worker_env
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.training.on_policy.batch import RolloutBatch
from rl_plugins.training.settings import setting
from rl_plugins.utils.overrides import original_hook
from rl_plugins_envs import checks


class A3C(A2C):
    """Asynchronous advantage actor-critic, on local processes or on Ray. See docs/a3c.md.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a subclass of ActorCriticPolicy
    :param env: An id, or a function that makes an env or a vector env. Each worker makes its own
    :param n_workers: How many workers train at once, each on one core
    :param backend: "local" or "ray"
    :param device: "auto" or "cpu"
    :param a2c_settings: Any other argument of A2C, apart from `normalize`
    """

    name = "A3C"
    update_function = staticmethod(compute_a2c_gradient)

    n_workers = setting(checks.validate_int, 1, MAX_WORKERS)
    backend = setting(checks.validate_choice, BACKENDS)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvSource,
        *,
        n_workers: int = 2,
        backend: str = "local",
        device: str | torch.device = "auto",
        **a2c_settings: Any,
    ) -> None:
        self.n_workers, self.backend, self._make_env = n_workers, backend, env
        checks.validate_choice("A3C's device", str(device), ("auto", "cpu"))
        if normalize := a2c_settings.get("normalize"):
            raise ValueError(
                f"A3C cannot take normalize={normalize!r}, since its workers cannot share the statistics: "
                "use A2C or PPO"
            )
        parent_env = env if isinstance(env, EnvSpaces) else make_worker_env(env)
        super().__init__(policy, parent_env, device="cpu", **a2c_settings)
        self.env_id = env if isinstance(env, str) else None

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "A3C",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Start the workers, take `total_timesteps` steps among them, and stop them."""
        self._learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @override
    @original_hook
    def update(self, actor_critic: ActorCritic, batch: RolloutBatch) -> Sequence[float] | None:
        """Compute the gradient at the worker's weights θ′, and apply it to the shared weights θ."""
        metrics = super().update(actor_critic, batch)
        (self._loop.shared if isinstance(self._loop, Worker) else actor_critic).step()
        return metrics

    @override
    def _create_loop(self, inputs: LoopInputs) -> Coordinator:
        return Coordinator(
            self, inputs, self._make_env, self.backend, self.n_workers, self._draw_worker_seeds
        )

    def _draw_worker_seeds(self) -> list[int]:
        """Return new seeds for each `learn`. They are far apart, since a VecEnv adds its envs' indices."""
        self._random.explore += 1  # The parent has no other use for this stream.
        sequence = np.random.SeedSequence(self._random.explore.item())
        return (sequence.generate_state(self.n_workers) // 4).tolist()

    @override
    def _create_route(self, requires_flat: bool = True) -> ActorCriticRoute:
        """Return a route whose weights and optimiser statistics are flat arrays, which workers can share."""
        if any(isinstance(module, ScaledValue) for module in self.policy.modules()):
            raise ValueError("A3C cannot use BaselinePolicy's scaled critic, which rewrites its own weights")
        try:
            return super()._create_route(requires_flat)
        except UnsupportedRouteError as error:
            raise ValueError(f"A3C cannot share this optimiser among its workers: {error}") from None

    # Each worker makes its own env, so `env` is an id or a function. The parent's env is not trained on.

    @override
    def set_env(self, env: Any, force_reset: bool = True) -> None:
        if not force_reset:
            raise ValueError("force_reset=False is not possible: each `learn` starts new workers")
        super().set_env(make_worker_env(env))
        self._make_env, self.env_id = env, env if isinstance(env, str) else None

    @classmethod
    @override
    def make_env_argument(cls, make_env: Callable[[], AnyEnv]) -> Callable[[], AnyEnv]:
        return make_env

    @classmethod
    @override
    def make_atari_argument(cls, game: str, n_envs: int, **options: Any) -> Callable[[], AnyEnv]:
        # Its own workers already occupy the cores.
        return functools.partial(make_atari_vec, game, n_envs, n_workers=1, **options)

    @override
    def _attach_env(self, venv: VecEnv) -> None:
        forwarding_env = venv if isinstance(venv, ForwardingEnv) else ForwardingEnv(venv)
        super()._attach_env(forwarding_env.venv)
        self.env = forwarding_env

    @override
    def _is_collecting_from_env(self) -> bool:
        return isinstance(self.env, ForwardingEnv) or isinstance(self._loop, Worker)
