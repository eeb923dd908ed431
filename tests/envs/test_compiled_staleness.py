"""Compiled code uses the current value of everything that it reads, in this process and in a new one."""

import importlib
import json
import os
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from probes import run_python
from rl_plugins import A2C, DQN, PPO, CompiledEnv, CompiledVectorEnv, Dynamics
from rl_plugins.kernels.jit import any_route, bind, struct_with_methods
from rl_plugins_envs.compiled.snapshots import MAX_EMBEDDED_ARRAY_BYTES
from rl_plugins_envs.numba_internals import JIT_ENABLED
from small_models import make_small_model

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is disabled")

SPACES = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
CLOSURE = "def make(x):\n    return lambda: x\nread = make(VALUE)"
# By name: an expression that equals VALUE, the definitions that precede it, and the source of `other`.
# A function's own source does not change, unless the name starts with "own".
CASES = {
    "own_literal": ("VALUE", "", ""),
    "own_global": ("X", "X = VALUE", ""),
    "own_helper": ("read()", "def read():\n    return VALUE", ""),
    "own_nested_function": ("(lambda: X)()", "X = VALUE", ""),
    "imported_global": ("X", "from .other import X", "X = VALUE"),
    "module_attribute": ("other.X", "from . import other", "X = VALUE"),
    "submodule_attribute": ("PACKAGE.other.X", "import PACKAGE.other", "X = VALUE"),
    "getattr": (
        "read()",
        "from . import other\n@numba.njit(_nrt=True)\ndef read():\n    return getattr(other, 'X')",
        "X = VALUE",
    ),
    "lazy_attribute": (
        "other.X",
        "from . import other",
        "def __getattr__(name):\n    if name == 'X':\n        return VALUE\n    raise AttributeError(name)",
    ),
    "module_argument": ("read(other)", "from . import other\ndef read(m):\n    return m.X", "X = VALUE"),
    "closure": ("read()", "from .other import read", CLOSURE),
    "default_argument": ("read()", "from .other import read", "def read(x=VALUE):\n    return x"),
    "numpy_scalar": ("X", "from .other import X", "X = np.float32(VALUE)"),
    "array": ("X[1]", "from .other import X", "X = np.array([0, VALUE])"),
    "array_middle": ("X[999]", "from .other import X", "X = np.zeros(2000)\nX[999] = VALUE"),
    "array_shape": ("len(X)", "from .other import X", "X = np.zeros((VALUE, 0))"),
    "string": ("len(X)", "from .other import X", "X = 'x' * VALUE"),
    "nested_tuple": ("X[0][0]", "from .other import X", "X = ((VALUE,),)"),
    "namedtuple": ("X.a", "from .other import X", "X = collections.namedtuple('T', 'a')(VALUE)"),
    "namedtuple_fields": (
        "X.a",
        "from .other import X",
        "T = collections.namedtuple('T', ['a' if i == VALUE else f'b{i}' for i in range(10)])\n"
        "X = T(*range(10))",
    ),
    "enum_class": ("E.A.value", "from .other import E", "class E(enum.Enum):\n    A = VALUE"),
    "enum_member": ("X.value", "from .other import X", "class E(enum.IntEnum):\n    A = VALUE\nX = E.A"),
    "imported_helper": ("read()", "from .other import read", "def read():\n    return VALUE"),
    "module_helper": ("other.read()", "from . import other", "X = VALUE\ndef read():\n    return X"),
    "njit_helper": ("read()", "from .other import read", "X = VALUE\n@numba.njit\ndef read():\n    return X"),
    "njit_cached_helper": (
        "other.read()",
        "from . import other",
        "X = int(os.environ['CASE_NUMBER'])\n@numba.njit('int64()', cache=True)\ndef read():\n    return X",
    ),
    "jitable_helper": (
        "read()",
        "from .other import read",
        "X = VALUE\n@numba.extending.register_jitable\ndef read():\n    return X",
    ),
    "any_route_helper": (
        "read()",
        "from .other import read",
        "X = VALUE\n@any_route\ndef read():\n    return X",
    ),
    "builtin": ("CASE_BUILTIN", "import builtins\nbuiltins.CASE_BUILTIN = VALUE", ""),
    "library_attribute": ("np.CASE_CONSTANT", "np.CASE_CONSTANT = VALUE", ""),
    "argv": ("X", "X = int(sys.argv[-1])", ""),
    "environment": ("X", "X = int(os.environ['CASE_NUMBER'])", ""),
}
# These cannot be hashed by their contents, or linked in another process, and are never cached on disk.
UNCACHED_CASES = {
    "recursive_helper": (
        "read(2)",
        "from .other import read",
        "def read(n):\n    if n == 0:\n        return VALUE\n    return read(n - 1)",
    ),
    "vectorize": ("read(0)", "from .other import read", "@numba.vectorize\ndef read(x):\n    return VALUE"),
    "intrinsic": (
        "read()",
        "from .other import read",
        "@numba.extending.intrinsic\ndef read(context):\n"
        "    return numba.int64(), lambda context, *_: context.get_constant(numba.int64, VALUE)",
    ),
    "library_overload": (
        "np.polyder(0)",
        "from . import other",
        "numba.extending.overload(np.polyder)(lambda p: lambda p: VALUE)",
    ),
}
IMPORTS = (
    "import collections, enum, os, sys, numba, numpy as np\nfrom rl_plugins.kernels.jit import any_route\n"
)
FUNCTIONS = """
def step(state, action, params, rng):
    return EXPRESSION, False

@any_route
def update(out):
    out[0] = EXPRESSION
"""
SCRIPT = """
import importlib, json, sys
import gymnasium as gym, numpy as np
from rl_plugins.kernels.jit import bind
from rl_plugins_envs import CompiledVectorEnv, Dynamics
from rl_plugins_envs.classic.cart_pole import reset

sys.argv.append("{value}")
results = dict()
for name in {names}:
    module, out = importlib.import_module(f"case_{{name}}.main"), np.zeros(1)
    bind(module.update, out)()
    results[name] = [out[0]]
    if name not in ("intrinsic", "library_overload"):  # They have no Python form.
        spaces = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)
        env = CompiledVectorEnv(Dynamics(reset, module.step, *spaces))
        env.reset()
        results[name].append(env.step([0])[1][0])
print(json.dumps(results))
"""


