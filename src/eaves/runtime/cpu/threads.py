"""How many threads serve NumPy arrays."""

import math
import os

from eaves.runtime import checks, system
from eaves.runtime.cpu.quota import cpu_quota

_thread_count: int | None = None


def set_num_threads(n: int) -> None:
    """Set how many threads serve NumPy arrays. Tensors follow `torch.get_num_threads()`.

    Args:
        n: The number of threads, the caller's own included.

    Raises:
        TypeError: If `n` is not an integer.
        ValueError: If `n` is less than 1.
    """
    global _thread_count
    if checks.integer("n", n) < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    _thread_count = int(n)


def get_num_threads() -> int:
    """How many threads serve NumPy arrays.

    Returns:
        What `set_num_threads` set. By default that is OMP_NUM_THREADS, or else the cores that this process may use.
    """
    global _thread_count
    if _thread_count is None:
        asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        _thread_count = (int(asked) if asked.isdecimal() else 0) or usable_cores()
    return _thread_count


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container gives it the time of fewer."""
    return math.ceil(min(system.allowed_cores(), cpu_quota()))
