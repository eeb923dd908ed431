"""Plot the scores of Atari runs against their steps.

`python -m benchmarks.learning.atari_curves OUTPUT_IMAGE RUN_DIRECTORY ...`
"""

import csv
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def plot_curves(output_path, *run_directories):
    configs = {directory: json.loads((directory / "run.json").read_text()) for directory in run_directories}
    games = sorted({config["env"] for config in configs.values()})
    figure = Figure(figsize=(4.5 * len(games), 3.4), layout="constrained")
    axes_by_game = dict(zip(games, figure.subplots(1, len(games), squeeze=False)[0], strict=True))
    colors = {}
    for directory, config in configs.items():
        with (directory / "progress.csv").open() as log_file:
            rows = [row for row in csv.DictReader(log_file) if row.get("rollout/ep_rew_mean")]
        million_steps = [int(row["time/total_timesteps"]) / 1e6 for row in rows]
        label = f"{config['algorithm'].upper()}, seed {config['seed']}"
        color = colors.setdefault(label, f"C{len(colors)}")
        axes_by_game[config["env"]].plot(
            million_steps, [float(row["rollout/ep_rew_mean"]) for row in rows], color, label=label
        )
    for game, axes in axes_by_game.items():
        axes.set(title=game, xlabel="millions of steps", ylabel="mean score of the last 100 games")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    plot_curves(*map(Path, sys.argv[1:]))
