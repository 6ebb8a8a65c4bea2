"""Draws results: bars for a list of workloads or of models, lines for a sweep."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from eaves.bench.models.results import Comparison
from eaves.bench.results import OURS, PHASES, Report

# Okabe and Ito's colours, which stay apart for colour-blind readers.
STYLES = {
    OURS: ("Eaves", "#0072B2"),
    "torch": ("PyTorch", "#E69F00"),
    "compile": ("torch.compile", "#D55E00"),
    "cudnn": ("cuDNN", "#009E73"),
    "fla": ("FLA", "#56B4E9"),
    "onnxruntime": ("ONNX Runtime", "#CC79A7"),
    "numpy": ("NumPy", "#999999"),
}
VARIANT_STYLES = {
    "eager": STYLES["torch"],
    "compiled": STYLES["compile"],
    "converted": ("after convert", STYLES[OURS][1]),
    "both": ("after convert, compiled", "#56B4E9"),
    "replayed": ("after convert, graph=True", "#009E73"),
    "reduce-overhead": ("torch.compile, reduce-overhead", "#CC79A7"),
    "no-logits": ("after convert, keep_logits=False", "#F0E442"),
    "liger": ("Liger Kernel", "#999999"),
}
SWEPT = {"softmax": "row width", "row_conv": "context"}
SHARE = "share of copy speed"


def save_chart(report: Report, path: Path) -> None:
    """The suffix of `path` picks the format."""
    is_sweep = all("position" in result.workload for result in report.results)
    height = 4.5 if is_sweep else 1.8 + len(report.results) * (0.12 + 0.1 * len(report.contenders))
    figure = Figure(figsize=(11, height), layout="constrained")
    panels = figure.subplots(1, len(PHASES), sharex=True, sharey=True)
    for panel, phase in zip(panels, PHASES, strict=True):
        (_draw_lines if is_sweep else _draw_bars)(panel, report, phase)
        panel.set_title("forward" if phase == "forward" else "forward and backward")
    _save(figure, f"{report.hardware}, through {report.backend}. Higher is faster.", path)


def save_model_chart(comparisons: list[Comparison], hardware: str, path: Path) -> None:
    """A bar is a variant's speed beside the first variant's, and its label the milliseconds of a step."""
    run = comparisons[0].run
    modes = {"step_seconds": "launched from Python"} | (
        {"graph_seconds": "replayed as a CUDA graph"} if run.graph else {}
    )
    figure = Figure(figsize=(11, 1.8 + len(comparisons) * (0.1 + 0.14 * len(run.variants))), layout="constrained")
    rows, thickness = np.arange(len(comparisons)), 0.8 / len(run.variants)
    (panels,) = figure.subplots(1, len(modes), sharex=True, sharey=True, squeeze=False)
    for panel, (field, title) in zip(panels, modes.items(), strict=True):
        seconds = np.array([[getattr(result, field) for result in each.results] for each in comparisons], float)
        for index, (variant, own) in enumerate(zip(run.variants, seconds.T, strict=True)):
            label, colour = VARIANT_STYLES[variant]
            bars = panel.barh(
                _places(rows, index, thickness), seconds[:, 0] / own, thickness, label=label, color=colour
            )
            panel.bar_label(bars, [f"{each * 1e3:.1f} ms" for each in own], padding=2, fontsize=8)
        panel.set_yticks(rows, [f"{each.run.model}, batch {each.run.batch}" for each in comparisons])
        panel.set(
            title=title, xlabel=f"times the speed of {run.variants[0]}", ylim=(len(rows) - 0.5, -0.5), xmargin=0.15
        )
    _save(figure, f"{'A training step' if run.training else 'Inference'} on {hardware}. Longer is faster.", path)


def _places(rows: np.ndarray, index: int, thickness: float) -> np.ndarray:
    """Where the bars of one contender lie within their rows."""
    return rows - 0.4 + (index + 0.5) * thickness


def _save(figure: Figure, title: str, path: Path) -> None:
    panels = figure.axes
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
    figure.suptitle(title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)


def _draw_bars(panel: Axes, report: Report, phase: str) -> None:
    rows, thickness = np.arange(len(report.results)), 0.8 / len(report.contenders)
    for index, name in enumerate(report.contenders):
        label, colour = STYLES[name]
        shares = [result.shares(phase).get(name, 0) for result in report.results]
        panel.barh(_places(rows, index, thickness), shares, thickness, label=label, color=colour)
    panel.set_yticks(rows, [result.name for result in report.results])
    panel.set(xlabel=SHARE, ylim=(len(rows) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.axvline(1, color="black", linewidth=0.8)
    panel.grid(axis="x", alpha=0.3)


def _draw_lines(panel: Axes, report: Report, phase: str) -> None:
    lines: dict[tuple[str, str], dict[float, float]] = {}
    for result in report.results:
        for name, share in result.shares(phase).items():
            lines.setdefault((name, result.workload.get("series", "")), {})[result.workload["position"]] = share
    all_series = list(dict.fromkeys(series for _, series in lines))
    for (name, series), points in lines.items():
        label, colour = STYLES[name]
        dashes = ("-", "--", ":", "-.")[all_series.index(series) % 4]
        panel.plot(list(points), list(points.values()), dashes, marker=".", color=colour, label=f"{label} {series}")
    panel.set(xscale="log", xlabel=SWEPT.get(report.results[0].workload["op"], "position"), ylabel=SHARE)
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.axhline(0, color="black", linewidth=0.8)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.grid(alpha=0.3)
    panel.label_outer()
