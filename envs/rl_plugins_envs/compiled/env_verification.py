"""The full comparison of a compiled env with its Python form, for `diagnose_env`."""

import gymnasium as gym

from rl_plugins_envs.compiled.functions import CompiledDynamics
from rl_plugins_envs.compiled.single import CompiledEnv
from rl_plugins_envs.compiled.vector import CompiledVectorEnv
from rl_plugins_envs.compiled.verification import compare_forms
from rl_plugins_envs.numba_internals import JIT_ENABLED
from rl_plugins_envs.structs import MappingStruct

STEP_COUNT = 1000


def verify_compiled_env(env: gym.Env | gym.vector.VectorEnv, seed: int = 0) -> None:
    """Compile `env`, and raise ValueError if that fails or if the result differs from the Python form.

    Neither the state of `env` nor any generator changes. An exception that both forms raise ends the
    comparison, and is not reported.
    """
    unwrapped = env.unwrapped
    if not isinstance(unwrapped, CompiledEnv | CompiledVectorEnv):
        raise ValueError(
            f"env is a {type(unwrapped).__name__}; expected a CompiledEnv or a CompiledVectorEnv"
        )
    if not JIT_ENABLED:
        return
    if isinstance(unwrapped, CompiledVectorEnv):
        max_episode_steps = unwrapped.simulator.status["limit"].item(0)
    else:
        max_episode_steps = (env.spec and env.spec.max_episode_steps) or STEP_COUNT
    compiled = CompiledDynamics(unwrapped.dynamics, MappingStruct(vars(unwrapped.params)))
    compare_forms(compiled, unwrapped.params, max_episode_steps, STEP_COUNT, seed)
