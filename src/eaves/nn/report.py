"""`summary`: what the next call of a model would run on Eaves, and why the rest would not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from eaves.nn.fusion.adapters import adapter_for
from eaves.nn.fusion.adapters.base import Adapter
from eaves.nn.fusion.blocks import caller_of, holders_of_norms, why_not_rewritten
from eaves.nn.fusion.methods import METHODS
from eaves.nn.fusion.prediction import NOTHING_FOLLOWS, Outcome, predict

LEFT_ALONE = "_eaves_left_alone"
"""The attribute that says why `convert` passed over a module, where the module itself does not show that."""


class Row(NamedTuple):
    """One module of a kind that Eaves has."""

    name: str
    converted: bool
    fused: tuple[str, ...]
    """What runs in the same kernel, such as `("add", "relu")`."""
    reason: str | None
    """Why the module is not converted, or why a norm is not fused."""


class Summary(list[Row]):
    """A list that prints as a table, with totals."""

    def __repr__(self) -> str:
        cells = [("module", "converted", "fused", "reason")]
        for row in self:
            cells.append(
                (row.name or "(model)", "yes" if row.converted else "no", " + ".join(row.fused), row.reason or "")
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        converted, fused = sum(row.converted for row in self), sum(bool(row.fused) for row in self)
        return "\n".join([*lines, f"total: {converted} of {len(self)} modules converted, {fused} fused"])


def summary(model: nn.Module) -> Summary:
    """Say what the next call of `model` would do, without running anything.

    A residual is taken to have the shape and type of the norm's result. Where a branch depends on the input, the row
    shows the one that fuses most.

    Args:
        model: Any module, converted or not.

    Returns:
        A row for each module of a kind that Eaves has, with `.name`, `.converted`, `.fused` and `.reason`.

    Raises:
        TypeError: `model` is no module.
    """
    check_model(model)
    return Summary(_rows(model))


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")


def obstacle_of(module: nn.Module, adapter: Adapter) -> str | None:
    """Why the module does not run on Eaves, and cannot be made to."""
    if adapter.changes_forward and "forward" in vars(module):
        return "its forward has been replaced"
    return None if adapter.is_applied(module) else vars(module).get(LEFT_ALONE) or adapter.obstacle(module)


def _rows(model: nn.Module) -> Iterator[Row]:
    holders = holders_of_norms(model)
    outcomes = predict(model, holders)
    callers: dict[type, str | None] = {}
    for name, module in model.named_modules():
        adapter = adapter_for(module)
        if adapter is None or not adapter.is_listed:
            continue
        if (obstacle := obstacle_of(module, adapter)) or not adapter.is_applied(module):
            yield Row(name, False, (), obstacle or "convert has not replaced it, or another tool has since")
        elif not adapter.is_norm:
            yield Row(name, True, (), None)
        else:
            outcome = outcomes.get(module) or Outcome(reason=_why_unseen(caller_of(model, name), callers))
            yield Row(name, True, outcome.fused, outcome.reason)


def _why_unseen(caller: nn.Module | None, known: dict[type, str | None]) -> str:
    """Why the dry run never reached a norm. `known` remembers the obstacle of each class."""
    if caller is None:
        return NOTHING_FOLLOWS
    if "forward" in vars(caller):
        return f"the forward of this {type(caller).__name__} has been replaced"
    if hasattr(type(caller), METHODS):
        return "the next call does not seem to reach it"
    if type(caller) not in known:
        known[type(caller)] = why_not_rewritten(caller)
    return known[type(caller)] or NOTHING_FOLLOWS
