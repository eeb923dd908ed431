"""The actor of GAIL and AIRL: ours by default, or any on-policy model of ours or SB3's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from rl_plugins.agents.a2c import A2C
from rl_plugins.agents.a3c import A3C
from rl_plugins.experience.envs import AnyEnv, convert_to_vec_env, has_reset_only_steps
from rl_plugins.experience.normalizer import get_normalizer
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.scaling import make_input_scaling_kwargs
from rl_plugins.kernels.distributions import Evaluation, evaluate_distribution
from rl_plugins.kernels.jit import bind
from rl_plugins.networks.actor_critic import ActorCriticRoute
from rl_plugins.networks.custom_policies import compute_log_probs
from rl_plugins.policies.extractors import RescaleExtractor, add_default_extractor, get_policy_name
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.presets import parse_schedules

N_ENVS, ROLLOUT_STEPS = 16, 64
# Per dimension of a Box action. An action that was clipped to its bound is far likelier than its density
# implies, so without this floor the actor would be rewarded for moving its mean ever further past the bound.
MIN_LOG_DENSITY = -4.0
DEFAULT_SETTINGS = {
    "learning_rate": [2e-3, 0],
    "gamma": 0.9,
    "gae_lambda": 0.9,
    "ent_coef": 0.03,
    "use_rms_prop": False,
    "normalize_advantage": True,
    "max_grad_norm": 1,
}


type Actor = OnPolicyAgent | OnPolicyAlgorithm
type LogProbFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def resolve_actor(
    env: Any, actor: Actor | dict[str, Any] | None, demos: Demonstrations, seed: int | None
) -> Actor:
    """Return a validated actor in `env`. `actor` is a model, or overrides of the default A2C's settings."""
    if actor is None or isinstance(actor, dict):
        if env is None:
            raise ValueError("env is None: give an env, or an actor that has one")
        actor = _make_default_actor(
            _make_env_copies(env) if isinstance(env, str) or callable(env) else convert_to_vec_env(env),
            actor or {},
            demos,
            seed,
        )
    elif not isinstance(actor, OnPolicyAgent | OnPolicyAlgorithm) or isinstance(actor, A3C):
        raise ValueError(f"actor must be an on-policy model that steps its own env, not {actor!r}")
    elif env is not None:
        actor.set_env(env if isinstance(actor, OnPolicyAgent) else convert_to_vec_env(env))
    venv = get_actor_env(actor)
    if unwrap_vec_normalize(venv):
        raise ValueError(
            "env is wrapped in VecNormalize, so the actor's observations would diverge from the expert's: "
            "remove that wrapper"
        )
    if (normalizer := get_normalizer(actor)) and (normalizer.keys or normalizer.action_bounds is not None):
        raise ValueError(
            "with normalize=True the actor's observations and actions would differ from the expert's: "
            'leave it out, or pass normalize="rewards"'
        )
    if has_reset_only_steps(venv):
        raise ValueError(
            "env has next-step autoreset; a learned reward needs same-step or disabled autoreset"
        )
    return actor


def get_actor_env(actor: Actor) -> VecEnv:
    if (venv := actor.get_env()) is None:
        raise ValueError("env is None: give an env, or an actor that has one")
    return venv


def _make_env_copies(env: str | Callable[[], AnyEnv]) -> VecEnv:
    """Return N_ENVS instances of `env`, which is an id or a function that makes one Gymnasium env."""

    def make_env() -> gym.Env:
        venv = convert_to_vec_env(env() if callable(env) else env)
        if not isinstance(venv, DummyVecEnv) or venv.num_envs > 1:
            raise ValueError(
                "a function given as env must make one Gymnasium env; pass a vector env directly instead"
            )
        return venv.envs[0]

    return DummyVecEnv([make_env] * N_ENVS)


def _make_default_actor(
    envs: VecEnv, overrides: dict[str, Any], demos: Demonstrations, seed: int | None
) -> A2C:
    """Return an A2C for `envs` with DEFAULT_SETTINGS and `overrides`, whose inputs are scaled for `demos`."""
    space = envs.observation_space
    policy_kwargs: dict[str, Any] = {"activation_fn": torch.nn.ReLU, "ortho_init": False}
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        policy_kwargs["features_extractor_class"] = RescaleExtractor
    policy_kwargs |= make_input_scaling_kwargs(demos.adapt_to_env(envs), only_out_of_scale=True)
    # Advantages are normalised within a rollout, so its total size must not shrink with fewer envs.
    n_steps = max(ROLLOUT_STEPS // envs.num_envs, ROLLOUT_STEPS // N_ENVS)
    env_settings = {
        "policy": get_policy_name(space),
        "policy_kwargs": policy_kwargs,
        "n_steps": n_steps,
        "seed": seed,
    }
    return A2C(
        env=envs, **add_default_extractor(space, parse_schedules(DEFAULT_SETTINGS | env_settings | overrides))
    )


@contextlib.contextmanager
def wrap_actor_env(actor: Actor, wrapper: Callable[[VecEnv], VecEnv]) -> Iterator[None]:
    """Give `actor` its env inside `wrapper` for the block, and then restore the original env."""
    original_env, env_id = get_actor_env(actor), getattr(actor, "env_id", None)
    actor.set_env(wrapper(original_env))
    try:
        yield
    finally:
        actor.set_env(original_env)
        if env_id and isinstance(actor, OnPolicyAgent):
            actor.env_id = env_id


def make_log_prob_function(actor: Actor) -> LogProbFunction:
    """Return a function from observation and action rows to log π(a|s) under the actor's current weights."""
    if hasattr(actor.policy, "lstm_actor"):
        raise ValueError("AIRL needs π(a|s) for single steps, which a recurrent policy does not have")
    if isinstance(actor.policy, MaskableActorCriticPolicy):
        raise ValueError(
            "AIRL needs π(a|s) for the expert's steps, whose action masks are not known: use GAIL"
        )
    layout = ObservationLayout(actor.observation_space)
    bind_cached = functools.lru_cache(maxsize=4)(_bind_log_probs)

    def compute_actor_log_probs(obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if type(route := getattr(actor, "_route", None)) is ActorCriticRoute:
            log_probs = bind_cached(route, len(obs))(obs, actions)
        else:
            log_probs = compute_log_probs(actor.policy, layout, obs, actions)
        is_box = isinstance(actor.action_space, spaces.Box)
        return np.maximum(log_probs, MIN_LOG_DENSITY * actions.shape[1]) if is_box else log_probs

    return compute_actor_log_probs


def _bind_log_probs(route: ActorCriticRoute, batch_size: int) -> LogProbFunction:
    """Return a compiled log π(a|s) for batches of `batch_size` rows. Each call overwrites the last result."""
    obs = route.layout.allocate_rows(batch_size)
    actions = np.zeros((batch_size, route.actions.width), np.float32)
    evaluation = Evaluation.zeros(batch_size)
    outputs, *unused = np.zeros((3, batch_size, route.distribution.n_parameters + 1), dtype=np.float32)
    infer = bind(route.backend.make_network(batch_size).infer, obs, outputs)
    evaluate_outputs = bind(evaluate_distribution, route.distribution, outputs, actions, evaluation, *unused)

    def compute_batch_log_probs(batch_obs: np.ndarray, batch_actions: np.ndarray) -> np.ndarray:
        obs[:], actions[:] = batch_obs, batch_actions
        infer()
        evaluate_outputs()
        return evaluation.log_prob

    return compute_batch_log_probs
