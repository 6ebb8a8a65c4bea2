"""The processor, with NumPy arrays."""

import platform
import re
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array, Call, Device, memory_refusal
from eaves.runtime import system

MOST_RETRIES = 12


class _TimedCall(NamedTuple):
    page_faults: int
    seconds: float


class Cpu(Device):
    backend = "cpu"
    seconds_per_timing = 0.3
    most_repeats = 100
    is_gpu = False

    def __init__(self) -> None:
        self.threads = self.count_threads()
        self.hardware = f"{_processor_name()}, {self.threads} threads"

    def count_threads(self) -> int:
        return eaves.get_num_threads()

    def upload(self, host: NDArray[Any]) -> Array:
        return host.copy()

    def download(self, array: Array) -> NDArray[Any]:
        return array

    def tile(self, block: NDArray[Any], shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        return np.resize(block, prod(shape)).reshape(shape).transpose(axes)

    def copies(self, size: int) -> list[Call]:
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        parts = np.array_split(target, self.threads), np.array_split(source, self.threads)
        pool = ThreadPoolExecutor(self.threads)
        return [lambda: np.copyto(target, source), lambda: list(pool.map(np.copyto, *parts))]

    def refusal(self, dtype: str, size: int, tensors: float) -> str | None:
        return memory_refusal(size * tensors, system.memory_bytes())

    def wait(self) -> None:
        """A call on the processor has finished when it returns."""

    def warm_up(self, call: Call) -> None:
        sleep(0.1)  # The last contender's threads spin for a while before they rest.
        call()

    def repeat(self, call: Call, repeats: int, launch_seconds: float) -> list[float]:
        # The heap grows now and then before its freed blocks fit aligned results. Calls on fresh pages do not count.
        calls: list[_TimedCall] = []
        while sum(not each.page_faults for each in calls) < repeats and len(calls) < repeats + MOST_RETRIES:
            faults, start = system.page_faults(), perf_counter()
            call()
            seconds = perf_counter() - start
            calls.append(_TimedCall(system.page_faults() - faults, seconds))
        return [each.seconds for each in sorted(calls, key=lambda each: each.page_faults)[:repeats]]


def _processor_name() -> str:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
