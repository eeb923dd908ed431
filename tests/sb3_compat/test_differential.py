"""Apply random sequences of user changes to our model and SB3's, and compare an update after each change."""

import copy
import functools

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn
from torch.nn.utils import parametrize, prune

import rl_plugins
from probes import SPACES, RandomEnv, get_weights

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


class NoTruncationEnv(RandomEnv):
    def step(self, action):
        return *super().step(action)[:3], False, {}


def get_sequentials(model):
    """Return the Sequentials that get the same change. Each starts with a Linear and an activation."""
    if hasattr(model, "q_net"):
        return [model.policy.q_net.q_net, model.policy.q_net_target.q_net]
    return [model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net]


def get_first_layer(model):
    return get_sequentials(model)[0][0]


def make_attribute_change(name, value):
    def apply_change(model):
        setattr(model, name, value)
        # SB3 copies gamma, gae_lambda and learning_rate at construction, so update its copies too.
        if isinstance(model, sb3.A2C | sb3.PPO) and name in ("gamma", "gae_lambda"):
            setattr(model.rollout_buffer, name, value)
        if isinstance(model, sb3.A2C | sb3.PPO | sb3.DQN) and name == "learning_rate":
            model._setup_lr_schedule()

    return apply_change


def make_hook_change(register):
    return lambda model: model.handles.append(register(model))


def remove_hooks(model):
    while model.handles:
        model.handles.pop().remove()


def make_optimizer_change(optimizer_class, **options):
    def apply_change(model):
        network = model.policy.q_net if hasattr(model, "q_net") else model.policy
        model.policy.optimizer = optimizer_class(network.parameters(), **options)

    return apply_change


replace_with_adam = make_optimizer_change(torch.optim.Adam, eps=1e-3)


def make_param_group_change(name, value):
    def apply_change(model):
        if name in (group := model.policy.optimizer.param_groups[0]):
            group[name] = value

    return apply_change


def make_activation_change(activation_class):
    def apply_change(model):
        for sequential in get_sequentials(model):
            sequential[1] = activation_class()

    return apply_change


def swap_layer(model):
    for sequential in get_sequentials(model):
        torch.manual_seed(0)
        sequential[0] = nn.Linear(3, 8)


def add_layer(model):
    for sequential in get_sequentials(model):
        sequential.append(nn.Softsign())


def make_method_change(get_owner, name, postprocess):
    def apply_change(model):
        owner = get_owner(model)
        original = getattr(owner, name)
        setattr(
            owner,
            name,
            functools.wraps(original)(lambda *args, **kwargs: postprocess(model, original(*args, **kwargs))),
        )

    return apply_change


def shrink_bias(model, result=None):
    get_first_layer(model).bias.data.mul_(0.5)
    return result


def replace_data(model):
    get_first_layer(model).bias.data = torch.full((8,), 0.1)


def clamp_gradient(parameter):
    parameter.grad.clamp_(-1e-3, 1e-3)


def reload_optimizer(model):
    state = copy.deepcopy(model.policy.optimizer.state_dict())
    for moments in state["state"].values():
        for name in moments.keys() - {"step"}:
            moments[name] *= 4
    model.policy.optimizer.load_state_dict(state)


def override_learning_rate(model):
    model._update_learning_rate = lambda optimizer: optimizer.param_groups[0].update(lr=0.004)


def make_bias_hook_change(register):
    return make_hook_change(lambda model: register(get_first_layer(model).bias.requires_grad_()))


def make_weight_change(apply):
    def apply_change(model):
        for sequential in get_sequentials(model):
            if "weight" in sequential[0]._parameters:
                apply(sequential[0])

    return apply_change


