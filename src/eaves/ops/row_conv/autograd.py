"""Row convolution on PyTorch tensors: the operators and their gradient."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from eaves.ops.row_conv import plain, planner
from eaves.ops.row_conv.planner import Inputs, Wanted
from eaves.runtime import checks, pytorch
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.pytorch import KERNELS, Gradient, Memo, Operator

_STEPS: Memo[Callable[..., Any]] = Memo()


def forward(inputs: Inputs, out: Any, lookback: int, silu: bool, accumulate: float, return_state: bool) -> Any:
    inputs = _with_bounds(inputs)
    x, weight, _, state, starts, lengths = inputs
    dtype = pytorch.autocast_type(x) or x.dtype
    if out is None and not return_state:
        return FORWARD.call(inputs, (lookback, silu, dtype))

    # A decoding step costs one plan for both its results, and no operator.
    arrays, options = (*inputs, out), (lookback, silu, dtype, accumulate, return_state)
    step = _STEPS.find(arrays, options)
    if step is not None:
        return step(*arrays)
    pytorch.floats("x", x, x)
    if pytorch.writes_directly(*arrays) if out is not None else _needs_no_operator(arrays):
        arguments = *planner.checked(inputs), out, lookback, silu, NUMPY_TYPES[dtype], accumulate, return_state
        step = pytorch.shortcut(planner.forward, arguments, arrays)
        if step is None:
            return planner.forward(*arguments)
        _STEPS.add(arrays, options, step)
        return step(*arrays)

    if return_state:
        planner.check_causal(pytorch.floats("weight", weight, x), lookback)
    y = FORWARD.call(inputs, (lookback, silu, dtype if out is None else pytorch.compute_type(x.dtype, out.dtype)))
    kept = LAST_ROWS.call((x, state, starts, lengths), (lookback,)) if return_state else None
    y = pytorch.blend(y, out, 1.0, accumulate)
    return (y, kept) if return_state else y


def backward(
    inputs: Inputs, dy: Any, outs: tuple[Any, ...], lookback: int, silu: bool, wanted: Wanted, accumulate: float
) -> Sequence[Tensor | None]:
    inputs, x = _with_bounds(inputs), inputs[0]
    if any(out is not None for out in outs) and pytorch.writes_directly(pytorch.floats("x", x, x), *inputs, dy, *outs):
        return planner.backward(*planner.checked(inputs), dy, *outs, lookback, silu, wanted, accumulate)
    gradients = pytorch.spread(BACKWARD.call((*inputs, dy), (lookback, silu, wanted)), wanted)
    return [
        gradient if gradient is None else pytorch.blend(gradient, out, 1.0, accumulate)
        for gradient, out in zip(gradients, outs, strict=True)
    ]


def _needs_no_operator(arrays: Sequence[Any]) -> bool:
    return pytorch.route(*arrays) == KERNELS and not pytorch.is_recording(arrays)


def _with_bounds(inputs: Inputs) -> Inputs:
    x, weight, bias, state, starts, lengths = inputs
    return x, weight, bias, state, pytorch.bounds("starts", starts, x, -2), pytorch.bounds("lengths", lengths, x, -2)


def _arrange_forward(*arguments: Any) -> tuple[Any, ...]:
    lookback, silu, dtype = arguments[6:]
    return *planner.checked(arguments[:6]), None, lookback, silu, NUMPY_TYPES[dtype], 0.0, False


def _arrange_backward(*arguments: Any) -> tuple[Any, ...]:
    dy, lookback, silu, wanted = arguments[6:]
    return *planner.checked(arguments[:6]), dy, None, None, None, None, lookback, silu, tuple(wanted), 0.0


def _finish_backward(gradients: Sequence[Tensor | None], x: Tensor) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _arrange_last_rows(x: Tensor, state: Tensor | None, starts: Any, lengths: Any, lookback: int) -> tuple[Any, ...]:
    return x, *planner.checked((x, None, None, state, starts, lengths))[3:], lookback


def _fake_forward(x: Tensor, *arguments: Any) -> Tensor:
    *inputs, _, dtype = arguments
    planner.check_shapes(x, *inputs)
    return pytorch.fake_like(x, dtype)


def _fake_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    weight, bias, state, starts, lengths, dy, lookback, _, wanted = arguments
    planner.check_shapes(x, weight, bias, state, starts, lengths, lookback)
    checks.shape("dy", dy, x.shape)
    return [pytorch.fake_like(owner) for owner in compress((x, weight, bias, state), wanted)]


def _fake_last_rows(x: Tensor, state: Tensor | None, starts: Any, lengths: Any, lookback: int) -> Tensor:
    return x.new_empty((planner.count_sequences(x, starts, lengths), lookback, x.shape[-1]))


def _backward_options(wanted: Sequence[bool], *arguments: Any) -> tuple[Any, ...]:
    lookback, silu, _ = arguments[6:]
    return lookback, silu, tuple(wanted[:4])


_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? state, Tensor? starts, Tensor? lengths"

BACKWARD = Operator(
    f"row_conv_backward({_INPUTS}, Tensor dy, int lookback, bool silu, bool[] wanted) -> Tensor[]",
    planner=planner.backward,
    arrange=_arrange_backward,
    finish=_finish_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
FORWARD = Operator(
    f"row_conv({_INPUTS}, int lookback, bool silu, ScalarType dtype) -> Tensor",
    planner=planner.forward,
    arrange=_arrange_forward,
    fake=_fake_forward,
    plain=plain.forward,
    gradient=Gradient(BACKWARD, _backward_options),
)
LAST_ROWS = Operator(
    "row_conv_last_rows(Tensor x, Tensor? state, Tensor? starts, Tensor? lengths, int lookback) -> Tensor",
    planner=planner.last_rows,
    arrange=_arrange_last_rows,
    fake=_fake_last_rows,
    plain=plain.last_rows,
)
