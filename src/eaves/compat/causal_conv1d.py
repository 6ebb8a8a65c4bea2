"""The two functions of the `causal-conv1d` package, for any context, width, layout and device."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.common import activations
from eaves.ops.row_conv import decoding, decomposition, op
from eaves.ops.row_conv.op import LAST_ROWS, UPDATE
from eaves.ops.row_conv.problem import LONGEST_SHORT_CONTEXT, Filter, Inputs
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import floats


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: activations.Argument = None,
) -> Any:
    """Filter each channel along time, so that the last tap meets the present step.

    Args:
        x: `(batch, width, time)`, in any memory order.
        weight: `(width, context)`.
        bias: `(width,)`.
        seq_idx: `(batch, time)`, int32 or int64. A tap counts only where it has the number of its result. A negative
            number marks padding, whose result is 0. It cannot be combined with `return_final_states`.
        initial_states: `(batch, width, context - 1)`: the steps before x, in place of zeros. It gets a gradient,
            and belongs to the sequence of the first step.
        return_final_states: Whether to return the `initial_states` of the next call too.
        final_states_out: Receives those, with `return_final_states`. It may be `initial_states`. A buffer that
            needs no gradient stays so, and gradients then flow through the states that are returned.
        activation: None, "silu" or "swish", or another activation of `eaves.row_conv`.

    Returns:
        The result, with the type and memory order of x; or that and the final states.

    Raises:
        TypeError: An argument is no tensor, or has the wrong dtype.
        ValueError: An argument has the wrong shape or device, or `seq_idx` is combined with final states.
    """
    _check_tensors(x=x, weight=weight)
    _check_optional_tensors(bias=bias, initial_states=initial_states, final_states_out=final_states_out)
    _check_integers(seq_idx=seq_idx)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (batch, width, time), not {tuple(x.shape)}")
    depth = decoding.check_filter(x, weight, bias) - 1
    if initial_states is None and not return_final_states:
        return convolve(x, weight, bias, activation, seq_idx=seq_idx)

    if seq_idx is not None and return_final_states:
        raise ValueError("seq_idx cannot be combined with return_final_states")
    out = floats("final_states_out", final_states_out, x) if return_final_states else None
    checks.shape("initial_states", initial_states, (*x.shape[:2], depth))
    checks.shape("final_states_out", out, (*x.shape[:2], depth))
    state = None if initial_states is None else initial_states.mT
    if state is not None and out is not None and torch.is_grad_enabled():
        state = state.clone()  # Backward reads it again, and `out` may be the same memory.
    y = convolve(x, weight, bias, activation, state=state, seq_idx=seq_idx)
    if not return_final_states:
        return y
    final_states = LAST_ROWS.call((x.mT, state, None, None), (depth,)).mT
    if out is None:
        return y, final_states
    if final_states.requires_grad and not out.requires_grad:
        # A buffer that joined this step's graph would lead the next step's backward pass through it again.
        out.copy_(final_states.detach())
        return y, final_states.to(out.dtype)
    return y, out.copy_(final_states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: activations.Argument = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filter the new steps after those in `conv_state`, and shift them into it, all in one launch.

    Args:
        x: `(batch, width)`, or `(batch, width, time)`.
        conv_state: `(slots, width, n)` with `n >= context - 1`, oldest step first. No gradient flows through it.
        weight: `(width, context)`.
        bias: `(width,)`.
        activation: As for `causal_conv1d_fn`.
        cache_seqlens: `(batch,)`, int32 or int64. It makes the state a ring, in which x is written from
            `cache_seqlens % n` on. It is not advanced.
        conv_state_indices: `(batch,)`, int32 or int64: each sample's own slot. One outside the state gives a result
            of 0, and changes nothing.

    Returns:
        The result, with the shape, type and memory order of x.

    Raises:
        TypeError: An argument is no tensor, or has the wrong dtype.
        ValueError: An argument has the wrong shape or device, or `conv_state` overlaps itself.
    """
    _check_tensors(x=x, conv_state=conv_state, weight=weight)
    if cache_seqlens is not None or conv_state_indices is not None:
        _check_integers(cache_seqlens=cache_seqlens, conv_state_indices=conv_state_indices)
    record = activations.lookup(activation)
    return UPDATE.call((x, conv_state, weight, bias, cache_seqlens, conv_state_indices), (record.name, record.slope))


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: activations.Argument,
    *,
    dilation: int = 1,
    state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_fn` as a row convolution. As in that package, autocast does not change the result's type."""
    record, context = activations.lookup(activation), weight.shape[1]
    filter = Filter(context - 1, record.name, record.slope, dilation, time_last=True)
    if seq_idx is not None and context > LONGEST_SHORT_CONTEXT:
        inputs = Inputs(x, weight.T, bias, state, None, None, seq_idx)
        return decomposition.filtered(inputs, filter, floats("x", x, x).dtype)
    return op.convolve(x, weight.T, bias, filter, x.dtype, state, seq_idx)


def _check_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(value).__name__}")


def _check_optional_tensors(**given: Any) -> None:
    _check_tensors(**{name: value for name, value in given.items() if value is not None})


def _check_integers(**given: Any) -> None:
    _check_optional_tensors(**given)
    for name, value in given.items():
        if value is not None and value.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must have dtype int32 or int64, not {value.dtype}")
