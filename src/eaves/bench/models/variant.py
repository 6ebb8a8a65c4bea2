"""One variant of one model: its step, and the timing of that step."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch

from eaves.bench.models.catalog import MODELS
from eaves.bench.models.results import COMPILED_VARIANTS
from eaves.nn import convert

STEPS_TO_CAPTURE = 3
"""After this many steps, both variants with CUDA graphs have recorded them."""


def leave_default_stream() -> None:
    """The default stream cannot be captured, and autograd expects every step on the stream of the first."""
    torch.cuda.set_stream(torch.cuda.Stream())


class Variant:
    def __init__(self, name: str, model: str, batch: int, device: str) -> None:
        self.name, self._on_gpu = name, device == "cuda"
        torch.manual_seed(0)
        # One batch, learnt by heart, gives a loss that falls steadily and so can be compared step by step.
        self._task = MODELS[model].build(batch, device)
        self._model, self._batch = self._task.model, self._task.batch
        self._optimizer = (
            torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
            if self._task.uses_adam
            else torch.optim.SGD(self._model.parameters(), lr=0.003, momentum=0.9)
        )

    def transform(self) -> float | None:
        """Convert or compile the model, as the variant's name says. The result is the seconds of `convert`."""
        started, seconds = time.perf_counter(), None
        if self.name in ("converted", "both", "replayed", "no-logits"):
            convert(self._model, graph=self.name == "replayed", keep_logits=self.name != "no-logits")
            seconds = time.perf_counter() - started
        if self.name == "liger":
            patches = import_module("liger_kernel.transformers")
            getattr(patches, f"apply_liger_kernel_to_{self._model.config.model_type}")(model=self._model)
        if self.name in COMPILED_VARIANTS:
            self._model = torch.compile(self._model, mode=self.name if self.name == "reduce-overhead" else None)
        return seconds

    def select(self, samples: int, training: bool) -> None:
        """Make the next steps training or inference, on the first `samples` of the batch."""
        self._batch = tuple(tensor[:samples] for tensor in self._task.batch)
        self._model.train(training)

    def step(self) -> torch.Tensor:
        training = self._model.training
        with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16, enabled=self._on_gpu):
            loss = self._task.loss(self._model, *self._batch)
        if training:
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return loss.detach()

    def time_steps(self, count: int) -> tuple[list[torch.Tensor], list[float]]:
        """The loss and the seconds of each step, launched from Python."""
        return self._timed(self.step, count)

    def time_as_one_graph(self, replays: int) -> float:
        """Capture the whole step, with its optimizer, and give its median replay. The host then costs nothing."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            loss = self.step()
        _, seconds = self._timed(graph.replay, replays)
        if not loss.isfinite():
            raise ArithmeticError(f"The replayed step gave a loss of {loss.item()}.")
        del graph, loss
        torch.cuda.empty_cache()
        return statistics.median(seconds[1:])

    def _timed(self, call: Callable[[], Any], count: int) -> tuple[list[Any], list[float]]:
        """The result and the seconds of each call. As in real training, the host never waits for the GPU in between."""

        def now() -> Any:
            if not self._on_gpu:
                return time.perf_counter()
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

        results, marks = [], [now()]
        for _ in range(count):
            results.append(call())
            marks.append(now())
        if not self._on_gpu:
            return results, [end - start for start, end in pairwise(marks)]
        torch.cuda.synchronize()
        return results, [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]
