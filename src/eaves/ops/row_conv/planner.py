"""From arrays and options to a problem, and on to the back end."""

from typing import Any

from eaves.ops.row_conv.problem import Problem, Sequences, Targets
from eaves.runtime import checks, sequences
from eaves.runtime.copy import fill
from eaves.runtime.dtypes import DType, int32
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View

Inputs = tuple[Any, ...]
"""x, weight, bias, state, starts and lengths."""

Wanted = tuple[bool, ...]
"""One flag for each of INPUTS."""

ACTIVATIONS = (None, "silu")
INPUTS = ("x", "weight", "bias", "state")
_OUTS = ("out[0]", "out[1]", "out[2]", "out[3]")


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
    if x.ndim == 3 and starts is not None:
        raise ValueError(f"starts needs x of shape (rows, width), not {tuple(x.shape)}: use lengths for padded x")
    if x.ndim == 2 and lengths is not None:
        raise ValueError(
            f"lengths needs x of shape (batch, time, width), not {tuple(x.shape)}: use starts for packed x"
        )


def checked(inputs: Inputs) -> Inputs:
    """With the values of `starts` and `lengths` checked, if they are on the host."""
    x, weight, bias, state, starts, lengths = inputs
    if starts is not None:
        starts = sequences.checked("starts", starts, x.shape[-2])
    if lengths is not None:
        lengths = sequences.checked("lengths", lengths, x.shape[-2])
    return x, weight, bias, state, starts, lengths


def count_sequences(x: Any, starts: Any, lengths: Any) -> int:
    check_form(x, starts, lengths)
    if x.ndim == 3:
        checks.shape("lengths", lengths, x.shape[:1])
        return x.shape[0]
    if starts is not None and (starts.ndim != 1 or starts.shape[0] < 1):
        raise ValueError(f"starts must have shape (sequences + 1,), not {tuple(starts.shape)}")
    return 1 if starts is None else starts.shape[0] - 1


def check_shapes(x: Any, weight: Any, bias: Any, state: Any, starts: Any, lengths: Any, lookback: int) -> None:
    """For views and tensors alike."""
    count, (_, width) = count_sequences(x, starts, lengths), filter_shape(weight, lookback)
    if width != x.shape[-1]:
        raise ValueError(
            f"weight must have shape (context, {x.shape[-1]}) or ({x.shape[-1]}, 1, context) to match x, "
            f"not {tuple(weight.shape)}"
        )
    checks.shape("bias", bias, (width,))
    checks.shape("state", state, (count, lookback, width))


def check_causal(weight: Any, lookback: int) -> None:
    context, _ = filter_shape(weight, lookback)
    if lookback != context - 1:
        raise ValueError(
            f"return_state needs a causal filter, with lookback={context - 1}, not {lookback}: "
            "use RowConvStream to run a lookahead in chunks"
        )


@planned(writes=["out"], integers=["starts", "lengths"])
def forward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    state: View | None,
    starts: View | None,
    lengths: View | None,
    out: View | None,
    /,
    lookback: int,
    silu: bool,
    dtype: DType | None,
    accumulate: float,
    return_state: bool,
) -> View | tuple[View, View]:
    problem = _problem(plan, x, weight, bias, state, starts, lengths, lookback, silu)
    checks.shape("out", out, x.shape)
    out = out or plan.empty_like(x, dtype)
    plan.compute_in(x.dtype, out.dtype)
    if out.size:
        plan.back_end(__package__).forward(plan, problem, _batched(out), accumulate)
    if not return_state:
        return out
    check_causal(weight, lookback)
    return out, _last_rows(plan, x, state, starts, lengths, lookback)


@planned(integers=["starts", "lengths"])
def last_rows(
    plan: Plan, x: View, state: View | None, starts: View | None, lengths: View | None, /, lookback: int
) -> View:
    checks.shape("state", state, (count_sequences(x, starts, lengths), lookback, x.shape[-1]))
    return _last_rows(plan, x, state, starts, lengths, lookback)


@planned(writes=["dx", "dweight", "dbias", "dstate"], integers=["starts", "lengths"])
def backward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    state: View | None,
    starts: View | None,
    lengths: View | None,
    dy: View,
    dx: View | None,
    dweight: View | None,
    dbias: View | None,
    dstate: View | None,
    /,
    lookback: int,
    silu: bool,
    wanted: Wanted,
    accumulate: float,
) -> tuple[View | None, ...]:
    problem = _problem(plan, x, weight, bias, state, starts, lengths, lookback, silu)
    checks.shape("dy", dy, x.shape)
    results: list[View | None] = []
    outs, inputs = (dx, dweight, dbias, dstate), (x, weight, bias, state)
    for name, out, owner, is_wanted in zip(_OUTS, outs, inputs, wanted, strict=True):
        if owner and is_wanted:
            checks.shape(name, out, owner.shape)
            if out is None:
                out = plan.empty_like(owner)
                if accumulate:
                    fill(plan, out, 0.0)
        results.append(out)

    dx, dweight, dbias, dstate = (view if view and view.size else None for view in results)
    plan.compute_in(x.dtype, dy.dtype, (dx or x).dtype)
    if dx or dweight or dbias or dstate:
        targets = Targets(dx and _batched(dx), dweight and _taps_first(dweight), dbias, dstate)
        plan.back_end(__package__).backward(plan, problem, _batched(dy), targets, accumulate)
    return tuple(results)


def _problem(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    state: View | None,
    starts: View | None,
    lengths: View | None,
    lookback: int,
    silu: bool,
) -> Problem:
    check_shapes(x, weight, bias, state, starts, lengths, lookback)
    state = state if state and state.size else None
    rows = _sequences(plan, x, starts, lengths)
    return Problem(rows, _batched(x), _taps_first(weight), lookback, bias, state, silu).trimmed()


def _sequences(plan: Plan, x: View, starts: View | None, lengths: View | None) -> Sequences:
    starts, lengths = sequences.for_kernels(plan, "starts", starts), sequences.for_kernels(plan, "lengths", lengths)
    count, time = count_sequences(x, starts, lengths), x.shape[-2]
    if starts and not count:
        # Every row lies past the last offset, and so is padding.
        nothing = plan.empty((1,), int32)
        fill(plan, nothing, 0)
        return Sequences(1, time, lengths=nothing)
    return Sequences(count, time, starts, lengths)


def _last_rows(
    plan: Plan, x: View, state: View | None, starts: View | None, lengths: View | None, lookback: int
) -> View:
    kept = plan.empty((count_sequences(x, starts, lengths), lookback, x.shape[-1]), x.dtype)
    plan.compute_in(x.dtype)
    if kept.size:
        plan.back_end(__package__).last_rows(plan, _sequences(plan, x, starts, lengths), _batched(x), state, kept)
    return kept


def _batched(view: View) -> View:
    return view if view.ndim == 3 else view.unsqueeze(0)


def _taps_first(weight: View) -> View:
    return weight if weight.ndim == 2 else weight.select(1, 0).permute((1, 0))
