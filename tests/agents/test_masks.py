"""Action masks. test_ppo.py compares MaskablePPO's updates with sb3-contrib's."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from probes import (
    ACTIONS,
    IMAGE,
    ROOT,
    SPACES,
    AtStepCallback,
    CounterEnv,
    MaskedRandomEnv,
    RandomEnv,
    get_weights,
    record_batches,
)
from rl_plugins import (
    AIRL,
    BC,
    DQN,
    GAIL,
    AdvantageCallback,
    BaselinePolicy,
    CalibrationCallback,
    Demonstrations,
    MaskablePPO,
    TDErrorCallback,
    state_values,
)
from rl_plugins.cli.main import main
from small_models import CARTPOLE, make_small_model, save_and_load

BOX = SPACES["box"]
parametrize_masked_agents = pytest.mark.parametrize("agent", [DQN, MaskablePPO])


def make_masked_model(agent, env, **options):
    return make_small_model(agent, env, **({"masked": True} if agent is DQN else {}) | options)


class ParityEnv(CounterEnv):
    """A CounterEnv in which only the action `count % 2` is legal. A terminal state has no legal action."""

    def step(self, action):
        assert action == self.count % 2 or self.count == self.length
        return super().step(action)

    def action_masks(self):
        is_terminal = self.count == self.length and not self.truncate
        return [self.count % 2 == action and not is_terminal for action in (0, 1)]


class RemoteLikeVecEnv(DummyVecEnv):
    """A VecEnv whose envs, as in a SubprocVecEnv, are inaccessible between a final step and the reset."""

    def step_wait(self):
        self.envs, proxies = self.real_envs, self.envs
        try:
            return super().step_wait()
        finally:
            self.envs = proxies


def make_sync_vectorizer(mode):
    return lambda make_env: gym.vector.SyncVectorEnv([make_env] * 2, autoreset_mode=mode)


VECTORIZERS = {
    "env": lambda make_env: make_env(),
    "VecEnv": lambda make_env: make_vec_env(make_env, 3),
    "VecNormalize": lambda make_env: VecNormalize(make_vec_env(make_env, 2)),
    "VecNormalize on Gymnasium's": lambda make_env: VecNormalize(
        make_small_model(DQN, make_sync_vectorizer("Disabled")(make_env)).env
    ),
    **{mode.value: make_sync_vectorizer(mode) for mode in AutoresetMode},
}


@parametrize_masked_agents
def test_long_run_takes_no_illegal_action(agent, thorough):
    env = MaskedRandomEnv(spaces.Discrete(3), spaces.Discrete(5, start=2))
    sizes = {"n_steps": 1000, "batch_size": 500} if agent is MaskablePPO else {"train_freq": 32}
    make_masked_model(agent, env, **sizes).learn(n_steps := 100_000 if thorough else 20_000)
    assert (env.n_steps, env.n_illegal) == (n_steps, 0)


@parametrize_masked_agents
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("env_type", VECTORIZERS)
def test_masks_apply_with_each_env_type(agent, env_type, truncate):
    model = make_masked_model(agent, VECTORIZERS[env_type](lambda: ParityEnv(3, truncate))).learn(60)
    if agent is DQN:
        replay = model.replay_buffer.replay
        steps, size = replay.transitions, len(replay)
        legal = ~replay.layout.get_illegal_view(steps.next_obs[:size])
        is_odd = steps.reward[:size] % 2 > 0
        expected = np.stack([~is_odd, is_odd], axis=1) | (steps.terminated[:size, None] > 0)
        np.testing.assert_array_equal(legal, expected)


def test_final_mask_is_read_from_info_or_error_is_raised():
    class MaskInInfoEnv(ParityEnv):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": self.action_masks()}

    def train_model(env_class):
        env = RemoteLikeVecEnv([lambda: env_class(3, truncate=True)])
        env.real_envs = env.envs
        return make_masked_model(DQN, env).learn(20)

    assert train_model(MaskInInfoEnv).num_timesteps == 20
    with pytest.raises(ValueError, match=r'time limit.*"action_mask"'):
        train_model(ParityEnv)


@pytest.mark.parametrize("options", [{}, {"double": True, "n_steps": 2}])
@pytest.mark.parametrize(
    ("space", "route"),
    [(BOX, "compiled"), (BOX, "torch"), (IMAGE, "image")],
    ids=["compiled", "torch", "image"],
)
def test_masked_dqn_update_matches_autograd(space, route, options):
    policy, network = "CnnPolicy" if space is IMAGE else "MlpPolicy", {"optimizer_kwargs": {"eps": 1e-2}}
    settings = {"batch_size": 32, "learning_rate": 1e-2, "policy_kwargs": network, "precision": "float32"}
    model = make_masked_model(
        DQN, MaskedRandomEnv(space), policy=policy, route=route, **settings | options
    ).learn(16)
    reference, batches, layout = copy.deepcopy(model.policy), record_batches(model), model._layout
    model.train(1, 32)
    [batch] = batches
    obs, next_obs = (torch.tensor(layout.unpack_rows(rows)) for rows in (batch.obs, batch.next_obs))
    illegal = torch.tensor(layout.get_illegal_view(batch.next_obs))
    next_q = reference.q_net_target(next_obs).detach()
    selector = reference.q_net(next_obs) if options else next_q
    best = selector.masked_fill(illegal, -1e9).argmax(1)
    assert (best != selector.argmax(1)).any()
    target = next_q[range(32), best]
    for reward, discount in zip(batch.rewards.T[::-1], batch.discounts.T[::-1], strict=True):
        target = torch.tensor(reward) + torch.tensor(discount) * target
    reference.optimizer.zero_grad()
    torch.nn.functional.smooth_l1_loss(reference.q_net(obs)[range(32), batch.action], target).backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 10)
    reference.optimizer.step()
    torch.testing.assert_close(model.policy.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


def test_dqn_explores_legal_actions_uniformly():
    model = make_masked_model(DQN, MaskedRandomEnv(BOX, spaces.Discrete(4)))
    model.exploration_rate = 1.0
    actions, _ = model.predict(np.zeros((3000, 3)), action_masks=[[1, 0, 1, 1]] * 3000)
    np.testing.assert_allclose(np.bincount(actions), [1000, 0, 1000, 1000], atol=90)


@parametrize_masked_agents
@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_applies_masks_in_any_format(agent, deterministic):
    model, image = make_masked_model(agent, MaskedRandomEnv(IMAGE), policy="CnnPolicy"), IMAGE.sample()
    for action, mask in enumerate(np.eye(3)):
        for obs in (image, image.transpose(2, 0, 1)):
            assert model.predict(obs, None, None, deterministic, list(mask)) == (action, None)
    assert model.predict(np.stack([image] * 3), action_masks=np.eye(3))[0].tolist() == [0, 1, 2]
    for mask, message in [([0, 0, 0], "no legal action"), ([1, 1], "3 booleans"), (["a"] * 3, "3 booleans")]:
        with pytest.raises(ValueError, match=message):
            model.predict(image.transpose(2, 0, 1), action_masks=mask)


@parametrize_masked_agents
def test_empty_or_missing_masks_are_rejected(agent):
    with pytest.raises(ValueError, match="no legal action after step 2"):
        make_masked_model(agent, ActionMasker(CounterEnv(), lambda env: [env.count < 2] * 2)).learn(10)
    with pytest.raises(ValueError, match="no action_masks"):
        make_masked_model(agent, CARTPOLE).learn(10)


def test_operations_that_would_ignore_masks_are_rejected():
    model, obs = make_masked_model(DQN, MaskedRandomEnv(BOX)), BOX.sample()
    demonstrations = Demonstrations.record(model, MaskedRandomEnv(BOX), 3)
    for call, message in [
        (lambda: model.predict(obs), "pass action_masks"),
        (lambda: state_values(model, obs), "action_masks"),
        (model.to_sb3, "no action masks"),
        (lambda: model.replay_buffer.add(obs, obs, 0, 0, False, [{}]), "next_action_masks"),
        (lambda: make_small_model(DQN, RandomEnv(BOX)).predict(obs, action_masks=[1] * 3), "masked=True"),
        (lambda: make_masked_model(DQN, MaskedRandomEnv(BOX), optimize_memory_usage=True), "built-in"),
        (lambda: make_masked_model(MaskablePPO, "Pendulum-v1"), "discrete actions"),
        (lambda: AIRL(demonstrations, actor=make_masked_model(MaskablePPO, MaskedRandomEnv(BOX))), "masks"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    GAIL(
        demonstrations, actor=make_masked_model(MaskablePPO, env := MaskedRandomEnv(BOX)), round_steps=20
    ).learn(40)
    assert (env.n_steps, env.n_illegal) == (40, 0)


@parametrize_masked_agents
def test_mask_changed_in_callback_applies_to_next_step(agent):
    env = ActionMasker(CounterEnv(99), lambda env: np.arange(2) == getattr(env, "legal_action", 0))
    make_masked_model(agent, env).learn(
        20, AtStepCallback(5, lambda model: setattr(env.env, "legal_action", 1))
    )
    assert env.env.received == [0] * 5 + [1] * 15


def test_dqn_subclass_predict_receives_masks():
    class LastLegalActionDQN(DQN):
        def predict(self, observation, action_masks, **options):
            return np.array([mask.nonzero()[0][-1] for mask in action_masks]), None

    make_small_model(LastLegalActionDQN, env := MaskedRandomEnv(BOX), masked=True).learn(100)
    assert env.n_illegal == 0


def test_maskable_ppo_exposes_masks_and_honors_use_masking():
    model, recorded_masks = make_masked_model(MaskablePPO, env := MaskedRandomEnv(BOX)), []
    model.learn(10, lambda locals_, _: recorded_masks.append(locals_["action_masks"]) is None)
    np.testing.assert_array_equal(recorded_masks, model.rollout_buffer.action_masks)
    assert next(model.rollout_buffer.get(4)).action_masks.shape == (4, 3) and not np.all(recorded_masks)
    model.learn(50, use_masking=False)
    assert env.n_illegal > 5


@parametrize_masked_agents
def test_contrib_and_cli_evaluation_agree_on_native_vector_env(agent, capsys):
    model = make_masked_model(agent, gym.make_vec("TravelTD-v0", 4))
    evaluation = MaskableEvalCallback(
        make_vec_env("TravelTD-v0"), eval_freq=5, verbose=0, best_model_save_path="."
    )
    model.learn(80, evaluation)
    assert evaluate_policy(agent.load("best_model"), model.get_env(), 4)[0] == evaluation.best_mean_reward
    assert main(["eval", "best_model.zip", "--env", "TravelTD-v0"]) == 0
    assert f"mean return {evaluation.best_mean_reward:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("route", ["compiled", "torch"])
def test_diagnostics_exclude_illegal_actions(route):
    env = ActionMasker(CounterEnv(4, truncate=True), lambda env: [True, False])
    model = make_masked_model(
        DQN, env, learning_rate=0, gamma=0.5, policy_kwargs={"net_arch": []}, route=route
    )
    for network in (model.q_net, model.q_net_target):
        network.q_net[0].weight.data[:], network.q_net[0].bias.data[:] = 0, torch.tensor([2, 1000])
    model.learn(64, callbacks := [TDErrorCallback(32), AdvantageCallback(32), CalibrationCallback(32)])
    td, advantage, calibration = (callback.history[-1] for callback in callbacks)
    assert td["td/target"] == pytest.approx(2.5 + 0.5 * 2, abs=0.3) and advantage["advantage/baseline"] == 2
    assert calibration["calibration/allowance"] == 0 and 3 < calibration["calibration/realised"] < 8
    assert state_values(model, [0], action_masks=[True, False]) == 2


def test_masked_replay_buffer_loads_under_vec_normalize():
    make_env = lambda: MaskedRandomEnv(SPACES["matrix of float64"])  # noqa: E731
    model = make_masked_model(DQN, make_env()).learn(40)
    masks = model.replay_buffer.replay.layout.get_illegal_view(
        model.replay_buffer.replay.transitions.next_obs
    )
    loaded = save_and_load(model, VecNormalize(make_vec_env(make_env)))
    batches, replay = record_batches(loaded), loaded.replay_buffer.replay
    np.testing.assert_array_equal(replay.layout.get_illegal_view(replay.transitions.next_obs), masks)
    loaded.train(1, 16)
    np.testing.assert_array_equal(
        loaded._layout.get_illegal_view(batches[0].next_obs), masks[batches[0].slot]
    )
    model.save_replay_buffer("replay")
    with pytest.raises(ValueError, match="action masks"):
        make_small_model(DQN, make_env()).load_replay_buffer("replay")


@parametrize_masked_agents
def test_masked_version_3_files_load_and_train(agent):
    model = agent.load(ROOT / "tests" / "fixtures" / f"masked-{agent.name.lower()}-v3.zip", ParityEnv())
    assert model.masked and model.learn(20).num_timesteps == 40


def test_contrib_file_loads_and_exports_back():
    make_env = lambda: MaskedRandomEnv(BOX, ACTIONS["multi-discrete"])  # noqa: E731
    (
        contrib_model := sb3_contrib.MaskablePPO("MlpPolicy", make_env(), n_steps=8, batch_size=4).learn(8)
    ).save("contrib")
    loaded = MaskablePPO.load("contrib", make_env())
    exported = loaded.to_sb3()
    assert type(exported) is type(contrib_model) and np.array_equal(
        get_weights(exported), get_weights(contrib_model)
    )
    assert (loaded.route, loaded.learn(8).num_timesteps, exported.learn(8).n_steps) == ("compiled", 16, 8)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, BaselinePolicy])
@pytest.mark.parametrize("actions", ["discrete", "multi-binary"])
def test_bc_policy_continues_training_with_masks(actions, policy):
    env = MaskedRandomEnv(BOX, ACTIONS[actions])
    demonstrations = Demonstrations.record(
        lambda obs: obs.argmax() if actions == "discrete" else obs > 0, env, 30, seed=0
    )
    clone = BC(demonstrations, policy, seed=0).learn(100)
    obs = np.random.default_rng(0).uniform(-1, 1, (50, 3))
    for agent_class in (sb3_contrib.MaskablePPO, MaskablePPO):
        model = clone.into(
            agent_class, env := MaskedRandomEnv(BOX, ACTIONS[actions]), n_steps=16, batch_size=16
        )
        np.testing.assert_array_equal(
            *(predictor.predict(obs, deterministic=True)[0] for predictor in (model, clone))
        )
        model.learn(32)
        assert env.n_illegal == 0
