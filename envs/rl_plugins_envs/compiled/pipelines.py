"""Compiler pipelines for users' functions, which raise an error where numba would differ from Python."""

import functools
import operator
import random
from collections.abc import Iterable
from typing import Any, NoReturn

import numba
import numpy as np
from numba import types

from rl_plugins_envs.compiled.arithmetic_checks import Failure, ScalarOperation, unwrap_optional
from rl_plugins_envs.compiled.numpy_scalars import find_numpy_variables
from rl_plugins_envs.compiled.signal_polling import emit_signal_poll, find_loop_headers
from rl_plugins_envs.compiled.unbound_locals import CheckUnboundLocals, format_location
from rl_plugins_envs.numba_internals import (
    InlineClosureLikes,
    Lower,
    NativeLowering,
    UniqueSymbolCompiler,
    build_definitions,
    numba_ir,
    register_pass,
)
from rl_plugins_envs.structs import MappingStructType


class _JittedHelperLower(Lower):
    """A lowering that rejects global generators and writes to params, and polls for signals."""

    polls_innermost_range = False

    @functools.cached_property
    def _polled_blocks(self) -> set[int]:
        return set(map(id, find_loop_headers(self.blocks, self.polls_innermost_range)))

    def pre_block(self, block: Any) -> None:
        super().pre_block(block)
        if id(block) in self._polled_blocks:
            emit_signal_poll(self.context, self.builder)

    def lower_assign(self, ty: Any, inst: Any) -> Any:
        if isinstance(inst.value, numba_ir.Global | numba_ir.FreeVar) and isinstance(
            inst.value.value, np.random.Generator
        ):
            self._raise_unsupported(f"{inst.value.name} is a global generator; expected the rng argument")
        return super().lower_assign(ty, inst)

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, numba_ir.SetAttr) and isinstance(
            self.typeof(inst.target.name), MappingStructType
        ):
            self._raise_unsupported(f"params.{inst.attr} is read-only; a value that changes belongs in state")
        super().lower_inst(inst)

    def lower_call(self, resty: Any, expr: Any) -> Any:
        if _uses_global_generator(function := self._get_callee(expr)):
            self._raise_unsupported(
                f"{function.__name__} uses a global generator, which no seed controls in compiled code;"
                " expected a method of the rng argument"
            )
        return super().lower_call(resty, expr)

    def _raise_unsupported(self, message: str) -> NoReturn:
        raise numba.errors.UnsupportedError(message, loc=self.loc)

    def _get_callee(self, call: Any) -> Any:
        function_type = self.typeof(call.func.name)
        return function_type.typing_key if isinstance(function_type, types.Function) else None


class _UpdateLower(_JittedHelperLower):
    """A lowering that also checks the integer operations that have no integer result."""

    checks_ranges = False

    @functools.cached_property
    def _numpy_variables(self) -> set[str]:
        return find_numpy_variables(self.blocks, self.fndesc.typemap)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if not (operation := self._find_scalar_operation(expr)):
            return super().lower_expr(resty, expr)
        self._raise_on_failures(operation.find_integer_failures())
        if self.checks_ranges:
            self._raise_on_failures(operation.find_range_failures())
        result = super().lower_expr(resty, expr)
        if self.checks_ranges:
            self._raise_on_failures(operation.find_result_failures(result, resty))
        return result

    def _find_scalar_operation(self, expr: Any) -> ScalarOperation | None:
        if expr.op in ("binop", "inplace_binop"):
            function, variables = expr.fn if expr.op == "binop" else expr.immutable_fn, [expr.lhs, expr.rhs]
        elif expr.op == "unary":
            function, variables = expr.fn, [expr.value]
        elif expr.op == "call" and expr.args and not (expr.kws or expr.vararg):
            function, variables = self._get_callee(expr), expr.args
        else:
            return None
        value_types = [unwrap_optional(self.typeof(variable.name)) for variable in variables]
        if not all(isinstance(each, types.Integer | types.Float | types.Boolean) for each in value_types):
            return None
        has_numpy_operand = any(variable.name in self._numpy_variables for variable in variables)
        if (
            function is operator.add
            and has_numpy_operand
            and all(isinstance(each, types.Boolean) for each in value_types)
        ):
            self._raise_unsupported(
                "the sum of two NumPy booleans is their logical or in Python; convert one with int()"
            )
        operands = [(self.loadvar(variable.name), self.typeof(variable.name)) for variable in variables]
        return ScalarOperation(self.context, self.builder, function, operands, has_numpy_operand)

    def _raise_on_failures(self, failures: Iterable[Failure]) -> None:
        for condition, error_class, message in failures:
            with self.builder.if_then(condition, likely=False):
                self.return_exception(error_class, (f"{message}, {format_location(self.loc)}",), self.loc)


class _EnvLower(_UpdateLower):
    """A lowering that also checks overflow and float arithmetic. Those checks prevent vectorisation."""

    checks_ranges = polls_innermost_range = True

    @functools.cached_property
    def _borrowed_arguments(self) -> set[str]:
        """The arguments that are never reassigned, and that the caller keeps alive throughout."""
        definitions = {} if self.func_ir.is_generator else build_definitions(self.blocks)
        return {name for name, values in definitions.items() if [*map(type, values)] == [numba_ir.Arg]}

    def lower_inst(self, inst: Any) -> None:
        """Lower `inst` without counting references to borrowed arguments.

        The checks add so many exits that numba cannot prune that reference counting itself.
        """
        if isinstance(inst, numba_ir.Del) and inst.value in self._borrowed_arguments:
            return
        super().lower_inst(inst)
        if isinstance(inst, numba_ir.Assign) and (name := inst.target.name) in self._borrowed_arguments:
            self.decref(self.typeof(name), self.loadvar(name))


def _uses_global_generator(function: Any) -> bool:
    is_method = isinstance(getattr(function, "__self__", None), np.random.RandomState | random.Random)
    return is_method or (getattr(function, "__module__", None) or "").startswith("numpy.random")


def _define_compiler(lower_class: type, checks_unbound_locals: bool) -> type:
    @register_pass(mutates_CFG=True, analysis_only=False)
    class Lowering(NativeLowering):
        _name = f"rl_plugins{lower_class.__name__}"
        lowering_class = lower_class

    class CheckingCompiler(UniqueSymbolCompiler):
        def define_pipelines(self) -> list[Any]:
            [manager] = super().define_pipelines()
            manager.passes = [
                (Lowering if cls is NativeLowering else cls, text) for cls, text in manager.passes
            ]
            if checks_unbound_locals:
                manager.add_pass_after(CheckUnboundLocals, InlineClosureLikes)
            manager.finalize()
            return [manager]

    return CheckingCompiler


# A function under `numba.njit` keeps numba's arithmetic, which it also has when Python calls it.
JittedHelperCompiler = _define_compiler(_JittedHelperLower, checks_unbound_locals=False)
UpdateCompiler = _define_compiler(_UpdateLower, checks_unbound_locals=True)
EnvCompiler = _define_compiler(_EnvLower, checks_unbound_locals=True)
