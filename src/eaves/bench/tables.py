"""Prints a report as tables: each phase, the geometric means, and the cost of a launch."""

import json
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eaves.bench.results import OURS, PHASES, Report, Result

LONGEST_FAILURE = 1500  # A compiler's log can run to pages. The JSON keeps it all.
WORST_SHOWN = 15
NOTABLE_LOSS = 1.05


def print_report(report: Report, console: Console) -> None:
    console.print(f"\n{report.hardware}, through {report.backend}", style="bold", markup=False)
    console.print("Percentages are shares of copy speed. Train is forward plus backward.")
    for table in (*(_phase_table(report, phase) for phase in PHASES), _summary_table(report), _launch_table(report)):
        if table.row_count:
            console.print(table)
    if not report.checked:
        console.print("The results were not checked.", style="yellow")
    for result in report.results:
        print_problems(result, console)


def print_worst(report: Report, console: Console) -> None:
    """The workloads that fare worst beside eager PyTorch, each with what `--shape` and `--set` need to repeat it."""
    margins = report.margins()
    if not margins:
        return
    table = new_table("The worst beside eager PyTorch", "workload", "phase", "speed-up", "share", "settings")
    for speed_up, phase, result in margins[:WORST_SHOWN]:
        settings = {key: value for key, value in result.workload.items() if key not in ("name", "op")}
        described = " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in settings.items())
        share = f"{result.shares(phase)[OURS]:.0%}"
        table.add_row(result.name, phase, f"{speed_up:.2f}x", share, Text(described.replace('"', ""), justify="left"))
    console.print(table)
    compared = {margin.result.name for margin in margins}
    slower = {margin.result.name for margin in margins if margin.speed_up * NOTABLE_LOSS < 1}
    console.print(f"{len(slower)} of {len(compared)} workloads are slower than PyTorch by over {NOTABLE_LOSS - 1:.0%}.")


def print_problems(result: Result, console: Console) -> None:
    if result.skipped:
        console.print(f"{result.name} was skipped: {result.skipped}.", style="yellow", markup=False)
    for name, failure in result.failures.items():
        console.print(f"{result.name}: {name} failed. {failure[:LONGEST_FAILURE]}", style="red", markup=False)


def one_line(result: Result) -> str:
    """A result in brief. It shows a run's progress, and is what remains of a run that was cut short."""
    shares = [f"{phase} {timing.share:.0%}" for phase, timing in result.timings.get(OURS, {}).items()]
    notes = ["skipped"] if result.skipped else [f"{name} FAILED" for name in result.failures]
    return f"{result.name}: {', '.join(shares + notes)}"


def new_table(title: str, label: str, *columns: str) -> Table:
    heading = Text(f"\n {title}", style="bold")
    table = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column(label, no_wrap=True)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _phase_table(report: Report, phase: str) -> Table:
    table = new_table(phase.capitalize(), "workload", "copy ms", "eaves ms", *report.contenders)
    for result in report.results:
        if shares := result.shares(phase):
            ours = result.timings.get(OURS, {}).get(phase)
            cells = {name: f"{'[bold]' * (share == max(shares.values()))}{share:.0%}" for name, share in shares.items()}
            cells |= dict.fromkeys(result.failures, "[red]failed")
            times = (ours.seconds * ours.share, ours.seconds) if ours else (None, None)
            milliseconds = (f"{seconds * 1e3:.3f}" if seconds else "-" for seconds in times)
            table.add_row(result.name, *milliseconds, *(cells.get(name, "-") for name in report.contenders))
    return table


def _summary_table(report: Report) -> Table:
    table = new_table("Geometric means", "layer", "phase", "share", "vs eager PyTorch", "vs best peer")
    for (layer, phase), (share, *speed_ups) in report.summaries().items():
        table.add_row(layer, phase, f"{share:.0%}", *(f"{ratio:.2f}x" if ratio else "-" for ratio in speed_ups))
    return table


def _launch_table(report: Report) -> Table:
    """Per layer, the median over its workloads."""
    launches: dict[tuple[str, str], dict[str, list[float]]] = {}
    for result in report.results:
        for name, timings in result.timings.items():
            for phase, timing in timings.items():
                if timing.launch_seconds is not None:
                    row = launches.setdefault((result.workload["op"], phase), {})
                    row.setdefault(name, []).append(timing.launch_seconds * 1e6)
    table = new_table("Launch cost, host us", "layer", "phase", *report.contenders)
    for labels, row in launches.items():
        table.add_row(*labels, *(f"{median(row[name]):.0f}" if name in row else "-" for name in report.contenders))
    return table
