"""What the runtime needs from a library of arrays, and from a device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Launch, Target
from eaves.runtime.view import Shape, View

Allocator = Callable[[Any], tuple[Any, int]]
"""From the call's first array to a new array and its address."""

Runner = Callable[[Sequence[int], Any], None]
"""Runs launches, given the address in each slot and the result of `Kind.stream`."""


class Device(Protocol):
    target: Target

    def bind(self, launches: Sequence[Launch]) -> Runner:
        """Compile the launches, and pack their arguments."""


@dataclass(frozen=True)
class Operand:
    device: Device
    address: int
    dtype: DType
    """In native byte order."""
    shape: Shape
    strides: Shape
    """In bytes."""
    writable: bool = True
    swapped: bool = False


class Kind:
    def identify(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a key that fixes the rest of `describe`. This runs on every call, so it must be quick."""
        raise NotImplementedError

    def describe(self, name: str, array: Any) -> Operand:
        raise NotImplementedError

    def allocator(self, lead: Any, view: View) -> Allocator:
        raise NotImplementedError

    def upload(self, name: str, array: np.ndarray, lead: Any) -> Any:
        """The host array as one on the device of `lead`, without waiting for that device."""
        raise NotImplementedError

    def stream(self, arrays: list[Any], changed: list[int]) -> Any:
        """Where a call on these arrays runs. It writes those in the `changed` slots.

        On the CPU, that is a thread count and whether to prefer OpenMP's threads.
        """
        raise NotImplementedError

    def on_host(self, name: str, array: Any) -> np.ndarray | None:
        """The values, unless they are on a GPU."""
        return None

    def mark_written(self, array: Any) -> None:
        pass


def refuse_upload_in_capture(name: str) -> None:
    raise ValueError(f"{name} is on the host, but during CUDA graph capture it must be an array on the device")
