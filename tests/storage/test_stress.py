"""Killed saves, full disks and corrupt files. `--thorough -rP` runs more rounds, and prints their counts."""

import collections
import errno
import io
import json
import multiprocessing
import os
import signal
import time
import traceback
import tracemalloc
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from archive_editing import edit_document, read_members, write_members
from corruption import FILE_CASES, corrupt_file
from memory_usage import linux_only, measure_peak_memory_growth
from probes import ROOT, get_reward_parameters, get_weights, require_feature, run_python
from rl_plugins import DQN, Demonstrations, LearnedReward, ModelFileError
from rl_plugins.report.logs import read_logs
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.utils import history


def make_save_cases():
    """Return for each format two (save function, content) pairs, and a function that reads the content."""
    models = [DQN("MlpPolicy", gym.make_vec("CartPole-v1", 500), seed=seed).learn(20_000) for seed in (0, 1)]
    reader = DQN("MlpPolicy", "CartPole-v1")
    demonstrations = [
        Demonstrations("CartPole-v1", np.full((50_000, 4), i), np.zeros(50_000, int)) for i in (0, 1)
    ]
    rewards = [LearnedReward("CartPole-v1", [256, 256]) for _ in range(2)]

    def read_replay_rows(path):
        reader.load_replay_buffer(path)
        return reader._replay.get_loaded().state_dict()["rows"]

    return {
        "model": [(m.save, get_weights(m)) for m in models] + [lambda path: get_weights(DQN.load(path))],
        "replay": [(m.save_replay_buffer, m._replay.get_loaded().state_dict()["rows"]) for m in models]
        + [read_replay_rows],
        "demonstrations": [(d.save, d.observations) for d in demonstrations]
        + [lambda p: Demonstrations.load(p).observations],
        "reward": [(r.save, get_reward_parameters(r)) for r in rewards]
        + [lambda path: get_reward_parameters(LearnedReward.load(path))],
    }


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_kill_during_save_never_loses_previous_file(thorough):
    def save_repeatedly(versions):
        while True:
            for save, _ in versions:
                save("file.zip")

    rng = np.random.default_rng(0)
    for kind, (*versions, read) in make_save_cases().items():
        versions[0][0]("file.zip")
        interrupted_count = 0
        while interrupted_count < (50 if thorough else 2):
            stale_files = set(Path().glob(".*.part"))
            saver = multiprocessing.get_context("fork").Process(target=save_repeatedly, args=[versions])
            saver.start()
            while saver.is_alive() and set(Path().glob(".*.part")) <= stale_files:
                pass
            time.sleep(rng.random() * 0.02)
            os.kill(saver.pid, signal.SIGKILL)
            saver.join()
            assert saver.exitcode == -signal.SIGKILL
            temp_files = list(Path().glob(".*.part"))
            assert len(temp_files) <= 1
            interrupted_count += len(temp_files)
            for temp_file in temp_files:
                os.utime(temp_file, (0, time.time() - 3601))
            actual = read("file.zip")
            assert any(np.array_equal(actual, content) for _, content in versions)
        print(f"{kind}: whole after {interrupted_count} kills during a save")
        versions[0][0]("file.zip")
        assert os.listdir() == ["file.zip"]  # noqa: PTH208
        Path("file.zip").unlink()


def test_save_keeps_temp_file_of_concurrent_save():
    with open_atomic(Path("first")) as first, open_atomic(Path("second")) as second:
        first.write(b"1")
        second.write(b"2")
    assert Path("first").read_text() + Path("second").read_text() == "12"


