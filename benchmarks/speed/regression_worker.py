"""The workloads of `benchmarks.speed.regression`, and its worker process.

A workload is our side of a speed benchmark. This module and the definitions that it imports also run against
other releases of the package, so they must use only its documented API.
"""

import gc
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import rl_plugins
from benchmarks.harness import CallSubject, ModelSubject, serve_subjects
from benchmarks.speed import (
    a3c,
    atari,
    atari_presets,
    atari_worker,
    diagnostics,
    frame_replay,
    imitation_worker,
    interface_cases,
    single_calls,
    training,
    training_worker,
    wrappers,
)


class Workload(NamedTuple):
    """`make_subject(directory)` returns the subject, and `min_size` is its fewest steps or calls in a trial.

    A workload that takes many seconds to start or to run has `is_default` false, unless it is the only one
    of its kind.
    """

    make_subject: Callable
    min_size: int = 1
    is_default: bool = True


def ignore_directory(make_subject, *arguments, **options):
    """Adapt a factory that writes no files to the signature of `Workload.make_subject`."""
    return lambda directory: make_subject(*arguments, **options)


def make_worker_subject(worker_module, workload_name, library, directory):
    return worker_module.make_subject(directory, workload_name, library, torch.get_num_threads())


def make_preset_subject(directory):
    return ModelSubject(rl_plugins.DQN.tuned("CartPole-v1", seed=0), 1, warm_up_sizes=(2000,))


def make_wrapper_subject(agent_name, wrap_env, env_count, directory):
    return wrappers.make_subject(agent_name, wrap_env(wrappers.make_python_env(env_count)))


def make_normalize_subject(agent_name, make_env, env_count, directory):
    return wrappers.make_subject(agent_name, make_env(env_count), normalize=True)


def make_call_subject(call, directory):
    function = call.make_function(rl_plugins, directory / "output")
    # A row that has a single round is either too slow to repeat or meant to be cold.
    return CallSubject(function, warm_up_sizes=(1,) if call.round_count > 1 else ())


def make_short_learn_subject(agent_name, directory):
    model = single_calls.make_model(rl_plugins, agent_name, seed=0).learn(1000)
    return CallSubject(partial(model.learn, 5, reset_num_timesteps=False), warm_up_sizes=(1,))


def make_frame_replay_subject(game, compress, directory):
    buffer_arguments, transitions = frame_replay.record_transitions(game)
    buffer = rl_plugins.FrameReplayBuffer(len(transitions), *buffer_arguments, compress=compress)
    return frame_replay.make_sampling_subject(buffer, transitions)


def make_imitation_subject(method, directory):
    return imitation_worker.make_learner_subject(imitation_worker.make_our_learner(method, 0).learn, 1)


def list_training_workloads():
    for comparisons in training.COMPARISONS.values():
        for name, route, *_ in comparisons:
            yield (
                f"{name}, {route} route",
                Workload(partial(make_worker_subject, training_worker, name, route)),
            )
    yield "DQN's CartPole preset", Workload(make_preset_subject)


def list_interface_workloads():
    for row_name, case in interface_cases.CASES.items():
        starts_processes = row_name.startswith(("SubprocVecEnv", "AsyncVectorEnv"))
        for agent_name in case.agents:
            if agent_name == "A3C":
                step_count = 2000 if "image" in row_name or "1,024" in row_name else 50_000
                make_subject = ignore_directory(interface_cases.A3CCaseSubject, case, step_count)
                workload = Workload(make_subject, step_count, is_default=False)
            else:
                make_subject = ignore_directory(interface_cases.CaseSubject, rl_plugins, agent_name, case)
                is_default = not starts_processes or (row_name.endswith("of 2") and agent_name == "A2C")
                workload = Workload(make_subject, 16, is_default)
            yield f"{row_name}: {agent_name}", workload


def list_wrapper_workloads():
    for agent_name in wrappers.AGENTS:
        for name, wrap_env in wrappers.WRAPPERS.items():
            for count in wrappers.WRAPPER_ENV_COUNTS:
                make_subject = partial(make_wrapper_subject, agent_name, wrap_env, count)
                # The interface table has the other three combinations.
                is_default = (name, count) == ("VecFrameStack", 16)
                yield f"{name} of {count}: {agent_name}", Workload(make_subject, 16, is_default)
        for name, (make_env, env_counts, _) in wrappers.NORMALIZE_CASES.items():
            for count in env_counts:
                make_subject = partial(make_normalize_subject, agent_name, make_env, count)
                yield f"normalize, {name} env of {count}: {agent_name}", Workload(make_subject, 16)


def list_diagnostics_workloads():
    for name, case in diagnostics.CASES.items():
        is_ours = name.startswith("ours")
        subject_class = diagnostics.LoggingSubject if is_ours else diagnostics.HookSubject
        is_default = is_ours or name in ("DQN", "A2C")
        yield name, Workload(partial(subject_class, case), case.trial_size // 5, is_default)


def list_call_workloads():
    for name, call in single_calls.CALLS.items():
        is_slow = any(word in name for word in ("A2C steps", "A3C", "compiling", "100,000 cities", "million"))
        yield name, Workload(partial(make_call_subject, call), is_default=not is_slow)
    for agent_name in ("DQN", "A2C"):
        yield f"{agent_name}'s `learn(5)`", Workload(partial(make_short_learn_subject, agent_name))


def list_atari_workloads():
    default_names = ("Breakout-1", "Breakout-8", "atari-dqn", "atari-a2c")
    for family in atari.COMPARISONS.values():
        for name, comparisons in family.items():
            for library in dict.fromkeys(library for pair in comparisons for library in pair):
                if library.startswith("ours"):
                    make_subject = partial(make_worker_subject, atari_worker, name, library)
                    min_size = 32 if name == "atari-dqn" else 320
                    is_default = library == "ours" and name in default_names
                    yield f"{name}, {library}", Workload(make_subject, min_size, is_default)
    for agent_name in atari_presets.OVERRIDES:
        make_subject = ignore_directory(atari_presets.make_subject, agent_name)
        yield f"{agent_name}'s preset", Workload(make_subject, 320, is_default=False)
    for game, compress in frame_replay.CASES:
        make_subject = partial(make_frame_replay_subject, game, compress)
        yield f"replay of {game}, {compress=}", Workload(make_subject, is_default=game == "Breakout")


def list_a3c_workloads():
    yield "two workers", Workload(ignore_directory(a3c.A3CSubject, 1), 100_000)


def list_imitation_workloads():
    for method, min_size in (("bc", 5000), ("gail", 8192), ("airl", 8192)):
        yield method, Workload(partial(make_imitation_subject, method), min_size)


GROUPS = {
    "training": list_training_workloads,
    "interfaces": list_interface_workloads,
    "wrappers": list_wrapper_workloads,
    "diagnostics": list_diagnostics_workloads,
    "calls": list_call_workloads,
    "atari": list_atari_workloads,
    "a3c": list_a3c_workloads,
    "imitation": list_imitation_workloads,
}
WORKLOADS = {
    f"{group}/{name}": workload
    for group, list_workloads in GROUPS.items()
    for name, workload in list_workloads()
}


def make_subject(directory, name, thread_count):
    # Free the previous subject now, and not during a trial. Freezing keeps later collections from
    # traversing torch's and numba's objects, which takes up to half a second.
    gc.collect()
    gc.freeze()
    torch.set_num_threads(thread_count)
    return WORKLOADS[name].make_subject(directory)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve_subjects(make_subject)
