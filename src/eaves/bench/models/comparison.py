"""Runs the variants of models in separate processes: they compile side by side, and are then timed one at a time.

A variant's own process inherits no compiled kernel, tuned convolution or memory from another. The variants of a model
take short turns, so that a slow spell of the host hits them all alike.
"""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from eaves.bench.models.results import COMPILED_VARIANTS, Comparison, Measurement, ModelRun

STEPS_PER_TURN = 6

_CACHE_VARIABLES = ("EAVES_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_SHARED_MEMORY_FRACTION = 0.85
"""The processes that compile divide this much of the GPU's memory. The rest is for the contexts of all processes."""

_worker: Any = None
"""In a variant's process, its `Worker`."""


def compare(runs: Sequence[ModelRun]) -> Iterator[Comparison]:
    """Measure each run. A variant that fails is noted in its measurement, and the others go on."""
    jobs = min(run.jobs for run in runs)
    # Prepared processes wait with their libraries loaded, so only a few models are under way at once.
    for first in range(0, len(runs), jobs):
        with ExitStack() as cleanup:
            group = [[_Process(run, variant, cleanup) for variant in run.variants] for run in runs[first:][:jobs]]
            _prepare([process for processes in group for process in processes], jobs)
            for run, processes in zip(runs[first:], group, strict=False):
                _take_turns(run, processes)
                yield Comparison(run, [process.result for process in processes])


class _Process:
    """A variant's `Worker`, seen from outside its process."""

    def __init__(self, run: ModelRun, variant: str, cleanup: ExitStack) -> None:
        self.result = Measurement(variant)
        caches = None if run.warm_caches else cleanup.enter_context(tempfile.TemporaryDirectory())
        spawn = multiprocessing.get_context("spawn")
        self._executor = cleanup.enter_context(ProcessPoolExecutor(1, spawn, _start_worker, (run, variant, caches)))

    def call(self, method: str, *arguments: object) -> None:
        """Wait for a method of the worker, unless an earlier one has failed."""
        if self.result.failure:
            return
        try:
            self.result = self._executor.submit(_call_worker, method, *arguments).result()
        except Exception as error:
            self.result.failure = "".join(traceback.format_exception(error.__cause__ or error, limit=0))
            self._executor.shutdown()  # This frees the memory that it failed with.


def _prepare(processes: list[_Process], jobs: int) -> None:
    jobs = min(jobs, len(processes))
    share = _SHARED_MEMORY_FRACTION / jobs if jobs > 1 else 1.0
    slowest_first = sorted(processes, key=lambda process: process.result.variant not in COMPILED_VARIANTS)
    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(lambda process: process.call("prepare", share), slowest_first))
    for process in processes:
        if not process.result.losses:  # Its share of the memory was too small, so it now gets all.
            process.call("prepare", 1.0)


def _take_turns(run: ModelRun, processes: list[_Process]) -> None:
    for done in range(1, run.steps, STEPS_PER_TURN):
        for process in processes:
            process.call("take_steps", min(STEPS_PER_TURN, run.steps - done))
    if run.graph:
        for process in processes:
            process.call("replay_graph")
    if run.profile:
        for process in processes:
            process.call("profile_step")


def _start_worker(run: ModelRun, variant: str, caches: str | None) -> None:
    global _worker
    if caches:
        os.environ.update({name: os.path.join(caches, name) for name in _CACHE_VARIABLES})
    from eaves.bench.models.worker import Worker  # It imports PyTorch, which must see those variables.

    _worker = Worker(run, variant)


def _call_worker(method: str, *arguments: object) -> Measurement:
    return getattr(_worker, method)(*arguments)
