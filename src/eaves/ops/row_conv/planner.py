"""Checks a call's shapes, brings it to a `Problem`, and hands that to the back end."""

from dataclasses import replace
from typing import Any

from eaves.ops.common import sequences
from eaves.ops.row_conv.problem import LONGEST_SHORT_CONTEXT, Filter, Inputs, Problem, Sequences, Targets, Wanted
from eaves.runtime import checks
from eaves.runtime.copy import fill
from eaves.runtime.dtypes import DType, int32, uint8
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View

_INTEGERS = ["starts", "lengths", "seq_idx"]
_SPARE_LINKS = 2 * LONGEST_SHORT_CONTEXT
"""The CPU reads a few links past the last row, for results that it drops."""


@planned(writes=["out"], integers=_INTEGERS)
def forward(
    plan: Plan,
    inputs: Inputs,
    out: View | None,
    /,
    filter: Filter,
    dtype: DType | None,
    accumulate: float,
    return_state: bool,
) -> tuple[View, View | None]:
    """Returns y and, with `return_state`, the state for the next call."""
    inputs = canonical(inputs, filter)
    check_shapes(inputs, filter)
    checks.shape("out", out, inputs.x.shape)
    if return_state:
        check_causal(inputs.weight, filter.lookback)
    out = out or plan.empty_like(turned(inputs.x, filter), dtype)
    if not plan.is_outline:
        problem = _problem(plan, inputs, filter)
        plan.compute_in(inputs.x.dtype, out.dtype)
        if out.size:
            plan.back_end(__package__).forward(plan, problem, _batched(turned(out, filter), inputs), accumulate)
    return out, _last_rows(plan, inputs, filter.depth()) if return_state else None


@planned(integers=_INTEGERS)
def last_rows(
    plan: Plan, x: View, state: View | None, starts: View | None, lengths: View | None, /, depth: int
) -> View:
    """The new state alone: the last `depth` rows of each sequence and its old state together."""
    inputs = Inputs(x, None, state=state, starts=starts, lengths=lengths)
    checks.shape("state", state, (count_sequences(inputs), depth, x.shape[-1]))
    return _last_rows(plan, inputs, depth)


@planned(writes=Targets._fields, integers=_INTEGERS)
def backward(
    plan: Plan, inputs: Inputs, dy: View, outs: Targets, /, filter: Filter, wanted: Wanted, accumulate: float
) -> tuple[View | None, ...]:
    rows, dy = canonical(inputs, filter), turned(dy, filter)
    check_shapes(rows, filter)
    checks.shape("dy", dy, rows.x.shape)
    results: list[View | None] = []
    for index, (out, owner, is_wanted) in enumerate(zip(outs, inputs, wanted, strict=False)):
        if owner and is_wanted:
            checks.shape(f"out[{index}]", out, owner.shape)
            if out is None:
                out = plan.empty_like(owner)
                if accumulate:
                    fill(plan, out, 0.0)
        results.append(out)
    if plan.is_outline:
        return tuple(results)

    problem, gradients = _problem(plan, rows, filter), Inputs(*results)
    gradients = canonical(gradients, filter) if gradients.x else gradients
    dx, dweight, dbias, dstate, *_ = (view if view and view.size else None for view in gradients)
    plan.compute_in(inputs.x.dtype, dy.dtype, (dx or inputs.x).dtype)
    targets = Targets(dx and _batched(dx, inputs), dweight and _taps_first(dweight), dbias, dstate)
    if any(targets):
        plan.back_end(__package__).backward(plan, problem, _batched(dy, inputs), targets, accumulate)
    return tuple(results)


def turned(rows: Any, filter: Filter) -> Any:
    """Swap time and width, if the filter has `time_last`. This and the checks below take views and tensors alike."""
    return rows.permute((0, 2, 1)) if filter.time_last else rows


def canonical(inputs: Inputs, filter: Filter) -> Inputs:
    """The inputs as `row_conv` takes them. If the filter `crops`, the first rows of x become its state."""
    x, depth = turned(inputs.x, filter), filter.depth()
    if not filter.crops:
        return Inputs(x, inputs.weight, inputs.bias, inputs.state, inputs.starts, inputs.lengths, inputs.seq_idx)
    return Inputs(x.narrow(1, depth, x.shape[1] - depth), inputs.weight, inputs.bias, x.narrow(1, 0, depth))


def filter_shape(weight: Any, lookback: int) -> tuple[int, int]:
    """The context and the width."""
    shape = tuple(weight.shape)
    if len(shape) != 2 and (len(shape) != 3 or shape[1] != 1):
        raise ValueError(f"weight must have shape (context, width) or (width, 1, context), not {shape}")
    context, width = shape if len(shape) == 2 else (shape[2], shape[0])
    if context < 1:
        raise ValueError(f"weight must have a context of at least 1, but has shape {shape}")
    check_lookback(lookback, context)
    return context, width


