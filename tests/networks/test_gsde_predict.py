"""gSDE's compiled route has no log σ among its outputs, and must not index one."""

import os

from probes import run_python


def test_deterministic_actions_match_sb3_with_bounds_checks():
    script = """
import numpy as np
from rl_plugins import A2C

model = A2C("MlpPolicy", "Pendulum-v1", use_sde=True, seed=0, policy_kwargs={"net_arch": [8]})
model.policy.action_net.weight.data *= 1000
obs = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
actions, expected = (each.predict(obs, deterministic=True)[0] for each in (model, model.policy))
np.testing.assert_allclose(actions, expected, atol=1e-5)
print(0 < (abs(actions) == 2).sum() < 20)
"""
    assert run_python(script, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}).strip() == "True"
