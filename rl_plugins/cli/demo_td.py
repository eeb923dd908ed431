"""`rl-plugins demo`: TD learning on the drive from New York to Atlanta."""

from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

from rl_plugins.agents.dqn import DQN
from rl_plugins.agents.tabular import monte_carlo, q_learning, td_zero
from rl_plugins.cli.demo_env import make_travel_env
from rl_plugins.cli.demo_plots import resolve_plot_path, save_td_plot
from rl_plugins.returns import n_step_return, td_error, td_target
from rl_plugins_envs.travel import TravelEnv

# The initial estimates of the remaining minutes.
INITIAL_MINUTES = {"New York": 1000, "Washington DC": 600}
TRIP_MINUTES, LEG_COUNT, TRAFFIC = 860, 24, 0.5
STEP_SIZE, TRIP_COUNT, DRIVER_COUNT = 0.15, 50, 24


def run_command(out: Path | None, seed: int) -> None:
    """Print the worked example, DQN's values and the errors of TD and Monte Carlo. Plot them in `out`."""
    out = resolve_plot_path(out, "travel-td")
    env = make_travel_env()
    exact_v, exact_q = env.exact_values()
    initial_values = np.array([-INITIAL_MINUTES.get(city, 0) for city in env.cities], dtype=float)
    _print_worked_example(env, exact_q, initial_values)

    print("\nTraining DQN (the first run also compiles it) ...", flush=True)
    model, errors = _train_dqn(env, seed)
    q = _compute_action_values(model, env)
    legs = _run_greedy_trip(env, q)
    route = " -> ".join(env.cities[city] for city in [*(leg[0] for leg in legs), env.map.goal])
    print(f"Its route is {route}: {-sum(leg[2] for leg in legs):.0f} minutes.")
    q_table = q_learning(env, episodes=1000, step_size=0.5, epsilon=0.5, seed=seed)
    print(f"\n  {'Minutes to go':<15}{'DQN':>9}{'Q-learning':>12}{'exact':>9}")
    for city, name in enumerate(env.cities):
        if city != env.map.goal:
            print(f"  {name:<15}{-q[city].max():9.1f}{-q_table[city].max():12.1f}{-exact_v[city]:9.1f}")

    prediction_errors = _compute_prediction_errors(seed)
    print(
        f"\nOn a trip of {LEG_COUNT} legs in traffic, after {TRIP_COUNT} trips, the prediction is "
        "typically off by"
    )
    for name, minutes in prediction_errors.items():
        print(f"  {np.sqrt(np.mean(minutes[:, -1] ** 2)):5.1f} minutes with {name}")
    save_td_plot(out, env.map, [leg[:2] for leg in legs], prediction_errors, LEG_COUNT, errors)
    print(f"\nSaved the plot as {out}")


def _print_worked_example(env: TravelEnv, exact_q: np.ndarray, values: np.ndarray) -> None:
    legs = _run_greedy_trip(env, exact_q)
    start, _, reward, stop = legs[0]
    actual = n_step_return([leg[2] for leg in legs], [1.0] * len(legs), 0.0)
    target, error = td_target(reward, 1.0, values[stop]), td_error(values[start], reward, 1.0, values[stop])
    print(f"A drive from {env.cities[start]} to {env.cities[env.map.goal]}, in minutes\n")
    for name, minutes, remark in [
        ("Predicted", -values[start], "the guess before setting off"),
        (
            "TD target",
            -target,
            f"{-reward:.0f} driven to {env.cities[stop]}, plus the {-values[stop]:.0f} guessed from there",
        ),
        ("TD error", error, "better than predicted, and known without finishing the trip"),
        (
            "Actual",
            -actual,
            f"the Monte Carlo error of {actual - values[start]:.0f} is known only on arrival",
        ),
    ]:
        print(f"  {name:<10}{minutes:5.0f}   {remark}")


def _run_greedy_trip(env: TravelEnv, q: np.ndarray) -> list[tuple[int, int, float, int]]:
    """Return the (city, action, reward, next city) transitions of a trip that is greedy in `q`."""
    legs, (city, _), terminated = [], env.reset(), False
    while not terminated:
        action = int(q[city].argmax())
        next_city, reward, terminated, _, _ = env.step(action)
        legs.append((city, action, reward, next_city))
        city = next_city
    return legs


def _train_dqn(env: TravelEnv, seed: int) -> tuple[DQN, np.ndarray]:
    """Return a trained DQN, and rows of (timestep, mean absolute TD error over all roads)."""
    model, errors = DQN.tuned("TravelTD-v0", seed=seed), []
    is_nonterminal = np.arange(len(env.cities)) != env.map.goal

    def record_td_error(*_: object) -> bool:
        q, destinations = _compute_action_values(model, env), env.map.destination
        error = td_error(
            q, -env.map.minutes, model.gamma * is_nonterminal[destinations], q.max(axis=1)[destinations]
        )
        errors.append((model.num_timesteps, np.abs(error[is_nonterminal]).mean()))
        return True

    record_td_error()
    model.learn(callback=EveryNTimesteps(100, ConvertCallback(record_td_error)))
    return model, np.array(errors)


def _compute_action_values(model: DQN, env: TravelEnv) -> np.ndarray:
    with torch.no_grad():
        return model.q_net(torch.arange(len(env.cities), device=model.device)).cpu().numpy()


def _compute_prediction_errors(seed: int) -> dict[str, np.ndarray]:
    """Return each method's errors in the predicted trip time, as [driver, trip]. Both get the same trips.

    The trip has LEG_COUNT legs, and the initial values are exact for all states but the first.
    """
    roads = [(leg, leg + 1, TRIP_MINUTES / LEG_COUNT) for leg in range(LEG_COUNT)]
    env = make_travel_env(roads=roads, start=0, goal=LEG_COUNT, traffic=TRAFFIC)
    policy, initial_values, errors = np.ones((LEG_COUNT + 1, 1)), env.exact_values()[0], {}
    initial_values[0] = -INITIAL_MINUTES["New York"]
    for name, method in (("Monte Carlo", monte_carlo), ("TD(0)", td_zero)):
        tables: list[np.ndarray] = []
        for driver in range(seed * DRIVER_COUNT, (seed + 1) * DRIVER_COUNT):
            tables.append(initial_values)
            method(
                env,
                policy,
                TRIP_COUNT,
                STEP_SIZE,
                initial=initial_values,
                seed=driver,
                on_episode=tables.append,
            )
        errors[name] = -np.array(tables)[:, 0].reshape(DRIVER_COUNT, -1) - TRIP_MINUTES
    return errors
