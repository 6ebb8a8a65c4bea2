"""What the benchmark needs from a device: arrays, a copy to compare with, and a clock."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

Array = Any  # It belongs to whichever library the device uses.
Call = Callable[[], object]


class Duration(NamedTuple):
    """Medians over the repeats of one call."""

    seconds: float
    """On the device."""
    launch_seconds: float | None
    """On the host, where calls are queued."""


class Device(ABC):
    backend: ClassVar[str]
    has_tensors: ClassVar[bool] = False  # If its arrays are PyTorch's, training goes through autograd.
    seconds_per_timing: ClassVar[float] = 0.05
    most_repeats: ClassVar[int] = 20

    hardware: str
    is_gpu: bool

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """`array` may have any strides."""

    @abstractmethod
    def tile(self, block: NDArray[Any], shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        """Repeat `block` on the device until it fills `shape`, and transpose that by `axes`."""

    @abstractmethod
    def copies(self, size: int) -> list[Call]:
        """Ways to copy `size` bytes. The fastest counts."""

    @abstractmethod
    def refusal(self, dtype: str, size: int, tensors: float) -> str | None:
        """Why so many tensors of `size` bytes cannot be worked on here, if they cannot."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def repeat(self, call: Call, repeats: int, launch_seconds: float) -> list[float]:
        """The seconds that the device spent on each call, given roughly how long the host takes to queue one."""

    def warm_up(self, call: Call) -> None:
        call()
        self.wait()

    def time(self, call: Call) -> Duration:
        launches = []

        def clocked() -> None:
            start = perf_counter()
            call()
            launches.append(perf_counter() - start)

        self.warm_up(call)
        start = perf_counter()
        clocked()
        self.wait()
        repeats = max(5, min(self.most_repeats, int(self.seconds_per_timing / (perf_counter() - start))))
        seconds = statistics.median(self.repeat(clocked, repeats, launches[-1]))
        return Duration(seconds, None if self.backend == "cpu" else statistics.median(launches))


def memory_refusal(needed: float, available: int) -> str | None:
    return f"needs {needed / 1e9:.1f} GB, and the device offers {available / 1e9:.1f}" if needed > available else None
