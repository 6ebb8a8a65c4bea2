"""The `eaves` command. It checks its arguments and files before any work, which `eaves.bench` then does."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from eaves.bench.devices import DeviceName, find_all_devices, find_devices, open_device
from eaves.bench.devices.base import Device
from eaves.bench.layers import LAYERS, Workload, layer_of, name_of
from eaves.bench.measure import measure
from eaves.bench.models.catalog import MODELS
from eaves.bench.models.comparison import compare
from eaves.bench.models.results import DEFAULT_VARIANTS, VARIANTS, ModelRun, print_comparison
from eaves.bench.peers import PEERS, choose_peers
from eaves.bench.results import OURS, Report, installed_versions, save_json
from eaves.bench.tables import new_table, one_line, print_problems, print_report, print_worst
from eaves.bench.workloads import (
    CHECKS,
    PACKAGED,
    RANDOM_SWEEP,
    SWEEPS,
    draw_workloads,
    load_workloads,
    select,
    sweep_workloads,
)
from eaves.runtime import cache, checks
from eaves.runtime.cpu.threads import usable_cores
from eaves.runtime.extras import require

app = typer.Typer(
    help="Softmax, cross entropy, LRN, batch and group norm, and row convolution on CPU, CUDA and OpenCL.",
    no_args_is_help=True,
    add_completion=False,
)

Patterns = Annotated[list[str] | None, typer.Argument(help="Layers or globs over workload names, such as 'bn-*'.")]
ONE_SHAPE = "One shape"
IN_PYTORCH = "In PyTorch, in place of the workloads"
DEFAULT_BATCH = 32
DEFAULT_JOBS = max(1, min(4, usable_cores() // 2))


@app.callback()
def _print_in_any_code_page() -> None:
    # Output to a file or a pipe on Windows has the local code page, which may lack a character of a table or a path.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


@app.command()
def info() -> None:
    """Show the devices, the versions and the kernel cache."""
    console = Console(highlight=False)
    console.print("Devices", style="bold")
    for device in find_all_devices():
        console.print(f"  {device.backend:<14}{device.hardware}", markup=False)
    console.print("Versions", style="bold")
    for package, version in installed_versions().items():
        console.print(f"  {package:<14}{version}")
    folder = cache.folder()
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()] if folder else []
    console.print("Kernel cache", style="bold")
    contents = f"{folder}: {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB" if folder else "none: set EAVES_CACHE_DIR"
    console.print(f"  {contents}", markup=False, soft_wrap=True)


@app.command()
def check(
    patterns: Patterns = None,
    device: Annotated[DeviceName | None, typer.Option(help="Only devices of this kind.")] = None,
) -> None:
    """Compare every operation on every device with its float64 definition. Exits with 1 on a mismatch."""
    console = Console(highlight=False)
    with _as_usage_error():
        workloads = select(json.loads(CHECKS.read_bytes()), patterns or [])
        devices = (find_devices(device) or [open_device(device)]) if device else find_all_devices()
    failed = False
    for target in devices:
        console.print(f"\n{target.hardware}", style="bold", markup=False)
        table = new_table(f"Through {target.backend}", "case", "type", "result")
        results = [measure(workload, target, timed=False) for workload in _with_progress(workloads, console)]
        for result in results:
            verdict = "[red]FAILED" if result.failures else "[yellow]skipped" if result.skipped else "[green]ok"
            table.add_row(result.name, result.workload["dtype"], verdict)
        console.print(table)
        for result in results:
            print_problems(result, console)
        failed |= any(result.failures for result in results)
    raise typer.Exit(int(failed))


@app.command()
def bench(
    patterns: Patterns = None,
    device: Annotated[
        DeviceName, typer.Option(help="'numpy' is the CPU without PyTorch. PYOPENCL_CTX picks among OpenCL devices.")
    ] = "cpu",
    peers: Annotated[
        str | None,
        typer.Option(help=f"'none', or some of {', '.join(PEERS)}, joined by commas.", show_default="all installed"),
    ] = None,
    workloads_file: Annotated[
        Path, typer.Option("--workloads", help="A JSON file of workloads.", show_default=False)
    ] = PACKAGED,
    sweep: Annotated[str | None, typer.Option(help=f"One of {', '.join([*SWEEPS, RANDOM_SWEEP])}.")] = None,
    draws: Annotated[int, typer.Option(help="Workloads in the random sweep.")] = 200,
    seed: Annotated[int, typer.Option(help="The seed of the random sweep.")] = 0,
    op: Annotated[str, typer.Option(help=f"One of {', '.join(LAYERS)}.", rich_help_panel=ONE_SHAPE)] = "softmax",
    shape: Annotated[str | None, typer.Option(help="Such as 64,96,55,55.", rich_help_panel=ONE_SHAPE)] = None,
    dtype: Annotated[str, typer.Option(help="Any of the four float types.", rich_help_panel=ONE_SHAPE)] = "float32",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="Such as axis=1, relu=true or layout=channels_last.", rich_help_panel=ONE_SHAPE),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"Train some of {', '.join(MODELS)}, joined by commas.", rich_help_panel=IN_PYTORCH),
    ] = None,
    variants: Annotated[
        str,
        typer.Option(help=f"Some of {', '.join(VARIANTS)}. The first is the baseline.", rich_help_panel=IN_PYTORCH),
    ] = ",".join(DEFAULT_VARIANTS),
    batch: Annotated[
        str | None,
        typer.Option(
            help="Samples per step, or 'usual' for each model's batch on a large GPU.",
            show_default=f"the usual, up to {DEFAULT_BATCH}",
            rich_help_panel=IN_PYTORCH,
        ),
    ] = None,
    steps: Annotated[int, typer.Option(help="Steps of the model.", rich_help_panel=IN_PYTORCH)] = 50,
    inference: Annotated[
        bool, typer.Option("--inference", help="Run the model without training it.", rich_help_panel=IN_PYTORCH)
    ] = False,
    graph: Annotated[
        bool, typer.Option("--graph", help="Also replay the step as one CUDA graph.", rich_help_panel=IN_PYTORCH)
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Say where a step's GPU time goes.", rich_help_panel=IN_PYTORCH)
    ] = False,
    jobs: Annotated[
        int, typer.Option(help="Variants that compile at once.", rich_help_panel=IN_PYTORCH)
    ] = DEFAULT_JOBS,
    warm_caches: Annotated[
        bool, typer.Option("--warm-caches", help="Reuse kernels from earlier runs.", rich_help_panel=IN_PYTORCH)
    ] = False,
    tiny_calls: Annotated[
        bool, typer.Option("--tiny-calls", help="Time calls on a tiny tensor.", rich_help_panel=IN_PYTORCH)
    ] = False,
    check: Annotated[bool, typer.Option(help="Compare a sample of each result with the definition.")] = True,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the results here, as .png, .svg or .pdf.")] = None,
) -> None:
    """Time the layers beside a copy and other libraries. Exits with 1 if Eaves is wrong or a model fails."""
    console = Console(highlight=False)
    if model or tiny_calls:
        with _as_usage_error():
            if patterns or peers or sweep or shape or (tiny_calls and (model or chart)):
                raise ValueError(
                    "--model and --tiny-calls each run alone, without workloads or --peers. The second has no --chart."
                )
            _check_outputs(json_file, chart)
            checks.choice("--device", device, ("cpu", "cuda"))
            runs = [
                ModelRun(
                    model=name,
                    device=device,
                    batch=_batch_of(name, batch),
                    training=not inference,
                    steps=steps,
                    variants=tuple(variants.split(",")),
                    graph=graph,
                    profile=profile,
                    jobs=jobs,
                    warm_caches=warm_caches,
                )
                for name in (model.split(",") if model else [])
            ]
            target = open_device(device)
            for package in {"torch", *(MODELS[run.model].package for run in runs)}:
                if not find_spec(package):  # Only the variants' processes need to import it.
                    require(package, extra="models")
        console.print(target.hardware, style="bold", markup=False)
        if runs:
            _bench_models(runs, target, json_file, chart, console)
        else:
            _bench_tiny_calls(target, json_file, console)
        return
    with _as_usage_error():
        _check_outputs(json_file, chart)
        if not shape and (op != "softmax" or dtype != "float32" or settings):
            raise ValueError("--op, --dtype and --set describe one shape, so they need --shape.")
        if graph or profile:
            raise ValueError("--graph and --profile work on a model's step, so they need --model.")
        target = open_device(device)
        chosen_peers = choose_peers(target, None if peers is None else [] if peers == "none" else peers.split(","))
        if shape:
            workloads = [_one_shape(op, shape, dtype, settings or [])]
        elif sweep == RANDOM_SWEEP:
            workloads = select(draw_workloads(draws, seed, target.is_gpu), patterns or [])
            if peers is None and "torch" in chosen_peers:  # Compiling each of so many shapes would take an hour.
                chosen_peers = ["torch"]
        else:
            found = sweep_workloads(sweep, target.is_gpu) if sweep else load_workloads(workloads_file, target.is_gpu)
            workloads = select(found, patterns or [])
        for workload in workloads:
            layer_of(workload)

    report = Report(target.backend, target.hardware, installed_versions(), check)
    for workload in _with_progress(workloads, console):
        report.results.append(measure(workload, target, chosen_peers, check=check))
        console.print(one_line(report.results[-1]), style="dim", markup=False)
        if json_file:  # Saving after each workload lets a run that is cut short keep what it measured.
            report.save(json_file)
    print_report(report, console)
    if sweep == RANDOM_SWEEP:
        print_worst(report, console)
    if chart:
        from eaves.bench.chart import save_chart

        save_chart(report, chart)
    raise typer.Exit(int(any(OURS in result.failures for result in report.results)))


def _bench_models(
    runs: list[ModelRun], target: Device, json_file: Path | None, chart: Path | None, console: Console
) -> None:
    comparisons = []
    for comparison in compare(runs):
        comparisons.append(comparison)
        print_comparison(comparison, console)
        if json_file and len(runs) == 1:
            save_json(json_file, "model", **_machine(target), **asdict(comparison))
        elif json_file:
            save_json(json_file, "models", **_machine(target), results=list(map(asdict, comparisons)))
    if chart:
        from eaves.bench.chart import save_model_chart

        save_model_chart(comparisons, target.hardware, chart)
    raise typer.Exit(int(any(result.failure for each in comparisons for result in each.results)))


def _bench_tiny_calls(target: Device, json_file: Path | None, console: Console) -> None:
    from eaves.bench import tiny_calls  # It imports PyTorch.

    results = tiny_calls.compare(target.backend, console)
    if json_file:
        save_json(json_file, "tiny_calls", **_machine(target), results=list(map(asdict, results)))


def _machine(target: Device) -> dict[str, object]:
    return {"backend": target.backend, "hardware": target.hardware, "versions": installed_versions()}


def _batch_of(model: str, batch: str | None) -> int:
    checks.choice("--model", model, tuple(MODELS))
    usual = MODELS[model].usual_batch
    if batch is None:
        return min(usual, DEFAULT_BATCH)
    if batch != "usual" and not batch.isdecimal():
        raise ValueError(f"--batch is {batch!r}, and should be a count of samples or 'usual'.")
    return usual if batch == "usual" else int(batch)


def _one_shape(op: str, shape: str, dtype: str, settings: list[str]) -> Workload:
    if not all(length.strip().isdecimal() for length in shape.split(",")):
        raise ValueError(f"--shape is {shape!r}, and should be lengths joined by commas, such as 64,1000.")
    lengths = [int(length) for length in shape.split(",")]
    workload: Workload = {"name": f"{op}-{'x'.join(map(str, lengths))}", "op": op, "shape": lengths, "dtype": dtype}
    for setting in settings:
        key, _, workload[key] = setting.partition("=")
        with suppress(json.JSONDecodeError):  # A bare word is a string.
            workload[key] = json.loads(workload[key])
    return workload


def _check_outputs(json_file: Path | None, chart: Path | None) -> None:
    """This comes before the run, which may take minutes."""
    if chart:
        require("matplotlib", extra="bench")
        if chart.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--chart is {chart}, and should end in .png, .svg or .pdf.")
    for path in filter(None, (json_file, chart)):
        try:
            if not path.parent.is_dir():
                raise ValueError(f"There is no folder {path.parent} to write {path.name} in.")
            if path.is_fifo():  # Its reader would take the trial below for the end of the file.
                continue
            is_new = not os.path.lexists(path)
            path.open("ab").close()
            if is_new:
                path.unlink()
        except OSError as error:
            raise ValueError(f"{path} cannot be written: {error.strerror}.") from None


def _with_progress(workloads: list[Workload], console: Console) -> Iterator[Workload]:
    columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # The bar is redrawn only between workloads: a thread that draws would disturb the timings.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(workloads))
        for done, workload in enumerate(workloads):
            progress.update(task, completed=done, description=name_of(workload), refresh=True)
            yield workload


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, ModuleNotFoundError) as error:
        raise typer.BadParameter(str(error)) from None
