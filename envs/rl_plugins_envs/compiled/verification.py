"""Compare the compiled functions of an env with their Python form, on a short seeded rollout."""

import contextlib
import copy
import io
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rl_plugins_envs.compiled.dependencies import Dependencies
from rl_plugins_envs.compiled.dynamics import Params
from rl_plugins_envs.compiled.functions import CompiledDynamics
from rl_plugins_envs.compiled.snapshots import Snapshot
from rl_plugins_envs.numba_internals import global_compiler_lock
from rl_plugins_envs.structs import MappingStruct

QUICK_STEP_COUNT = 32  # the length of the rollout that precedes the first use of compiled code
# NumPy keeps float32 intermediates in single precision, and numba widens them.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-5, 1e-6
_verified_addresses: set[tuple[int, ...]] = set()


def verify_once(compiled: CompiledDynamics, params: Params, max_episode_steps: int) -> None:
    """Run a short comparison, unless the same code has passed one in this process."""
    # numba may have frozen an old value inside a function that a snapshot could not copy.
    is_opaque = any(snapshot.unhashed_values for snapshot in compiled.snapshots.values())
    if is_opaque or compiled.addresses not in _verified_addresses:
        compare_forms(compiled, params, max_episode_steps or QUICK_STEP_COUNT, QUICK_STEP_COUNT, seed=0)
        _verified_addresses.add(compiled.addresses)


@global_compiler_lock  # Two threads must not interleave their redirections of stdout.
def compare_forms(
    compiled: CompiledDynamics, params: Params, max_episode_steps: int, step_count: int, seed: int
) -> None:
    def compare_with(python_functions: Mapping[str, Any]) -> None:
        comparison = _Comparison(compiled, python_functions, params, seed)
        with (
            contextlib.redirect_stdout(io.StringIO()),
            np.errstate(all="ignore"),
            contextlib.suppress(_BothFormsRaisedError),
        ):
            comparison.run_rollout(max_episode_steps, step_count)

    originals = compiled.functions
    if not any(snapshot.has_jitted_functions for snapshot in compiled.snapshots.values()):
        compare_with(originals)
        return
    # A `numba.njit` helper may hold old globals, and cannot take Params, so its Python source is the
    # reference. If that differs, the helper may rely on numba's arithmetic, which both forms then share.
    try:
        compare_with({name: Snapshot(each, None, Dependencies()).root for name, each in originals.items()})
    except ValueError as error:
        try:
            compare_with(originals)
        except ValueError:
            raise error from error.__cause__


class _BothFormsRaisedError(Exception):
    """The Python form and the compiled form both raised an exception, which ends the comparison."""


class _Comparison:
    """A rollout that calls both forms on the Python form's state, so rounding errors do not accumulate."""

    def __init__(
        self, compiled: CompiledDynamics, python_functions: Mapping[str, Any], params: Params, seed: int
    ) -> None:
        self._dynamics, self._seed, self._step_index = compiled.dynamics, seed, 0
        self._forms = [
            (python_functions, params, np.random.default_rng(seed)),
            (compiled.entry_points, MappingStruct(vars(params)), np.random.default_rng(seed)),
        ]
        self._state = np.zeros(self._dynamics.state_size)

    def run_rollout(self, max_episode_steps: int, step_count: int) -> None:
        dynamics, action_space = self._dynamics, copy.deepcopy(self._dynamics.action_space)
        action_space.seed(self._seed + 1)
        remaining_steps = 0
        for self._step_index in range(step_count):
            if not remaining_steps:
                self._state, remaining_steps = np.zeros(dynamics.state_size), max_episode_steps
                self._compare_call("reset")
                masks = self._compare_observations()
            if masks is not None and not masks.any():
                return
            action = action_space.sample(None if masks is None else masks.view(np.int8))
            outputs = self._compare_call(
                "step", int(action) if dynamics.is_discrete else action.astype(float)
            )
            remaining_steps = 0 if outputs["terminated"] else remaining_steps - 1
            masks = self._compare_observations()

    def _compare_observations(self) -> np.ndarray | None:
        """Compare `observe` and `action_masks`, and return the masks."""
        self._compare_call("observe")
        return self._compare_call("action_masks")["masks"] if self._dynamics.action_masks else None

    def _compare_call(self, name: str, action: Any = None) -> dict[str, Any]:
        """Return the outputs of the Python form, and advance the state."""
        results: list[Any] = []
        for functions, params, rng in self._forms:
            try:
                results.append(self._call_function(name, functions[name], copy.copy(action), params, rng))
            except Exception as error:
                results.append(error)
        expected, actual = results
        if isinstance(expected, Exception) and isinstance(actual, Exception):
            raise _BothFormsRaisedError
        for form, result in (("Python", expected), ("compiled", actual)):
            if isinstance(result, Exception):
                frame = traceback.extract_tb(result.__traceback__)[-1]
                location = f", at line {frame.lineno} of {frame.filename}" if form == "Python" else ""
                detail = f"only the {form} form raises {type(result).__name__}: {result}{location}"
                raise ValueError(self._format_difference(name, action, detail)) from result
        for key, value in expected.items():
            if not _are_close(value, actual[key]):
                detail = f"{key} is {actual[key]} when compiled; expected {value}, as in Python"
                raise ValueError(self._format_difference(name, action, detail))
        self._state = expected["state"]
        return expected

    def _call_function(
        self, name: str, function: Callable[..., Any], action: Any, params: object, rng: np.random.Generator
    ) -> dict[str, Any]:
        outputs: dict[str, Any] = {"state": (state := self._state.copy())}
        if name == "reset":
            function(state, params, rng)
        elif name == "step":
            reward, terminated = function(state, action, params, rng)
            outputs |= {"reward": float(reward), "terminated": bool(terminated)}
        elif name == "observe":
            function(state, params, outputs.setdefault("obs", np.zeros(self._dynamics.observation_size)))
        else:
            function(state, params, outputs.setdefault("masks", np.ones(self._dynamics.mask_size, bool)))
        return outputs

    def _format_difference(self, name: str, action: Any, detail: str) -> str:
        code = self._forms[0][0][name].__code__
        inputs = f"state={self._state}" + ("" if action is None else f" and action={action}")
        return (
            f"{code.co_name} (line {code.co_firstlineno} of {code.co_filename}) differs from its Python form"
            f" at step {self._step_index} of seed {self._seed}, with {inputs}: {detail}"
        )


def _are_close(expected: Any, actual: Any) -> bool:
    return bool(np.array_equal(expected, actual)) or np.allclose(
        actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True
    )
