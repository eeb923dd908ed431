"""The signature that all updates share: `update_function(*networks, batch, settings, metrics)`.

`settings` and `metrics` are records that change in place. An update that is bound to them takes no
arguments, so one compiled loop can call that of any algorithm.
"""

import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from operator import is_, itemgetter, setitem
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins.kernels.jit import bind, pack_arguments
from rl_plugins.networks.route import Route
from rl_plugins.training.settings import ScheduleSetting
from rl_plugins_envs import checks

# Batches of whole episodes have many sizes, and binding to one costs about as much as ten env steps.
MAX_CACHED_ROWS = 4096
# With more batch sizes than this, each is used too rarely to repay `pack_arguments`.
MAX_PACKED_SIZES = 2
# Public attributes of a model that training itself changes.
PROGRESS_ATTRIBUTES = ("num_timesteps", "exploration_rate")

type Metrics = dict[str, float]  # by log key


class UpdateRecord:
    """Declares the fields of an update's settings or metrics, as annotations of `float`, `int` or `bool`.

    Each field of the settings holds the model's attribute of that name, with infinity for None.
    """


def make_dtype(record_class: type[UpdateRecord]) -> np.dtype:
    """Return a structured dtype whose scalars have the fields of `record_class` as attributes."""
    fields = typing.get_type_hints(record_class)
    for name, field_type in fields.items():
        if field_type not in (float, int, bool):
            raise TypeError(f"{record_class.__name__}.{name} must be float, int or bool, not {field_type!r}")
    # np.record would do, but each access to one of its attributes takes microseconds.
    scalar_class = type(record_class.__name__, (np.void,), {name: _make_field(name) for name in fields})
    return np.dtype((scalar_class, list(fields.items())))


def _make_field(name: str) -> property:
    return property(itemgetter(name), lambda record, value: setitem(record, name, value))


def list_log_keys(metrics_class: type[UpdateRecord]) -> tuple[str, ...]:
    return tuple(f"train/{name}" for name in typing.get_type_hints(metrics_class))


class Updater:
    """An update function with its two records, which it binds to one route's networks and a batch."""

    def __init__(
        self,
        route: Route,
        function: Callable[..., None],
        model_class: type,
        settings_class: type[UpdateRecord],
        metrics_class: type[UpdateRecord],
    ) -> None:
        self.route, self._function, self.log_keys = route, function, list_log_keys(metrics_class)
        self.settings = np.zeros(1, make_dtype(settings_class))
        self.metrics = np.zeros(1, make_dtype(metrics_class))
        if any(field_type is not float for field_type in typing.get_type_hints(metrics_class).values()):
            raise TypeError(f"each field of {metrics_class.__name__} must be a float: {self.metrics.dtype}")
        self.metric_values = self.metrics.view(float)
        self._names = self.settings.dtype.names or ()
        descriptors = {name: inspect.getattr_static(model_class, name, None) for name in self._names}
        self._schedule_names = [name for name in self._names if type(descriptors[name]) is ScheduleSetting]
        # The settings that can change although nothing assigns them.
        self.varying_names = {
            name
            for name, descriptor in descriptors.items()
            if isinstance(descriptor, ScheduleSetting | property)
            or name in PROGRESS_ATTRIBUTES
            or name.startswith("_")
        }
        self.schedule_values: dict[str, float] = {}
        self._bound: dict[int, tuple[tuple[Any, ...], Callable[[], None]]] = {}  # by batch size

    def apply_schedules(self, model: BaseAlgorithm, progress_remaining: float) -> None:
        """Evaluate the scheduled settings, and write all settings into their record."""
        for name in self._schedule_names:
            schedule = getattr(model, name)
            value = (
                checks.validate_number(name, float(schedule(progress_remaining))) if schedule else math.inf
            )
            self.schedule_values[name] = value
        self.write_settings(model, self.schedule_values)

    def write_settings(self, model: BaseAlgorithm, overrides: Mapping[str, float]) -> None:
        """Copy each setting into the record, from `overrides` or else from the model."""
        values = [overrides[name] if name in overrides else getattr(model, name) for name in self._names]
        self.settings[0] = tuple([math.inf if value is None else value for value in values])

    def bind_update(self, batch_size: int, *inputs: Any) -> Callable[[], None]:
        """Return the update for `inputs`, which are the networks and then the batch."""
        entry = self._bound.get(batch_size)
        if entry is None or not all(map(is_, inputs, entry[0])):  # noqa: B912  A keyword argument is slow.
            _validate_lengths(inputs[-1])
            if sum(self._bound) > MAX_CACHED_ROWS:
                self._bound.clear()
            update = bind(self._function, *inputs, self.settings[0], self.metrics[0])
            if len(self._bound) < MAX_PACKED_SIZES:
                update = pack_arguments(update)
            entry = self._bound[batch_size] = inputs, update
        return entry[1]

    def get_metrics(self) -> Metrics:
        """Return the metrics of the latest update."""
        return dict(zip(self.log_keys, self.metric_values.tolist()))  # noqa: B905


def compute_field_means(arrays: Sequence[np.ndarray]) -> dict[str, float]:
    """Return the mean of each field over all records in `arrays`, which hold an update's metrics."""
    names = arrays[0].dtype.names or ()
    rows = np.concatenate([array.view(float) for array in arrays]).reshape(-1, len(names))
    return dict(zip(names, rows.mean(axis=0).tolist(), strict=True))


def _validate_lengths(batch: Sequence[Any]) -> None:
    """Raise ValueError unless all arrays of `batch` have one length, since kernels check no index."""
    arrays = [array for field in batch for array in (field if isinstance(field, tuple) else [field])]
    if len(lengths := set(map(len, arrays))) > 1:
        raise ValueError(f"the batch's fields must have the same length, not {sorted(lengths)}")
