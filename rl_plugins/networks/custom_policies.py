"""The torch route for an actor-critic policy that overrides how it evaluates or selects actions."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.kernels.distributions import Evaluation
from rl_plugins.networks.actor_critic import ActorCriticRoute, Sampler
from rl_plugins.networks.eager import TorchBackend
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.generator_lock import DEADLOCK_TIMEOUT_SECONDS, lock_global_generators


class TorchActorCritic:
    """An ActorCritic that calls the policy's `evaluate_actions`."""

    def __init__(self, policy: ActorCriticPolicy, backend: TorchBackend, layout: ObservationLayout) -> None:
        self._policy, self._backend, self._layout, self.step = policy, backend, layout, backend.step

    @torch.enable_grad()
    def evaluate_actions(self, obs: np.ndarray, actions: np.ndarray, out: Evaluation) -> None:
        self._backend.set_training_mode(True)
        tensors = self._backend.make_tensors(obs), _make_action_tensor(self._policy, actions)
        masks = obs_as_tensor(self._layout.get_mask_kwargs(obs), self._policy.device)
        values, log_prob, entropy = self._policy.evaluate_actions(*tensors, **masks)  # type: ignore[arg-type]
        # If the entropy has no closed form, −log π is an unbiased estimate of it.
        self._outputs = torch.stack([log_prob, -log_prob if entropy is None else entropy, values.flatten()])
        out.log_prob[:], out.entropy[:], out.value[:] = self._outputs.numpy(force=True)

    def backward(self, grad_output: Evaluation) -> None:
        self._backend.optimizer.zero_grad()
        self._outputs.backward(torch.from_numpy(np.array(grad_output)).to(self._outputs))
        del self._outputs
        self._backend.optimizer.gather_gradients()


class CustomEvaluationRoute(ActorCriticRoute):
    """The route of a policy that overrides `evaluate_actions`."""

    backend: TorchBackend

    @override
    def make_actor_critic(self, batch_size: int) -> TorchActorCritic:
        return TorchActorCritic(self.policy, self.backend, self.layout)


class CustomPolicyRoute(CustomEvaluationRoute):
    """The route of a policy or distribution with custom sampling. It calls the methods that SB3 calls."""

    @override
    def make_sampler(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray, n_steps: int) -> Sampler:
        policy, backend = self.policy, self.backend
        (unclipped, log_prob), values = self._allocate_samples(len(obs)), np.zeros(len(obs), dtype=np.float32)

        @torch.no_grad()
        def sample_step() -> None:
            backend.set_training_mode(False)
            results = policy(backend.make_tensors(obs), **self.layout.get_mask_kwargs(obs))
            for out, result in zip((unclipped, values, log_prob), results, strict=True):
                out[:] = result.cpu().numpy().reshape(out.shape)
            if policy.squash_output:
                actions[:] = policy.unscale_action(unclipped.reshape(actions.shape))
            else:
                actions[:] = unclipped.clip(*self.actions.bounds).reshape(actions.shape)

        return Sampler([sample_step], unclipped, values, log_prob)

    @override
    def bind_predictor(self, obs: np.ndarray, rng: np.ndarray, actions: np.ndarray) -> Callable[[bool], None]:
        def predict(deterministic: bool) -> None:
            masks = self.layout.get_mask_kwargs(obs)
            actions[:] = predict_with_policy(
                self.policy, rng, self.layout.unpack_rows(obs), deterministic, **masks
            )

        return predict

    @override
    def bind_critic(self, obs: np.ndarray) -> tuple[Callable[[], None], np.ndarray]:
        values = np.zeros(len(obs), dtype=np.float32)

        @torch.no_grad()
        def predict_values() -> None:
            self.backend.set_training_mode(False)
            values[:] = self.policy.predict_values(self.backend.make_tensors(obs)).cpu().numpy().ravel()

        return predict_values, values


def predict_with_policy(
    policy: BasePolicy, rng: np.ndarray, observation: Any, deterministic: bool, **masks: Any
) -> np.ndarray:
    """Call `policy.predict` with a seed from `rng`, and restore torch's generators afterwards."""
    if deterministic:
        return policy.predict(observation, deterministic=True, **masks)[0]
    is_cuda = policy.device.type == "cuda"
    # The caller may hold the Predictor's lock, which a callback in the holder's thread could be waiting for.
    with (
        lock_global_generators(DEADLOCK_TIMEOUT_SECONDS),
        torch.random.fork_rng([policy.device] if is_cuda else []),
    ):
        rng += 1
        generator = torch.cuda.default_generators[policy.device.index] if is_cuda else torch.default_generator
        generator.manual_seed(rng.item())
        return policy.predict(observation, **masks)[0]


@torch.no_grad()
def compute_log_probs(
    policy: ActorCriticPolicy, layout: ObservationLayout, obs: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Return log π(a|s) for the rows of `obs` and `actions`, under any of SB3's actor-critic policies."""
    policy.set_training_mode(False)
    tensors = obs_as_tensor(layout.unpack_rows(obs.copy()), policy.device)
    return policy.evaluate_actions(tensors, _make_action_tensor(policy, actions))[1].cpu().numpy()


def _make_action_tensor(policy: ActorCriticPolicy, actions: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(actions.copy()).to(policy.device)
    return tensor.long().flatten() if isinstance(policy.action_space, spaces.Discrete) else tensor
