"""Behavioural cloning (Pomerleau, 1991): maximise the likelihood of the expert's actions.

    loss = mean over the expert's steps of −log π(a|s) − ent_coef·H(π(·|s))

Some episodes are held out, and the weights with the lowest loss on them are kept.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import update_learning_rate

from rl_plugins.agents.a2c import A2C
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.fine_tuning import WARM_UP_STEPS, make_fine_tuning_model
from rl_plugins.imitation.packing import (
    pack_actions,
    pack_observations,
    require_demonstrations,
)
from rl_plugins.imitation.scaling import make_input_scaling_kwargs, standardize_actions
from rl_plugins.kernels.distributions import Evaluation
from rl_plugins.kernels.jit import any_route, bind
from rl_plugins.networks.custom_policies import compute_log_probs
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.policies.baseline import BaselinePolicy
from rl_plugins.policies.extractors import add_default_extractor, get_policy_name
from rl_plugins.utils import interrupts
from rl_plugins.utils.randomness import draw_seed
from rl_plugins_envs import checks

# The number of evaluations on the held-out steps in one `learn`, and their batch size.
EVALUATION_COUNT, EVALUATION_BATCH_SIZE = 50, 1024


@any_route
def update_policy(
    actor_critic: ActorCritic, obs: np.ndarray, actions: np.ndarray, out: Evaluation, grad: Evaluation
) -> None:
    """Take one gradient step. The loss is linear in log π and H, so `grad` is constant."""
    actor_critic.evaluate_actions(obs, actions, out=out)
    actor_critic.backward(grad)
    actor_critic.step()


class BC:
    """Behavioural cloning into the policy of `actor`, an A2C that gets `settings` such as `policy_kwargs`."""

    def __init__(
        self,
        demonstrations: Demonstrations,
        policy: str | type[ActorCriticPolicy] | None = None,
        *,
        learning_rate: float = 1e-3,
        batch_size: int = 64,
        holdout: float = 0.1,
        ent_coef: float = 0.0,
        scale_inputs: bool = True,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        demos = require_demonstrations(demonstrations)
        self.learning_rate = checks.validate_number(
            "learning_rate", learning_rate, 0, 1e30, exclusive_low=True
        )
        self.batch_size = checks.validate_int("batch_size", batch_size, 1, 2**20)
        self.ent_coef = checks.validate_number("ent_coef", ent_coef, -1e30, 1e30)
        if unknown := sorted(settings.keys() - {"policy_kwargs", "device", "route", "precision", "verbose"}):
            raise TypeError(f"BC has no setting {unknown[0]}; pass the settings for fine-tuning to `into`")
        spaces = EnvSpaces(demos.observation_space, demos.action_space, 1)
        policy_kwargs = dict(settings.get("policy_kwargs") or {})
        has_default_extractor = (
            policy in (None, "MlpPolicy", "MultiInputPolicy", BaselinePolicy)
            and "features_extractor_class" not in policy_kwargs
        )
        if checks.validate_bool("scale_inputs", scale_inputs) and has_default_extractor:
            settings["policy_kwargs"] = policy_kwargs | make_input_scaling_kwargs(demos)
        settings = add_default_extractor(
            spaces[0], settings | {"policy": policy or get_policy_name(spaces[0])}
        )
        self.actor = A2C(env=spaces, seed=seed, use_rms_prop=False, **settings)
        self.predict, self.save = self.actor.predict, self.actor.save
        self.history: list[dict[str, float]] = []
        self.best: dict[str, float] = {}  # the record of the weights that were kept
        self._is_untrained = True

        self._obs_rows = pack_observations(self.actor._layout, demos.observations)
        self._actions = pack_actions(self.actor._actions, demos.actions)
        self._rng = np.random.default_rng(draw_seed() if seed is None else seed)
        self.held_out = _select_holdout(
            demos.lengths, checks.validate_number("holdout", holdout, 0, 0.9), self._rng
        )

    @interrupts.defer_signals()
    def learn(self, n_updates: int = 20_000) -> BC:
        """Make `n_updates` updates, and keep the weights with the lowest held-out loss."""
        n_updates, actor = checks.validate_int("n_updates", n_updates, 1), self.actor
        route, is_untrained, self._is_untrained = actor._get_route(), self._is_untrained, False
        update_learning_rate(actor.policy.optimizer, self.learning_rate)
        route.optimizer.load_settings(math.inf)
        update_count = self.history[-1]["updates"] if self.history else 0
        best_loss, best_weights = math.inf, None
        evaluation_points = np.linspace(0, n_updates, min(EVALUATION_COUNT, n_updates) + 1).astype(int)
        with (
            standardize_actions(actor.policy, self._actions, is_untrained) as actions,
            actor._random.use_as_global(actor.device),
            route.limit_blas_threads(),
        ):
            run_updates = self._make_training_function(route.make_actor_critic(self.batch_size), actions)
            try:
                for interval in np.diff(evaluation_points).tolist():
                    update_count += interval
                    with route.use_second_thread(self.batch_size, interval):
                        training_loss = run_updates(interval)
                    holdout_loss = self._evaluate_and_log(update_count, training_loss, actions)
                    if holdout_loss < best_loss:
                        best_loss, self.best = holdout_loss, self.history[-1]
                        best_weights = copy.deepcopy(actor.policy.state_dict())
            finally:
                if best_weights is not None:
                    actor.policy.load_state_dict(best_weights)
                # The moments belong to the cloning loss, not to A2C's.
                actor.policy.optimizer.state = defaultdict(dict)
        return self

    def _make_training_function(
        self, actor_critic: ActorCritic, all_actions: np.ndarray
    ) -> Callable[[int], float]:
        """Return a function that makes `n_updates` updates and returns their mean loss."""
        batch_size, training_indices = self.batch_size, np.flatnonzero(~self.held_out)
        rows, actions = (
            np.zeros((batch_size, x.shape[1]), np.float32) for x in (self._obs_rows, all_actions)
        )
        evaluation, grad = Evaluation.zeros(batch_size), Evaluation.zeros(batch_size)
        grad.log_prob[:], grad.entropy[:] = -1 / batch_size, -self.ent_coef / batch_size
        update = bind(update_policy, actor_critic, rows, actions, evaluation, grad)

        def run_updates(n_updates: int) -> float:
            log_prob_sum = np.zeros(batch_size)
            for _ in range(n_updates):
                if interrupts.pending:
                    interrupts.deliver_signals()
                batch_indices = training_indices[
                    (self._rng.random(batch_size) * len(training_indices)).astype(np.intp)
                ]
                self._obs_rows.take(batch_indices, 0, rows, "clip")
                all_actions.take(batch_indices, 0, actions, "clip")
                update()
                log_prob_sum += evaluation.log_prob
            return -log_prob_sum.mean() / n_updates

        return run_updates

    def into[Model: BaseAlgorithm](
        self, algorithm: type[Model], env: Any, warm_up: int = WARM_UP_STEPS, **settings: Any
    ) -> Model:
        """Return a new model of the actor-critic class `algorithm`, such as PPO, with a copy of this policy.

        It first runs `warm_up` steps in `env`, on which only the critic is trained.
        """
        return make_fine_tuning_model(self.actor, algorithm, env, settings, warm_up)

    def _evaluate_and_log(self, update_count: float, training_loss: float, actions: np.ndarray) -> float:
        """Log the training and held-out metrics. Return the held-out loss, or NaN with no held-out steps."""
        holdout_indices = np.flatnonzero(self.held_out)
        row = {"bc/loss": float(training_loss)}
        actor = self.actor
        if len(holdout_indices):
            chunks = np.array_split(holdout_indices, math.ceil(len(holdout_indices) / EVALUATION_BATCH_SIZE))
            log_probs = [
                compute_log_probs(actor.policy, actor._layout, self._obs_rows[i], actions[i]) for i in chunks
            ]
            row["bc/holdout_loss"] = -float(np.concatenate(log_probs).mean())
            if not isinstance(actor.action_space, Box):
                predictions = [
                    actor.policy.predict(actor._layout.unpack_rows(self._obs_rows[i]), deterministic=True)[0]
                    for i in chunks
                ]
                is_correct = (
                    np.concatenate(predictions).reshape(len(holdout_indices), -1) == actions[holdout_indices]
                )
                row["bc/holdout_accuracy"] = float(is_correct.all(axis=1).mean())
                row["bc/majority_share"] = float(
                    np.unique(actions[holdout_indices], axis=0, return_counts=True)[1].max()
                    / len(holdout_indices)
                )
        self.history.append({"updates": update_count, **row})
        for key, value in row.items():
            self.actor.logger.record(key, value)
        self.actor.logger.record("bc/updates", update_count, exclude="tensorboard")
        self.actor.logger.dump(int(update_count))
        return row.get("bc/holdout_loss", math.nan)


def _select_holdout(lengths: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the held-out steps: a `fraction` of the episodes, or of the steps if that is none.

    Whole episodes are preferred, since consecutive steps are correlated.
    """
    sizes = lengths if fraction * len(lengths) >= 1 else np.ones(lengths.sum(), dtype=int)
    return (rng.permutation(len(sizes)) < int(fraction * len(sizes) + 1e-9)).repeat(sizes)
