"""Run-time checks of the scalar operations whose result in numba is not Python's."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rl_plugins_envs.numba_internals import cgutils

# An LLVM condition, and the class and the message of the exception to raise if it holds.
type Failure = tuple[Any, type[Exception], str]

_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, divmod)
_POWERS = (operator.pow, pow)
_ROUNDINGS = (int, round, math.floor, math.ceil, math.trunc)
# Their argument is checked, since a branch on each result would stop LLVM from merging the two calls.
_SINUSOIDS = (math.sin, math.cos)
_CHECKED_INSTRUCTIONS = {
    operator.add: "sadd_with_overflow",
    operator.sub: "ssub_with_overflow",
    operator.mul: "smul_with_overflow",
}
_INTEGER, _FLOAT = ir.IntType(64), ir.DoubleType()


def unwrap_optional(numba_type: Any) -> Any:
    return numba_type.type if isinstance(numba_type, types.Optional) else numba_type


class ScalarOperation:
    """A call of `function` on real numbers. The `find_` methods emit the conditions under which it fails."""

    def __init__(
        self,
        context: Any,
        builder: Any,
        function: Any,
        operands: list[tuple[Any, Any]],
        has_numpy_operand: bool,
    ) -> None:
        """Store the operation. `operands` holds the LLVM value and the numba type of each argument."""
        self._context, self._builder, self._function = context, builder, function
        self._operands, self._types = operands, [unwrap_optional(numba_type) for _, numba_type in operands]
        # NumPy's float arithmetic returns infinity or NaN, as numba's does. Python's raises.
        self._has_numpy_operand = has_numpy_operand
        self._is_integral = not any(isinstance(numba_type, types.Float) for numba_type in self._types)

    def find_integer_failures(self) -> Iterator[Failure]:
        """Yield the failures of integer operations that have no integer result."""
        if not self._is_integral or len(self._operands) != 2:
            return
        builder, right = self._builder, self._cast_operands(types.int64)[1]
        if self._function in _DIVISIONS:
            yield cgutils.is_null(builder, right), ZeroDivisionError, "division by zero"
        elif self._function in (*_POWERS, np.power):
            message = "an integer has a negative exponent (make the base a float, as in 2.0 ** n)"
            yield builder.icmp_signed("<", right, _INTEGER(0)), ValueError, message
        elif self._function in (operator.lshift, operator.rshift):
            yield (
                builder.icmp_unsigned(">", right, _INTEGER(63)),
                ValueError,
                "a shift count is outside 0 to 63",
            )

    def find_range_failures(self) -> Iterator[Failure]:
        """Yield the failures for integer overflow, and for invalid float arguments."""
        builder = self._builder
        if self._is_integral:
            yield from self._find_overflows()
        elif self._function in _DIVISIONS and not self._has_numpy_operand:
            is_zero = builder.fcmp_ordered("==", self._cast_operands(types.float64)[1], _FLOAT(0))
            yield is_zero, ZeroDivisionError, "division by zero"
        elif self._function in _SINUSOIDS:
            [value] = self._cast_operands(types.float64)
            is_infinite = builder.and_(
                self._emit_exceeds(value, math.inf), builder.not_(self._emit_is_nan(value))
            )
            yield is_infinite, ValueError, f"the argument of {self._function.__name__} is infinite"
        elif self._function in _ROUNDINGS and len(self._operands) == 1:
            [value] = self._cast_operands(types.float64)
            yield self._emit_is_nan(value), ValueError, "cannot convert float NaN to integer"
            yield self._emit_exceeds(value, 2.0**63), OverflowError, "a float is too large for int64"

    def find_result_failures(self, result: Any, result_type: Any) -> Iterator[Failure]:
        """Yield the failures of `math` functions and powers, which return NaN or ±∞ where Python raises."""
        is_math = getattr(self._function, "__module__", None) == "math" and self._function not in _SINUSOIDS
        is_python_power = self._function in _POWERS and not self._has_numpy_operand
        if not (isinstance(result_type, types.Float) and (is_math or is_python_power)):
            return
        builder, name = self._builder, self._function.__name__
        result = self._context.cast(builder, result, result_type, types.float64)
        with builder.if_then(self._emit_exceeds(result, math.inf), likely=False):
            operands = self._cast_operands(types.float64)
            has_nan = reduce(builder.or_, map(self._emit_is_nan, operands))
            is_domain_error = builder.and_(self._emit_is_nan(result), builder.not_(has_nan))
            yield is_domain_error, ValueError, f"an argument of {name} is outside its domain"
            has_nonfinite = reduce(builder.or_, (self._emit_exceeds(each, math.inf) for each in operands))
            error_class = ValueError if name.startswith(("log", "atanh")) else OverflowError
            yield builder.not_(has_nonfinite), error_class, f"the result of {name} is infinite"

    def _find_overflows(self) -> Iterator[Failure]:
        # Python's scalars adapt to the other operand's dtype. uint64 wraps around in NumPy and numba alike.
        numpy_types = [0 if isinstance(each, types.Literal) else np.dtype(str(each)) for each in self._types]
        if (dtype := np.result_type(*numpy_types)).kind not in "iu" or dtype == np.uint64:
            return
        if outcome := self._compute_exact_result(*self._cast_operands(types.int64)[:2]):
            builder, limits, (value, overflows) = self._builder, np.iinfo(dtype), outcome
            for comparison, limit in (("<", limits.min), (">", limits.max)):
                overflows = builder.or_(overflows, builder.icmp_signed(comparison, value, _INTEGER(limit)))
            yield overflows, OverflowError, f"the result of {self._function.__name__} overflows {dtype}"

    def _compute_exact_result(self, left: Any, right: Any = None) -> tuple[Any, Any] | None:
        """Return the int64 result and whether it overflows, or None if the function cannot overflow."""
        builder, function = self._builder, self._function
        if function in _CHECKED_INSTRUCTIONS:
            result = getattr(builder, _CHECKED_INSTRUCTIONS[function])(left, right)
            return builder.extract_value(result, 0), builder.extract_value(result, 1)
        if function is operator.lshift:
            shifted = builder.shl(left, right)
            return shifted, builder.icmp_signed("!=", builder.ashr(shifted, right), left)
        if function in _POWERS and right is not None:
            power = builder.call(self._declare_intrinsic("llvm.pow"), self._cast_operands(types.float64)[:2])
            is_inexact = builder.icmp_signed(">", right, _INTEGER(2**53))  # numba converts it to a float.
            overflows = builder.or_(self._emit_exceeds(power, 2.0**63), is_inexact)
            return builder.fptosi(builder.select(overflows, _FLOAT(0), power), _INTEGER), overflows
        if function in (operator.neg, abs, operator.floordiv, divmod):
            is_minimum = builder.icmp_signed("==", left, _INTEGER(-(2**63)))
            if function in _DIVISIONS:
                return _INTEGER(0), builder.and_(is_minimum, builder.icmp_signed("==", right, _INTEGER(-1)))
            is_negated = builder.icmp_signed("<", left, _INTEGER(0)) if function is abs else cgutils.true_bit
            return builder.select(is_negated, builder.neg(left), left), is_minimum
        return None

    def _cast_operands(self, target_type: Any) -> list[Any]:
        return [self._context.cast(self._builder, *operand, target_type) for operand in self._operands]

    def _emit_is_nan(self, value: Any) -> Any:
        return self._builder.fcmp_unordered("uno", value, value)

    def _emit_exceeds(self, value: Any, limit: float) -> Any:
        """Emit a test of whether `value` is NaN, or at least `limit` in magnitude."""
        magnitude = self._builder.call(self._declare_intrinsic("llvm.fabs", 1), [value])
        return self._builder.fcmp_unordered(">=", magnitude, _FLOAT(limit))

    def _declare_intrinsic(self, name: str, argument_count: int = 2) -> Callable[..., Any]:
        function_type = ir.FunctionType(_FLOAT, [_FLOAT] * argument_count)
        return self._builder.module.declare_intrinsic(name, [_FLOAT], function_type)
