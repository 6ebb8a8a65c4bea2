"""One variant of one model, in a process of its own. `comparison.py` calls the methods of its `Worker` in turn.

Between calls a worker holds only its weights and its batch, so that many workers fit on one GPU. The variants
with CUDA graphs also hold their activations' memory.
"""

import gc
import statistics
import time

import torch

from eaves.bench.models import profile
from eaves.bench.models.results import GRAPHED_VARIANTS, Measurement, ModelRun
from eaves.bench.models.variant import STEPS_TO_CAPTURE, Variant, leave_default_stream
from eaves.runtime import system

_MOST_REPLAYS = 15


class Worker:
    def __init__(self, run: ModelRun, variant: str) -> None:
        self.run, self.on_gpu = run, run.device == "cuda"
        self.result = Measurement(variant)
        self._step_seconds: list[float] = []
        torch.backends.cudnn.benchmark = True
        if self.on_gpu:
            leave_default_stream()

    def prepare(self, memory_share: float) -> Measurement:
        """Build the variant and take its first step, which compiles and tunes its kernels.

        Args:
            memory_share: How much of the GPU's memory this may use. cuDNN's trials would take all that is free.

        Returns:
            The measurement so far. It has no loss if that share was too small.
        """
        if self.on_gpu:
            torch.cuda.set_per_process_memory_fraction(memory_share)
        self._variant = Variant(self.result.variant, self.run.model, self.run.batch, self.run.device)
        self._variant.select(self.run.batch, self.run.training)

        started = time.perf_counter()
        self.result.convert_seconds = self._variant.transform()
        try:
            self.result.losses = [self._variant.step().item()]
        except torch.OutOfMemoryError:
            if memory_share == 1:
                raise
        # A second attempt finds what the first one compiled, so both count.
        self.result.first_step_seconds = (self.result.first_step_seconds or 0) + time.perf_counter() - started
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.reset_peak_memory_stats()
        return self.result

    def take_steps(self, count: int) -> Measurement:
        """Launch steps from Python. The first of several is not timed, since it gets the memory back."""
        losses, seconds = self._variant.time_steps(count)
        if self.result.variant in GRAPHED_VARIANTS and self.result.capture_seconds is None:
            self.result.capture_seconds, seconds = sum(seconds[: STEPS_TO_CAPTURE - 1]), seconds[STEPS_TO_CAPTURE - 2 :]
        self.result.losses += torch.stack(losses).tolist()
        self._step_seconds += seconds[1:] or seconds
        self.result.step_seconds = statistics.median(self._step_seconds)
        if self.on_gpu:
            self.result.peak_bytes = torch.cuda.max_memory_allocated()
            self.result.reserved_bytes = torch.cuda.memory_reserved()
            torch.cuda.empty_cache()
        else:
            self.result.peak_bytes = system.peak_memory_bytes()
        return self.result

    def replay_graph(self) -> Measurement:
        if self.result.variant not in GRAPHED_VARIANTS:
            self.result.graph_seconds = self._variant.time_as_one_graph(min(self.run.steps, _MOST_REPLAYS))
        return self.result

    def profile_step(self) -> Measurement:
        self.result.gpu_seconds = profile.by_kind(profile.seconds_by_kernel(self._variant.step))
        torch.cuda.empty_cache()
        return self.result
