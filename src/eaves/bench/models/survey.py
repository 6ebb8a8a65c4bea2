"""A quick survey of every model, at its usual batch and a small one, in training and in inference.

Run it as `python -m eaves.bench.models.survey`. The variants of a model share one process and take turns of a few
steps, so that their ratio holds on a host whose speed drifts. The models warm up side by side, and are then timed one
at a time. cuDNN chooses its algorithms by rule and not by trial, which is quick and gives each run the same kernels.
"""

import gc
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from eaves.bench.devices import DeviceName, open_device
from eaves.bench.models.catalog import MODELS
from eaves.bench.models.results import GRAPHED_VARIANTS, Comparison, Measurement, ModelRun
from eaves.bench.results import installed_versions, save_json
from eaves.runtime import checks

SMALL_BATCH = 16
_STEPS_PER_TURN = 3
_FEWEST_TURNS = 3
_REPLAYS = 5
_LARGE_WARM_UPS_AT_ONCE = 4
"""A training step at the usual batch takes 5 to 25 GB."""

_variants: list[Any] = []
"""In a model's process, its `Variant`s."""


def main(
    model: Annotated[str, typer.Option(help="Models, joined by commas.", show_default="all")] = ",".join(MODELS),
    variants: Annotated[str, typer.Option(help="The first is the baseline.")] = "eager,converted",
    device: DeviceName = "cuda",
    graph: Annotated[bool, typer.Option("--graph", help="Also time the converted step as one CUDA graph.")] = False,
    seconds: Annotated[float, typer.Option(help="How long the variants take turns at each case.")] = 1.2,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
) -> None:
    """Time the variants of every model from Python, by the medians of interleaved turns."""
    if "liger" in variants.split(","):
        raise typer.BadParameter("Liger patches the classes that the variants share. Time it with `eaves bench`.")
    cases = {}
    for name in model.split(","):
        checks.choice("--model", name, tuple(MODELS))
        if find_spec(MODELS[name].package):
            cases[name] = _cases(name, device, tuple(variants.split(",")), graph)
        else:
            print(f"{name} is skipped: it needs {MODELS[name].package}.")
    comparisons = []
    try:
        for comparison in _survey(list(cases.values()), seconds):
            comparisons.append(comparison)
            print(_line(comparison), flush=True)
    finally:
        if json_file:
            target = open_device(device)
            machine = {"backend": target.backend, "hardware": target.hardware, "versions": installed_versions()}
            save_json(json_file, "models", **machine, results=list(map(asdict, comparisons)))
    if any(result.failure for each in comparisons for result in each.results):
        raise typer.Exit(1)


def _cases(model: str, device: str, variants: tuple[str, ...], graph: bool) -> list[ModelRun]:
    usual = MODELS[model].usual_batch
    settings: dict[str, Any] = {"model": model, "device": device, "variants": variants, "graph": graph}
    return [
        ModelRun(batch=batch, training=training, warm_caches=True, **settings)
        for training in (True, False)
        for batch in dict.fromkeys((usual, min(usual, SMALL_BATCH)))
    ]


def _line(comparison: Comparison) -> str:
    """Each variant's milliseconds, and their ratio to the first variant's."""
    run, baseline = comparison.run, comparison.results[0].step_seconds
    cells = [f"{run.model:<24} {run.batch:>3} {'train' if run.training else 'infer'}"]
    for each in comparison.results:
        if each.step_seconds and baseline:
            cells.append(f"{each.variant} {each.step_seconds * 1e3:6.2f} ({each.step_seconds / baseline:.3f})")
        if each.graph_seconds:
            cells.append(f"as one graph {each.graph_seconds * 1e3:6.2f}")
        if each.failure:
            cells.append(f"{each.variant} failed: {each.failure}")
    return "  ".join(cells)


def _survey(models: Sequence[list[ModelRun]], seconds: float) -> Iterator[Comparison]:
    """`models` holds the cases of each model. A model that fails is noted in its first case, and the others go on."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as cleanup:
        processes = [cleanup.enter_context(ProcessPoolExecutor(1, spawn)) for _ in models]
        failures: dict[int, str] = {}

        def call(index: int, function: Callable[..., Any], *arguments: object) -> Any:
            try:
                return None if index in failures else processes[index].submit(function, *arguments).result()
            except Exception as error:
                failures[index] = "".join(traceback.format_exception(error.__cause__ or error, limit=0))[-1000:]
                return None

        with ThreadPoolExecutor(_LARGE_WARM_UPS_AT_ONCE) as few, ThreadPoolExecutor(max(len(models), 1)) as threads:

            def prepare(index: int) -> None:
                call(index, _build, models[index][0])
                few.submit(call, index, _warm_up, models[index]).result()

            list(threads.map(prepare, range(len(models))))
        for index, runs in enumerate(models):
            comparisons = list(filter(None, (call(index, _take_turns, run, seconds) for run in runs)))
            # The graphs come last, because a capture that fails ends the model's measurements.
            yield from (call(index, _add_graph_time, each) or each for each in comparisons)
            if index in failures:
                yield Comparison(runs[0], [Measurement("a variant", failure=failures[index])])
            call(index, _release)


def _build(run: ModelRun) -> None:
    """Build the variants, and take steps on few samples, which compiles most kernels in little memory."""
    import torch

    from eaves.bench.models.variant import Variant, leave_default_stream

    if run.device == "cuda":
        torch.set_num_threads(1)  # All the models are built at once.
        leave_default_stream()
    _variants[:] = [Variant(name, run.model, run.batch, run.device) for name in run.variants]
    for variant in _variants:
        variant.transform()
        for training in (True, False) if run.device == "cuda" else ():
            variant.select(min(SMALL_BATCH, max(run.batch // 8, 1)), training)
            variant.step()
    torch.cuda.empty_cache()


def _warm_up(runs: list[ModelRun]) -> None:
    import torch

    with suppress(torch.OutOfMemoryError):  # The rest then warms up in the model's own turn.
        for variant in reversed(_variants):
            for run in runs:
                variant.select(run.batch, run.training)
                variant.step()
    gc.collect()
    torch.cuda.empty_cache()


def _take_turns(run: ModelRun, seconds: float) -> Comparison:
    from eaves.bench.models.variant import STEPS_TO_CAPTURE

    times: dict[Any, list[float]] = {variant: [] for variant in _variants}
    for variant in _variants:
        variant.select(run.batch, run.training)
        variant.time_steps(STEPS_TO_CAPTURE if variant.name in GRAPHED_VARIANTS else 1)
    turns, end = 0, time.perf_counter() + (seconds if run.training else seconds / 2)
    while turns < _FEWEST_TURNS or time.perf_counter() < end:
        for variant in reversed(_variants) if turns % 2 else _variants:
            times[variant] += variant.time_steps(_STEPS_PER_TURN)[1]
        turns += 1
    return Comparison(run, [Measurement(variant.name, statistics.median(each)) for variant, each in times.items()])


def _add_graph_time(comparison: Comparison) -> Comparison:
    run = comparison.run
    for variant, result in zip(_variants, comparison.results, strict=True):
        if run.graph and variant.name == "converted":
            variant.select(run.batch, run.training)
            result.graph_seconds = variant.time_as_one_graph(_REPLAYS)
    return comparison


def _release() -> None:
    """Free the GPU's memory now. The process ends only with the survey, since its exit would disturb the next model."""
    import torch

    _variants.clear()
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    typer.run(main)
