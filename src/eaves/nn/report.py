"""`summary`: what the next call of a model would run on Eaves, and why the rest would not."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from eaves.nn import replay
from eaves.nn.adapters import accelerate
from eaves.nn.fusion import callees, context, obstacles
from eaves.nn.fusion.blocks import caller_of, must_keep_class
from eaves.nn.fusion.dry_run.findings import Outcome, Site
from eaves.nn.fusion.dry_run.prediction import predict
from eaves.nn.namesake import Namesake
from eaves.nn.rewrite import entries, wrappers
from eaves.nn.row_conv import RowConv

_NOT_CONVERTED = "convert has not been called on the code that calls it"
_ANSWERS = {True: "yes", False: "no", None: ""}


class Row(NamedTuple):
    """One module of a kind that Eaves has, or the calls of one such function that a module makes."""

    name: str
    """The module's name, or `module:function`."""
    converted: bool
    fused: tuple[str, ...]
    """What runs in the same kernel, such as `("add", "relu")`."""
    reason: str | None
    """Why it is not converted, or why a norm is not fused."""
    condition: str | None = None
    """When it runs, if that is not at every call: "when the model is given labels", say."""
    replayed: bool | None = None
    """Whether the latest call ran it from a CUDA graph. It is None without `graph=True`, and before a capture."""


class Summary(list[Row]):
    """A list that prints as a table, with totals."""

    def __init__(self) -> None:
        super().__init__()
        self.replay_notes: list[str] = []
        """What `graph=True` replays, and why it does not replay the rest."""

    def __repr__(self) -> str:
        cells = [["module", "converted", "fused", "replayed", "reason"]]
        for row in self:
            remarks = "; ".join(filter(None, (row.condition, row.reason)))
            fused = " + ".join(row.fused)
            cells.append([row.name or "(model)", _ANSWERS[row.converted], fused, _ANSWERS[row.replayed], remarks])
        if not self.replay_notes:
            cells = [[*line[:-2], line[-1]] for line in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        converted, with_fusion = sum(row.converted for row in self), sum(bool(row.fused) for row in self)
        conditional = sum(row.converted and row.condition is not None for row in self)
        remark = f" ({conditional} only under a condition)" if conditional else ""
        total = f"total: {converted} of {len(self)} layers converted{remark}, {with_fusion} fused"
        return "\n".join([*lines, total, *self.replay_notes])


def summary(model: nn.Module) -> Summary:
    """Say what the next call of `model` would do, without running anything.

    A residual is taken to have the shape and type of the norm's result. Where a branch depends on the input, the row
    shows the one that fuses most.

    Args:
        model: Any module, converted or not.

    Returns:
        A row for each module of a kind that Eaves has, and for each such function that a module calls. A row has
        `.name`, `.converted`, `.fused`, `.reason`, `.condition` and `.replayed`.

    Raises:
        TypeError: `model` is no module.
    """
    check_model(model)
    return survey(model).rows


def check_model(model: Any) -> None:
    if isinstance(model, nn.Module):
        return
    # A pipeline of `diffusers` is no module, and neither is a trainer, but each holds some.
    held = [f"model.{name}" for name, value in getattr(model, "__dict__", {}).items() if isinstance(value, nn.Module)]
    advice = f": pass each of its modules ({', '.join(held)})" if held else ""
    raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}{advice}")


class Survey(NamedTuple):
    rows: Summary
    unrewritten: list[str]
    """Why the code that calls some of the layers cannot be rewritten."""


def survey(model: nn.Module) -> Survey:
    outcomes, callers = predict(model).outcomes, _Callers(model)
    calls: dict[nn.Module, dict[str, Outcome]] = defaultdict(dict)
    for site, outcome in (predict(model, as_if_converted=True).outcomes | outcomes).items():
        if site.function is not None:
            if site not in outcomes:
                reason = callers.obstacle(site.module) or "the function has been patched, or is not reached"
                outcome = Outcome(False, (), reason, outcome.condition)
            calls[site.module][site.function] = outcome

    rows, statuses = Summary(), replay.statuses(model)
    rows.replay_notes = replay.notes(model)
    for name, module in model.named_modules():
        replayed = statuses[module].replayed if module in statuses else None
        if callees.is_layer(module):
            rows.append(Row(name, *_outcome_of_layer(module, outcomes.get(Site(module)), callers, name), replayed))
        rows += [Row(f"{name}:{function}", *outcome, replayed) for function, outcome in calls[module].items()]
    return Survey(rows, list(callers.unrewritten))


def _outcome_of_layer(layer: nn.Module, found: Outcome | None, callers: "_Callers", name: str) -> Outcome:
    if found is not None and found.converted:
        obstacle = None if callees.layer_of(type(layer)) is None else obstacles.why_settings_have_no_kernel(layer)
        return found if obstacle is None else Outcome(False, reason=obstacle)
    if isinstance(layer, Namesake) and layer.is_left_to_pytorch():
        return Outcome(False, reason=f"it {obstacles.PATCHED}" if layer.is_patched() else obstacles.WATCHED)
    if isinstance(layer, (RowConv, Namesake)):
        obstacle = obstacles.why_settings_have_no_kernel(layer)  # Eaves' own modules need no rewritten code round them.
        return Outcome(obstacle is None, reason=obstacle)
    if obstacle := obstacles.why_not_a_known_layer(layer) or (found and found.reason):
        return Outcome(False, reason=obstacle)
    if found is not None:
        return Outcome(False, reason="it is called with arguments that Eaves does not know")
    caller = caller_of(callers.model, name)
    obstacle = callers.obstacle(caller) if caller is not None else "no forward calls it" if name else _NOT_CONVERTED
    return Outcome(False, reason=obstacle or "no rewritten code seems to call it")


class _Callers:
    """Says why the layers that a block calls do not run on Eaves."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._keeping = model, must_keep_class(model)
        self.unrewritten: dict[str, None] = {}

    def obstacle(self, block: nn.Module) -> str | None:
        if not context.may_fuse():
            return obstacles.WATCHED
        if callees.SKIPPED in vars(block):
            return "it was skipped"
        if obstacle := obstacles.why_not_rewritten(block):
            self.unrewritten[obstacle] = None
            return obstacle
        if any(map(entries.target_of, wrappers.chain(accelerate.forward_called(block)))):
            return None
        if "forward" in vars(block):
            obstacle = f"the forward of this {type(block).__name__} has been replaced"
        if obstacle := obstacle or self._keeping.get(block):
            self.unrewritten[obstacle] = None
        return obstacle or _NOT_CONVERTED
