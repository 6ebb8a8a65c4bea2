"""The `Recorder` of a CUDA device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from eaves.nn.replay import internals
from eaves.runtime.pytorch.private.cuda import current_stream


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)
        self._lock = threading.RLock()
        self._workspace_pool = self.new_pool()
        self._workspace_graph: Any = None
        self._is_in_pool = False
        # With another allocator, memory that a capture has freed does not keep its address.
        self._is_supported = torch.version.hip is None and torch.cuda.get_allocator_backend() == "native"

    @staticmethod
    @cache
    def of(device: torch.device) -> "CudaRecorder":
        return CudaRecorder(device)

    def obstacle(self) -> str | None:
        if not self._is_supported:
            return "graphs need an NVIDIA GPU and PyTorch's native allocator"
        return "the caller is capturing a graph of its own" if torch.cuda.is_current_stream_capturing() else None

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @contextmanager
    def launching(self) -> Iterator[None]:
        with self._lock:
            if current_stream(self.device.index) != self._last_stream.cuda_stream:
                stream = torch.cuda.current_stream(self.device)
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    @contextmanager
    def recording_stream(self) -> Iterator[None]:
        with self.launching(), torch.cuda.device(self.device):
            callers = torch.cuda.current_stream()
            self._stream.wait_stream(callers)
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                callers.wait_stream(self._stream)

    def free_cached_memory(self) -> None:
        if not self._is_in_pool:
            torch.cuda.empty_cache()

    @contextmanager
    def allocating_from(self, pool: Any) -> Iterator[None]:
        internals.start_allocating_from(pool, self.device)
        self._is_in_pool = True
        try:
            yield
        finally:
            self._is_in_pool = False
            internals.stop_allocating_from(pool, self.device)
            internals.release_pool(pool, self.device)

    def allocated_bytes(self, pool: Any) -> int:
        segments = torch.cuda.memory_snapshot()
        return sum(each["allocated_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(pool))

    def prepare(self) -> None:
        # cuBLAS gets a workspace for each stream, whose address the graphs keep. `torch.compile` frees the workspaces
        # when it records graphs of its own, so this stream's must lie in a pool that nothing else allocates from.
        with torch.cuda.stream(torch.cuda.default_stream()):
            _use_cublas(self.device)  # The library cannot start up during a capture.
        graph = self.begin(self._workspace_pool)
        try:
            _use_cublas(self.device)
        finally:
            self.end(graph)
        self._workspace_graph = graph

    def begin(self, pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on using CUDA: a data loader pins memory, and NCCL polls its events.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        return graph

    def end(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.capture_end()

    def abandon(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with suppress(RuntimeError):
            graph.capture_end()
            return
        # CUDA has refused the graph, and PyTorch then leaves its allocator and its generator in their capturing
        # states. Only a capture that succeeds resets the generator.
        with suppress(RuntimeError):
            internals.stop_allocating_from(pool, self.device)
        self.end(self.begin(self.new_pool()))


def _use_cublas(device: torch.device) -> None:
    """A product with a bias goes through cuBLASLt, which has a workspace of its own."""
    square = torch.ones(16, 16, device=device)
    torch.addmm(square[0], square, square @ square)
