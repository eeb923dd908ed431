"""The plots of `rl-plugins demo`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rl_plugins.cli.paths import find_unused_path
from rl_plugins.storage.atomic import open_atomic
from rl_plugins_envs.drawing import CITY_COLOR, ROUTE_COLOR, draw_map
from rl_plugins_envs.road_map import RoadMap

SUFFIXES = (".png", ".svg", ".pdf")
ORANGE, GREY = "#e08a1e", "#8a8f98"


def resolve_plot_path(path: Path | None, default_stem: str) -> Path:
    """Return `path`, or else an unused .png path named `default_stem`. Refuse a suffix not in SUFFIXES."""
    path = path or find_unused_path(Path(default_stem), ".png")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--out must end in one of {', '.join(SUFFIXES)}, not {path.name!r}")
    return path


def save_td_plot(
    path: Path,
    road_map: RoadMap,
    route: list[tuple[int, int]],
    prediction_errors: dict[str, np.ndarray],
    leg_count: int,
    td_errors: np.ndarray,
) -> None:
    figure = Figure(figsize=(14, 4.5), dpi=100)
    # Fixed margins: a layout engine would draw the whole figure twice.
    map_axes = figure.add_axes((0.015, 0.03, 0.325, 0.87))
    method_axes, learning_axes = (figure.add_axes((left, 0.13, 0.255, 0.77)) for left in (0.415, 0.735))

    draw_map(map_axes, road_map, route)
    map_axes.set_title("The route that DQN learnt (minutes on each road)")

    for (name, runs), color in zip(prediction_errors.items(), (ORANGE, ROUTE_COLOR), strict=True):
        rms_errors = np.sqrt(np.mean(runs**2, axis=0))
        method_axes.plot(rms_errors, color=color, lw=2, label=name)
        method_axes.annotate(
            f" {rms_errors[-1]:.0f}", (len(rms_errors) - 1, rms_errors[-1]), color=color, va="center"
        )
    method_axes.set(
        title=f"In traffic, on {leg_count} legs, TD ends up closer",
        xlabel="trips",
        yscale="log",
        ylim=(5, 160),
    )
    method_axes.set_ylabel(f"minutes off the true time (RMS of {len(runs)} drivers)")
    method_axes.set_yticks([5, 10, 20, 40, 80, 160], map(str, [5, 10, 20, 40, 80, 160]))
    method_axes.minorticks_off()
    method_axes.legend(frameon=False)

    learning_axes.semilogy(*td_errors.T, color=ROUTE_COLOR)
    learning_axes.set(
        title="DQN's TD error falls", xlabel="steps", ylabel="mean |TD error| over all roads, in minutes"
    )
    learning_axes.locator_params(axis="x", nbins=4)
    _save_figure(path, figure, [method_axes, learning_axes])


def save_baseline_plot(
    path: Path,
    variances: dict[tuple[str, str], float],
    curves: dict[str, np.ndarray],
    best_minutes: float,
    probability_changes: dict[str, tuple[float, float]],
) -> None:
    figure = Figure(figsize=(14, 4.5), dpi=100)
    variance_axes, learning_axes, change_axes = (
        figure.add_axes((left, 0.14, 0.265, 0.76)) for left in (0.055, 0.39, 0.725)
    )

    for index, ((baseline, runs), color) in enumerate(
        zip(curves.items(), (GREY, ORANGE, ROUTE_COLOR), strict=True)
    ):
        heights = [variances[weight, baseline] for weight in ("episode", "to_go")]
        bars = variance_axes.bar(
            np.arange(2) + 0.28 * (index - 1), heights, 0.26, color=color, label=f"baseline: {baseline}"
        )
        variance_axes.bar_label(bars, fmt="{:,.0f}", fontsize=8)
        # Each point averages ten trips, to reduce the noise.
        means = runs.reshape(len(runs), -1, 10).mean(axis=2)
        trips, mean, standard_error = (
            10 * np.arange(means.shape[1]) + 5,
            means.mean(0),
            means.std(0) / len(runs) ** 0.5,
        )
        learning_axes.fill_between(
            trips, mean - standard_error, mean + standard_error, color=color, alpha=0.2, lw=0
        )
        learning_axes.plot(trips, mean, color=color, label=f"baseline: {baseline}")
    variance_axes.set(
        title="The noise in one trip's gradient", ylabel="variance", yscale="log", ylim=(1e3, 1e7)
    )
    variance_axes.set_xticks([0, 1], ["weight: whole episode", "weight: reward to go"])
    learning_axes.axhline(
        best_minutes, color=CITY_COLOR, ls="--", lw=1, label=f"best route: {best_minutes:.0f}"
    )
    learning_axes.set(title=f"Learning: mean ± se of {len(runs)} drivers", xlabel="trips", ylabel="minutes")

    for index, (name, color) in enumerate(
        (("it was the worse road", CITY_COLOR), ("it was the better road", "#2a9d6f"))
    ):
        heights = [pair[index] for pair in probability_changes.values()]
        bars = change_axes.bar(
            np.arange(len(probability_changes)) + 0.36 * (index - 0.5), heights, 0.34, color=color, label=name
        )
        change_axes.bar_label(bars, fmt="{:+.2f}", fontsize=8, padding=2)
    change_axes.margins(y=0.1)
    change_axes.axhline(0, color="black", lw=0.8)
    change_axes.set(title="One trip's effect on the road not taken", ylabel="change in its chance, in points")
    change_axes.set_xticks(range(len(probability_changes)), list(probability_changes))
    for axes in (variance_axes, learning_axes, change_axes):
        axes.legend(frameon=False, loc="center right" if axes is learning_axes else "upper right")
    _save_figure(path, figure, figure.axes)


def save_irl_plot(
    path: Path,
    feature_values: dict[str, tuple[float, float]],
    road_map: RoadMap,
    routes: dict[str, list[tuple[int, int]]],
) -> None:
    figure = Figure(figsize=(14, 4.2), dpi=100)
    value_axes = figure.add_axes((0.05, 0.1, 0.19, 0.76))
    for index, (name, color) in enumerate((("true", GREY), ("recovered", ROUTE_COLOR))):
        heights = [pair[index] for pair in feature_values.values()]
        bars = value_axes.bar(
            np.arange(len(feature_values)) + 0.36 * (index - 0.5), heights, 0.34, color=color, label=name
        )
        value_axes.bar_label(bars, fmt="{:+.1f}", fontsize=8, padding=2)
    value_axes.axhline(0, color="black", lw=0.8)
    value_axes.margins(y=0.1)
    value_axes.set_xticks(range(len(feature_values)), list(feature_values))
    value_axes.set(title="What a unit is worth\nto the driver", ylabel="minutes")
    value_axes.legend(frameon=False)
    for index, (title, route) in enumerate(routes.items()):
        draw_map(map_axes := figure.add_axes((0.26 + 0.245 * index, 0.03, 0.24, 0.83)), road_map, route)
        map_axes.set_title(title)
    _save_figure(path, figure, [value_axes])


def _save_figure(path: Path, figure: Figure, chart_axes: list[Axes]) -> None:
    for axes in chart_axes:
        axes.spines[["top", "right"]].set_visible(False)
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
