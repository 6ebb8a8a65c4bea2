"""Row convolution: the public functions, the call that modules make, and the declarations of the operations."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from eaves.ops.common import activations, sequences
from eaves.ops.row_conv import decoding, planner
from eaves.ops.row_conv.problem import Filter, Inputs, Targets, Wanted
from eaves.runtime import checks
from eaves.runtime.any_array import autocast_type, is_recording
from eaves.runtime.arrays import as_array
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.signature import Call, replaced


class RowConvGradients(NamedTuple):
    """The result of `row_conv_backward`. A gradient that was not asked for is None."""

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
    dilation: int = 1,
    bias: Any = None,
    activation: activations.Argument = None,
    lengths: Any = None,
    state: Any = None,
    return_state: bool = False,
    out: Any = None,
    accumulate: float = 0.0,
) -> Any:
    """Filter each channel along time: `y[t] = activation(bias + sum(weight[j] * x[t + (j - lookback) * dilation]))`.

    Rows outside the sequence of `t` count as zero.

    Args:
        x: Packed sequences, `(rows, width)` or `(1, rows, width)`; or padded ones, `(batch, time, width)`.
        weight: `(context, width)`, or `(width, 1, context)` as a depthwise `Conv1d` stores it.
        starts: For packed `x`, each sequence's first row and then `rows`. Without it, `x` is one sequence.
        lookback: How many taps lie before `t`. 0 only looks ahead, and `context - 1` is causal.
        dilation: The distance between taps, in rows.
        bias: `(width,)`.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu", "gelu" or
            "gelu_tanh".
        lengths: For padded `x`, the length of each sequence. The result is 0 in the padding.
        state: `(sequences, lookback * dilation, width)`: the rows before each sequence, in place of zeros.
        return_state: Whether to return the `state` for the next call too. The filter must be causal.
        out: The array to write, as `out = y + accumulate * out`.
        accumulate: See `out`.

    Returns:
        `y`, with the kind, type and memory order of `x`; or `(y, state)`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A shape, an option, or a value of `starts` or `lengths` on the host is wrong.
    """
    filter = filter_of(lookback, activation, dilation)
    accumulate, return_state = checks.accumulate(accumulate, out, x), bool(return_state)
    inputs = _inputs(x, weight, bias, state, starts, lengths)
    dtype = autocast_type(x) if out is None else None
    if return_state and is_recording(inputs):
        # The kernels have no gradient for the state, so PyTorch's own operations make that.
        planner.check_causal(as_array("weight", weight), filter.lookback)
        y, _ = FORWARD.call((*inputs, out), (filter, dtype, accumulate, False))
        return y, LAST_ROWS.call((x, state, inputs.starts, inputs.lengths), (filter.depth(),))
    y, next_state = FORWARD.call((*inputs, out), (filter, dtype, accumulate, return_state))
    return (y, next_state) if return_state else y


def row_conv_backward(
    dy: Any,
    x: Any,
    weight: Any,
    starts: Any = None,
    *,
    lookback: int,
    dilation: int = 1,
    bias: Any = None,
    activation: activations.Argument = None,
    lengths: Any = None,
    state: Any = None,
    wrt: Collection[str] | None = None,
    out: Sequence[Any] | None = None,
    accumulate: float = 0.0,
) -> RowConvGradients:
    """Compute the gradients of `row_conv`. The arguments not listed here are those that it was given.

    Args:
        dy: The gradient of the result.
        wrt: Which of "x", "weight", "bias" and "state" get a gradient. By default, all that are given do.
        out: The arrays to write, in the order of the result, with None where a new one is wanted.
        accumulate: Each array in `out` becomes `gradient + accumulate * out`.

    Returns:
        The named tuple `(dx, dweight, dbias, dstate)`. Each has the shape and type of its input, or is None.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: As for `row_conv`; or `wrt` or `out` asks for the gradient of an input that is not given.
    """
    filter = filter_of(lookback, activation, dilation)
    checks.given("dy", dy)
    wanted = _wanted(wrt, Wanted(x=True, weight=True, bias=bias is not None, state=state is not None))
    outs = _outs(out, wanted)
    accumulate = checks.accumulate(accumulate, out if any(array is not None for array in outs) else None, x)
    inputs = _inputs(x, weight, bias, state, starts, lengths)
    return RowConvGradients(*BACKWARD.call((*inputs, dy, *outs), (filter, wanted, accumulate)))


def convolve(x: Any, weight: Any, bias: Any, filter: Filter, dtype: Any, state: Any = None, seq_idx: Any = None) -> Any:
    """Row convolution as a module calls it, with a checked filter and without bounds."""
    return FORWARD.call((x, weight, bias, state, None, None, seq_idx, None), (filter, dtype, 0.0, False))[0]


def filter_of(lookback: Any, activation: Any, dilation: Any = 1) -> Filter:
    """Check the options that describe a filter, as far as that is possible without its weights."""
    record = activations.lookup(activation)
    if type(lookback) is not int or type(dilation) is not int:
        lookback, dilation = checks.integer("lookback", lookback), checks.integer("dilation", dilation)
    if not 0 < dilation < 2**63:
        raise ValueError(f"dilation must be at least 1 and fit in 64 bits, not be {dilation}")
    return Filter(lookback, record.name, record.slope, dilation)


def _inputs(x: Any, weight: Any, bias: Any, state: Any, starts: Any, lengths: Any) -> Inputs:
    checks.given("weight", weight)
    x = as_array("x", x)
    planner.check_form(x, starts, lengths)
    if starts is not None or lengths is not None:
        starts, lengths = sequences.as_operand("starts", starts, x, -2), sequences.as_operand("lengths", lengths, x, -2)
    return Inputs(x, weight, bias, state, starts, lengths)


def _wanted(wrt: Collection[str] | None, given: Wanted) -> Wanted:
    if wrt is None:
        return given
    names = checks.subset("wrt", wrt, Wanted._fields)
    for name in names:
        if not getattr(given, name):
            raise ValueError(f"wrt names {name!r}, so {name} must be an array, not None")
    return Wanted(*(name in names for name in Wanted._fields))


def _outs(out: Any, wanted: Wanted) -> Targets:
    if out is None:
        return Targets()
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a tuple (dx, dweight, dbias, dstate), not a {type(out).__name__}")
    if len(out) > len(wanted):
        raise ValueError(f"out must be a tuple (dx, dweight, dbias, dstate), not one of {len(out)} items")
    outs = Targets(*out)
    for name, array, is_wanted in zip(Wanted._fields, outs, wanted, strict=True):
        if array is not None and not is_wanted:
            raise ValueError(f"out has an array for d{name}, so {name} must be given and be in wrt; or put None there")
    return outs


def _with_checked_bounds(call: Call) -> Call:
    bounds = {name: each for name in ("starts", "lengths") if (each := getattr(call, name)) is not None}
    return replaced(call, **{name: sequences.checked(name, each, call.x.shape[-2]) for name, each in bounds.items()})


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    return Backward(BACKWARD, (call.filter, Wanted(*(name in wanted for name in Wanted._fields)), 0.0))


def _flops_of_one_pass(call: Call) -> int:
    """A multiplication and an addition for each tap of each result."""
    context, _ = planner.filter_shape(call.weight, call.filter.lookback)
    shape = list(call.x.shape)
    if call.filter.crops:
        shape[-1 if call.filter.time_last else -2] -= call.filter.depth()
    return 2 * context * math.prod(shape)


FORWARD = Operation(
    "row_conv",
    planner.forward,
    ("y", "next_state"),
    outs={"y": "out"},
    checked=_with_checked_bounds,
    parameter="weight",
    flops=_flops_of_one_pass,
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=_gradient,
)
BACKWARD = Operation(
    "row_conv_backward",
    planner.backward,
    Targets._fields,
    outs={name: name for name in Targets._fields},
    converts_outs=True,
    checked=_with_checked_bounds,
    parameter="weight",
    flops=lambda call: (call.wanted.x + call.wanted.weight) * _flops_of_one_pass(call),
    decomposition=f"{__package__}.decomposition:backward",
)
LAST_ROWS = Operation(
    "row_conv_last_rows",
    planner.last_rows,
    ("rows",),
    checked=_with_checked_bounds,
    decomposition=f"{__package__}.decomposition:last_rows",
)
UPDATE = Operation(
    "row_conv_update",
    decoding.update,
    ("y",),
    parameter="weight",
    flops=lambda call: 2 * call.weight.shape[-1] * call.x.numel(),
    decomposition=f"{__package__}.decomposition:update",
)
