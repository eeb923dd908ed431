"""Helpers that write logs, and read them and the report's page back."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np

from rl_plugins.report.curves import LENGTH, RETURN, STEPS
from rl_plugins.report.logs import read_logs
from sb3_models import make_diagnostic_callbacks

CSV_LOG = f"td/value,{STEPS},{RETURN}\n-1234.5,1000,\n,2000,0.25\n1.5e-07,3000,7\n"
EXPECTED_CURVES = {"td/value": ([1000, 3000], [-1234.5, 1.5e-07]), RETURN: ([2000, 3000], [0.25, 7])}
EPISODE_COUNT = 2000


class ParsedPage(HTMLParser):
    """The tags, URLs, alt texts and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.alt_texts, self.text = set(), [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        self.alt_texts += [value for name, value in attributes if name == "alt"]

    def handle_data(self, data):
        self.text += data


def read_curves(path):
    (log,) = read_logs([path])
    return {key: (curve.steps.tolist(), curve.values.tolist()) for key, curve in log.curves.items()}


def write_and_read_curves(text, encoding="utf-8", name="progress.csv"):
    Path(name).write_bytes(text.encode(encoding))
    return read_curves(name)


def write_noisy_log(directory, means, seed=0, return_std=10, **columns):
    """Write SB3's log of 10-step episodes whose mean return interpolates `means`."""
    episode_means = np.interp(np.linspace(0, 1, EPISODE_COUNT), np.linspace(0, 1, len(means)), means)
    returns = np.random.default_rng(seed).normal(episode_means, return_std)
    rows = [
        [10 * n, returns[max(n - 100, 0) : n].mean(), 10, *columns.values()]
        for n in range(4, EPISODE_COUNT + 1, 4)
    ]
    Path(directory).mkdir(parents=True, exist_ok=True)
    header = ",".join([STEPS, RETURN, LENGTH, *(key.replace("_", "/", 1) for key in columns)])
    np.savetxt(f"{directory}/progress.csv", rows, delimiter=",", header=header, comments="")
    return directory


def train_with_diagnostics(model, steps):
    model.learn(steps, callbacks := make_diagnostic_callbacks(steps // 16))
    return callbacks
