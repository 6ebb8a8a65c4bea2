"""The settings of a model's run, what its variants measured, and their table."""

from dataclasses import dataclass, field

from rich.console import Console

from eaves.bench.models.catalog import MODELS
from eaves.bench.tables import LONGEST_FAILURE, new_table
from eaves.runtime import checks

VARIANTS = ("eager", "compiled", "converted", "both", "replayed", "reduce-overhead", "no-logits", "liger")
"""docs/bench.md says what each is."""
COMPILED_VARIANTS = ("compiled", "both", "reduce-overhead")
GRAPHED_VARIANTS = ("replayed", "reduce-overhead")
DEFAULT_VARIANTS = ("eager", "compiled", "converted")


@dataclass(frozen=True, kw_only=True)
class ModelRun:
    """One model, with bfloat16 autocast on a GPU, and in float32 on a CPU."""

    model: str
    device: str
    batch: int
    training: bool
    steps: int = 50
    variants: tuple[str, ...] = DEFAULT_VARIANTS
    graph: bool = False
    """Whether the step is also replayed as one CUDA graph."""
    profile: bool = False
    """Whether one more step is profiled."""
    jobs: int = 1
    """How many processes compile at a time."""
    warm_caches: bool = False
    """Whether the compilers use their usual caches on disk, and not empty ones."""

    def __post_init__(self) -> None:
        checks.choice("model", self.model, tuple(MODELS))
        checks.choice("device", self.device, ("cpu", "cuda"))
        for variant in self.variants:
            checks.choice("variant", variant, VARIANTS)
        if self.batch < 1 or self.steps < 2:
            raise ValueError(f"batch must be 1 or more and steps 2 or more, not {self.batch} and {self.steps}")
        if self.jobs < 1:
            raise ValueError(f"jobs must be 1 or more, not {self.jobs}")
        if self.graph and self.device != "cuda":
            raise ValueError("--graph replays a CUDA graph, so it needs --device cuda")
        if self.device != "cuda" and (self.profile or "liger" in self.variants):
            raise ValueError("--profile and the variant liger need --device cuda")
        if self.device != "cuda" and (graphed := set(self.variants) & set(GRAPHED_VARIANTS)):
            raise ValueError(f"the variant {min(graphed)} replays CUDA graphs, so it needs --device cuda")

    def __str__(self) -> str:
        precision = "bfloat16 autocast" if self.device == "cuda" else "float32"
        task = "training step" if self.training else "inference"
        return f"{self.model} {task}: batch {self.batch}, {precision}, {self.device}"


@dataclass
class Measurement:
    """One variant. A figure is None if it was not asked for, or if the variant failed before it."""

    variant: str
    step_seconds: float | None = None
    """The median step, launched from Python."""
    first_step_seconds: float | None = None
    """It includes `convert` and all compiling."""
    peak_bytes: int | None = None
    losses: list[float] = field(default_factory=list)
    graph_seconds: float | None = None
    """The median step, replayed as one CUDA graph."""
    convert_seconds: float | None = None
    failure: str | None = None
    capture_seconds: float | None = None
    """The second and third steps of a variant with CUDA graphs, in which it records them."""
    reserved_bytes: int | None = None
    """What PyTorch's allocator holds on a GPU. Unlike `peak_bytes`, this counts the memory of graphs."""
    gpu_seconds: dict[str, float] | None = None
    """The time of one step's kernels, by their kind."""


@dataclass
class Comparison:
    run: ModelRun
    results: list[Measurement]


def print_comparison(comparison: Comparison, console: Console) -> None:
    """Gains are over the first variant. The gap is the furthest that the loss ever strays from that one's."""
    run, baseline = comparison.run, comparison.results[0]
    graph_columns = ["graph ms", "gain"] if run.graph else []
    columns = [
        "step ms",
        "gain",
        *graph_columns,
        "convert s",
        "first s",
        "capture s",
        "MiB",
        "last loss",
        "loss gap",
    ]
    table = new_table(str(run), "variant", *columns)
    for each in comparison.results:
        gaps = [abs(loss - other) for loss, other in zip(each.losses, baseline.losses, strict=False)]
        table.add_row(
            each.variant,
            *_time_and_gain(each.step_seconds, baseline.step_seconds),
            *(_time_and_gain(each.graph_seconds, baseline.graph_seconds) if run.graph else ()),
            _cell(each.convert_seconds, ".2f"),
            _cell(each.first_step_seconds, ".1f"),
            _cell(each.capture_seconds, ".1f"),
            _cell((each.reserved_bytes or each.peak_bytes or 0) / 2**20 or None, ".0f"),
            _cell(each.losses[-1] if each.losses else None, ".4f"),
            _cell(max(gaps, default=None), ".4f"),
        )
    console.print(table)
    for each in comparison.results:
        if each.gpu_seconds:
            parts = ", ".join(f"{kind} {seconds * 1e3:.1f}" for kind, seconds in each.gpu_seconds.items())
            console.print(f"{each.variant}, ms on the GPU: {parts}")
        if each.failure:
            console.print(f"{each.variant} failed. {each.failure[-LONGEST_FAILURE:]}", style="red", markup=False)


def _time_and_gain(seconds: float | None, baseline: float | None) -> tuple[str, str]:
    return _cell(seconds and seconds * 1e3, ".2f"), _cell(seconds and baseline and baseline / seconds, ".2f")


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
