"""An agent's settings. Each is validated on assignment, so a model holds nothing that `load` refuses.

The functions that declare one are typed `Any`, as `dataclasses.field` is: the attribute reads as its value.
"""

from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from rl_plugins.storage.purity import find_constants
from rl_plugins.storage.schedules import unwrap_schedule
from rl_plugins_envs import checks

type Validator = Callable[[str, Any], Any]  # Given a setting's name and value, it returns the value to store.


class Setting:
    """A descriptor with no `__get__`, so that reading a setting in a training loop calls nothing."""

    def __init__(self, validate: Validator, fixed: bool) -> None:
        self._validate, self.fixed = validate, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: Any, value: Any) -> None:
        name, attributes = self._name, vars(model)
        if getattr(value, "ndim", None) == 0:  # such as a tensor that a callback has computed
            value = value.item()
        value = self._validate(name, value)
        if "_built" in attributes:
            if self.fixed and repr(value) != repr(attributes[name]):
                raise ValueError(
                    f"{name} cannot be changed once the model is built: make a new model for {name}={value!r}"
                )
            model._on_assignment(name, value)
        attributes[name] = value


class ScheduleSetting(Setting):
    """A function of the progress remaining. The model records what it reads, so `save` can detect changes."""

    def __set__(self, model: Any, value: Any) -> None:
        super().__set__(model, value)
        function = unwrap_schedule(vars(model)[self._name])
        constants = None if type(function) in (ConstantSchedule, LinearSchedule) else find_constants(function)
        model._schedule_constants = {**model._schedule_constants, self._name: constants}


def setting(
    validate: Callable[..., Any] = lambda name, value: value,
    *limits: Any,
    fixed: bool = False,
    optional: bool = False,
    **options: Any,
) -> Any:
    """Declare a setting, which stores the result of `validate(name, value, *limits, **options)`.

    A `fixed` setting has shaped the network or the replay buffer. An `optional` one may be None.
    """

    def validate_value(name: str, value: Any) -> Any:
        return None if optional and value is None else validate(name, value, *limits, **options)

    return Setting(validate_value, fixed)


def schedule_setting(accepts_number: bool = False, optional: bool = False) -> Any:
    """Declare a setting that holds a schedule. If it `accepts_number`, that becomes a constant one."""

    def validate_schedule(name: str, value: Any) -> Any:
        if callable(value) or (optional and value is None):
            return value
        if not accepts_number:
            raise ValueError(f"{name} must be a function of the progress remaining, not {value!r}")
        return FloatSchedule(checks.validate_number(name, value, 0, 1e30))

    return ScheduleSetting(validate_schedule, fixed=False)


def alias_setting(name: str) -> Any:
    """Declare a second name for the setting `name`."""
    return property(lambda model: getattr(model, name), lambda model, value: setattr(model, name, value))


def validate_kwargs(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{name} must be a dict of keywords, not {value!r}")
    return dict(value or {})


def is_assignable(cls: type, name: str) -> bool:
    descriptor = getattr(cls, name, None)
    return name != "policy" and isinstance(descriptor, Setting) and not descriptor.fixed
