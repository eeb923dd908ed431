"""`rl-plugins demo irl`: recover a driver's reward weights from trips, and apply them to a new map."""

from pathlib import Path

import gymnasium as gym

from rl_plugins.cli.demo_env import unwrap_travel_env
from rl_plugins.cli.demo_plots import resolve_plot_path, save_irl_plot
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.maxent import MaxEntIRL
from rl_plugins.imitation.planning import Planner
from rl_plugins_envs import random_map

TRUE_WEIGHTS = {"minutes": -0.06, "toll": -0.5, "scenery": 2.0}
CITY_COUNT, TRIP_COUNT = 49, 200


def run_command(out: Path | None, seed: int) -> None:
    """Print the true and recovered weights and the routes that they give, and plot them in `out`."""
    out = resolve_plot_path(out, "irl")
    training_env, test_env = (
        gym.make("TravelTD-v0", **random_map(CITY_COUNT, 2 * seed + index, features=True)) for index in (0, 1)
    )
    trips = Demonstrations.record(
        Planner(training_env, TRUE_WEIGHTS, seed=seed), training_env, TRIP_COUNT, deterministic=False
    )
    irl = MaxEntIRL(trips, training_env).learn()
    feature_values = {
        name: (-TRUE_WEIGHTS[name] / TRUE_WEIGHTS["minutes"], -irl.weights[name] / irl.weights["minutes"])
        for name in list(TRUE_WEIGHTS)[1:]
    }
    print(f"A driver made {TRIP_COUNT} trips. What is each thing worth to them, in minutes?\n")
    print(f"  {'':<10}{'true':>8}{'recovered':>11}")
    for name, (true, recovered) in feature_values.items():
        print(f"  {name:<10}{true:8.1f}{recovered:11.1f}")

    planners = {
        "The quickest": Planner(test_env, {"minutes": -1}),
        "The driver's own": Planner(test_env, TRUE_WEIGHTS),
        "Recovered": irl.on(test_env),
    }
    routes, travel_env = {}, unwrap_travel_env(test_env)
    print("\nRoutes on a map that the driver has never seen:\n")
    for name, planner in planners.items():
        trip = Demonstrations.record(planner, test_env, 1)
        minutes, toll, scenery = travel_env.features[trip.observations, trip.actions].sum(axis=0)
        title = f"{name} route\n{minutes:.0f} minutes, toll {toll:.0f}, scenery {scenery:.1f}"
        routes[title] = list(zip(trip.observations.tolist(), trip.actions.tolist(), strict=True))
        print("  " + title.replace("\n", ": "))
    save_irl_plot(out, feature_values, travel_env.map, routes)
    print(f"\nSaved the plot as {out}")
