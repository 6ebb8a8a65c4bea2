"""The limit that Linux's control groups put on CPU time, as `docker run --cpus` and Kubernetes set it.

Such a process still sees every core. A thread for each would use up its time early, and then all would be stopped.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from eaves.runtime import system

_MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """How many cores' time this process may use: the lowest quota of its groups, or infinity."""
    return min(map(_quota_of, _groups()), default=math.inf)


def _groups() -> Iterator[Path]:
    """The folders of the process's group and of all above it. A container may mount its own group as the topmost."""
    with suppress(OSError):
        for line in os.fsdecode((system.OWN_PROCESS / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 has one tree, which names no controller. Version 1 has a tree for the controller "cpu".
            if not controllers or "cpu" in controllers.split(","):
                root, group = _MOUNT / "cpu" if controllers else _MOUNT, Path(path.lstrip("/"))
                yield from (root / each for each in (group, *group.parents))


def _quota_of(group: Path) -> float:
    """Without a limit, the quota is "max" in version 2 and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = b" ".join((group / name).read_bytes() for name in names).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf
