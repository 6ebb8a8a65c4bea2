"""The planner of a decoding step: a causal filter over a few new rows, which it shifts into a state in place."""

from typing import Any, NamedTuple

from eaves.ops.common import activations, sequences
from eaves.ops.row_conv.problem import Update
from eaves.runtime import checks
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View


class Arrays(NamedTuple):
    """The arrays of a call, under the names and with the axes that the `causal-conv1d` package gives them."""

    x: Any
    conv_state: Any
    weight: Any
    bias: Any = None
    cache_seqlens: Any = None
    conv_state_indices: Any = None


INTEGERS = ("cache_seqlens", "conv_state_indices")


def check_filter(x: Any, weight: Any, bias: Any) -> int:
    """Check views or tensors, of which x has its channels on axis 1. Returns the context."""
    width = x.shape[1]
    if weight.ndim != 2 or weight.shape[0] != width or weight.shape[1] < 1:
        raise ValueError(f"weight must have shape ({width}, context) to match x, not {tuple(weight.shape)}")
    checks.shape("bias", bias, (width,))
    return weight.shape[1]


def check_shapes(arrays: Arrays) -> None:
    x, state = arrays.x, arrays.conv_state
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape (batch, width) or (batch, width, time), not {tuple(x.shape)}")
    context, batch, width = check_filter(x, arrays.weight, arrays.bias), x.shape[0], x.shape[1]
    has_slots = arrays.conv_state_indices is not None
    fits = state.ndim == 3 and (has_slots or state.shape[0] == batch) and state.shape[1] == width
    if not fits or state.shape[2] < context - 1:
        raise ValueError(
            f"conv_state must have shape ({'slots' if has_slots else batch}, {width}, n) with n at least "
            f"{context - 1}, not {tuple(state.shape)}"
        )
    checks.shape("cache_seqlens", arrays.cache_seqlens, (batch,))
    checks.shape("conv_state_indices", arrays.conv_state_indices, (batch,))


@planned(writes=["conv_state"], integers=INTEGERS)
def update(plan: Plan, arrays: Arrays, /, activation: str | None, slope: float) -> View:
    check_shapes(arrays)
    y = plan.empty_like(arrays.x)
    if plan.is_outline:
        return y
    positions, slots = (sequences.for_kernels(plan, name, getattr(arrays, name)) for name in INTEGERS)
    plan.compute_in(arrays.x.dtype, arrays.conv_state.dtype)
    problem = Update(
        x=_channels_last(arrays.x),
        y=_channels_last(y),
        state=_channels_last(arrays.conv_state),
        weight=arrays.weight.permute((1, 0)),
        bias=arrays.bias,
        positions=positions if arrays.conv_state.size else None,
        slots=slots,
        activation=activations.restore(activation, slope),
    )
    if y.size:
        plan.back_end(__package__).update(plan, problem)
    return y


def _channels_last(view: View) -> View:
    return view.permute((0, 2, 1)) if view.ndim == 3 else view.unsqueeze(1)
