"""Tests that the disk cache of compiled code survives corruption and I/O errors, and is never stale."""

import ast
import errno
import importlib
import os
import types
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

from probes import ROOT, run_python
from rl_plugins_envs.numba_internals import JIT_ENABLED, create_cached_dispatcher

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is switched off")


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    yield
    monkeypatch.undo()
    numba.config.reload_config()


def call_and_count_hits(argument, function=double):
    dispatcher = create_cached_dispatcher(function, "digest")
    return dispatcher(argument), dispatcher.stats.cache_hits.total()


def list_cache_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


def test_corrupt_cache_file_is_recompiled_and_replaced(thorough):
    assert [call_and_count_hits(3), call_and_count_hits(3)] == [(6, 0), (6, 1)]
    [path], rng = list_cache_files(), np.random.default_rng(0)
    for round_index in range(200 if thorough else 12):
        contents = bytearray(path.read_bytes())
        index = rng.integers(len(contents)) if round_index else 0
        contents[index] ^= 1 << int(rng.integers(8))
        path.write_bytes(contents if round_index % 3 else contents[:index])
        assert [call_and_count_hits(3), call_and_count_hits(3)] == [(6, 0), (6, 1)]


@pytest.mark.parametrize("method", ["write_bytes", "replace", "mkdir"])
def test_cache_write_failure_leaves_no_file_and_does_not_raise(method, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, method, raise_disk_full)
    assert call_and_count_hits(3) == (6, 0) and not list_cache_files()


def test_unreadable_cache_entry_is_a_miss():
    call_and_count_hits(3)
    [path] = list_cache_files()
    path.unlink()
    path.mkdir()
    assert call_and_count_hits(3) == (6, 0)


def test_cache_does_not_load_code_for_another_cpu():
    Path("kernel.py").write_text("def double(x):\n    return 2 * x\n")
    code = """
import kernel
from rl_plugins_envs.numba_internals import create_cached_dispatcher
dispatcher = create_cached_dispatcher(kernel.double, "digest")
print(dispatcher(3), dispatcher.stats.cache_hits.total())
"""
    run_python(code, env=os.environ | {"NUMBA_CPU_NAME": "generic"})
    [other_path] = list_cache_files()
    assert run_python(code).split() == ["6", "0"]
    [own_path] = set(list_cache_files()) - {other_path}
    own_path.write_bytes(other_path.read_bytes())  # as if the other process had won a race for this file
    assert run_python(code).split() == ["6", "0"]


def read_first(pair):
    return pair.first


def test_cache_key_includes_field_order_of_arguments(monkeypatch):
    for fields, expected in ((("first", "second"), 1), (("second", "first"), 2)):
        cls = NamedTuple("Pair", [(name, int) for name in fields])
        monkeypatch.setitem(globals(), "Pair", cls)  # Both classes then have one pickle.
        assert call_and_count_hits(cls(1, 2), read_first) == (expected, 0)


SYMBOL_SCRIPT = """
import numba, numpy as np, helpers
from rl_plugins_envs.numba_internals import create_cached_dispatcher
for size in SIZES:
    record = np.ones(1, [("prices", float, size)])[0]
    print(create_cached_dispatcher(helpers.call_twice, "digest")(record))
"""


def test_cached_variants_do_not_share_a_callees_symbol():
    """Each process gives `compute_sum` the same symbol name, for a different record layout."""
    Path("helpers.py").write_text(
        """
import math
from numba.extending import register_jitable
@register_jitable
def compute_sum(record, x):
    total = 0.0
    for i in range(len(record.prices)):
        total += record.prices[i] + TERMS
    return total
def call_twice(record):
    return compute_sum(record, record.prices[0] - 1) + compute_sum(record, 1 - record.prices[1])
""".replace("TERMS", " + ".join(f"math.sin({i} * x * i)" for i in range(1, 40)))
    )
    outputs = [
        run_python(SYMBOL_SCRIPT.replace("SIZES", sizes)).split() for sizes in ("[3]", "[5]", "[3, 5]")
    ]
    assert outputs == [["6.0"], ["10.0"], ["6.0", "10.0"]]


def test_source_digest_covers_all_constants_that_kernels_import():
    """The digest covers returns.py, stepping.SOURCES and the files that mention rl_plugins.kernels."""
    hashed_modules = {
        "rl_plugins.returns",
        "rl_plugins_envs.compiled.stepping",
        "rl_plugins_envs.numba_internals",
    }
    decorators, checked_count = (
        {"kernel", "nogil_kernel", "helper", "inline_helper", "any_route", "struct_with_methods"},
        0,
    )
    for path in (ROOT / "rl_plugins").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        read_names = {
            child.id
            for node in nodes
            if any(
                getattr(decorator, "id", None) in decorators
                for decorator in getattr(node, "decorator_list", ())
            )
            for statement in node.body
            for child in ast.walk(statement)
            if isinstance(child, ast.Name)
        }
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_plugins"):
                for name in read_names & {alias.name for alias in node.names}:
                    module = importlib.import_module(node.module)
                    value, checked_count = getattr(module, name), checked_count + 1
                    module = value if isinstance(value, types.ModuleType) else module
                    is_hashed = "rl_plugins.kernels" in Path(module.__file__).read_text(encoding="utf-8")
                    is_exception = isinstance(value, type) and issubclass(value, Exception)
                    assert is_hashed or is_exception or module.__name__ in hashed_modules, (path.name, name)
    assert checked_count > 20