def write_case(name, value):
    expression, definitions, other = (CASES | UNCACHED_CASES)[name]
    (directory := Path(f"case_{name}")).mkdir(exist_ok=True)
    sources = {
        "__init__": "",
        "main": definitions + FUNCTIONS.replace("EXPRESSION", expression),
        "other": other,
    }
    for stem, source in sources.items():
        source = source.replace("VALUE", str(value))
        (directory / f"{stem}.py").write_text(IMPORTS + source.replace("PACKAGE", directory.name))


def run_cases_in_new_process(names, value):
    for name in names:
        write_case(name, value)
    environment = os.environ | {
        "CASE_NUMBER": str(value),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_CACHE_DIR": "",
    }
    results = json.loads(run_python(SCRIPT.format(names=names, value=value), env=environment))
    assert {name: set(values) for name, values in results.items()} == {name: {value} for name in names}


def list_cache_files(name):
    return {path: path.stat().st_mtime_ns for path in Path(f"case_{name}").glob("__pycache__/main.*.nbc")}


@pytest.mark.slow
def test_new_process_uses_each_edited_value(thorough):
    """Each case has its own functions, so each function sees one edit at a time."""
    values = np.random.default_rng(0).permutation(10)[: 10 if thorough else 2].tolist()
    for variant_count, value in enumerate(values, 1):
        run_cases_in_new_process([*CASES, *UNCACHED_CASES], value)
        file_counts = {name: len(list_cache_files(name)) for name in CASES | UNCACHED_CASES}
        assert file_counts == dict.fromkeys(CASES, 2 * variant_count) | dict.fromkeys(UNCACHED_CASES, 0)
    files_before = list(map(list_cache_files, CASES))
    run_cases_in_new_process([*CASES], values[0])
    assert list(map(list_cache_files, CASES)) == files_before


def reset(state, params, rng):
    pass


def step_once(env):
    return env.step([0])[1].item()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in [*CASES, "recursive_helper"] if name != "own_literal"])
