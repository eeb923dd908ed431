"""Measure each way of using the package beside SB3: `python -m benchmarks.speed.interfaces [WORD ...]`.

An agent's name selects its column, and any other word selects the rows whose names contain it. A figure in
italics misses its goal. A figure in bold is below its floor, and makes the exit status 1.
"""

import contextlib
import functools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

import rl_plugins
from benchmarks.harness import CallSubject, compute_exit_status, compute_rate, load_targets, run_rounds
from benchmarks.speed.interface_cases import ALL_AGENTS, CASES, A3CCaseSubject, CaseSubject
from benchmarks.speed.single_calls import CALLS
from rl_plugins.experience.envs import convert_to_vec_env

TRAINING_TARGETS, CALL_TARGETS = load_targets("speed.interfaces"), load_targets("speed.single_calls")
TRIAL_SECONDS, ROUND_COUNT = 0.25, 3
SB3_AGENTS = {"DQN": "DQN", "PPO": "PPO", "A2C": "A2C", "REINFORCE": "A2C", "A3C": "A2C"}
# A cell also meets its goal if it has this ratio, and the env alone takes more than this share of its time.
ENV_BOUND_RATIO, ENV_BOUND_SHARE = 0.9, 0.5


def calibrate_trial_size(subject):
    """Warm up `subject`, and raise its `trial_size` until a trial is long enough and has three updates."""
    subject.warm_up()
    while True:
        initial_update_count = subject.model._n_updates
        step_count, seconds = subject.run_trial()
        if seconds > TRIAL_SECONDS / 2 and subject.model._n_updates - initial_update_count >= 3:
            return
        subject.trial_size = int(step_count * min(max(1.2 * TRIAL_SECONDS / seconds, 2), 30))


def measure_rates(case, agent_names):
    """Return the steps a second of each (library, agent name), at its better thread count."""
    keys = [(rl_plugins, name) for name in agent_names if name != "A3C"]
    keys += dict.fromkeys((sb3, SB3_AGENTS[name]) for name in agent_names)
    subjects, rates = [CaseSubject(*key, case) for key in keys], dict.fromkeys(keys, 0)
    for subject in subjects:
        calibrate_trial_size(subject)
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        for key, trials in zip(keys, run_rounds(subjects, ROUND_COUNT), strict=True):
            rates[key] = max(rates[key], compute_rate(trials))
    for subject in subjects:
        subject.close()
    if "A3C" in agent_names:
        with contextlib.closing(A3CCaseSubject(case, int(rates[rl_plugins, "A2C"] * 3))) as subject:
            rates[rl_plugins, "A3C"] = compute_rate([subject.run_trial()])
    return rates


def measure_env_rate(case):
    """Return the steps a second of the case's env with no agent, excluding a DummyVecEnv's copying."""
    with contextlib.closing(convert_to_vec_env(case.make_env())) as venv:
        actions = [[venv.action_space.sample() for _ in range(venv.num_envs)] for _ in range(100)]
        step = functools.partial(step_envs, venv.envs) if type(venv) is DummyVecEnv else venv.step
        venv.reset()
        step_count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 2 * TRIAL_SECONDS:
            step(actions[step_count % 100])
            step_count += 1
    return step_count * venv.num_envs / seconds


def step_envs(envs, actions):
    for env, action in zip(envs, actions, strict=True):
        if any(env.step(action)[2:4]):
            env.reset()


def format_cell(text, holds_floor, meets_goal):
    if not holds_floor:
        return f"**{text}**"
    return text if meets_goal else f"_{text}_"


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def check_training_rows(row_names, columns):
    """Print the training table, and yield whether the floor of each cell holds."""
    sb3_columns = list(dict.fromkeys(SB3_AGENTS[name] for name in columns))
    print_header("Training", *columns, *(f"SB3's {name}" for name in sb3_columns))
    for row_name in row_names:
        case, cells = CASES[row_name], dict.fromkeys(columns, "")
        agent_names = [name for name in case.agents if name in columns]
        rates = measure_rates(case, agent_names)
        for name in agent_names:
            rate, target = rates[rl_plugins, name], TRAINING_TARGETS[f"{row_name}: {name}"]
            ratio = rate / rates[sb3, SB3_AGENTS[name]]
            text, meets_goal = f"{ratio:.1f}x", target.meets_goal(ratio)
            if not meets_goal and ratio >= ENV_BOUND_RATIO:
                env_share = rate / measure_env_rate(case) / (2 if name == "A3C" else 1)
                text, meets_goal = f"{text}, env {min(env_share, 1):.0%}", env_share > ENV_BOUND_SHARE
            cells[name] = format_cell(text, target.holds_floor(ratio), meets_goal)
            yield target.holds_floor(ratio)
        sb3_cells = [f"{rates[sb3, name]:,.0f}" if (sb3, name) in rates else "" for name in sb3_columns]
        print_row(row_name, *cells.values(), *sb3_cells)


def measure_call_seconds(call):
    """Return the median seconds of our call, followed by those of SB3's if it has an equivalent."""
    with tempfile.TemporaryDirectory() as directory:
        subjects = [
            CallSubject(call.make_function(library, Path(directory, library.__name__)), call.trial_size)
            for library in ((rl_plugins, sb3) if call.has_sb3_equivalent else (rl_plugins,))
        ]
        results = run_rounds(subjects, call.round_count)
    return [statistics.median(seconds / count for count, seconds in trials) for trials in results]


def check_call_rows(row_names):
    """Print the table of single calls, and yield whether the floor of each ratio holds."""
    print_header("Call", "Ours", "SB3", "Ratio")
    for name in row_names:
        durations = measure_call_seconds(CALLS[name])
        if not CALLS[name].has_sb3_equivalent:
            print_row(name, format_duration(durations[0]), "", "")
            continue
        ratio, target = durations[1] / durations[0], CALL_TARGETS[name]
        cell = format_cell(f"{ratio:.2f}x", target.holds_floor(ratio), target.meets_goal(ratio))
        print_row(name, *map(format_duration, durations), cell)
        yield target.holds_floor(ratio)


def main(words):
    warnings.filterwarnings("ignore", ".*(too few whole episodes|same type|last trajectory|shared|memory)")
    columns = [word for word in words if word in ALL_AGENTS]
    row_words = [word for word in words if word not in ALL_AGENTS]
    if "A3C" in columns and "A2C" not in columns:  # A2C's rate sets the size of A3C's trial.
        columns.insert(0, "A2C")

    def select_rows(names):
        return [name for name in names if not row_words or any(word in name for word in row_words)]

    training_rows, call_rows = select_rows(CASES), [] if columns else select_rows(CALLS)
    if not training_rows and not call_rows:
        sys.exit(f"no row's name contains any of {row_words}")
    results = list(check_training_rows(training_rows, columns or ALL_AGENTS)) if training_rows else []
    torch.set_num_threads(2)
    results += check_call_rows(call_rows) if call_rows else []
    print(f"\n{sum(results)} of {len(results)} floors held. Italics: goal missed. Bold: floor failed.")
    return compute_exit_status(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
