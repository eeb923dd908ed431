import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from sb3_contrib import QRDQN, TRPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import rl_plugins
from probes import IMAGE, ROOT, SPACES, CounterEnv, CueMatchingEnv, EndlessEnv, get_weights
from rl_plugins import (
    AdvantageCallback,
    BaselinePolicy,
    DuelingPolicy,
    DuelingQuantilePolicy,
    ImpalaCNN,
    action_values,
    state_values,
)
from rl_plugins.policies.value_heads import ScaledValue
from sb3_models import NoiseEnv

DICT_SPACE = spaces.Dict({"picture": IMAGE, "speed": SPACES["box"], "gear": SPACES["discrete"]})
OBSERVATION_SPACES = {"vector": SPACES["box"], "image": IMAGE, "dict": DICT_SPACE}
REPLAY_SETTINGS = {"learning_starts": 8, "buffer_size": 100, "batch_size": 4}
IMPALA_KWARGS = {"features_extractor_class": ImpalaCNN, "features_extractor_kwargs": {"channels": (4, 4)}}
CASES = {
    "DQN": (DQN, DuelingPolicy, REPLAY_SETTINGS, {}),
    "DQN, layer norm": (DQN, DuelingPolicy, REPLAY_SETTINGS, {"layer_norm": True}),
    "our DQN, layer norm": (rl_plugins.DQN, DuelingPolicy, REPLAY_SETTINGS, {"layer_norm": True}),
    "QRDQN": (QRDQN, DuelingQuantilePolicy, REPLAY_SETTINGS, {"n_quantiles": 5, "layer_norm": True}),
    "A2C": (A2C, BaselinePolicy, {}, {"share_features_extractor": False}),
    "PPO": (PPO, BaselinePolicy, {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, {"baseline": "mean"}),
    **{
        f"TRPO, {baseline}": (
            TRPO,
            BaselinePolicy,
            {"n_steps": 16, "batch_size": 16, "n_critic_updates": 1, "cg_max_steps": 1},
            {"baseline": baseline},
        )
        for baseline in ("none", "mean", "value")
    },
}


def assert_trains_saves_and_loads(case, space, **options):
    algorithm, policy, settings, policy_kwargs = CASES[case]
    model = algorithm(
        policy, NoiseEnv(space=space), policy_kwargs=policy_kwargs | options, seed=0, **settings
    )
    before, obs = get_weights(model), space.sample()
    model.learn(16).save("model")
    assert not np.array_equal(get_weights(model), before)
    loaded = algorithm.load("model", env=NoiseEnv(space=space))
    assert state_values(loaded, obs) == state_values(model, obs)
    assert np.isfinite(get_weights(loaded.learn(16))).all()
    model.policy.save("policy")
    loaded.policy = policy.load("policy", device=model.device)
    assert np.array_equal(get_weights(loaded), get_weights(model))


@pytest.mark.slow
@pytest.mark.parametrize("space_name", OBSERVATION_SPACES)
@pytest.mark.parametrize("case", CASES)
def test_policies_train_save_and_load(case, space_name):
    assert_trains_saves_and_loads(case, OBSERVATION_SPACES[space_name])


@pytest.mark.parametrize("space_name", ["image", "dict"])
@pytest.mark.parametrize("case", ["DQN", "our DQN, layer norm", "A2C", "TRPO, value"])
def test_impala_trains_saves_and_loads(case, space_name):
    assert_trains_saves_and_loads(case, OBSERVATION_SPACES[space_name], **IMPALA_KWARGS)


def test_impala_matches_the_papers_architecture():
    network = ImpalaCNN(spaces.Box(0, 255, (3, 64, 64), np.uint8))
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == [16] * 5 + [32] * 10

    x = images = torch.rand(2, 3, 64, 64)
    layers = iter(convolutions)
    for _ in range(3):
        x = nn.functional.max_pool2d(next(layers)(x), 3, 2, 1)
        for _ in range(2):
            inner = next(layers)(x.relu())
            x = x + next(layers)(inner.relu())
    torch.testing.assert_close(network(images), network.networks[0][-2](x.relu().flatten(1)).relu())
    assert ImpalaCNN(spaces.Box(0, 1, (2, 1, 5)), 7)(torch.rand(3, 2, 1, 5)).shape == (3, 7)


@pytest.mark.parametrize("case", ["DQN", "QRDQN"])
def test_streams_match_head_outputs_and_sum_to_q(case):
    algorithm, policy, settings, policy_kwargs = CASES[case]
    model = algorithm(policy, NoiseEnv(), policy_kwargs=policy_kwargs, **settings)
    head = [module for module in next(model.policy.children()).modules() if isinstance(module, nn.Linear)][-1]
    outputs = []
    head.register_forward_hook(lambda _, __, output: outputs.append(output.detach().cpu().numpy()))
    obs = np.random.default_rng(0).random((2, 3), np.float32)
    value, advantages = model.policy.streams(obs)
    raw = outputs[0].reshape(*value.shape, 4)
    assert value == pytest.approx(raw[..., 0], abs=1e-6)
    assert advantages == pytest.approx(raw[..., 1:] - raw[..., 1:].mean(-1, keepdims=True), abs=1e-6)
    q = (value[..., None] + advantages).reshape(2, -1, 3).mean(1)
    assert q == pytest.approx(action_values(model, obs), abs=1e-6)
    assert model.policy.streams(obs[1])[1] == pytest.approx(advantages[1], abs=1e-6)


@pytest.mark.parametrize(("space_name", "count"), [("vector", 2), ("image", 1)])
def test_layer_norm_is_added_with_and_without_hidden_layers(space_name, count):
    model = DQN(
        DuelingPolicy,
        NoiseEnv(space=OBSERVATION_SPACES[space_name]),
        buffer_size=1,
        policy_kwargs={"layer_norm": True},
    )
    assert sum(isinstance(module, nn.LayerNorm) for module in model.q_net.modules()) == count


def test_dueling_quantile_policy_learns_action_values():
    env = CueMatchingEnv(SPACES["box"])
    options = {"n_quantiles": 5, "layer_norm": True}
    settings = {"train_freq": 1, "exploration_final_eps": 1.0, "seed": 0}
    model = QRDQN(DuelingQuantilePolicy, env, 0.003, policy_kwargs=options, **settings)
    model.action_space.seed(1)  # With the env's seed, every random action would match the cue.
    assert action_values(model.learn(300), env.cues) == pytest.approx(np.eye(2), abs=0.1)


@pytest.mark.parametrize(
    ("baseline", "values", "reduction"),
    [("none", [0, 0, 0], 0), ("mean", [14 / 3] * 3, 0), ("value", [6, 5, 3], 1)],
)
def test_each_baseline_converges_to_its_expected_values(baseline, values, reduction):
    model = A2C(
        BaselinePolicy, CounterEnv(), n_steps=3, gamma=1, policy_kwargs={"baseline": baseline}, seed=0
    )
    model.learn(900, callback := AdvantageCallback(300))
    assert state_values(model, [[0], [1], [2]]) == pytest.approx(values, abs=0.25)
    assert callback.history[-1]["advantage/variance_reduction"] == pytest.approx(reduction, abs=0.02)
    assert (callback.history[-1]["advantage/positive_share"] == 1) == (baseline == "none")


@pytest.mark.parametrize(("algorithm", "settings"), [(A2C, {"vf_coef": 0.25}), (TRPO, {"batch_size": 30})])
def test_running_mean_does_not_depend_on_vf_coef(algorithm, settings):
    settings |= {"n_steps": 30, "gamma": 1, "gae_lambda": 1, "policy_kwargs": {"baseline": "mean"}}
    model = algorithm(BaselinePolicy, CounterEnv(), seed=0, **settings).learn(900 if algorithm is A2C else 60)
    assert state_values(model, [0]) == pytest.approx(14 / 3, rel=0.11 if algorithm is A2C else 1e-4)


def test_seed_gives_the_same_actor_with_every_baseline():
    def get_actor_weights(policy, **options):
        built_policy = A2C(policy, NoiseEnv(), policy_kwargs=options, seed=0).policy
        return torch.cat(
            [built_policy.mlp_extractor.policy_net[0].weight.ravel(), built_policy.action_net.weight.ravel()]
        )

    assert all(
        torch.equal(get_actor_weights(BaselinePolicy, baseline=b), get_actor_weights("MlpPolicy"))
        for b in ("none", "value")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "n_steps"), [(PPO, 128), (A2C, 5)])
