"""`rl-plugins record`: save a model's episodes as demonstrations."""

import contextlib
from pathlib import Path
from typing import Any

from rl_plugins.cli.evaluate import find_model_file, load_eval_model, make_eval_env
from rl_plugins.cli.paths import find_unused_path, validate_new_path
from rl_plugins.imitation.demonstrations import Demonstrations


def run_command(
    source: Path, best: bool, episodes: int, stochastic: bool, out: Path | None, **options: Any
) -> None:
    """Record `episodes` episodes of the model at `source` in `out`. `options` go to `load_eval_model`."""
    out = out or find_unused_path(Path("demonstrations"), ".zip")
    if out.suffix != ".zip":
        raise ValueError(f"--out must end in .zip, not {out.name!r}")
    validate_new_path(out, "--out")
    model, spec = load_eval_model(find_model_file(source, best), **options)
    with contextlib.closing(make_eval_env(model, spec)) as env:
        demonstrations = Demonstrations.record(
            model, env, episodes, deterministic=not stochastic, seed=options["seed"]
        )
    demonstrations.save(out)
    print(f"Recorded {demonstrations}, as {out}")
