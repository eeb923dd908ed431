"""A compiler pass that raises UnboundLocalError where numba would read an unassigned variable as zero."""

import dis
from pathlib import Path
from types import CodeType
from typing import Any

from numba import types
from numba.extending import intrinsic

from rl_plugins_envs.numba_internals import FunctionPass, build_definitions, numba_ir, register_pass


def find_unbound_names(code: CodeType) -> set[str]:
    """Return the local variables that CPython's compiler cannot prove to be assigned at every read."""
    instructions = list(dis.get_instructions(code))
    checked, saved = (
        {each.argval for each in instructions if each.opname == opname}
        for opname in ("LOAD_FAST_CHECK", "LOAD_FAST_AND_CLEAR")
    )
    # A comprehension saves its variable, assigned or not, which looks like a read.
    return (checked | set(code.co_cellvars)) - saved


def format_location(location: Any) -> str:
    """Return the line and the file name of `location`, without the directory, which is in no cache key."""
    return f"at line {location.line} of {Path(location.filename).name}"


@register_pass(mutates_CFG=False, analysis_only=False)
class CheckUnboundLocals(FunctionPass):
    """A pass that gives each possibly unbound variable a flag, which assignments set and reads test."""

    _name = "rl_plugins_check_unbound_locals"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        if not (names := find_unbound_names(state.func_id.code)):
            return False
        blocks = state.func_ir.blocks
        entry = blocks[min(blocks)]
        flags = {name: entry.scope.redefine(f"{name}_is_assigned", entry.loc) for name in sorted(names)}
        for block in blocks.values():
            statements, block.body = block.body, []
            for flag in flags.values() if block is entry else ():
                block.append(numba_ir.Assign(numba_ir.Const(False, entry.loc), flag, entry.loc))
            for statement in statements:
                is_assignment, location = isinstance(statement, numba_ir.Assign), statement.loc
                source = statement.value if is_assignment else statement
                for variable in _list_variables(source):
                    if flag := flags.get(variable.unversioned_name):
                        _append_check(block, flag, variable.unversioned_name, location)
                block.append(statement)
                if is_assignment and (flag := flags.get(statement.target.unversioned_name)):
                    block.append(numba_ir.Assign(numba_ir.Const(True, location), flag, location))
        state.func_ir._definitions = build_definitions(blocks)
        return True


def _list_variables(node: Any) -> list[Any]:
    if isinstance(node, numba_ir.Var):
        return [node]
    return node.list_vars() if isinstance(node, numba_ir.Inst) else []


def _append_check(block: Any, flag: Any, name: str, location: Any) -> None:
    def assign_temporary(value: Any) -> Any:
        block.append(numba_ir.Assign(value, target := block.scope.make_temp(location), location))
        return target

    text = f"local variable {name!r} is read before it is assigned, {format_location(location)}"
    function = assign_temporary(numba_ir.Global("require_assigned", _require_assigned, location))
    message = assign_temporary(numba_ir.Const(text, location))
    assign_temporary(numba_ir.Expr.call(function, [flag, message], (), location))


@intrinsic(prefer_literal=True)
def _require_assigned(typing_context: Any, flag: Any, message: Any) -> Any:
    def emit_check(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.if_then(builder.not_(values[0]), likely=False):
            context.call_conv.return_user_exc(builder, UnboundLocalError, (message.literal_value,))
        return context.get_dummy_value()

    return types.none(types.boolean, message), emit_check
