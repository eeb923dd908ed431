"""Step a batch of envs with the same Dynamics in compiled code.

The user's functions are called by address, and receive `params` and `rng` by address. This code and the
agents' loops around it are therefore compiled once for all envs.
"""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from rl_plugins_envs import numba_internals, structs
from rl_plugins_envs.compiled.dynamics import Dynamics, Params
from rl_plugins_envs.compiled.functions import OUTCOME_TYPE, RNG_TYPE, CompiledDynamics
from rl_plugins_envs.compiled.verification import verify_once
from rl_plugins_envs.numba_internals import JIT_ENABLED, cgutils, create_cached_dispatcher, emit_call

NO_LIMIT = 2**62
SOURCES = [Path(file).read_bytes() for file in (__file__, numba_internals.__file__, structs.__file__)]
_JIT_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_RNG_WORDS = 16  # the 64-bit words reserved for numba's struct of a Generator
# For each env: the episode's step count, the time limit, and the result of the latest step. `valid` is False
# for a step that only reset the env, and `is_over` is True until an ended episode is reset.
STATUS_DTYPE = np.dtype(
    (
        np.record,
        [("elapsed", "i8"), ("limit", "i8"), ("reward", "f8")]
        + [(name, "?") for name in ("terminated", "truncated", "valid", "is_over")],
    ),
    align=True,
)


@structs.struct
class EnvBatch(NamedTuple):
    """The arrays and functions of a batch of envs, with a row for each env in each array.

    `params`, `rngs` and the functions are addresses, or with NUMBA_DISABLE_JIT the Python objects.
    """

    states: np.ndarray
    status: np.ndarray
    obs: np.ndarray  # the input of the next action
    final_obs: np.ndarray  # after the latest step, before any reset
    masks: np.ndarray  # for `obs`. It has no columns if the env has no masks.
    final_masks: np.ndarray  # for `final_obs`
    params: Any
    rngs: Any
    reset_function: Any
    step_function: Any
    observe_function: Any
    masks_function: Any
    is_discrete: bool


