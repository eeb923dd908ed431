"""Adversarial inverse RL (Fu et al., 2018), in the loop of adversarial.py.

    z = r(s, a) + γ·h(s′) − h(s) − log π(a|s)        h is 0 once the episode has terminated

Because log π is subtracted, r need not vanish as the actor approaches the expert. The potential h only moves
reward between steps, so `reward` is r alone.
"""

from collections.abc import Sequence

import numpy as np

from rl_plugins.imitation.actors import make_log_prob_function
from rl_plugins.imitation.adversarial import AdversarialLearner
from rl_plugins.imitation.relabelling import StepBatch
from rl_plugins.imitation.reward_networks import ScalarNetwork
from rl_plugins.returns import td_error


class AIRL(AdversarialLearner):
    """Learns a policy, and a `reward` that other agents can be trained on."""

    def compute_logits(self, steps: StepBatch, training: bool = False) -> np.ndarray:
        inputs = self.reward.inputs
        r = self.reward.function(inputs(steps.obs, steps.actions), training)
        h, next_h = self.potential(inputs(np.concatenate([steps.obs, steps.next_obs])), training).reshape(
            2, -1
        )
        return td_error(h, r, self._compute_discounts(steps), next_h) - self._compute_log_probs(
            steps.obs, steps.actions
        )

    def update(self, steps: StepBatch, grad_logits: np.ndarray) -> None:
        self.reward.function.backward(grad_logits)
        self.potential.backward(np.concatenate([-grad_logits, self._compute_discounts(steps) * grad_logits]))
        self.reward.function.step()
        self.potential.step()

    def _compute_discounts(self, steps: StepBatch) -> np.ndarray:
        return self.actor.gamma * (1 - steps.terminated)

    def _add_networks(self, hidden: Sequence[int]) -> None:
        self.potential = ScalarNetwork(self.reward.inputs.obs_width, hidden, self.learning_rate)
        self._compute_log_probs = make_log_prob_function(self.actor)
