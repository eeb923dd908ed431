"""Connect to a Ray cluster, or start a local one. This is the only use of Ray's private API."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

import ray
from ray._private import ray_constants
from ray._private.node import Node


@contextlib.contextmanager
def connect_to_cluster(n_cpus: int) -> Iterator[int]:
    """Connect to a cluster, and yield its number of CPUs.

    The cluster is that of an earlier `ray.init`, or else that at RAY_ADDRESS, or else a new local one with
    `n_cpus` CPUs.
    """
    if ray.is_initialized():
        yield _count_cluster_cpus()
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if os.environ.get("RAY_ADDRESS"):
            ray.init(logging_level="warning")
        else:
            with restrict_to_loopback():
                ray.init("local", num_cpus=n_cpus, include_dashboard=False, logging_level="warning")
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` has replaced the handler.
        yield _count_cluster_cpus()
    finally:
        ray.shutdown()


def _count_cluster_cpus() -> int:
    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make a cluster that starts in this context listen only on loopback, and contact no other host."""
    # Despite its name, this variable decides on every system whether Ray uses an external address.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Even with the dashboard and usage statistics off, the API server queries the metadata addresses of
    # cloud providers. Actors do not need that server, and no option disables it.
    previous_environment = {name: os.environ.get(name) for name in settings}
    previous_attributes = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
    try:
        os.environ.update(settings)
        ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = False, lambda *args, **kwargs: None
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = previous_attributes
        for name, value in previous_environment.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