COMMON_CHANGES = {
    "gamma": make_attribute_change("gamma", 0.5),
    "max_grad_norm": make_attribute_change("max_grad_norm", 0.02),
    "learning_rate": make_attribute_change("learning_rate", 0.003),
    "lr_schedule": make_attribute_change("lr_schedule", lambda _: 0.02),
    "gradient hook": make_bias_hook_change(lambda bias: bias.register_hook(lambda grad: -grad)),
    "accumulation hook": make_bias_hook_change(
        lambda bias: bias.register_post_accumulate_grad_hook(clamp_gradient)
    ),
    "forward hook": make_hook_change(
        lambda model: get_first_layer(model).register_forward_hook(lambda _, __, out: 2 * out)
    ),
    "pre-hook": make_hook_change(
        lambda model: get_sequentials(model)[1].register_forward_pre_hook(lambda _, x: x[0] + 1)
    ),
    "backward hook": make_hook_change(
        lambda model: get_first_layer(model).register_full_backward_pre_hook(lambda _, grad: (3 * grad[0],))
    ),
    "step hook": make_hook_change(
        lambda model: model.policy.optimizer.register_step_post_hook(lambda *_: shrink_bias(model))
    ),
    "no hooks": remove_hooks,
    "custom forward": make_method_change(get_first_layer, "forward", lambda _, out: out - 0.5),
    "custom features": make_method_change(
        lambda model: get_sequentials(model)[1], "forward", lambda _, out: out / 2
    ),
    "custom step": make_method_change(lambda model: model.policy.optimizer, "step", shrink_bias),
    "custom learning rate": override_learning_rate,
    "freeze": lambda model: get_first_layer(model).bias.requires_grad_(False),
    "unfreeze": lambda model: get_first_layer(model).bias.requires_grad_(),
    "edit in place": shrink_bias,
    "replace data": replace_data,
    "SiLU": make_activation_change(nn.SiLU),
    "Mish": make_activation_change(nn.Mish),
    "new layer, old optimiser": swap_layer,
    "new layer and optimiser": lambda model: (swap_layer(model), replace_with_adam(model)),
    "one more layer": add_layer,
    "prune": make_weight_change(lambda linear: prune.l1_unstructured(linear, "weight", 0.5)),
    "parametrize": make_weight_change(
        lambda linear: parametrize.register_parametrization(linear, "weight", nn.Tanh())
    ),
    "Adam": replace_with_adam,
    "SGD": make_optimizer_change(torch.optim.SGD, momentum=0.5),
    "RMSprop": make_optimizer_change(torch.optim.RMSprop, eps=1e-2),
    "betas": make_param_group_change("betas", (0.3, 0.6)),
    "alpha": make_param_group_change("alpha", 0.5),
    "eps": make_param_group_change("eps", 0.1),
    "weight_decay": make_param_group_change("weight_decay", 0.3),
    "maximize": make_param_group_change("maximize", True),
    "clear the moments": lambda model: model.policy.optimizer.state.clear(),
    "load the moments": reload_optimizer,
}
AGENT_CHANGES = {
    "DQN": {
        "batch_size": make_attribute_change("batch_size", 5),
        "tau": make_attribute_change("tau", 0.9),
        "target_update_interval": make_attribute_change("target_update_interval", 3),
        "edit the target": lambda model: get_sequentials(model)[1][0].bias.data.add_(1),
        "custom q_net": make_method_change(lambda model: model.policy.q_net, "forward", lambda _, q: 2 * q),
    },
    "A2C": {
        "ent_coef": make_attribute_change("ent_coef", 1.0),
        "vf_coef": make_attribute_change("vf_coef", 0.05),
        "gae_lambda": make_attribute_change("gae_lambda", 0.3),
        "normalize_advantage": make_attribute_change("normalize_advantage", True),
        "custom evaluate_actions": make_method_change(
            lambda model: model.policy, "evaluate_actions", lambda _, out: (out[0], 2 * out[1], out[2])
        ),
    },
}
AGENT_CHANGES["PPO"] = AGENT_CHANGES["A2C"] | {
    "normalize_advantage": make_attribute_change("normalize_advantage", False),
    "n_epochs": make_attribute_change("n_epochs", 1),
    "clip_range": make_attribute_change("clip_range", lambda _: 1e-4),
    "target_kl": make_attribute_change("target_kl", 1e-6),
}


class RolloutStartCallback(BaseCallback):
    """A callback that calls `change(model)` at the start of each rollout."""

    def __init__(self, change):
        super().__init__()
        self._on_rollout_start = lambda: change(self.model)

    def _on_step(self):
        return True