def check_lookback(lookback: int, context: int) -> None:
    if not 0 <= lookback < context:
        raise ValueError(f"lookback must lie between 0 and context - 1 = {context - 1}, not be {lookback}")


def check_form(x: Any, starts: Any, lengths: Any) -> None:
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape (rows, width) or (batch, time, width), not {tuple(x.shape)}")
    if x.ndim == 3 and starts is not None and (x.shape[0] != 1 or lengths is not None):
        raise ValueError(
            f"starts needs x of shape (rows, width) or (1, rows, width) and no lengths, but x is {tuple(x.shape)}: "
            "use lengths alone for padded x"
        )
    if x.ndim == 2 and lengths is not None:
        raise ValueError(
            f"lengths needs x of shape (batch, time, width), not {tuple(x.shape)}: use starts for packed x"
        )


def count_sequences(inputs: Inputs) -> int:
    x, starts = inputs.x, inputs.starts
    check_form(x, starts, inputs.lengths)
    if starts is not None:
        if starts.ndim != 1 or starts.shape[0] < 1:
            raise ValueError(f"starts must have shape (sequences + 1,), not {tuple(starts.shape)}")
        return starts.shape[0] - 1
    checks.shape("lengths", inputs.lengths, x.shape[:1])
    return x.shape[0] if x.ndim == 3 else 1


def check_shapes(inputs: Inputs, filter: Filter) -> None:
    count, (_, width) = count_sequences(inputs), filter_shape(inputs.weight, filter.lookback)
    if width != (wanted := inputs.x.shape[-1]):
        raise ValueError(
            f"weight must have shape (context, {wanted}) or ({wanted}, 1, context) to match x, "
            f"not {tuple(inputs.weight.shape)}"
        )
    checks.shape("bias", inputs.bias, (width,))
    checks.shape("state", inputs.state, (count, filter.depth(), width))
    checks.shape("seq_idx", inputs.seq_idx, inputs.x.shape[:-1])


def check_causal(weight: Any, lookback: int) -> None:
    context, _ = filter_shape(weight, lookback)
    if lookback != context - 1:
        raise ValueError(
            f"return_state needs a causal filter, with lookback={context - 1}, not {lookback}: "
            "use RowConvStream to run a lookahead in chunks"
        )


def _problem(plan: Plan, inputs: Inputs, filter: Filter) -> Problem:
    problem = Problem(
        _sequences(plan, inputs),
        _batched(inputs.x, inputs),
        _taps_first(inputs.weight),
        filter.lookback,
        bias=inputs.bias,
        state=inputs.state if inputs.state and inputs.state.size else None,
        activation=filter.record(),
        dilation=filter.dilation,
    ).trimmed()
    return replace(problem, links=_links(plan, inputs.seq_idx, problem)) if inputs.seq_idx else problem


def _links(plan: Plan, seq_idx: View, problem: Problem) -> View:
    """Every channel needs the same comparisons, so a launch of their own makes them once, and packs them as bits."""
    sequences.check_type("seq_idx", seq_idx)
    flat = plan.empty((seq_idx.size + _SPARE_LINKS,), uint8 if problem.context <= 8 else int32)
    links = flat.narrow(0, 0, seq_idx.size).reshape(seq_idx.shape)
    plan.back_end(__package__).link(plan, problem, seq_idx, links)
    return links


def _sequences(plan: Plan, inputs: Inputs) -> Sequences:
    starts = sequences.for_kernels(plan, "starts", inputs.starts)
    lengths = sequences.for_kernels(plan, "lengths", inputs.lengths)
    count, time = count_sequences(inputs), inputs.x.shape[-2]
    if starts and not count:
        # Every row lies past the last offset, and so is padding.
        nothing = plan.empty((1,), int32)
        fill(plan, nothing, 0)
        return Sequences(1, time, lengths=nothing)
    return Sequences(count, time, starts, lengths)


def _last_rows(plan: Plan, inputs: Inputs, depth: int) -> View:
    x = inputs.x
    kept = plan.empty((count_sequences(inputs), depth, x.shape[-1]), x.dtype)
    plan.compute_in(x.dtype)
    if not plan.is_outline and kept.size:
        plan.back_end(__package__).last_rows(plan, _sequences(plan, inputs), _batched(x, inputs), inputs.state, kept)
    return kept


def _batched(view: View, inputs: Inputs) -> View:
    """Packed sequences get a batch axis whose stride is 0."""
    if view.ndim == 3 and inputs.starts:
        view = view.select(0, 0)
    return view if view.ndim == 3 else view.unsqueeze(0)


def _taps_first(weight: View) -> View:
    return weight if weight.ndim == 2 else weight.select(1, 0).permute((1, 0))
