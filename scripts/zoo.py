"""Run RL Zoo's `train` and `enjoy` with this package: `python scripts/zoo.py`.

It needs the zoo and atari extras. The Zoo's own algorithms get our env, policies, callbacks and wrapper, and
`rl-plugins zoo` runs our agents.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

DOC_PATH = Path(__file__).parent.parent / "docs" / "zoo.md"
# The runs use the settings that docs/zoo.md shows.
DOCUMENTED_SETTINGS = yaml.safe_load(
    re.search(r"```yaml\n(.*?)```", DOC_PATH.read_text("utf-8"), re.DOTALL)[1]
)
TRAVEL, GAME = "TravelTD-v0", "BreakoutNoFrameskip-v4"
CALLBACKS = {"callback": DOCUMENTED_SETTINGS[TRAVEL]["callback"]}
ACTOR_CRITIC_SETTINGS = {"n_timesteps": 20_000, "policy": "rl_plugins.BaselinePolicy", **CALLBACKS}
MLP_SETTINGS = {"n_timesteps": 5000, "policy": "MlpPolicy", "n_envs": 2, **CALLBACKS}
SB3_COMMANDS = {
    script: ["-m", f"rl_zoo3.{script}", "--gym-packages", "rl_plugins"] for script in ("train", "enjoy")
}
OUR_COMMANDS = {script: ["-m", "rl_plugins", "zoo", script] for script in ("train", "enjoy")}


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{process.stdout[-2000:]}{process.stderr[-4000:]}")
    return process.stdout


def check_zoo_run(commands, algorithm, env, settings, *options, expected=""):
    """Run `train` and `enjoy`, which must print `expected`. Without `settings`, the Zoo uses its own."""
    with tempfile.TemporaryDirectory() as directory:
        common_options = ["--algo", algorithm, "--env", env, "-f", directory, "--seed", 0, "--num-threads", 1]
        if settings:
            Path(directory, "settings.yml").write_text(yaml.dump({env: settings}))
            options = *options, "--conf-file", Path(directory, "settings.yml")
        log = run_python(*commands["train"], *common_options, *options)
        if settings and "callback" in settings and "error_abs" not in log:
            sys.exit(f"{algorithm} on {env} logged no TD error")
        if "--save-replay-buffer" in options:
            run_python(
                *commands["train"],
                *common_options,
                *options,
                "-i",
                next(Path(directory).glob(f"*/*/{env}.zip")),
            )
        if "-optimize" in options:
            output = log
        else:
            output = run_python(*commands["enjoy"], *common_options, "--no-render", "-n", 1000, "--exp-id", 1)
    if expected not in output:
        sys.exit(f"{algorithm} on {env} did not print {expected!r}:\n{output[-2000:]}")
    scores = re.findall(r"Mean reward: .*|Atari Episode Score: .*|Number of finished trials: .*", output)
    print(f"{'ours' if commands is OUR_COMMANDS else 'sb3':6}{algorithm:10}{env:24}{scores[-1]}", flush=True)


if __name__ == "__main__":
    optimal_score, any_score = "Mean reward: -860.00", "Mean reward"
    short_run_options = "-n", 400, "--eval-freq", -1
    game_settings = DOCUMENTED_SETTINGS["atari"] | {"learning_starts": 200, "buffer_size": 1000}
    check_zoo_run(SB3_COMMANDS, "ppo", TRAVEL, ACTOR_CRITIC_SETTINGS, expected=optimal_score)
    check_zoo_run(SB3_COMMANDS, "dqn", TRAVEL, DOCUMENTED_SETTINGS[TRAVEL], expected=optimal_score)
    quantile_settings = DOCUMENTED_SETTINGS[TRAVEL] | {"policy": "rl_plugins.DuelingQuantilePolicy"}
    check_zoo_run(SB3_COMMANDS, "qrdqn", TRAVEL, quantile_settings, "-n", 1500, expected=any_score)
    check_zoo_run(
        SB3_COMMANDS, "dqn", GAME, game_settings, *short_run_options, expected="Atari Episode Score"
    )

    check_zoo_run(
        OUR_COMMANDS,
        "dqn",
        TRAVEL,
        DOCUMENTED_SETTINGS[TRAVEL],
        "--save-replay-buffer",
        "--save-freq",
        5000,
        expected=optimal_score,
    )
    check_zoo_run(OUR_COMMANDS, "a2c", TRAVEL, ACTOR_CRITIC_SETTINGS, expected=optimal_score)
    check_zoo_run(OUR_COMMANDS, "ppo", "CartPole-v1", None, "-n", 30_000, expected=any_score)
    check_zoo_run(
        OUR_COMMANDS, "reinforce", "CartPole-v1", MLP_SETTINGS, "--vec-env", "subproc", expected=any_score
    )
    check_zoo_run(OUR_COMMANDS, "a3c", TRAVEL, MLP_SETTINGS, "--eval-freq", 2000, expected=any_score)
    check_zoo_run(OUR_COMMANDS, "dqn", "CartPole-v1", None, "--progress", expected=any_score)
    check_zoo_run(OUR_COMMANDS, "a2c", "Pendulum-v1", None, "-n", 30_000, expected=any_score)
    check_zoo_run(
        OUR_COMMANDS,
        "dqn",
        "CartPole-v1",
        None,
        "-optimize",
        "--n-trials",
        2,
        "-n",
        2000,
        "--no-optim-plots",
        expected="Best trial",
    )
    small_cnn_settings = {"policy_kwargs": "dict(features_extractor_class=rl_plugins.SmallCNN, net_arch=[])"}
    small_cnn_settings["replay_buffer_class"] = "rl_plugins.FrameReplayBuffer"
    check_zoo_run(
        OUR_COMMANDS,
        "dqn",
        GAME,
        game_settings | small_cnn_settings,
        *short_run_options,
        expected="Atari Episode Score",
    )
    check_zoo_run(
        OUR_COMMANDS,
        "dqn",
        GAME,
        None,
        *short_run_options,
        "-params",
        "learning_starts:200",
        expected="Atari Episode Score",
    )