def test_value_baseline_learns_rewards_of_any_scale(algorithm, n_steps):
    for scale in (1e-9, 1, 1e9):
        env = TransformReward(CounterEnv(), lambda reward, scale=scale: scale * reward)
        model = algorithm(BaselinePolicy, env, n_steps=n_steps, gamma=1, seed=0).learn(1500)
        assert state_values(model, [[0], [1], [2]]) / scale == pytest.approx([6, 5, 3], abs=0.4), scale


@pytest.mark.parametrize("reward", [0, 1])
def test_value_of_continuing_task_is_the_discounted_reward_sum(reward):
    env = TransformReward(TimeLimit(EndlessEnv(), 7), lambda _: reward)
    model = A2C(BaselinePolicy, env, gamma=0.8, seed=0).learn(1000)
    assert state_values(model, [1]) == pytest.approx(5 * reward, rel=0.03)


def test_scaled_value_update_preserves_predictions():
    torch.manual_seed(0)
    head, latent = ScaledValue(4), torch.randn(8, 4)
    head.weight.data.normal_()
    head.spread.fill_(0.1)
    for size in (1, 30, 1e4):
        before, returns = copy.deepcopy(head), size * torch.randn(8, 1)
        (0.5 * nn.functional.mse_loss(returns, head(latent))).backward()
        assert head.spread > before.spread
        with torch.no_grad():
            torch.testing.assert_close(head(latent), before(latent), atol=1e-6 * size, rtol=1e-5)


