"""The CPU count and the CPU model of the host."""

import math
import os
import platform
import re
from pathlib import Path


def count_usable_cpus() -> int:
    """Count the CPUs available to this process, given its affinity mask and its cgroup quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        files = [Path("/sys/fs/cgroup", name) for name in names]
        if all(file.exists() for file in files):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                cpu_count = min(cpu_count, max(1, math.floor(int(quota) / int(period))))
    return cpu_count


def get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