def make_model_pair(name):
    optimizer = {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"eps": 1e-3}}
    network = {"net_arch": [8], "activation_fn": nn.Tanh}
    settings = {"learning_rate": 0.01, "seed": 0, "device": "cpu", "policy_kwargs": network | optimizer}
    if name == "DQN":
        settings |= {"buffer_size": 100, "learning_starts": 0, "target_update_interval": 8, "tau": 0.3}
    if name == "PPO":  # With one minibatch, the shuffle order has no effect.
        settings |= {"n_steps": 5, "batch_size": 80, "n_epochs": 2}
    models = []
    for library in (rl_plugins, sb3):
        env = make_vec_env(NoTruncationEnv, 1 if name == "DQN" else 16, env_kwargs={"space": SPACES["box"]})
        models.append(model := getattr(library, name)("MlpPolicy", env, **copy.deepcopy(settings)))
        model.set_logger(Logger(None, []))
        model.handles = []
    return models


def repeat_dqn_update(model, sb3_model):
    batch = model._get_trainer().batch
    columns = batch.obs, batch.action[:, None], batch.next_obs, 1.0 * (batch.discounts == 0), batch.rewards
    samples = ReplayBufferSamples(*map(torch.tensor, columns))
    assert len(batch.obs) == sb3_model.batch_size
    sb3_model.replay_buffer.sample = lambda *_, **__: samples._replace(dones=samples.dones.float())
    for _ in range(4):
        sb3_model._on_step()
    sb3_model.train(1, sb3_model.batch_size)


def repeat_rollout(model, sb3_model):
    source, buffer = model.rollout_buffer, sb3_model.rollout_buffer
    buffer.reset()
    with torch.no_grad():
        for step in zip(
            source.observations, source.actions, source.rewards, source.episode_starts, strict=True
        ):
            obs, actions = torch.tensor(step[0]), torch.tensor(step[1][:, 0])
            buffer.add(
                *step,
                sb3_model.policy.predict_values(obs),
                sb3_model.policy.get_distribution(obs).log_prob(actions),
            )
        last_values = sb3_model.policy.predict_values(torch.tensor(model._last_obs))
    buffer.compute_returns_and_advantage(last_values, model._last_episode_starts)
    sb3_model.train()


def assert_changes_match_sb3(name, sequence):
    """Apply `sequence` to both models, assert that their weights match, and return the final weights.

    Each entry is `(key, from_callback)`: the change is applied in a callback or between `learn` calls.
    """
    model, sb3_model = make_model_pair(name)
    changes = COMMON_CHANGES | AGENT_CHANGES[name] | {"no change": lambda model: None}
    for key, from_callback in [("no change", False), *sequence, ("no change", False)]:
        changes[key](sb3_model)
        if not from_callback:
            changes[key](model)
        model.learn(
            4, RolloutStartCallback(changes[key]) if from_callback else None, reset_num_timesteps=False
        )
        (repeat_dqn_update if name == "DQN" else repeat_rollout)(model, sb3_model)
        np.testing.assert_allclose(
            get_weights(model), get_weights(sb3_model), rtol=1e-4, atol=2e-5, err_msg=key
        )
    return get_weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "A2C", "PPO"])
@given(data=st.data())
def test_change_sequence_has_same_effect_as_in_sb3(name, data):
    change = st.tuples(st.sampled_from([*COMMON_CHANGES, *AGENT_CHANGES[name]]), st.booleans())
    assert_changes_match_sb3(name, data.draw(st.lists(change, min_size=3, max_size=8)))


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENT_CHANGES)
def test_each_single_change_matches_sb3_and_alters_weights(name):
    unchanged = assert_changes_match_sb3(name, [("no change", False)])
    ineffective = set()
    for key in COMMON_CHANGES | AGENT_CHANGES[name]:
        weights = assert_changes_match_sb3(name, [(key, False)])
        if weights.shape == unchanged.shape and np.allclose(weights, unchanged, atol=1e-4):
            ineffective.add(key)
    assert ineffective == {"no hooks", "unfreeze", "alpha"}  # These need an earlier change.
