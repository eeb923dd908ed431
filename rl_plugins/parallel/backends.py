"""Open a pool of workers on the local machine or on Ray."""

import contextlib
from collections.abc import Iterator

import torch

from rl_plugins.parallel.pool import WorkerPool
from rl_plugins.parallel.processes import ProcessPool
from rl_plugins_envs import checks, optional

BACKENDS = ("local", "ray")


def validate_backend(backend: str) -> str:
    """Return `backend` if it is one of BACKENDS, and its library is installed."""
    if checks.validate_choice("backend", backend, BACKENDS) == "ray":
        optional.require_feature("Ray")
    return backend


@contextlib.contextmanager
def open_pool(backend: str, size: int, limit_to_cpu_count: bool = False) -> Iterator[WorkerPool]:
    """Yield a pool of `size` workers, or with `limit_to_cpu_count` of at most one for each CPU."""
    local_size = min(size, torch.get_num_threads()) if limit_to_cpu_count else size
    if validate_backend(backend) == "local":
        with contextlib.closing(ProcessPool(local_size)) as pool:
            yield pool
    else:
        from rl_plugins.parallel.actors import ActorPool
        from rl_plugins.parallel.cluster import connect_to_cluster

        with (
            connect_to_cluster(local_size) as cpu_count,
            contextlib.closing(ActorPool(min(size, cpu_count) if limit_to_cpu_count else size)) as actors,
        ):
            yield actors
