"""The public functions."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from eaves.ops.row_conv import planner
from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor


class RowConvGradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any
    dstate: Any


def row_conv(
    x: Any,
    weight: Any,
    starts: Any = None,
    *,
    lookback: int,
    bias: Any = None,
    activation: str | None = None,
    lengths: Any = None,
    state: Any = None,
    return_state: bool = False,
    out: Any = None,
    accumulate: float = 0.0,
) -> Any:
    """`y[t] = activation(bias + sum(weight[j] * x[t + j - lookback]))` for each channel, within each sequence.

    `x` is `(rows, width)` with the sequences' offsets in `starts`, or `(batch, time, width)` with their `lengths`.
    `weight` is `(context, width)` or `(width, 1, context)`. `lookback=0` looks ahead, and `context - 1` is causal.
    `state` holds the `lookback` rows before each sequence, and `return_state=True` returns `(y, state)` for the next
    call of a causal filter. With `out`, the result is `out = y + accumulate * out`.
    """
    lookback, silu = filter_options(weight, lookback, activation)
    accumulate, return_state = checks.accumulate(accumulate, out), bool(return_state)
    inputs = _inputs(x, weight, bias, state, starts, lengths)
    if is_tensor(x):
        import eaves.ops.row_conv.autograd as autograd

        return autograd.forward(inputs, out, lookback, silu, accumulate, return_state)
    return planner.forward(*planner.checked(inputs), out, lookback, silu, None, accumulate, return_state)


def row_conv_backward(
    dy: Any,
    x: Any,
    weight: Any,
    starts: Any = None,
    *,
    lookback: int,
    bias: Any = None,
    activation: str | None = None,
    lengths: Any = None,
    state: Any = None,
    wrt: Collection[str] | None = None,
    out: Sequence[Any] | None = None,
    accumulate: float = 0.0,
) -> RowConvGradients:
    """The gradients `(dx, dweight, dbias, dstate)`, from that of the result and the arguments of `row_conv`.

    `wrt` picks among "x", "weight", "bias" and "state": by default all that are given. The others come back as None.
    `out` is a tuple in the order of the result, with None where a new array is wanted.
    """
    lookback, silu = filter_options(weight, lookback, activation)
    checks.given("dy", dy)
    wanted = _wanted(wrt, (True, True, bias is not None, state is not None))
    outs = _outs(out, wanted)
    accumulate = checks.accumulate(accumulate, out if any(array is not None for array in outs) else None)
    inputs, options = _inputs(x, weight, bias, state, starts, lengths), (lookback, silu, wanted, accumulate)
    if is_tensor(x):
        import eaves.ops.row_conv.autograd as autograd

        return RowConvGradients(*autograd.backward(inputs, dy, outs, *options))
    return RowConvGradients(*planner.backward(*planner.checked(inputs), dy, *outs, *options))


def filter_options(weight: Any, lookback: Any, activation: Any) -> tuple[int, bool]:
    checks.given("weight", weight)
    checks.choice("activation", activation, planner.ACTIVATIONS)
    return lookback if type(lookback) is int else checks.integer("lookback", lookback), activation is not None


def _inputs(x: Any, weight: Any, bias: Any, state: Any, starts: Any, lengths: Any) -> planner.Inputs:
    x = as_array("x", x)
    planner.check_form(x, starts, lengths)
    return x, weight, bias, state, starts, lengths


def _wanted(wrt: Collection[str] | None, given: planner.Wanted) -> planner.Wanted:
    if wrt is None:
        return given
    names = checks.subset("wrt", wrt, planner.INPUTS)
    for name, is_given in zip(planner.INPUTS, given, strict=True):
        if name in names and not is_given:
            raise ValueError(f"wrt names {name!r}, so {name} must be an array, not None")
    return tuple(name in names for name in planner.INPUTS)


def _outs(out: Any, wanted: planner.Wanted) -> tuple[Any, ...]:
    if out is None:
        return None, None, None, None
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a tuple (dx, dweight, dbias, dstate), not a {type(out).__name__}")
    if len(out) > len(wanted):
        raise ValueError(f"out must be a tuple (dx, dweight, dbias, dstate), not one of {len(out)} items")
    outs = (*out, *[None] * (len(wanted) - len(out)))
    for name, array, is_wanted in zip(planner.INPUTS, outs, wanted, strict=True):
        if array is not None and not is_wanted:
            raise ValueError(f"out has an array for d{name}, so {name} must be given and be in wrt; or put None there")
    return outs
