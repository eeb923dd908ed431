"""Find the variables that hold NumPy scalars in Python. numba gives them the types of Python's numbers."""

import operator
from typing import Any

import numpy as np
from numba import types

from rl_plugins_envs.numba_internals import build_definitions, numba_ir

_PYTHON_BOOL_OPERATORS = (operator.not_, operator.is_, operator.is_not, operator.contains)


def find_numpy_variables(blocks: dict[int, Any], typemap: dict[str, Any]) -> set[str]:
    """Return the variables that derive from an array element or a ufunc on every path."""
    definitions = build_definitions(blocks)
    names = set(definitions)

    def is_numpy_value(value: Any) -> bool:
        if isinstance(value, numba_ir.Var):
            return value.name in names
        if not isinstance(value, numba_ir.Expr):
            return False
        if value.op in ("getitem", "static_getitem"):
            return isinstance(typemap[value.value.name], types.Array)
        if value.op in ("binop", "inplace_binop", "unary"):
            return value.fn not in _PYTHON_BOOL_OPERATORS and any(map(is_numpy_value, value.list_vars()))
        if value.op == "call" and isinstance(function_type := typemap[value.func.name], types.Function):
            function = function_type.typing_key
            return isinstance(function, np.ufunc) or (function is abs and is_numpy_value(value.args[0]))
        return False

    while excluded := {name for name in names if not all(map(is_numpy_value, definitions[name]))}:
        names -= excluded
    return names
