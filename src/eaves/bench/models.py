"""Whole models: eager, under `torch.compile`, and after `eaves.nn.convert`."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from eaves.bench.tables import new_table
from eaves.runtime import checks
from eaves.runtime.extras import require

# Without the zeros, ResNet-50's first steps are chaotic: PyTorch's own two layouts part ways within three.
MODELS: dict[str, dict[str, Any]] = {"resnet50": {"zero_init_residual": True}, "efficientnet_b0": {}}
VARIANTS = ("eager", "compiled", "converted")

_CACHE_VARIABLES = ("EAVES_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_CLASSES = 1000
_IMAGE_SIZE = 224


@dataclass(frozen=True)
class ModelRun:
    """A torchvision model on channels-last images: under bfloat16 autocast on a GPU, in float32 on a CPU."""

    model: str
    device: str
    batch: int
    training: bool
    steps: int = 50
    variants: tuple[str, ...] = VARIANTS

    def __post_init__(self) -> None:
        checks.choice("model", self.model, tuple(MODELS))
        checks.choice("device", self.device, ("cpu", "cuda"))
        for variant in self.variants:
            checks.choice("variant", variant, VARIANTS)
        if self.batch < 1 or self.steps < 2:
            raise ValueError(f"batch must be 1 or more and steps 2 or more, not {self.batch} and {self.steps}")

    def __str__(self) -> str:
        precision = "bfloat16 autocast" if self.device == "cuda" else "float32"
        task = "training step" if self.training else "inference"
        return f"{self.model} {task}: batch {self.batch}, {precision}, channels-last, {self.device}"


@dataclass(frozen=True)
class Measurement:
    variant: str
    step_seconds: float
    first_step_seconds: float  # With empty caches, and with `convert` or `torch.compile` included.
    peak_bytes: int
    losses: list[float]


def measure(run: ModelRun, variant: str) -> Measurement:
    """Run one variant in a new process, so that it inherits no compiled kernel, tuned convolution or memory."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(1, spawn) as worker:
        return worker.submit(_measure_here, run, variant, caches).result()


def compare(run: ModelRun, console: Console) -> list[Measurement]:
    """Measure each variant, and print the table."""
    measurements = []
    for variant in run.variants:
        measurements.append(measure(run, variant))
        console.print(f"{variant}: {measurements[-1].step_seconds * 1e3:.2f} ms", style="dim")
    console.print(_tabulate(run, measurements))
    return measurements


def _tabulate(run: ModelRun, measurements: Sequence[Measurement]) -> Table:
    """Speed-ups are over the first variant. The gap is the furthest that the loss ever strays from that one's."""
    baseline = measurements[0]
    columns = ["variant", "step ms", "speed-up", "first s", "peak MiB", "first loss", "last loss", "loss gap"]
    table = new_table(str(run), *columns)
    for each in measurements:
        gap = max(abs(loss - other) for loss, other in zip(each.losses, baseline.losses, strict=True))
        table.add_row(
            each.variant,
            f"{each.step_seconds * 1e3:.2f}",
            f"{baseline.step_seconds / each.step_seconds:.2f}",
            f"{each.first_step_seconds:.1f}",
            f"{each.peak_bytes / 2**20:.0f}",
            *(f"{value:.4f}" for value in (each.losses[0], each.losses[-1], gap)),
        )
    return table


def _measure_here(run: ModelRun, variant: str, caches: str) -> Measurement:
    os.environ.update({name: os.path.join(caches, name) for name in _CACHE_VARIABLES})
    torch = require("torch", extra="models")
    torchvision = require("torchvision", extra="models")
    from eaves.nn import convert

    on_gpu = run.device == "cuda"
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    model = torchvision.models.get_model(run.model, num_classes=_CLASSES, **MODELS[run.model])
    model.to(run.device, memory_format=torch.channels_last).train(run.training)
    # One batch, learnt by heart, gives a loss that falls steadily and so can be compared step by step.
    images = torch.randn(run.batch, 3, _IMAGE_SIZE, _IMAGE_SIZE, device=run.device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(_CLASSES, (run.batch,), device=run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)

    def step() -> Any:
        with torch.set_grad_enabled(run.training), torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        if run.training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    started = time.perf_counter()
    prepare: dict[str, Callable[[Any], Any]] = {"eager": lambda m: m, "compiled": torch.compile, "converted": convert}
    model = prepare[variant](model)
    first_loss = step().item()
    first_step_seconds = time.perf_counter() - started

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # cuDNN's trials in the first step take whatever memory is free.
    losses, seconds = _run_steps(step, run.steps - 1, on_gpu)
    peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else _peak_resident_bytes()
    return Measurement(variant, statistics.median(seconds), first_step_seconds, peak_bytes, [first_loss, *losses])


def _run_steps(step: Callable[[], Any], count: int, on_gpu: bool) -> tuple[list[float], list[float]]:
    """The loss and seconds of each step. As in real training, the host never waits for the GPU between steps."""
    import torch

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    losses, marks = [], [now()]
    for _ in range(count):
        losses.append(step())
        marks.append(now())
    if on_gpu:
        torch.cuda.synchronize()
    seconds = [start.elapsed_time(end) / 1e3 if on_gpu else end - start for start, end in itertools.pairwise(marks)]
    return torch.stack(losses).tolist(), seconds


def _peak_resident_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
