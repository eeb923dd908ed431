"""The uses of DQN and A2C in SB3's documentation. Each test runs unchanged with SB3's class and ours."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import HParam, Image, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from probes import AtStepCallback, get_weights, read_monitor_episodes, require_feature

ENV = "CartPole-v1"
OBS = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)


def predict_actions(model, obs=OBS):
    return model.predict(obs, deterministic=True)[0].tolist()


def does_learn_change_weights(model, steps=140, **options):
    before = get_weights(model)
    return not np.array_equal(get_weights(model.learn(steps, **options)), before)


def get_small_buffer_kwargs(agent):
    return {"buffer_size": 200} if agent.__name__ == "DQN" else {}


def test_model_trains_saves_loads_evaluates_and_renders(agent, capsys):
    model = agent("MlpPolicy", gym.make(ENV, render_mode="rgb_array"), verbose=1)
    model.learn(total_timesteps=200, log_interval=4, progress_bar=True).save("saved")
    assert "ep_rew_mean" in capsys.readouterr().out
    loaded = agent.load("saved", env=gym.make(ENV, render_mode="rgb_array"), print_system_info=True)
    assert predict_actions(loaded) == predict_actions(model)
    env = loaded.get_env()
    assert evaluate_policy(loaded, env, n_eval_episodes=2)[0] >= 8
    action, state = loaded.predict(env.reset())
    assert (env.step(action)[1].tolist(), state, env.render().shape) == ([1], None, (400, 600, 3))


def test_load_applies_custom_objects_and_keyword_arguments(agent):
    agent("MlpPolicy", ENV).save(Path("nested", "directory", "saved"))
    custom_objects = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    loaded = agent.load("nested/directory/saved.zip", gym.make(ENV), "cpu", custom_objects, gamma=0.5)
    assert loaded.gamma == 0.5 and not does_learn_change_weights(loaded)


def test_schedule_restarts_unless_reset_num_timesteps_is_false(agent):
    model = agent("MlpPolicy", ENV, learning_rate=lambda left: 0.001 * left)
    for total, step, options in ((400, 200, {}), (800, 400, {}), (800, 1200, {"reset_num_timesteps": False})):
        rates = []
        model.learn(
            total,
            AtStepCallback(
                step,
                lambda trained, rates=rates: rates.append(trained.policy.optimizer.param_groups[0]["lr"]),
            ),
            **options,
        )
        assert rates == [pytest.approx(0.00025 if options else 0.0005, rel=0.05)]
    assert model.num_timesteps == 1600


def test_loaded_model_continues_training_on_new_env(agent):
    agent("MlpPolicy", make_vec_env(ENV, 2)).learn(200).save("saved")
    model = agent.load("saved")
    model.set_env(env := make_vec_env(ENV, 2, env_kwargs={"max_episode_steps": 5}))
    assert does_learn_change_weights(model, 200, reset_num_timesteps=False)
    assert model.num_timesteps == 400 and model.ep_info_buffer[-1]["l"] == 5 and model.get_env() is env


def test_vec_normalize_statistics_load_from_separate_file(agent):
    env = VecNormalize(make_vec_env(ENV, 2), clip_obs=5.0)
    (model := agent("MlpPolicy", env).learn(200)).save("saved")
    model.get_vec_normalize_env().save("statistics.pkl")
    loaded_env = VecNormalize.load("statistics.pkl", make_vec_env(ENV))
    loaded_env.training = loaded_env.norm_reward = False
    loaded = agent.load("saved", env=loaded_env)
    assert evaluate_policy(loaded, loaded.get_env(), 2)[0] >= 8
    assert loaded.get_vec_normalize_env() is loaded_env and not loaded_env.training
    np.testing.assert_array_equal(loaded_env.obs_rms.mean, env.obs_rms.mean)


def test_model_trains_on_wrapped_subproc_vec_env(agent):
    env = make_vec_env(ENV, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = agent("MlpPolicy", VecCheckNan(VecFrameStack(env, 3), raise_exception=True))
    assert does_learn_change_weights(model) and model.observation_space.shape == (12,)
    model.get_env().close()


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_monitor_files_match_episode_info_buffer(agent):
    for wrapper, make_env in ((Monitor, gym.make), (VecMonitor, make_vec_env)):
        env = wrapper(make_env(ENV), "monitor.csv")
        model = agent("MlpPolicy", env).learn(200)
        assert read_monitor_episodes("monitor.csv") == [
            [episode["r"], episode["l"]] for episode in model.ep_info_buffer
        ]
        env.close()


def test_model_trains_on_sb3_atari_wrappers(agent):
    require_feature("Atari")
    import ale_py

    gym.register_envs(ale_py)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=2, seed=0), n_stack=4)
    model = agent("CnnPolicy", env, **get_small_buffer_kwargs(agent))
    assert does_learn_change_weights(model, 110 if get_small_buffer_kwargs(agent) else 10)
    assert model.predict(env.reset())[0].shape == (2,)


def test_model_trains_on_dict_observations(agent):
    model = agent("MultiInputPolicy", env := SimpleMultiObsEnv(), **get_small_buffer_kwargs(agent))
    assert does_learn_change_weights(model, 110) and model.predict(env.reset()[0])[0].shape == ()


class PoolingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=8):
        super().__init__(observation_space, features_dim)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(2), nn.Linear(2, features_dim // 4)
        )

    def forward(self, images):
        return self.layers(images).reshape(len(images), -1)


def test_custom_features_extractor_trains_and_loads(agent):
    options = {
        "features_extractor_class": PoolingExtractor,
        "features_extractor_kwargs": {"features_dim": 12},
    }
    model = agent(
        "CnnPolicy",
        env := FakeImageEnv(screen_height=9, screen_width=9),
        policy_kwargs=options,
        **get_small_buffer_kwargs(agent),
    )
    assert does_learn_change_weights(model)
    model.save("saved")
    images = np.array([env.reset()[0] for _ in range(20)])
    assert predict_actions(agent.load("saved"), images) == predict_actions(model, images)


class TwoHeadExtractor(nn.Module):
    latent_dim_pi, latent_dim_vf = 5, 7

    def __init__(self, width):
        super().__init__()
        self.forward_actor, self.forward_critic = nn.Linear(width, 5), nn.Linear(width, 7)

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)


class TwoHeadPolicy(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = TwoHeadExtractor(self.features_dim)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (TwoHeadPolicy, {"ortho_init": False}),
        ("MlpPolicy", {"activation_fn": nn.ReLU, "net_arch": {"pi": [8], "vf": [8, 8]}}),
        ("MlpPolicy", {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}),
    ],
)
def test_custom_actor_critic_policy_trains_and_loads(library, policy, options):
    model = library.A2C(policy, ENV, policy_kwargs=options)
    assert does_learn_change_weights(model, 20)
    model.save("saved")
    assert predict_actions(library.A2C.load("saved")) == predict_actions(model)


def test_gsde_noise_is_fixed_until_reset_noise(library):
    model = library.A2C("MlpPolicy", "Pendulum-v1", use_sde=True, sde_sample_freq=4).learn(20)
    before = model.predict(OBS[0, :3])[0]
    assert model.predict(OBS[0, :3])[0] == before
    model.policy.reset_noise()
    assert model.predict(OBS[0, :3])[0] != before or abs(before) == 2


def test_eval_and_checkpoint_callbacks_write_files(agent):
    extras = {"save_replay_buffer": True, "save_vecnormalize": True}
    checkpoints = callbacks.CheckpointCallback(50, "out", "run", **extras)
    test_env = VecNormalize(make_vec_env(ENV, 2), training=False)
    evaluation = callbacks.EvalCallback(test_env, eval_freq=50, best_model_save_path="out", log_path="out")
    agent("MlpPolicy", VecNormalize(make_vec_env(ENV, 2))).learn(
        200, callbacks.CallbackList([checkpoints, evaluation])
    )
    assert np.load("out/evaluations.npz")["timesteps"].tolist() == [100, 200]
    assert test_env.obs_rms.count == pytest.approx(202, abs=0.1)
    assert agent.load("out/best_model").num_timesteps in (100, 200)
    model = agent.load("out/run_200_steps")
    assert Path("out/run_vecnormalize_200_steps.pkl").exists()
    if agent.__name__ == "DQN":
        model.load_replay_buffer("out/run_replay_buffer_200_steps.pkl")
        assert model.replay_buffer.size() in (99, 100)


def test_stop_callbacks_end_training_at_expected_step(agent):
    stop_on_reward = callbacks.StopTrainingOnRewardThreshold(1)
    stop_on_plateau = callbacks.StopTrainingOnNoModelImprovement(1)
    short_episode_kwargs = {"env_kwargs": {"max_episode_steps": 5}}
    for callback, steps in [
        (callbacks.EvalCallback(make_vec_env(ENV), stop_on_reward, eval_freq=30), 30),
        (
            callbacks.EvalCallback(
                make_vec_env(ENV, **short_episode_kwargs), eval_freq=30, callback_after_eval=stop_on_plateau
            ),
            90,
        ),
        (callbacks.StopTrainingOnMaxEpisodes(7), 35),
    ]:
        assert (
            agent("MlpPolicy", make_vec_env(ENV, **short_episode_kwargs))
            .learn(int(1e10), callback)
            .num_timesteps
            == steps
        )


def test_every_n_timesteps_callbacks_run_at_their_intervals(agent):
    model = agent("MlpPolicy", ENV)
    model.set_logger(configure("log", ["csv", "json"]))
    checkpoint_event = callbacks.EveryNTimesteps(100, callbacks.CheckpointCallback(1, "out"))
    model.learn(200, [checkpoint_event, callbacks.LogEveryNTimesteps(50)], log_interval=None).logger.close()
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "rl_model_100_steps.zip",
        "rl_model_200_steps.zip",
    ]
    assert len(Path("log/progress.json").read_text().splitlines()) == 4


class TensorBoardCallback(callbacks.BaseCallback):
    def _on_training_start(self):
        settings = {
            "algorithm": type(self.model).__name__,
            "rate": self.model.learning_rate,
            "gamma": self.model.gamma,
        }
        self.logger.record("hparams", HParam(settings, {"rollout/ep_len_mean": 0}), exclude="stdout")

    def _on_step(self):
        self.logger.record(
            "custom/reward", self.locals["rewards"][0] + len(self.training_env.get_attr("spec"))
        )
        if self.n_calls == 50:
            self.logger.record("custom/image", Image(self.training_env.render(), "HWC"), exclude="stdout")
            self.logger.dump(self.num_timesteps)
        return True


def test_tensorboard_log_continues_or_starts_new_run(agent):
    model = agent("MlpPolicy", ENV, tensorboard_log="board")
    model.learn(60, TensorBoardCallback(), None, tb_log_name="first")
    model.learn(60, TensorBoardCallback(), None, tb_log_name="first", reset_num_timesteps=False)
    model.learn(60).logger.close()
    assert {path.name for path in Path("board").iterdir()} == {"first_1", f"{agent.__name__}_1"}
    events = EventAccumulator("board/first_1").Reload()
    assert sorted((event.step, event.value) for event in events.Scalars("custom/reward")) == [
        (50, 2),
        (110, 2),
    ]
    assert len(events.Images("custom/image")) == 2


def test_replay_buffer_saves_and_loads_separately(library):
    model = library.DQN("MlpPolicy", ENV).learn(200)
    model.save_replay_buffer("replay")
    other = library.DQN("MlpPolicy", ENV)
    other.load_replay_buffer("replay")
    assert other.replay_buffer.size() == 200
    assert other.replay_buffer.sample(7).observations.shape == (7, 4)


def test_her_replay_buffer_trains_after_load(library):
    options = {"replay_buffer_class": stable_baselines3.HerReplayBuffer, "buffer_size": 1000}
    options["replay_buffer_kwargs"] = {"n_sampled_goal": 2, "goal_selection_strategy": "future"}
    library.DQN("MultiInputPolicy", env := BitFlippingEnv(4), **options).learn(120).save("saved")
    assert does_learn_change_weights(library.DQN.load("saved", env=env))


def test_parameters_copy_between_models(agent):
    model, other = agent("MlpPolicy", ENV, seed=0).learn(140), agent("MlpPolicy", ENV, seed=1)
    model.save("saved")
    initial_parameters = other.policy.parameters_to_vector()
    for copy_parameters in (
        lambda: other.set_parameters(model.get_parameters()),
        lambda: other.set_parameters("saved"),
        lambda: other.policy.load_state_dict(model.policy.state_dict()),
        lambda: other.policy.load_from_vector(model.policy.parameters_to_vector()),
    ):
        other.policy.load_from_vector(initial_parameters.copy())
        assert predict_actions(other) != predict_actions(model)
        copy_parameters()
        assert predict_actions(other) == predict_actions(model)
        assert does_learn_change_weights(other)


def test_policy_saves_and_exports_without_model(agent):
    model = agent("MlpPolicy", ENV).learn(140)
    model.policy.save("policy.pt")
    assert predict_actions(type(model.policy).load("policy.pt")) == predict_actions(model)

    class DeterministicPolicy(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = model.policy

        def forward(self, obs):
            return self.policy._predict(obs, deterministic=True)

    exported = torch.export.export(DeterministicPolicy(), (torch.zeros(OBS.shape),)).module()
    assert exported(torch.from_numpy(OBS)).tolist() == predict_actions(model)


def test_torch_compiled_policy_trains_and_predicts(agent):
    model = agent("MlpPolicy", ENV)
    model.policy = torch.compile(model.policy, backend="eager")
    assert does_learn_change_weights(model) and len(predict_actions(model)) == len(OBS)
