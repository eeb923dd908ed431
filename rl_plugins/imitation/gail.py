"""Generative adversarial imitation learning (Ho and Ermon, 2016), in the loop of adversarial.py.

    z = r(s, a)

The actor's reward is the logit itself. The paper's −log(1 − σ(z)) is always positive, so it rewards survival.
"""

import numpy as np

from rl_plugins.imitation.adversarial import AdversarialLearner
from rl_plugins.imitation.relabelling import StepBatch


class GAIL(AdversarialLearner):
    """Learns a policy. Its `reward` vanishes as the actor improves, so use AIRL's to train other agents."""

    def compute_logits(self, steps: StepBatch, training: bool = False) -> np.ndarray:
        return self.reward.function(self.reward.inputs(steps.obs, steps.actions), training)

    def update(self, steps: StepBatch, grad_logits: np.ndarray) -> None:
        self.reward.function.backward(grad_logits)
        self.reward.function.step()
