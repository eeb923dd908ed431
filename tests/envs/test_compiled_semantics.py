"""Compiled code gives Python's result, or an error with the user's line."""

import importlib.util
import itertools
import math
import os
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from probes import run_python
from rl_plugins import CompiledVectorEnv, Dynamics
from rl_plugins.kernels.jit import bind
from rl_plugins_envs.numba_internals import JIT_ENABLED

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is disabled")

HEADER = (
    "import math, random, numba, numpy as np\nRNG, BYTES = np.random.default_rng(0), np.zeros(1, np.uint8)\n"
)
INTEGERS = [0, 1, -1, 2, -3, 7, 40, 63, 64, 2**31, 3037000500, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -7.25, 1000.0, 1e19, 1e300, math.inf, -math.inf, math.nan]


def import_source(source):
    """Import `source` as the module user_env.py, in which it starts at line 3."""
    (path := Path("user_env.py").absolute()).write_text(HEADER + source + "\n")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("user_env", path))
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def reset(state, params, rng):
    pass


def make_env(body, definitions="", action_count=2, **params):
    """Return a vector env whose step has `body`, which starts at line 4."""
    module = import_source(
        f"def step(state, action, params, rng):\n{textwrap.indent(body, '    ')}\n{definitions}"
    )
    spaces = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(action_count)
    env = CompiledVectorEnv(Dynamics(reset, module.step, *spaces, params=params))
    env.reset(seed=0)
    return env


def evaluate_in_python(expression, a, b):
    """Return None if the result is an exception, or has no int64 or float64 representation."""
    if (
        isinstance(a, int)
        and ("**" in expression or "<<" in expression)
        and b > 64
        and (abs(a) > 1 or "<<" in expression)
    ):
        return None  # It would exhaust the memory.
    try:
        result = eval(expression, {"math": math, "a": a, "b": b})
    except ArithmeticError, ValueError:
        return None
    is_representable = isinstance(result, float) or (isinstance(result, int) and -(2**63) <= result < 2**63)
    return float(result) if is_representable else None


def assert_matches_python(expressions, values, may_raise):
    body = "\n".join(
        f"if params.index == {index}: a, b = params.a, params.b; return float({expression}), False"
        for index, expression in enumerate(expressions)
    )
    env = make_env(f"{body}\nreturn 0.0, False", index=-1, a=values[0], b=values[0])
    for (index, expression), a, b in itertools.product(enumerate(expressions), values, values):
        if "b" not in expression.replace("abs", "") and b is not values[0]:
            continue
        env.params, expected = env.params.replace(index=index, a=a, b=b), evaluate_in_python(expression, a, b)
        try:
            actual = env.step([0])[1].item()
        except (ArithmeticError, ValueError) as error:
            assert f"at line {4 + index} of user_env.py" in str(error)
            assert expected is None or may_raise(expression, a, b), (expression, a, b, error)
        else:
            assert expected is not None, (expression, a, b, actual)
            assert actual == pytest.approx(expected, rel=1e-12, nan_ok=True), (expression, a, b)


def test_integer_arithmetic_matches_python_or_raises():
    def may_raise(expression, a, b):
        is_wide_shift = expression in ("a >> b", "a << b") and b > 63
        return is_wide_shift or (expression == "a ** b" and (not 0 <= b <= 2**53 or abs(a) >= 2**63 - 1))

    expressions = [f"a {symbol} b" for symbol in ("+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&")]
    assert_matches_python([*expressions, "-a", "abs(a)", "a ** 2", "divmod(a, b)[0]"], INTEGERS, may_raise)


def test_float_arithmetic_matches_python_or_raises():
    expressions = [f"a {symbol} b" for symbol in ("*", "/", "//", "%", "**")]
    expressions += ["int(a)", "round(a)", "min(a, b)", "max(a, b)", "math.pow(a, b)"]
    expressions += [f"math.{name}(a)" for name in ("floor", "ceil", "sqrt", "log", "exp", "acos", "sin")]
    assert_matches_python(expressions, FLOATS, lambda *_: False)


@pytest.mark.filterwarnings("ignore:(divide by zero|invalid value)")
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return min(1 / state[0], 10.0), False", 10),
        ("x = abs(state[0] - 1)\nx -= 2\nreturn math.isnan(x ** 0.5), False", 1),
        ("try:\n    x = 1 / action\nexcept Exception:\n    x = -1.0\nreturn x, False", -1),
        ("if action < 2:\n    x = 3\nreturn x + sum([i for i in range(3)]), False", 6),
        ("return (action == 0) + (action < 2), False", 2),
        ("return (np.uint64(2**63 - 1) * np.uint64(4)) >> np.uint64(62), False", 3),
    ],
)
def test_valid_python_compiles_and_returns_its_result(body, expected):
    assert make_env(body).step([0])[1] == expected


