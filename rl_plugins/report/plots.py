"""The report's panels, as a matplotlib figure."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import LineStyleType

from rl_plugins.report.curves import ACTION_SHARES, EVALUATION, RETURN, Curve, Log
from rl_plugins.report.groups import Group, group_logs

type Colour = tuple[float, float, float, float]  # RGBA

MAX_POINTS = 120
MAX_MAGNITUDE = 1e38  # about the largest float32


class Panel(NamedTuple):
    """The definition of one chart."""

    title: str
    lines: dict[str, str]  # key and label: the first is solid, the second dashed
    caption: str


PANELS = {
    "return": Panel(
        "Return",
        {RETURN: "training", EVALUATION: "evaluation"},
        "The mean of recent episodes, undiscounted. Training includes exploration.",
    ),
    "entropy": Panel(
        "Entropy of the policy",
        {"policy/entropy": "entropy"},
        "How much it still explores. It should fall as the return rises, and not before.",
    ),
    "actions": Panel(
        "Share of the most frequent action",
        {"actions/top_share": "share"},
        "At 1, the policy does the same in every state. For continuous actions it is the share at a bound.",
    ),
    "calibration": Panel(
        "Predicted against realised",
        {"calibration/predicted": "predicted", "calibration/realised": "realised"},
        "The critic's prediction, and the discounted return that followed. The lines should meet.",
    ),
    "td": Panel(
        "TD error",
        {"td/error_abs": "mean size", "td/error_mean": "mean"},
        "Target minus prediction. The mean should settle near 0; noise keeps the size above it.",
    ),
    "values": Panel(
        "Value and baseline",
        {"td/value": "prediction", "advantage/baseline": "baseline V(s)"},
        "They should level off. For on-policy algorithms they are the same.",
    ),
    "advantage": Panel(
        "Advantage",
        {"advantage/std": "standard deviation", "advantage/mean": "mean"},
        "Return minus baseline. Its standard deviation is the noise in the policy's updates.",
    ),
    "reduction": Panel(
        "Variance that the baseline removes",
        {"advantage/variance_reduction": "share"},
        "1 is all of it, and a constant removes none. Anything below −1 is drawn at −1.",
    ),
    "positive": Panel(
        "Share of positive advantages",
        {"advantage/positive_share": "share"},
        "Steps whose return exceeded the baseline. At 1 or 0, every advantage has the same sign.",
    ),
}
LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--")
REWARD_UNIT_PANELS = ("calibration", "td", "values", "advantage")


class NotebookFigure(Figure):
    """A figure that IPython can display without pyplot having been set up."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def plot_logs(logs: Sequence[Log]) -> Figure:
    """Return a figure with each panel that `logs` have data for."""
    panels, groups = [name for name in PANELS if has_data(name, logs)], group_logs(logs)
    if not panels:
        raise ValueError("there is nothing to plot: no log has a return or a diagnostic yet")
    column_count = min(len(panels), 2)
    row_count, legend_row_count = math.ceil(len(panels) / column_count), math.ceil(len(groups) / column_count)
    figure = NotebookFigure(
        figsize=(5.5 * column_count, 3.2 * row_count + 0.25 * legend_row_count), layout="constrained"
    )
    for index, name in enumerate(panels, start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        title = get_panel_title(name, logs).replace(" (", "\n(")  # One line would overlap the legend.
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        draw_panel(axes, name, groups, make_palette(len(groups)))
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in make_palette(len(groups))]
    names = [group.name.replace("$", r"\$") for group in groups]  # A pair of $ would start mathtext.
    figure.legend(handles, names, loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def has_data(panel: str, logs: Sequence[Log]) -> bool:
    return any(key in log.curves for key in PANELS[panel].lines for log in logs)


def get_panel_title(panel: str, logs: Sequence[Log]) -> str:
    """Return the title, with the unit if any of the panel's curves is not in the env's reward units."""
    is_normalized = [log.has_normalized_rewards for log in logs if has_data(panel, [log])]
    if panel not in REWARD_UNIT_PANELS or not any(is_normalized):
        return PANELS[panel].title
    return f"{PANELS[panel].title} (normalised{'' if all(is_normalized) else ' in some runs'})"


def make_palette(count: int) -> list[Colour]:
    if count <= 10:
        return [colormaps["tab10"](index) for index in range(count)]
    return [colormaps["turbo"](float(position)) for position in np.linspace(0.05, 0.95, count)]


def draw_panel(axes: Axes, panel: str, groups: Sequence[Group], palette: Sequence[Colour]) -> None:
    """Draw the mean curves of each group, with a band from its lowest run to its highest on the first."""
    legend_handles, peaks = [], np.zeros(len(groups))
    for (key, label), style in zip(PANELS[panel].lines.items(), LINE_STYLES, strict=False):
        for index, (group, colour) in enumerate(zip(groups, palette, strict=True)):
            if curves := [log.curves[key] for log in group.logs if key in log.curves]:
                lower_limit = -1 if panel == "reduction" else -np.inf
                steps, runs = _align_curves(
                    [_downsample_curve(steps, values.clip(lower_limit)) for steps, values in curves]
                )
                values, marker = runs.mean(axis=0).filled(np.nan), "o" if len(steps) < 4 else None
                axes.plot(
                    steps, values, linestyle=style, color=colour, linewidth=1.3, marker=marker, markersize=4
                )
                if len(runs) > 1 and style == "-":
                    axes.fill_between(
                        steps, runs.min(axis=0), runs.max(axis=0), color=colour, alpha=0.15, lw=0
                    )
                peaks[index] = np.nanmax(np.abs(values), initial=peaks[index])
        if any(key in log.curves for group in groups for log in group.logs):
            legend_handles.append(Line2D([], [], color="0.3", linestyle=style, label=label))
    if panel in ("reduction", "positive", "actions"):
        axes.set_ylim(min(axes.dataLim.y0, 0) - 0.05, 1.05)
    elif peaks.any() and peaks.max() > 100 * (
        median_peak := np.quantile(peaks[peaks > 0], 0.5, method="lower")
    ):
        # On a linear axis, one diverging run would flatten the others.
        axes.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(median_peak)), linscale=3)
        axes.locator_params("y", numticks=7)
    _style_axes(axes, legend_handles if len(PANELS[panel].lines) > 1 else [])


