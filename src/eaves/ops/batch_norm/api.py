"""The public functions."""

from collections.abc import Collection, Sequence
from typing import Any

from eaves.ops.batch_norm import calls, planner
from eaves.ops.batch_norm.calls import Arrays, Exchange, Gradients, Saved
from eaves.ops.batch_norm.planner import Options
from eaves.ops.batch_norm.problem import ACTIVATIONS
from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor, kinds
from eaves.runtime.dtypes import native

_INPUTS = ("x", "weight", "bias", "residual")


def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int | Sequence[int] = 1,
    residual: Any = None,
    activation: str | None = None,
    lengths: Any = None,
    out: Any = None,
    return_saved: bool = False,
) -> Any:
    """`activation(weight * (x - mean) / sqrt(var + eps) + bias + residual)`, for each channel.

    The statistics are the batch's own in training or if no running ones are given. Training updates the running ones
    in place. `activation` is None, "relu" or "silu". `lengths` leaves each sample's padding out of the statistics,
    and gives zeros there. `return_saved=True` returns `(y, saved)`, for `batch_norm_backward`.
    """
    options = checked_options(channel_axis, activation, training, checks.number("momentum", momentum), eps)
    return normalize((x, out, residual, lengths, weight, bias, running_mean, running_var, None), options, return_saved)


def batch_norm_backward(dy: Any, x: Any, saved: Saved, *, wrt: Collection[str] | None = None) -> Gradients:
    """The gradients `(dx, dweight, dbias, dresidual)`, from `x` and the `saved` that `batch_norm` returned for it.

    `wrt` names those to make, out of "x", "weight", "bias" and "residual": by default x and what else forward had.
    """
    checks.given("dy", dy)
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must come from batch_norm(..., return_saved=True), not be a {type(saved).__name__}")
    wanted = _, weight, bias, _ = saved._had
    if wrt is not None:
        names = checks.subset("wrt", wrt, _INPUTS)
        weight, bias = (weight or ()) if "weight" in names else None, (bias or ()) if "bias" in names else None
        wanted = "x" in names, weight, bias, "residual" in names
    arrays = x, dy, saved._statistics, saved._mask, saved._residual, saved._lengths
    if is_tensor(x):
        import eaves.ops.batch_norm.autograd as autograd

        return Gradients(*autograd.backward(arrays, saved._context, wanted, saved._exchange))
    return Gradients(*calls.backward(arrays, saved._context, wanted, saved._exchange))


def checked_options(channel_axis: Any, activation: Any, training: Any, momentum: float | None, eps: Any) -> Options:
    checks.choice("activation", activation, ACTIVATIONS)
    eps = checks.number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    return checks.integers("channel_axis", channel_axis), activation, bool(training), momentum, eps


def normalize(arrays: Arrays, options: Options, return_saved: bool = False, exchange: Exchange | None = None) -> Any:
    """What all forms of forward share. With `exchange`, batch statistics are those of all ranks.

    Training adds one to the count of batches if there is one, and a momentum of None is 1 / that count.
    """
    x, out, residual, lengths, weight, bias, mean, var, batches = arrays
    if (mean is None) != (var is None):
        given = "running_var" if mean is None else "running_mean"
        raise ValueError(f"running_mean and running_var must come as a pair, but only {given} came")
    is_quantized = out is not None and calls.is_int8(out)
    if is_quantized and (options[2] or mean is None or return_saved or not calls.is_int8(x)):
        raise ValueError("an int8 out needs an int8 x, running statistics, training=False and return_saved=False")
    if is_tensor(x):
        import eaves.ops.batch_norm.autograd as autograd

        return autograd.forward(arrays, options, bool(return_saved), exchange)

    x = as_array("x", x, keep_integers=is_quantized)
    axes, activation, training, _, _ = options
    lengths = calls.checked_lengths(lengths, x, axes)
    arrays = x, out, residual, lengths, weight, bias, mean, var, batches
    if not return_saved:
        return calls.forward(arrays, options, False, exchange)[0]
    kept = residual if planner.keeps_addends(activation) else None
    if kept is not None and out is not None:
        kept = planner.snapshot(as_array("residual", kept))  # `out` may overwrite it.
    y, statistics, mask = calls.forward(arrays, options, True, exchange)
    context = x.shape, x.strides, axes, activation, training or mean is None
    had = True, _form("weight", weight), _form("bias", bias), residual is not None
    return y, Saved(statistics, mask, kept, lengths, context, had, exchange)


def _form(name: str, parameter: Any) -> planner.Form | None:
    if parameter is None:
        return None
    array = as_array(name, parameter)
    described = kinds[type(array)].describe(name, array) if is_tensor(array) else array
    return described.shape, native(described.dtype)[0]