STORED_POLICIES = {
    "baseline.BaselinePolicy": (BaselinePolicy, {}),
    "dueling.DuelingPolicy": (DuelingPolicy, {"layer_norm": True}),
    "dueling_quantile.DuelingQuantilePolicy": (DuelingQuantilePolicy, {"n_quantiles": 3}),
}


def make_stored_model(name):
    policy, policy_kwargs = STORED_POLICIES[name]
    algorithm = {BaselinePolicy: A2C, DuelingPolicy: DQN, DuelingQuantilePolicy: QRDQN}[policy]
    extractor = IMPALA_KWARGS | {"features_extractor_kwargs": {"channels": [2], "features_dim": 3}}
    options = policy_kwargs | extractor | {"net_arch": [4]}
    settings = {} if algorithm is A2C else REPLAY_SETTINGS
    return algorithm(policy, NoiseEnv(space=spaces.Box(0, 1, (1, 4, 4))), policy_kwargs=options, **settings)


@pytest.mark.parametrize("name", STORED_POLICIES)
def test_stored_weights_give_their_recorded_values(name):
    """SB3's files hold the class's path and the weights by name, so neither may change."""
    policy, model = STORED_POLICIES[name][0], make_stored_model(name)
    assert f"{policy.__module__}.{policy.__name__}" == f"rl_plugins.policies.{name}"
    stored = torch.load(ROOT / "tests" / "fixtures" / "policies-v1.pt", weights_only=True)[name]
    model.policy.load_state_dict(stored["weights"])
    assert state_values(model, stored["obs"].numpy()) == pytest.approx(stored["values"].numpy(), abs=1e-5)


def test_invalid_policy_options_raise_value_error():
    with pytest.raises(ValueError, match="baseline must be one of"):
        A2C(BaselinePolicy, NoiseEnv(), policy_kwargs={"baseline": "median"})
    with pytest.raises(ValueError, match="layer_norm must be True or False"):
        DQN(DuelingPolicy, NoiseEnv(), policy_kwargs={"layer_norm": "yes"})
    with pytest.raises(ValueError, match="needs an image"):
        ImpalaCNN(SPACES["box"])
    with pytest.raises(ValueError, match="seems to have them last"):
        ImpalaCNN(spaces.Box(0, 1, (84, 84, 3)))
    with pytest.raises(ValueError, match="channels must be a list"):
        ImpalaCNN(IMAGE, channels=16)


class PretrainedExtractor(BaseFeaturesExtractor):
    def __init__(self, space, encoder):
        super().__init__(space, 8)
        self.encoder = encoder

    def forward(self, obs):
        return self.encoder(obs)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [
        (rl_plugins.DQN, "MlpPolicy"),
        (rl_plugins.A2C, "MlpPolicy"),
        (rl_plugins.REINFORCE, "MlpPolicy"),
        (DQN, DuelingPolicy),
        (QRDQN, DuelingQuantilePolicy),
        (A2C, BaselinePolicy),
    ],
)
def test_pretrained_module_changes_only_by_its_gradient(algorithm, policy, frozen):
    encoder = nn.Linear(4, 8).requires_grad_(not frozen)
    options = {
        "features_extractor_class": PretrainedExtractor,
        "features_extractor_kwargs": {"encoder": encoder},
    }
    settings = REPLAY_SETTINGS | {"target_update_interval": 20} if "DQN" in algorithm.__name__ else {}
    pretrained_weight = encoder.weight.clone()
    model = algorithm(policy, "CartPole-v1", policy_kwargs=options, seed=0, **settings)
    start = encoder.weight.clone()
    model.learn(200)
    assert torch.equal(encoder.weight, pretrained_weight) == frozen
    assert (encoder.weight - start).norm() < 0.5 * start.norm()