class Simulator:
    """The owner of an EnvBatch, which keeps alive the objects that its addresses point to."""

    def __init__(self, dynamics: Dynamics, limits: Sequence[int]) -> None:
        env_count, self.dynamics = len(limits), dynamics
        self.states, self.status = (
            np.zeros((env_count, dynamics.state_size)),
            np.zeros(env_count, STATUS_DTYPE),
        )
        self.status["limit"] = limits
        obs, final_obs = np.zeros((2, env_count, dynamics.observation_size))
        masks, final_masks = np.ones((2, env_count, dynamics.mask_size), dtype=bool)
        self._outputs = obs, final_obs, masks, final_masks
        self._params: Sequence[Params] = ()
        self._rngs: Sequence[np.random.Generator] = ()
        self._param_addresses = np.zeros(env_count, np.int64)
        self._rng_structs = np.zeros((env_count, _RNG_WORDS), np.int64)
        self._function_addresses: tuple[int, ...] = ()
        self._compiled: CompiledDynamics | None = None

    def get_env_batch(self, params: Sequence[Params], rngs: Sequence[np.random.Generator]) -> EnvBatch:
        """Return the EnvBatch, after compiling the functions if they are stale.

        `params` and `rngs` each have one element for each env, or one for all. All `params` must have the
        same `get_params_dtype`.
        """
        if not JIT_ENABLED:
            dynamics, env_count = self.dynamics, len(self.states)
            functions = dynamics.reset, dynamics.step, dynamics.observe, dynamics.action_masks
            return self._make_batch(
                [*params] * (env_count // len(params)), [*rngs] * (env_count // len(rngs)), functions
            )
        if params != self._params or not (self._compiled and self._compiled.is_current()):
            self._compile_functions(params)
        if rngs != self._rngs:
            for rng, row in zip(rngs, self._rng_structs, strict=False):
                _get_kernel(_store_rng, _nrt=True)(row, rng)
            self._rngs, self._rng_structs[len(rngs) :] = rngs, self._rng_structs[0]
        return self._batch

    def _make_batch(self, params: object, rngs: object, functions: Sequence[object]) -> EnvBatch:
        reset, step, observe, action_masks = functions
        arrays = self.states, self.status, *self._outputs
        return EnvBatch(*arrays, params, rngs, reset, step, observe, action_masks, self.dynamics.is_discrete)

    def _compile_functions(self, params: Sequence[Params]) -> None:
        """Update `_batch` for `params`, and for the current values of all that the functions read."""
        param_structs = [structs.MappingStruct(vars(each)) for each in params]
        compiled = self._compiled
        if not (compiled and compiled.is_current() and compiled.accepts_params(param_structs[0])):
            compiled = CompiledDynamics(self.dynamics, param_structs[0])
            verify_once(compiled, params[0], self.status["limit"].item(0))
        if compiled.addresses != self._function_addresses:
            self._function_addresses = compiled.addresses
            self._batch = self._make_batch(self._param_addresses, self._rng_structs, compiled.addresses)
        self._compiled, self._params, self._param_structs = compiled, params, param_structs
        self._param_addresses[:] = [each.address for each in param_structs]

    def __reduce__(self) -> tuple:
        """Pickle only the dynamics and the arrays. The addresses would be invalid in a copy."""
        return _restored, (self.dynamics, self.states, self.status, self._outputs)


def _restored(dynamics: Dynamics, states: np.ndarray, status: np.ndarray, outputs: tuple) -> Simulator:
    """Rebuild a Simulator from the arguments of `__reduce__`. Pickles refer to this function by name."""
    simulator = Simulator(dynamics, [0] * len(states))
    for array, saved in zip(
        (simulator.states, simulator.status, *simulator._outputs), (states, status, *outputs), strict=True
    ):
        array[:] = saved
    return simulator


@register_jitable(**_JIT_OPTIONS)
def step_envs(envs: EnvBatch, actions: np.ndarray, same_step_autoreset: bool) -> None:
    """Step each env with its row of `actions`.

    An ended episode is reset at the end of this call with `same_step_autoreset`, and otherwise by the next
    call, which then ignores that env's action.
    """
    for i, status in enumerate(envs.status):
        status.valid = not status.is_over
        if status.is_over:
            status.reward, status.terminated, status.truncated = 0.0, False, False
            _reset_env(envs, i)
        else:
            if envs.is_discrete:
                outcome = _call_step(
                    envs.step_function, envs.states[i], int(actions[i, 0]), envs.params[i], envs.rngs[i]
                )
            else:
                outcome = _call_step(
                    envs.step_function, envs.states[i], actions[i], envs.params[i], envs.rngs[i]
                )
            status.reward, status.terminated = outcome
            status.elapsed += 1
            status.truncated = status.elapsed >= status.limit
            status.is_over = status.terminated or status.truncated
            write_observation(envs, i)
        for j in range(envs.obs.shape[1]):
            envs.final_obs[i, j] = envs.obs[i, j]
        for j in range(envs.masks.shape[1]):
            envs.final_masks[i, j] = envs.masks[i, j]
    # Reset after all the steps, as a caller would, since the envs may draw from one generator.
    for i, status in enumerate(envs.status):
        if same_step_autoreset and status.is_over:
            _reset_env(envs, i)


@register_jitable(**_JIT_OPTIONS)
def write_observation(envs: EnvBatch, i: int) -> None:
    """Write the observation and the action mask of env `i` to `envs.obs` and `envs.masks`."""
    envs.obs[i].fill(0)
    _call_observer(envs.observe_function, envs.states[i], envs.params[i], envs.obs[i])
    if envs.masks.shape[1]:
        envs.masks[i].fill(True)
        _call_observer(envs.masks_function, envs.states[i], envs.params[i], envs.masks[i])


@register_jitable(**_JIT_OPTIONS)
def _reset_env(envs: EnvBatch, i: int) -> None:
    envs.states[i].fill(0)
    _call_reset(envs.reset_function, envs.states[i], envs.params[i], envs.rngs[i])
    envs.status[i].elapsed, envs.status[i].is_over = 0, False
    write_observation(envs, i)


def run_step_kernel(envs: EnvBatch, actions: np.ndarray, same_step_autoreset: bool) -> None:
    """Call the compiled `step_envs` from Python."""
    _get_kernel(_step_batch)(envs, actions, same_step_autoreset)


def run_reset_kernel(envs: EnvBatch, reset_mask: np.ndarray) -> None:
    """Reset the envs in `reset_mask`, and recompute the observations and masks of the others."""
    _get_kernel(_reset_or_observe)(envs, reset_mask)


def _step_batch(envs: EnvBatch, actions: np.ndarray, same_step_autoreset: bool) -> None:
    step_envs(envs, actions, same_step_autoreset)


def _reset_or_observe(envs: EnvBatch, reset_mask: np.ndarray) -> None:
    for i, should_reset in enumerate(reset_mask):
        if should_reset:
            _reset_env(envs, i)
        else:
            write_observation(envs, i)


@functools.cache
def _get_kernel(function: Any, **options: Any) -> Any:
    """Return the cached dispatcher of `function`, or `function` itself with NUMBA_DISABLE_JIT."""
    digest = hashlib.sha256(b"".join(SOURCES)).hexdigest()[:10]
    return create_cached_dispatcher(function, digest, **_JIT_OPTIONS | options) if JIT_ENABLED else function


# These call the user's functions. In their compiled overloads, `function` and `params` are addresses.


def _call_reset(function: Any, state: Any, params: Any, rng: Any) -> None:
    function(state, params, rng)


def _call_step(function: Any, state: Any, action: Any, params: Any, rng: Any) -> Any:
    return function(state, action, params, rng)


def _call_observer(function: Any, state: Any, params: Any, out: Any) -> None:
    """Call `observe` or `action_masks`, which have the same signature."""
    function(state, params, out)


@overload(_call_reset, jit_options=_JIT_OPTIONS, strict=False)
def _overload_call_reset(function: Any, state: Any, params: Any, rng: Any) -> Any:
    return lambda function, state, params, rng: _call_address(
        function, (state, params, _load_rng_struct(rng))
    )


@overload(_call_step, jit_options=_JIT_OPTIONS, strict=False)
def _overload_call_step(function: Any, state: Any, action: Any, params: Any, rng: Any) -> Any:
    return lambda function, state, action, params, rng: _call_address(
        function, (state, action, params, _load_rng_struct(rng))
    )


@overload(_call_observer, jit_options=_JIT_OPTIONS, strict=False)
def _overload_call_observer(function: Any, state: Any, params: Any, out: Any) -> Any:
    return lambda function, state, params, out: _call_address(function, (state, params, out))


@intrinsic
def _call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    result = OUTCOME_TYPE if len(arguments) == 4 else types.none

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_call(
            context, builder, values[0], result, arguments, cgutils.unpack_tuple(builder, values[1])
        )

    return result(address, arguments), emit_code


def _store_rng(row: np.ndarray, rng: np.random.Generator) -> None:
    """Copy numba's struct of `rng` to `row`. Unboxing a Generator at each step would take microseconds."""
    _store_rng_struct(row, rng)


@intrinsic
def _store_rng_struct(typing_context: Any, row: Any, rng: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        struct = cgutils.create_struct_proxy(rng)(context, builder, values[1])
        struct.meminfo = struct.meminfo.type(None)  # The Simulator keeps the generator alive.
        if (size := context.get_abi_sizeof(values[1].type)) > 8 * _RNG_WORDS:
            raise TypeError(f"numba's Generator struct has {size} bytes; expected at most {8 * _RNG_WORDS}")
        data = context.make_array(row)(context, builder, values[0]).data
        builder.store(struct._getvalue(), builder.bitcast(data, values[1].type.as_pointer()))

    return types.void(row, rng), emit_code


@intrinsic
def _load_rng_struct(typing_context: Any, row: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(row)(context, builder, values[0]).data
        return builder.load(builder.bitcast(data, context.get_value_type(RNG_TYPE).as_pointer()))

    return RNG_TYPE(row), emit_code
