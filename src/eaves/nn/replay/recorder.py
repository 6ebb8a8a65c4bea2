"""What replay needs from a device, and the memory that graphs share."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from eaves.nn.replay.cuda import CudaRecorder


class Graph(Protocol):
    def replay(self) -> None: ...


class Recorder(Protocol):
    """Records one device's work as graphs."""

    device: torch.device

    def obstacle(self) -> str | None:
        """Why no graph can be recorded or launched at this moment."""

    def new_pool(self) -> Any:
        """A handle for memory that graphs allocate from. Its addresses stay valid while any of those graphs lives."""

    def launching(self) -> AbstractContextManager[Any]:
        """The work inside comes after all earlier launches, from whichever thread or stream they came."""

    def recording_stream(self) -> AbstractContextManager[Any]:
        """As `launching`, on the stream that graphs are recorded on. Later work waits for it."""

    def free_cached_memory(self) -> None:
        """Give the device back what no tensor and no pool is using."""

    def prepare(self) -> None:
        """Set up what the device's libraries would otherwise allocate during the next warm-up or recording."""

    def allocating_from(self, pool: Any) -> AbstractContextManager[Any]:
        """The work inside runs at once, in the memory of a pool that has graphs."""

    def allocated_bytes(self, pool: Any) -> int:
        """How much of a pool belongs to tensors."""

    def begin(self, pool: Any) -> Graph:
        """Record the work that follows, and do not run it."""

    def end(self, graph: Any) -> None: ...

    def abandon(self, graph: Any, pool: Any) -> None:
        """End a recording that has failed, and leave the device fit for ordinary work."""


RECORDERS: dict[str, Callable[[torch.device], Recorder]] = {"cuda": CudaRecorder.of}


class Pool:
    """Memory that several captures share. Each may overwrite all of it, so the pool serves one call at a time.

    A pool lives as long as the captures in it. It is busy from a call's forward until its backward, or until autograd
    drops the call.
    """

    def __init__(self, recorder: Recorder, is_shared: bool = False) -> None:
        self.recorder, self.handle = recorder, recorder.new_pool()
        self.is_shared = is_shared
        """Whether the captures of several blocks lie in it."""
        self._first_graph: Graph | None = None
        self._call: weakref.ref[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._call is not None and self._call() is not None

    @property
    def has_graphs(self) -> bool:
        return self._first_graph is not None

    def reserve(self, call: object) -> None:
        self._call = weakref.ref(call)

    def vacate(self) -> None:
        self._call = None

    def begin(self) -> Graph:
        graph = self.recorder.begin(self.handle)
        # PyTorch cannot record into a pool again once all the graphs in it have been destroyed.
        self._first_graph = self._first_graph or graph
        return graph