@linux_only
def test_full_disk_error_names_path_and_keeps_previous_file():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for (save_old, old), (save_new, _), read in make_save_cases().values():
        save_old("file.zip")
        for size_limit in (0, 100, Path("file.zip").stat().st_size // 2):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
            try:
                with pytest.raises(OSError, match=r"file\.zip") as caught:
                    save_new("file.zip")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert caught.value.errno == errno.EFBIG
            assert [path.name for path in Path().iterdir()] == ["file.zip"]
            np.testing.assert_array_equal(read("file.zip"), old)
        Path("file.zip").unlink()


def is_deliberate_error(error, file_name):
    """Return whether `error` is a ModelFileError that names the file, or a ValueError from our own `raise`.

    A ValueError that escapes from NumPy or another library does not explain what is wrong with the file.
    """
    if isinstance(error, ModelFileError):
        return file_name in str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_in_package = any(map(Path(frame.filename).is_relative_to, (ROOT / "rl_plugins", ROOT / "envs")))
    return isinstance(error, ValueError) and is_in_package and frame.line.startswith("raise ")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_case", FILE_CASES)
def test_corrupt_file_loads_or_raises_deliberate_error(file_case, thorough):
    """Each attempt must also stay within 30 s of CPU time and 512 MiB."""
    if "frames" in file_case:
        require_feature("Frame storage")
    name, write_sample, load_and_use = FILE_CASES[file_case]
    write_sample(path := Path(name))
    load_and_use(path)
    original, rng = path.read_bytes(), np.random.default_rng(0)
    outcomes, failures = collections.Counter(), []
    for _ in range(2000 if thorough else 25):
        description, data = corrupt_file(original, rng)
        path.write_bytes(data)
        start_time, start_memory = time.thread_time(), psutil.Process().memory_info().rss
        try:
            load_and_use(path)
            outcomes["loaded"] += 1
        except Exception as error:
            outcomes["rejected"] += 1
            if not is_deliberate_error(error, name):
                failures.append(f"{description}: {error!r}")
        if time.thread_time() - start_time > 30:
            failures.append(f"{description}: exceeded the time limit")
        if psutil.Process().memory_info().rss - start_memory > 2**29:
            failures.append(f"{description}: exceeded the memory limit")
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    # A log is read as far as it is valid.
    assert outcomes["rejected"] or file_case.endswith(" log")


def test_corrupt_tensorboard_log_reports_skipped_bytes():
    name, write_sample, _ = FILE_CASES["TensorBoard log"]
    write_sample(path := Path(name))
    assert read_logs([path])[0].notes == []
    path.write_bytes(path.read_bytes()[:1000] + bytes(100) + path.read_bytes()[1100:])
    assert "bytes of events.out.tfevents. are damaged" in read_logs([path])[0].notes[0]


def test_reward_file_cannot_cause_import_through_env_id(monkeypatch):
    Path("marker_module.py").write_text("open('marker', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    LearnedReward("CartPole-v1", [4]).save("model")
    edit_document("reward.spaces", "marker_module:CartPole-v1")
    with pytest.raises(ModelFileError):
        LearnedReward.load("model")
    assert not Path("marker").exists()


@pytest.mark.parametrize("fault", ["swapped", "truncated", "unwritable"])
def test_corrupt_compile_cache_is_ignored(fault):
    Path("sums.py").write_text("""
import numpy as np
from rl_plugins.kernels.jit import bind, kernel
@kernel
def first(x):
    return x[0]
print(*(bind(first, np.full(4, 3, kind))() for kind in (np.int32, np.float32)))
""")
    environment = os.environ | {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(Path("sums.py").absolute())}
    if fault == "unwritable":
        Path("__pycache__").touch()
    else:
        run_python("import sums", env=environment)
        files = list(Path("__pycache__").glob("*.nbc"))
        contents = [file.read_bytes() for file in files]
        for file, other in zip(files, contents[::-1], strict=True):
            file.write_bytes(other if fault == "swapped" else other[:100])
    assert run_python("import sums", env=environment).split() == ["3", "3.0"]


def recompress_members(contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("model.zip", "w", method, compresslevel=1) as archive:
        for name, chunks in contents.items():
            with archive.open(name, "w") as member:
                for chunk in chunks if isinstance(chunks, list) else [chunks]:
                    member.write(chunk)


def write_array_header(shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    write_members(read_members() | {"2.npy": header.getvalue()})


def replace_fields(**fields):
    write_members(
        read_members() | {"contents.json": json.dumps(json.loads(read_members()["contents.json"]) | fields)}
    )


EXPANDING_FILES = {
    "would grow by more": lambda: recompress_members(read_members() | {"9.npy": [bytes(2**24)] * 65}),
    "other than deflate": lambda: recompress_members(read_members(), zipfile.ZIP_BZIP2),
    "unpacks to more": lambda: recompress_members(
        read_members() | {"contents.json": b"[" + b"[]," * 2**23 + b"0]"}
    ),
    r"shape \(1000000000,\)": lambda: write_array_header((10**9,)),
    r"shape \(1000000000, 0\)": lambda: write_array_header((10**9, 0)),
    "'2.npy' is missing": lambda: replace_fields(budget=[{"$array": "2.npy"}] * 10**5),
    "MultiBinary may have": lambda: replace_fields(spaces=[{"$MultiBinary": [10**5, 10**5]}] * 3),
    "far larger network than": lambda: edit_document(
        "settings.policy_kwargs", {"net_arch": [30_000, 30_000]}
    ),
    "far larger network": lambda: edit_document("settings.policy_kwargs", {"net_arch": [1] * 10**5}),
    "number of envs may be": lambda: replace_fields(spaces=[{"$Discrete": [2, 0]}] * 2 + [10**9]),
}


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("message", EXPANDING_FILES)
def test_expanding_file_is_rejected_before_allocation(message):
    def assert_load_raises():
        with pytest.raises(ModelFileError, match=message):
            DQN.load("model")

    DQN("MlpPolicy", "CartPole-v1").save("model")
    EXPANDING_FILES[message]()
    assert measure_peak_memory_growth(assert_load_raises) < 2**27


@linux_only
def test_loaded_replay_allocates_no_memory_for_unused_capacity():
    DQN("MlpPolicy", "TravelTD-v0", prioritized=True, buffer_size=50_000_000).learn(200).save("model")
    assert measure_peak_memory_growth(lambda: DQN.load("model")) < 2**27


def test_her_buffer_larger_than_available_memory_is_rejected(monkeypatch):
    monkeypatch.setattr("rl_plugins.experience.buffers.frames.get_available_memory", lambda: 10**8)
    with pytest.raises(MemoryError, match=r"needs about 0\.2 GB"):
        DQN("MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer)


def test_recompressed_file_loads():
    (model := DQN("MlpPolicy", "CartPole-v1")).save("model")
    recompress_members(read_members())
    np.testing.assert_array_equal(get_weights(DQN.load("model")), get_weights(model))


def test_episode_history_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "MAX_EPISODES", 100)
    model = DQN("MlpPolicy", "TravelTD-v0", buffer_size=100).learn(1000)
    tracemalloc.start()
    model.learn(10_000)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    returns = model.get_env().envs[0].get_episode_rewards()
    assert returns[-100:] == [episode["r"] for episode in model.ep_info_buffer]
    assert allocated_bytes < 150_000 and len(returns) <= 110
