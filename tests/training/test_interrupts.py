"""A KeyboardInterrupt at any line leaves a consistent model that can be saved and trained further."""

import copyreg
import gc
import hashlib
import itertools
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from probes import AtStepCallback, CounterEnv, FrameStackEnv, get_cartpole_expert_action, get_weights
from rl_plugins import A2C, A3C, BC, DQN, GAIL, PPO, REINFORCE, Demonstrations
from rl_plugins.experience.collectors.base import EnvCollector
from rl_plugins.imitation.relabelling import VecRewardRelabeler
from rl_plugins.training.on_policy.trainer import RolloutTrainer
from rl_plugins.utils import interrupts
from small_models import CARTPOLE, make_small_model, save_and_load

TRAVEL = "TravelTD-v0"
STEPS = 40


def make_padded_frame_env():
    return gym.wrappers.TransformObservation(
        FrameStackEnv(),
        lambda obs: np.pad(obs, [(0, 0), (0, 4), (0, 4)], "edge"),
        gym.spaces.Box(0, 255, (2, 36, 36), "u1"),
    )


CNN_SETTINGS = {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}}
CASES = {
    "DQN": (DQN, lambda: TRAVEL, {"prioritized": True, "n_steps": 2}),
    "DQN on torch": (DQN, lambda: TRAVEL, {"route": "torch"}),
    "DQN with a CNN": (DQN, make_padded_frame_env, CNN_SETTINGS),
    "A2C": (A2C, lambda: VecNormalize(make_vec_env(CARTPOLE, 2)), {}),
    "A2C on torch": (A2C, lambda: TRAVEL, {"route": "torch"}),
    "PPO": (PPO, lambda: TRAVEL, {}),
    "REINFORCE": (REINFORCE, lambda: TRAVEL, {}),
    "REINFORCE on torch": (REINFORCE, lambda: TRAVEL, {"route": "torch"}),
}


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """Install the default SIGINT handler, because a shell's background jobs ignore the signal."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert torch.is_grad_enabled() and not interrupts.pending


def run_traced(action, argument, interrupt_at=None, should_count=lambda: True):
    """Run `action(argument)`, raising SIGINT before executed line number `interrupt_at`.

    Return the line count. A line is counted only if `should_count()` is true.
    """
    lines = itertools.count()

    def trace_line(frame, event, _):
        if frame.f_globals is vars(copyreg):  # Its bare `except` would discard the KeyboardInterrupt.
            return None
        if event == "line" and should_count() and next(lines) == interrupt_at:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace_line

    gc.disable()  # Python discards an exception in a finaliser, which a collection may run at any line.
    sys.settrace(trace_line)
    try:
        action(argument)
    finally:
        sys.settrace(None)
        gc.enable()
    return next(lines)


def generate_interrupted(make_subject, action, n_rounds):
    """Yield `n_rounds` objects from `make_subject`, each with `action` interrupted at a random line."""
    action(make_subject())  # Warm up: the first call executes many more lines, to compile.
    for line in (
        np.random.default_rng(0).integers(0.97 * run_traced(action, make_subject()), size=n_rounds).tolist()
    ):
        with pytest.raises(KeyboardInterrupt):
            run_traced(action, subject := make_subject(), line)
        yield subject


def train_model(model):
    model.learn(STEPS)


def compute_state_digests(model):
    """Return digests of the weights, optimizer moments and replay buffer, each paired with its counter."""
    arrays = [get_weights(model)]
    for entries in model.policy.optimizer.state_dict()["state"].values():
        arrays += [np.asarray(moment) for moment in entries.values() if np.any(np.asarray(moment))]
    parameter_state = model._n_updates, hashlib.sha1(b"".join(array.tobytes() for array in arrays)).digest()
    if not isinstance(model, DQN):
        return {"parameters": parameter_state}
    sample = len(model.replay_buffer) and model.replay_buffer.sample(99, generator=np.random.RandomState(0))
    sample_bytes = sample and b"".join(tensor.numpy().tobytes() for tensor in sample if tensor is not None)
    return {
        "parameters": parameter_state,
        "replay": (model.num_timesteps, hashlib.sha1(sample_bytes or b"").digest()),
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_interrupt_leaves_state_of_uninterrupted_run(case, thorough, monkeypatch):
    agent, make_env, options = CASES[case]

    def make_model():
        return make_small_model(agent, make_env(), **options)

    def record_state():
        valid_states.update(compute_state_digests(uninterrupted).items())

    def run_minibatches_and_record(*arguments):  # PPO can also be interrupted between minibatches.
        update_count = run_minibatches(*arguments)
        record_state()
        return update_count

    run_minibatches = RolloutTrainer._run_minibatches
    uninterrupted, valid_states, step = make_model(), set(), EnvCollector.step
    with monkeypatch.context() as patch:
        patch.setattr(EnvCollector, "step", lambda *arguments: record_state() or step(*arguments))
        patch.setattr("rl_plugins.training.chunks.get_compiled_steps", lambda *arguments: None)
        patch.setattr(RolloutTrainer, "_run_minibatches", run_minibatches_and_record)
        uninterrupted.learn(STEPS)
        record_state()
    valid_states.update(compute_state_digests(make_model()).items())

    for model in generate_interrupted(make_model, train_model, 600 if thorough else 20):
        assert torch.is_grad_enabled()
        loaded = save_and_load(model, make_env())
        np.testing.assert_array_equal(get_weights(loaded), get_weights(model))
        assert set(compute_state_digests(model).items()) <= valid_states
        for resumed in (model, loaded):
            updates = resumed._n_updates
            assert resumed.learn(STEPS, reset_num_timesteps=False)._n_updates > updates
            assert np.isfinite(get_weights(resumed)).all()


def test_interrupted_a3c_keeps_weights_from_worker_updates(thorough):
    """The worker keeps updating while the parent copies the weights, so a copy may mix successive updates."""
    for line in np.random.default_rng(0).integers(3000, size=30 if thorough else 1).tolist():
        model, reference = make_small_model(A3C, CounterEnv), make_small_model(A2C, CounterEnv())
        with pytest.raises(KeyboardInterrupt):
            # The parent mostly waits, so count lines only after the worker's first report.
            run_traced(model.learn, 10**7, line, lambda model=model: model.num_timesteps)
        updates, steps = model._n_updates, int(model.policy.optimizer.state_dict()["state"][0]["step"])
        assert model.num_timesteps == 5 * updates <= 5 * steps
        reference.set_random_seed(make_small_model(A3C, CounterEnv)._draw_worker_seeds()[0])
        weight_history = [
            get_weights(reference.learn(5, reset_num_timesteps=False)) for _ in range(steps + 5)
        ]
        assert (get_weights(model) == weight_history[updates - 1 :]).any(axis=0).all()
        np.testing.assert_array_equal(get_weights(save_and_load(model, CounterEnv)), get_weights(model))
    assert model.learn(20, reset_num_timesteps=False)._n_updates == updates + 4


@pytest.mark.parametrize("imitator_class", [BC, GAIL])
def test_interrupted_imitator_continues_training(imitator_class, thorough):
    demonstrations = Demonstrations.record(
        get_cartpole_expert_action, gym.make(CARTPOLE, max_episode_steps=20), 10, seed=0
    )

    def make_imitator():
        if imitator_class is BC:
            return BC(demonstrations, seed=0)
        return GAIL(
            demonstrations, actor=make_small_model(A2C), round_steps=20, n_updates=2, batch_size=8, seed=0
        )

    for imitator in generate_interrupted(make_imitator, train_model, 200 if thorough else 8):
        assert not isinstance(imitator.actor.get_env(), VecRewardRelabeler)
        before = get_weights(imitator.actor)
        np.testing.assert_array_equal(get_weights(save_and_load(imitator.actor)), before)
        assert (get_weights(imitator.learn(STEPS).actor) != before).any()


def test_set_parameters_is_atomic_under_interrupt():
    source = make_small_model(A2C, seed=1).learn(10)
    valid_digests = [
        compute_state_digests(source)["parameters"][1],
        compute_state_digests(make_small_model(A2C))["parameters"][1],
    ]
    parameters = source.get_parameters()
    for model in generate_interrupted(
        lambda: make_small_model(A2C), lambda model: model.set_parameters(parameters), 20
    ):
        assert compute_state_digests(model)["parameters"][1] in valid_digests


def raise_sigint(_):
    signal.raise_signal(signal.SIGINT)
    pytest.fail("SIGINT was deferred; expected an immediate KeyboardInterrupt")


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(make_vec_env(lambda: env))])
def test_sigint_in_env_step_is_not_deferred(wrap):
    with pytest.raises(KeyboardInterrupt):
        make_small_model(DQN, wrap(gym.wrappers.TransformReward(CounterEnv(), raise_sigint))).learn(10)


def test_sigint_in_callback_is_not_deferred():
    with pytest.raises(KeyboardInterrupt):
        make_small_model(A2C).learn(10, AtStepCallback(3, raise_sigint))


def test_second_sigint_interrupts_hung_update(monkeypatch):
    def simulate_hang(_):
        signal.raise_signal(signal.SIGINT)
        waited.append(time.sleep(0.02))
        raise_sigint(_)

    monkeypatch.setattr(interrupts, "MAX_WAIT_SECONDS", 0.01)
    model, waited = make_small_model(A2C), []
    model.learning_rate = simulate_hang
    with pytest.raises(KeyboardInterrupt):
        model.learn(10)
    assert waited


def test_custom_sigint_handler_runs_once_and_training_continues():
    model, calls = make_small_model(A2C), []
    model.learning_rate = lambda progress_remaining: (
        (progress_remaining == 0.5 and signal.raise_signal(signal.SIGINT)) or 1e-3
    )
    previous_handler = signal.signal(signal.SIGINT, lambda *_: calls.append(model._n_updates))
    try:
        model.learn(20)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (calls, model._n_updates) == ([2], 4)


def test_learn_runs_outside_main_thread():
    (thread := threading.Thread(target=(model := make_small_model(DQN)).learn, args=[40])).start()
    thread.join()
    assert model.num_timesteps == 40