# The action 999,999 is too rare for the rollout that precedes the first step.
@pytest.mark.parametrize(
    ("body", "error_class", "line"),
    [
        ("return 2 ** -(action // 999_999), False", ValueError, 4),
        ("x = 10\nx //= action - 999_999\nreturn x, False", ZeroDivisionError, 5),
        ("if action < 999_999:\n    reward = 5.0\nreturn reward, False", UnboundLocalError, 6),
        ("for i in range(999_999 - action):\n    break\nreturn i, False", UnboundLocalError, 6),
        ("if action < 999_999:\n    x = 1\ndef read():\n    return x\nreturn read(), False", NameError, 7),
        ("if action == 999_999:\n    return BYTES[0] - 1, False\nreturn 0, False", OverflowError, 5),
        ("return divide(action), False\ndef divide(n):\n    return 1 / (n - 999_999)", ZeroDivisionError, 6),
    ],
)
def test_rare_runtime_error_names_its_line(body, error_class, line):
    body, separator, definitions = body.partition("\ndef divide")
    env = make_env(body, separator.lstrip() + definitions, action_count=1_000_000)
    env.step([0])
    with pytest.raises(error_class, match=f"at line {line} of user_env.py"):
        env.step([999_999])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("params.price += 1.0", "params.price is read-only"),
        ("params.table[0] = 1.0", "readonly array"),
        ("table = params.table; table += 1.0", r"table \+= 1.0"),
        ("params.table.fill(0)", "readonly array"),
        ("state[0] = np.random.rand()", "rand uses a global generator"),
        ("state[0] = random.random()", "random uses a global generator"),
        ("state[0] = RNG.random()", "RNG is a global generator"),
        ("state[0] = (state[0] > 0) + (state[1] > 0)", "NumPy booleans"),
        ("state[0] = np.clip(state[0], 0.0, 1.0)", "clip"),
        ("state[0] = UNDEFINED", "'UNDEFINED' is not defined"),
        ("import os", "IMPORT_NAME"),
    ],
)
def test_compile_error_names_the_users_line(statement, message):
    with pytest.raises(
        ValueError, match=rf"(?s)^step does not compile, at line 5 of \S*user_env.py:.*{message}"
    ):
        make_env(f"state[1] = 0\n{statement}\nreturn 0.0, False", price=1.0, table=[1.0, 2.0])


@pytest.mark.parametrize("decorator", ["# plain", "@numba.njit", "@numba.extending.register_jitable"])
def test_global_generator_in_helper_is_compile_error(decorator):
    with pytest.raises(ValueError, match=r"(?s)at line 7 of \S*user_env.py:.*global generator"):
        make_env("return draw(), False", f"{decorator}\ndef draw():\n    return np.random.normal()")


def test_arrays_that_helpers_pass_and_return_are_freed_exactly_once():
    code = """
import gymnasium as gym, numpy as np
from numba.core.runtime import rtsys
from rl_plugins_envs import CompiledVectorEnv, Dynamics
def select(first, second, use_first):
    return first if use_first else second[1:]
def shorten(values):
    values = values[1:]
    return values
def step(state, action, params, rng):
    values = shorten(select(np.full(4, 2.0), np.full(4, 3.0), action))
    return values.sum() + np.zeros(4).sum(), False
space = gym.spaces.Discrete(2)
(env := CompiledVectorEnv(Dynamics(lambda state, params, rng: None, step, space, space), 2)).reset()
before = rtsys.get_allocation_stats()
print(*env.step([0, 1])[1])
after = rtsys.get_allocation_stats()
print(after.alloc - before.alloc, after.free - before.free)
"""
    assert run_python(code, env=os.environ | {"NUMBA_NRT_STATS": "1"}).split() == ["6.0", "6.0", "6", "6"]


def test_an_njit_helper_keeps_its_signature_and_its_wraparound():
    definitions = "@numba.njit('uint32(int64)')\ndef mix(x):\n    return x * 0x5851F42D4C957F2D"
    assert (
        make_env("return mix(action + 5), False", definitions).step([0])[1] == 5 * 0x5851F42D4C957F2D % 2**32
    )


@pytest.mark.parametrize(
    ("body", "error_class"),
    [
        ("out[0] = 10 // n", ZeroDivisionError),
        ("out[0] = 2 ** (n - 1)", ValueError),
        (
            "out[0] = read(n)\n@any_route\ndef read(n):\n    if n:\n        x = 1\n    return x",
            UnboundLocalError,
        ),
        ("out[0] = np.random.rand()", ValueError),
    ],
)
def test_error_in_user_update_names_its_line(body, error_class):
    source = f"from rl_plugins.kernels.jit import any_route\n@any_route\ndef update(out, n):\n    {body}"
    with pytest.raises(error_class, match=rf"at line {6 + body.count('\n')} of \S*user_env.py"):
        bind(import_source(source).update, np.zeros(1), 0)()
