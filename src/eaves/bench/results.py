"""What a run measured, its summary, and its JSON form."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from eaves.bench.layers import Workload, name_of

FORMAT_VERSION = 1
OURS = "eaves"
PHASES = ("forward", "train")
PACKAGES = (
    *("eaves", "numpy", "llvmlite", "ml_dtypes", "torch", "triton", "pyopencl", "onnxruntime"),
    *("torchvision", "timm", "transformers", "diffusers"),
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    share: float  # This is the time to copy the fewest bytes, over `seconds`.
    launch_seconds: float | None  # The host spent this on queueing the call, and `seconds` leaves it out.


@dataclass
class Result:
    workload: Workload
    skipped: str | None = None
    copy_seconds: float | None = None
    """For one tensor."""
    timings: dict[str, dict[str, Timing]] = field(default_factory=dict)
    """By contender, then by phase."""
    failures: dict[str, str] = field(default_factory=dict)
    """By contender."""
    kernels: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.workload)

    def shares(self, phase: str) -> dict[str, float]:
        """By contender, leaving out any whose result was wrong."""
        timings = self.timings.items()
        return {name: timing[phase].share for name, timing in timings if phase in timing and name not in self.failures}


class Summary(NamedTuple):
    """Geometric means over one layer's workloads. A speed-up counts only those that the peer ran."""

    share: float
    over_eager: float | None
    over_best_peer: float | None


class Margin(NamedTuple):
    """Eaves beside eager PyTorch, in one phase of one workload."""

    speed_up: float
    phase: str
    result: Result


@dataclass
class Report:
    backend: str
    hardware: str
    versions: dict[str, str]
    checked: bool
    results: list[Result] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys([OURS, *(name for result in self.results for name in result.timings)]))

    def summaries(self) -> dict[tuple[str, str], Summary]:
        """By layer and phase."""
        groups: dict[tuple[str, str], list[dict[str, float]]] = {}
        for result in self.results:
            for phase in PHASES:
                if OURS in (shares := result.shares(phase)):
                    groups.setdefault((result.workload["op"], phase), []).append(shares)
        peers = set(self.contenders) - {OURS}
        return {
            key: Summary(geometric_mean(row[OURS] for row in rows), _speed_up(rows, {"torch"}), _speed_up(rows, peers))
            for key, rows in groups.items()
        }

    def margins(self) -> list[Margin]:
        """Wherever both Eaves and eager PyTorch ran, the worst first."""
        margins = [
            Margin(shares[OURS] / shares["torch"], phase, result)
            for result in self.results
            for phase in PHASES
            if {OURS, "torch"} <= (shares := result.shares(phase)).keys()
        ]
        return sorted(margins, key=lambda margin: margin.speed_up)

    def save(self, path: Path) -> None:
        save_json(path, "workloads", **asdict(self))

    @staticmethod
    def load(path: Path) -> "Report":
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format {found}, and this version of Eaves reads format {FORMAT_VERSION}.")
        if (kind := fields.pop("kind")) != "workloads":
            raise ValueError(f"{path} holds a run of the kind {kind!r}, and a report needs one of workloads.")
        for result in fields["results"]:
            for timings in result["timings"].values():
                timings.update({phase: Timing(**timing) for phase, timing in timings.items()})
        return Report(**fields | {"results": [Result(**result) for result in fields["results"]]})


def save_json(path: Path, kind: str, **fields: object) -> None:
    """Users keep these files: a field may be added, but any other change needs a new format and a migration."""
    path.write_text(json.dumps({"format": FORMAT_VERSION, "kind": kind, **fields}, indent=1) + "\n")


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _speed_up(rows: list[dict[str, float]], peers: set[str]) -> float | None:
    ratios = [row[OURS] / max(row[peer] for peer in ran) for row in rows if (ran := peers & row.keys())]
    return geometric_mean(ratios) if ratios else None
