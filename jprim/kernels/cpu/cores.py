"""How many cores this process can keep busy."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable() -> int:
    """The cores that its threads may run on, or fewer under a container's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    # OpenMP may have pinned the calling thread, and not XLA's.
    allowed = os.sched_getaffinity(0)
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(ProcessLookupError):
            allowed |= os.sched_getaffinity(int(thread.name))
    return min([len(allowed), *quotas()])


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota of the process's cgroup and of each above it, rounded up to whole cores."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers. A container may see its own group as the top one.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
