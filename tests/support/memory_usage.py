"""Measuring the peak memory of this process."""

import sys
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")


def measure_peak_memory_growth(function):
    """Return the growth in bytes of the peak resident memory while `function` runs. It needs Linux."""

    def read_peak_bytes():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = read_peak_bytes()
    function()
    return read_peak_bytes() - before
