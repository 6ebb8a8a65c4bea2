"""`linear_cross_entropy` and `linear_log_prob`: the public functions, and the declarations of their operations.

A reduced loss makes its gradients in forward, while it has each block of logits, and backward only multiplies them by
dy. Any other loss makes the logits again in backward.
"""

from typing import Any

from eaves.ops.loss import op
from eaves.ops.loss.linear.problem import Gradients, Settings, Tensors, Wanted, check_tensors
from eaves.ops.loss.problem import Options
from eaves.runtime.any_array import autocast_type
from eaves.runtime.arrays import is_tensor
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.signature import Call


def linear_cross_entropy(
    x: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    return_argmax: bool = False,
) -> Any:
    """`cross_entropy` of `F.linear(x, linear_weight, linear_bias)`, with only one block of those logits at a time.

    Args:
        x: The hidden states, `(..., features)`, as a PyTorch tensor.
        linear_weight: `(classes, features)`. Its gradient is summed in float32 or better.
        target: Each row's class: integers with the shape of x without its last axis.
        linear_bias: One number for each class, which is added to the logits.
        weight, ignore_index, reduction, label_smoothing, z_loss, scale, softcap: As in `cross_entropy`.
        return_argmax: Whether to return each row's first largest class too. It is `ignore_index` in an ignored row.

    Returns:
        The loss, in float32 or for a float64 x in float64; or `(loss, argmax)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value. That includes a target on the host that is no
            class. On a GPU, such a target makes its row NaN.
    """
    options = op.checked_options(-1, ignore_index, scale, softcap, x=x)
    options = op.for_cross_entropy(options, reduction, label_smoothing, z_loss, x)
    y, _, argmax = _call(Tensors(x, linear_weight, linear_bias, target, weight), options, bool(return_argmax))
    return (y, argmax) if return_argmax else y


def linear_log_prob(
    x: Any,
    linear_weight: Any,
    index: Any,
    *,
    linear_bias: Any = None,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
) -> Any:
    """`log_prob` of `F.linear(x, linear_weight, linear_bias)`, with only one block of those logits at a time.

    Args:
        x: The hidden states, `(..., features)`, as a PyTorch tensor.
        linear_weight: `(classes, features)`. Its gradient is summed in float32 or better.
        index: Each row's class: integers with the shape of x without its last axis.
        linear_bias: One number for each class, which is added to the logits.
        ignore_index, scale, softcap, return_entropy: As in `log_prob`.

    Returns:
        The log-probabilities, in float32 or for a float64 x in float64; or `(log_prob, entropy)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value. That includes an index on the host that is no
            class. On a GPU, such an index makes its row NaN.
    """
    options = op.for_log_prob(op.checked_options(-1, ignore_index, scale, softcap, x=x), return_entropy)
    y, entropy, _ = _call(Tensors(x, linear_weight, linear_bias, index, None), options, False)
    return (y, entropy) if return_entropy else y


def _call(given: Tensors, options: Options, returns_argmax: bool) -> tuple[Any, ...]:
    """Returns y, the entropy and the argmax."""
    for name, value in (("x", given.x), ("linear_weight", given.linear_weight)):
        if not is_tensor(value):
            raise TypeError(f"{name} must be a PyTorch tensor, not a {type(value).__name__}")
    import torch

    import eaves.runtime.pytorch.operator as operators

    x, linear_weight, bias, target, weight = operators.OPERATORS[_FORWARD.name].as_tensors(tuple(given))
    if bias is not None and not is_tensor(given.linear_bias):
        bias = bias.to(linear_weight.dtype)
    if linear_weight.ndim:
        target = op.checked_target(target, x, options, classes=linear_weight.shape[0])
    tensors = Tensors(x, linear_weight, bias, target if is_tensor(target) else torch.as_tensor(target), weight)
    half = autocast_type(x)
    check_tensors(tensors, options, half is not None)
    settings = Settings(options, half or x.dtype, returns_argmax)
    # In float16, gradients that are made before a loss scaler's dy arrives would underflow.
    is_early = options.reduction != "none" and settings.logits_type != torch.float16 and torch.is_grad_enabled()
    early = Wanted(*[is_early and each is not None and each.requires_grad for each in (x, linear_weight, bias)])
    return _FORWARD.call(tuple(tensors), (settings, early, False))[:3]


@composed(integers=["target"])
def _forward(tensors: Tensors, /, settings: Settings, early: Wanted, saves: bool) -> tuple[Any, ...]:
    from eaves.ops.loss.linear import blocks

    return blocks.forward(tensors, settings, early, saves)


@composed(integers=["target"])
def _backward(
    tensors: Tensors, statistics: Any, dy: Any, dentropy: Any, /, settings: Settings, wanted: Wanted
) -> tuple[Any, ...]:
    from eaves.ops.loss.linear import blocks

    return blocks.backward(tensors, settings, wanted, statistics, dy, dentropy)


@composed(integers=["target"])
def _scale(tensors: Tensors, early: Gradients, dy: Any, /, settings: Settings, wanted: Wanted) -> tuple[Any, ...]:
    from eaves.ops.loss.linear import blocks

    return blocks.scale(tensors, early, dy)


def _gradient(call: Call, names: frozenset[str]) -> Backward:
    wanted = Wanted(*[name in names for name in Wanted._fields])
    return Backward(_SCALE if any(call.early) else _BACKWARD, (call.settings, wanted))


_GRADIENTS = ("dx", "dlinear_weight", "dlinear_bias")
_FORWARD = Operation(
    "linear_loss",
    _forward,
    ("y", "entropy", "argmax", "statistics", *Gradients._fields),
    constants=("weight",),
    exact=("statistics",),
    parameter="linear_weight",
    outline=f"{__package__}.results:of_forward",
    decomposition=f"{__package__}.decomposition:forward",
    flops=lambda call: _flops(call, call.early),
    gradient=_gradient,
)
_BACKWARD = Operation(
    "linear_loss_backward",
    _backward,
    _GRADIENTS,
    exact=("statistics",),
    parameter="linear_weight",
    outline=f"{__package__}.results:of_backward",
    decomposition=f"{__package__}.decomposition:backward",
    flops=lambda call: _flops(call, call.wanted),
)
_SCALE = Operation(
    "linear_loss_scale",
    _scale,
    _GRADIENTS,
    parameter="linear_weight",
    decomposition=f"{__package__}.decomposition:backward",
)


def _flops(call: Call, wanted: Wanted) -> int:
    return 2 * call.target.numel() * call.linear_weight.numel() * (1 + wanted.x + wanted.linear_weight)