def draw_action_shares(axes: Axes, log: Log) -> None:
    """Draw one run's share of each action as stacked areas."""
    keys = [key for key in ACTION_SHARES if key in log.curves]
    steps, shares = _align_curves([_downsample_curve(*log.curves[key]) for key in keys])
    labels, palette = (
        [key.removeprefix("actions/") for key in keys],
        colormaps["tab20"](np.r_[0:20:2, 1:20:2]),
    )
    areas = axes.stackplot(steps, shares.filled(0), labels=labels, colors=palette, alpha=0.8, lw=0)
    axes.set_ylim(0, 1)
    _style_axes(axes, areas)


def _style_axes(axes: Axes, legend_handles: Sequence[Artist]) -> None:
    if legend_handles:
        is_compact = len(legend_handles) >= 6
        axes.legend(
            handles=legend_handles,
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=10,
            frameon=False,
            borderaxespad=0,
            borderpad=0,
            fontsize=7 if is_compact else 9,
            handlelength=1 if is_compact else None,
            columnspacing=0.6 if is_compact else 1,
        )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.set_xlabel("timesteps")
    axes.set_xlim(left=0)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def _downsample_curve(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Average a curve over at most MAX_POINTS equal spans of timesteps. Non-finite values become NaN."""
    values = np.where(np.abs(values) <= MAX_MAGNITUDE, values, np.nan)
    if len(steps) <= MAX_POINTS:
        return Curve(steps, values)
    starts = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], MAX_POINTS, endpoint=False)))
    counts = np.diff(starts, append=len(steps))
    return Curve(*(np.add.reduceat(column, starts) / counts for column in (steps, values)))


def _align_curves(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ma.MaskedArray]:
    """Return common steps, and the values as [curve, step], masked outside each curve's range."""
    steps = curves[0].steps
    if not all(np.array_equal(curve.steps, steps) for curve in curves):
        steps = np.linspace(
            min(curve.steps[0] for curve in curves), max(curve.steps[-1] for curve in curves), MAX_POINTS
        )
        # A run that ends a few steps before the others would make the mean jump there.
        tolerance = (steps[-1] - steps[0]) / 50
        coverage_masks = [
            (curve.steps[0] - tolerance <= steps) & (steps <= curve.steps[-1] + tolerance) for curve in curves
        ]
        curves = [
            Curve(steps, np.where(mask, np.interp(steps, *curve), np.nan))
            for mask, curve in zip(coverage_masks, curves, strict=True)
        ]
    return steps, np.ma.masked_invalid([curve.values for curve in curves])