def test_same_process_uses_each_edited_value(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("builtins.CASE_BUILTIN", None, raising=False)  # for their removal afterwards
    monkeypatch.setattr(np, "CASE_CONSTANT", None, raising=False)
    env, out = None, np.zeros(1)
    for value in np.random.default_rng(1).permutation(10)[:2].tolist():
        write_case(name, value)
        monkeypatch.setenv("CASE_NUMBER", str(value))
        monkeypatch.setattr(sys, "argv", ["script", str(value)])
        if env is None:
            other, main = (importlib.import_module(f"case_{name}.{stem}") for stem in ("other", "main"))
            env, update = CompiledVectorEnv(Dynamics(reset, main.step, *SPACES)), bind(main.update, out)
            env.reset()
        else:  # The old functions stay in use, and see the new definitions.
            importlib.reload(other)
            importlib.reload(main)
        update()
        assert (step_once(env), out[0]) == (value, value)


def make_step_with_variables():
    """Return a step function whose reward is 0, and for each variable a function that makes it 1."""
    cell, small_array, large_array, module = 0.0, np.zeros(2), np.zeros(100_000), types.ModuleType("settings")
    module.reward, row = 0.0, np.zeros(1, [("reward", float)])[0]

    def read_default(x=0.0):
        return x

    def read_constant():
        return 0.0

    def step(state, action, params, rng, default=0.0):
        partial_sum = read_default() + read_constant() + row["reward"]
        return cell + small_array[1] + large_array[99_999] + module.reward + default + partial_sum, False

    def edit_cell():
        nonlocal cell
        cell = 1.0

    return step, {
        "cell": edit_cell,
        "small_array": lambda: small_array.fill(1),
        "large_array": lambda: large_array.put(99_999, 1),
        "record": lambda: row.__setitem__("reward", 1),
        "module": lambda: setattr(module, "reward", 1.0),
        "own_default": lambda: setattr(step, "__defaults__", (1.0,)),
        "helper_default": lambda: setattr(read_default, "__defaults__", (1.0,)),
        "helper_code": lambda: setattr(read_constant, "__code__", (lambda: 1.0).__code__),
    }


@pytest.mark.parametrize("name", make_step_with_variables()[1])
@pytest.mark.parametrize("is_vector", [False, True])
def test_next_learn_uses_value_modified_in_place(name, is_vector):
    step, edits = make_step_with_variables()
    dynamics = Dynamics(reset, step, *SPACES)
    env = CompiledVectorEnv(dynamics, 1, 4) if is_vector else gym.wrappers.TimeLimit(CompiledEnv(dynamics), 4)
    model = make_small_model(A2C, env).learn(40)
    assert model.ep_info_buffer[-1]["r"] == 0
    edits[name]()
    assert model.learn(40, reset_num_timesteps=False).ep_info_buffer[-1]["r"] == 4


def test_a_vector_env_compares_large_arrays_on_reset():
    step, edits = make_step_with_variables()
    (env := CompiledVectorEnv(Dynamics(reset, step, *SPACES))).reset()
    edits["large_array"]()
    env.reset()
    assert step_once(env) == 1


def test_an_array_that_numba_reads_by_address_is_always_current():
    def step(state, action, params, rng):
        return table[-1], False

    table = np.zeros(MAX_EMBEDDED_ARRAY_BYTES // 8 + 1)
    (env := CompiledVectorEnv(Dynamics(reset, step, *SPACES))).reset()
    table[-1] = 1
    assert step_once(env) == 1


REWARD = 1.0


def step_with_global(state, action, params, rng):
    return REWARD, False


@pytest.mark.parametrize("agent", [DQN, PPO])
def test_next_learn_uses_reassigned_global(agent, monkeypatch):
    model = make_small_model(
        agent, gym.wrappers.TimeLimit(CompiledEnv(Dynamics(reset, step_with_global, *SPACES)), 4)
    )
    assert model.learn(64).ep_info_buffer[-1]["r"] == 4
    monkeypatch.setitem(globals(), "REWARD", 2.0)
    assert model.learn(64).ep_info_buffer[-1]["r"] == 8


def test_vector_env_uses_global_reassigned_by_callback(monkeypatch):
    class Curriculum(BaseCallback):
        def _on_step(self):
            if self.n_calls == 2:
                monkeypatch.setitem(globals(), "REWARD", 2.0)
            return True

    model = make_small_model(A2C, CompiledVectorEnv(Dynamics(reset, step_with_global, *SPACES), 1, 4))
    assert model.learn(5, Curriculum()).ep_info_buffer[0]["r"] == 1 + 1 + 2 + 2


def test_user_update_uses_reassigned_global_in_next_learn(monkeypatch):
    @any_route
    def write_reward(out):
        out[0] = REWARD

    class RecordingDQN(DQN):
        def update(self, online, target, batch):
            bound_update()
            return super().update(online, target, batch)

    bound_update, model = bind(write_reward, out := np.zeros(1)), make_small_model(RecordingDQN)
    for reward in (3.0, 4.0):
        monkeypatch.setitem(globals(), "REWARD", reward)
        model.learn(40)
        assert out[0] == reward


def test_reset_raises_after_change_of_value_frozen_in_overload():
    code = """
import gymnasium as gym, numba.extending
from rl_plugins_envs import CompiledVectorEnv, Dynamics
X = 1.0
def read():
    return X
numba.extending.overload(read)(lambda: lambda: X)
space = gym.spaces.Discrete(2)
dynamics = Dynamics(lambda s, p, r: None, lambda s, a, p, r: (read(), False), space, space)
(env := CompiledVectorEnv(dynamics)).reset()
X = 2.0
try:
    env.reset()
except ValueError as error:
    print(error)
"""
    assert "reward is 1.0 when compiled; expected 2.0" in run_python(code)


def test_struct_with_methods_rejects_class_outside_the_package():
    with pytest.raises(TypeError, match="expects a class of rl_plugins"):
        struct_with_methods(type("Network", (tuple,), {}))
