"""What dry runs find out about a model."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn


class Site(NamedTuple):
    """What has a row in `summary`: a layer, or the calls of one function that a module makes."""

    module: nn.Module
    function: str | None = None


class Outcome(NamedTuple):
    converted: bool
    fused: tuple[str, ...] = ()
    reason: str | None = None
    condition: str | None = None

    def merit(self) -> tuple[bool, bool, int]:
        return self.converted, self.condition is None, len(self.fused)


class Frame(NamedTuple):
    """A rewritten function that is being followed."""

    module: nn.Module
    """The module of the model whose method it is, or which has called it."""
    function: Any
    method: str | None
    """Its name, if it is a method of that module."""
    needs_entry: bool
    """A module that is entered because it is small and gets a pending value needs none."""


@dataclass
class Findings:
    outcomes: dict[Site, Outcome] = field(default_factory=dict)
    followed: set[tuple[nn.Module, FunctionType]] = field(default_factory=set)
    needed: dict[nn.Module, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The modules whose rewritten code something gains from, with the methods in which it does."""
    needed_at_any_size: set[nn.Module] = field(default_factory=set)
    """The others of those modules gain only from the rules for transformers."""
    callers: dict[nn.Module, nn.Module] = field(default_factory=dict)
    writers: list[Frame] = field(default_factory=list)
    """Where the model may write to a tensor that it has not just made."""
    keeps_inputs: bool = False
    """Whether a layer may keep an input for backward that the model is free to overwrite."""
    keeps_large_inputs: bool = False
    """The same for the layers that run on Eaves only if their input is large."""

    def need(self, frames: Iterable[Frame], if_large: bool) -> None:
        for frame in frames:
            if frame.needs_entry:
                self.needed[frame.module].update([frame.method] if frame.method else [])
                self.needed_at_any_size.update([] if if_large else [frame.module])

    def record(self, site: Site, outcome: Outcome) -> None:
        """A site that is reached several times keeps its best outcome."""
        self.outcomes[site] = max(self.outcomes.get(site, outcome), outcome, key=Outcome.merit)
