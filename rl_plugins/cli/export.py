"""`rl-plugins export`: write a saved model's policy as an ONNX graph."""

from pathlib import Path

from rl_plugins.cli.evaluate import find_model_file
from rl_plugins.cli.main import ALGORITHMS
from rl_plugins.cli.model_files import ENV_CONFIG, load_model, read_model_spec, store_env_config
from rl_plugins.cli.paths import find_unused_path, validate_new_path
from rl_plugins.storage.export.onnx_graph import write_onnx_graph
from rl_plugins.storage.model_file import open_model_file, read_sb3_policy
from rl_plugins.storage.sb3_files import read_vec_normalize
from rl_plugins.training.onnx_export import export_onnx


def run_command(
    source: Path, out: Path | None, vec_normalize: Path | None, best: bool, without_wrappers: bool
) -> None:
    """Export the model or run at `source` to the new file `out`."""
    path = find_model_file(source, best)
    spec, out = read_model_spec(path), out or find_unused_path(path.with_suffix(""), ".onnx")
    validate_new_path(out, "--out")
    if spec.algorithm in ALGORITHMS:
        model = load_model(spec, path, device="cpu", vec_normalize=vec_normalize)
        # `export_onnx` refuses the transforming wrappers in ENV_CONFIG, which a file of release 0.6.0 lacks.
        if spec.wrappers and not without_wrappers and not getattr(model, ENV_CONFIG, None):
            store_env_config(model, spec, spec.probe_wrappers().transforming)
        export_onnx(model, out, without_wrappers=without_wrappers)
    else:  # The file is from another of SB3's algorithms. Only its policy is needed.
        with open_model_file(path) as file:
            policy, spaces = read_sb3_policy(file, has_statistics=vec_normalize is not None)
        write_onnx_graph(out, policy, spaces, read_vec_normalize(vec_normalize) if vec_normalize else None)
    print(f"Wrote {out}")
