"""VecMonitor's episode records, without the overhead of its own step."""

import time
from typing import Any, override

from stable_baselines3.common.vec_env import VecMonitor

from rl_plugins.experience.collectors.layered import LayeredCollector
from rl_plugins.utils.overrides import is_unmodified


class VecMonitorCollector(LayeredCollector[VecMonitor]):
    """A collector that updates an unmodified VecMonitor's counters, infos and file as its `step` would."""

    @override
    def reset(self, timestep: int) -> Any:
        self.venv.episode_returns[:] = self.venv.episode_lengths[:] = 0
        return self.inner.reset(timestep)

    @override
    def step(self, timestep: int) -> None:
        monitor, step = self.venv, self.transitions
        self.inner.step(timestep)
        monitor.episode_returns += step.reward
        monitor.episode_lengths += 1
        self.final_infos = self.inner.final_infos
        for i, info in self.iter_final_infos():
            seconds = round(time.time() - monitor.t_start, 6)
            episode = {"r": monitor.episode_returns[i], "l": monitor.episode_lengths[i], "t": seconds}
            info["episode"] = episode = episode | {key: info[key] for key in monitor.info_keywords}
            monitor.episode_returns[i] = monitor.episode_lengths[i] = 0
            monitor.episode_count += 1
            if monitor.results_writer:
                monitor.results_writer.write_row(episode)

    @override
    def sync_with_env(self) -> bool:
        return is_unmodified(self.venv, VecMonitor) and super().sync_with_env()
