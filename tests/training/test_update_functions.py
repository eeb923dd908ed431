"""A subclass that defines only its update function gets its family's loops, the compiled one included."""

import copy

import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback

from loop_comparison import COMPILED_CARTPOLE, ENV_FACTORIES, assert_compiled_loop_matches_python_loop
from probes import get_weights
from rl_plugins import A2C, A3C, DQN, PPO, REINFORCE, MaskablePPO, TDErrorCallback, UpdateRecord, any_route
from rl_plugins_envs.numba_internals import JIT_ENABLED
from small_models import make_small_model

requires_jit = pytest.mark.skipif(not JIT_ENABLED, reason="numba is switched off")


class ExplorationSettings(UpdateRecord):
    exploration_rate: float


class RegressionMetrics(UpdateRecord):
    loss: float
    epsilon: float


@any_route
def regress_q_on_epsilon(online, target, outputs, batch, settings, metrics):
    q, grad_q = outputs[0], outputs[1]
    online.forward(batch.obs, out=q)
    metrics.loss, metrics.epsilon = 0.0, settings.exploration_rate
    for i in range(len(q)):
        for action in range(q.shape[1]):
            grad_q[i, action] = q[i, action] - settings.exploration_rate
            metrics.loss += grad_q[i, action] ** 2 / 2
    online.backward(grad_q)
    online.step()


class EpsilonRegression(DQN):
    update_function = regress_q_on_epsilon
    settings_class, metrics_class = ExplorationSettings, RegressionMetrics


class TargetSettings(UpdateRecord):
    value_target: float


@any_route
def regress_value_on_target(actor_critic, batch, settings, metrics):
    actor_critic.evaluate_actions(batch.obs, batch.actions, batch.evaluation)
    for i in range(len(batch.obs)):
        batch.grad.value[i] = batch.evaluation.value[i] - settings.value_target
    metrics.value_loss = settings.value_target
    actor_critic.backward(batch.grad)
    actor_critic.step()


def make_value_regression(base, **attributes):
    namespace = {"update_function": regress_value_on_target, "settings_class": TargetSettings}
    return type("ValueRegression", (base,), namespace | {"value_target": 0.5} | attributes)


@requires_jit
def test_off_policy_update_function_runs_in_the_compiled_loop(tmp_path):
    assert_compiled_loop_matches_python_loop(EpsilonRegression, ENV_FACTORIES["id"], tmp_path)
    assert "train/epsilon" in (tmp_path / "compiled" / "progress.csv").read_text()


@requires_jit
@pytest.mark.parametrize("base", [A2C, PPO])
def test_on_policy_update_function_runs_in_the_compiled_loop(base, tmp_path, monkeypatch):
    agent = make_value_regression(base)
    assert_compiled_loop_matches_python_loop(agent, ENV_FACTORIES["id"], tmp_path)
    model, calls = make_small_model(agent, COMPILED_CARTPOLE), []
    bind_update = type(updater := model._get_updater()).bind_update
    monkeypatch.setattr(updater, "bind_update", lambda *args: calls.append(1) or bind_update(updater, *args))
    model.learn(1000)
    gradient_step_count = int(model.policy.optimizer.state_dict()["state"][0]["step"])
    assert 0 < len(calls) < gradient_step_count  # So the other steps did not return to Python.


def test_update_function_gives_the_same_weights_on_both_routes():
    compiled, eager = (
        get_weights(make_small_model(EpsilonRegression, route=route).learn(100))
        for route in ("compiled", "torch")
    )
    np.testing.assert_allclose(compiled, eager, atol=1e-5)
    assert np.abs(compiled - get_weights(make_small_model(DQN).learn(100))).max() > 1e-4


def test_settings_follow_an_attribute_that_a_callback_assigns():
    model, logged = make_small_model(make_value_regression(A2C)), []

    def assign_target(*_):
        logged.append(model.logger.name_to_value.get("train/value_loss"))
        model.value_target = model.num_timesteps
        return True

    model.learn(20, ConvertCallback(assign_target))
    assert logged[5::5] == [5, 10, 15]


def test_settings_follow_a_property_on_a_compiled_env():
    agent = make_value_regression(A2C, value_target=property(lambda model: model.num_timesteps))
    model = make_small_model(agent, COMPILED_CARTPOLE).learn(200)
    expected = make_small_model(agent, COMPILED_CARTPOLE).learn(200, lambda *_: True)
    np.testing.assert_array_equal(get_weights(model), get_weights(expected))


def test_record_with_an_array_field_is_refused():
    class ArraySettings(UpdateRecord):
        weights: np.ndarray

    with pytest.raises(TypeError, match=r"ArraySettings\.weights must be float, int or bool"):
        make_small_model(make_value_regression(A2C, settings_class=ArraySettings)).learn(5)


def test_diagnostics_refuse_an_off_policy_update_function_without_an_adapter():
    with pytest.raises(ValueError, match="replaces update_function"):
        make_small_model(EpsilonRegression).learn(20, TDErrorCallback())


@pytest.mark.parametrize("agent", [DQN, A2C, PPO, MaskablePPO, REINFORCE, A3C])
def test_learn_keeps_its_state_in_the_loop(agent):
    model = make_small_model(agent, "TravelTD-v0").learn(0)
    names, seen = set(vars(model)), []
    model.learn(40, lambda *_: seen.append((set(vars(model)), model._loop is not None)) or True)
    assert seen and all(entry == (names, True) for entry in seen)
    assert set(vars(model)) == names and model._loop is None
    # The copy drops only what the next run builds again.
    assert set(vars(copy.deepcopy(model))) == names


def test_callback_cannot_start_another_run_of_its_model():
    model = make_small_model(A2C)
    with pytest.raises(ValueError, match="training already"):
        model.learn(10, lambda *_: model.learn(5))
