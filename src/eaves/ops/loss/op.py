"""Cross entropy and the log-probability: the public functions, and the declarations of the operations."""

import math
from typing import Any

from eaves.ops.loss import planner
from eaves.ops.loss.planner import Arrays, BackwardArrays
from eaves.ops.loss.problem import Options
from eaves.runtime import checks, symbolic
from eaves.runtime.any_array import is_recording
from eaves.runtime.arrays import as_array, is_tensor
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.saved import Saved
from eaves.runtime.signature import Call, Run, fields_of, replaced


class LossSaved(Saved):
    """What a loss's backward needs beside x: a few numbers for each row, and copies of the target and the weight."""


def cross_entropy(
    x: Any,
    target: Any,
    axis: int | None = None,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    return_saved: bool = False,
) -> Any:
    """PyTorch's cross entropy of `z = scale * x`, in one read of x and without a temporary of its size.

    Args:
        x: The logits: an array of floats, with any strides. `-inf` masks a class.
        target: Each row's class: integers with the shape of x without `axis`.
        axis: The axis of the classes. It may be left out where x has one or two axes, and is then the last.
        weight: One number for each class. It gets no gradient.
        ignore_index: Rows with this target are not read. Their loss and their gradient are 0.
        reduction: "mean", "sum" or "none". The mean divides by the sum of the targets' weights.
        label_smoothing: The share of each target that is spread evenly over all classes.
        z_loss: Adds this times the square of each row's `log(sum(exp(z)))`, unweighted.
        scale: One over the temperature.
        softcap: Makes `z = softcap * tanh(scale * x / softcap)`.
        inplace_backward: Lets autograd write the gradient over x, unless x is a leaf or overlaps itself.
        return_saved: Whether to return what `cross_entropy_backward` needs.

    Returns:
        The loss, in float32 or for a float64 x in float64; or `(loss, saved)`. A reduced loss is a 0-d array.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value. That includes a target on the host that is no
            class. On a GPU, such a target makes its row NaN.
    """
    options = checked_options(axis, ignore_index, scale, softcap, x=x)
    options = for_cross_entropy(options, reduction, label_smoothing, z_loss, x)
    y, _, saved = forward(Arrays(x, target, weight), options, bool(inplace_backward), bool(return_saved))
    return (y, saved) if return_saved else y


def log_prob(
    x: Any,
    index: Any,
    axis: int | None = None,
    *,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    inplace_backward: bool = False,
    return_saved: bool = False,
) -> Any:
    """`log_softmax(scale * x)` at one class of each row, in one read of x and without a temporary of its size.

    Args:
        x: The logits: an array of floats, with any strides. `-inf` masks a class.
        index: Each row's class: integers with the shape of x without `axis`.
        axis: The axis of the classes. It may be left out where x has one or two axes, and is then the last.
        ignore_index: Rows with this index are not read. Their results and their gradient are 0.
        scale: One over the temperature.
        softcap: Takes the softmax of `softcap * tanh(scale * x / softcap)`.
        return_entropy: Whether to return each row's entropy too. It is differentiable.
        inplace_backward: Lets autograd write the gradient over x, unless x is a leaf or overlaps itself.
        return_saved: Whether to return what `log_prob_backward` needs.

    Returns:
        The log-probabilities, in float32 or for a float64 x in float64. The entropy and `saved` follow in a tuple, if
        they were asked for.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value. That includes an index on the host that is no
            class. On a GPU, such an index makes its row NaN.
    """
    options = for_log_prob(checked_options(axis, ignore_index, scale, softcap, x=x), return_entropy)
    y, entropy, saved = forward(Arrays(x, index), options, bool(inplace_backward), bool(return_saved))
    results = (y, entropy) if return_entropy else (y,)
    return (*results, saved) if return_saved else results if return_entropy else y


def cross_entropy_backward(dy: Any, x: Any, saved: LossSaved, *, out: Any = None) -> Any:
    """The gradient of `cross_entropy`.

    Args:
        dy: The gradient of the loss, with its shape. For a reduced loss, a number will do.
        x: The logits.
        saved: What forward returned with `return_saved=True`.
        out: Receives the result. It has the type of x, and may be x.

    Returns:
        `out`, or a new array with the kind, type and memory order of x.

    Raises:
        TypeError: `saved` is something else, or x has another kind or dtype than in forward.
        ValueError: An array has the wrong shape or device, or `out` is given while autograd is recording.
    """
    checks.given("dy", dy)
    _check_saved(saved, is_log_prob=False)
    return saved._backward(x, dy=dy, out=out)


def log_prob_backward(dy: Any, x: Any, saved: LossSaved, *, dentropy: Any = None, out: Any = None) -> Any:
    """The gradient of `log_prob`.

    Args:
        dy: The gradient of the log-probabilities. Beside `dentropy`, None stands for zeros.
        x: The logits.
        saved: What forward returned with `return_saved=True`.
        dentropy: The gradient of the entropy, if forward returned that.
        out: Receives the result. It has the type of x, and may be x.

    Returns:
        `out`, or a new array with the kind, type and memory order of x.

    Raises:
        TypeError: `saved` is something else, or x has another kind or dtype than in forward.
        ValueError: An array has the wrong shape or device, forward returned no entropy for `dentropy`, or `out` is
            given while autograd is recording.
    """
    _check_saved(saved, is_log_prob=True)
    if dentropy is None:
        checks.given("dy", dy)
    elif not saved._call().options.returns_entropy:
        raise ValueError("dentropy needs a saved from log_prob(..., return_entropy=True)")
    return saved._backward(x, dy=dy, dentropy=dentropy, out=out)


def cross_entropy_of_copies(
    x: Any,
    target: Any,
    axis: int,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`cross_entropy` that keeps nothing which its caller can change, as PyTorch's keeps only a result of its own.

    Backward writes dx over the copy of x unless the graph is retained, so the peak of memory does not grow.
    """
    options = for_cross_entropy(checked_options(axis, ignore_index, 1.0, None), reduction, label_smoothing, 0.0)
    if not is_recording((x,)):
        return forward(Arrays(x, target, weight), options, False, False)[0]
    x = x.clone()
    operands = x, checked_target(target, x, options), weight
    return (FORWARD_OF_COPY if may_overwrite(x) else FORWARD).call(operands, (options, False, True))[0]


def checked_options(
    axis: Any, ignore_index: Any, scale: Any, softcap: Any, offset: int = 0, *, x: Any = None
) -> Options:
    """The options that both losses have."""
    ignored = checks.integer("ignore_index", ignore_index)
    if not -(2**63) <= ignored < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, not be {ignored}")
    scale = checks.positive("scale", scale, x)
    if softcap is not None:
        softcap = checks.positive("softcap", softcap, x)
        # The kernels take both ratios.
        checks.finite("the ratio of scale and softcap", max(scale / softcap, softcap / scale), x)
    return Options(
        axis=None if axis is None else checks.integer("axis", axis),
        ignore_index=ignored,
        scale=scale,
        softcap=softcap,
        offset=offset,
    )


def for_cross_entropy(common: Options, reduction: Any, label_smoothing: Any, z_loss: Any, x: Any = None) -> Options:
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    smoothing = checks.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], not be {smoothing}")
    return replaced(common, reduction=reduction, label_smoothing=smoothing, z_loss=checks.finite("z_loss", z_loss, x))


def for_log_prob(common: Options, return_entropy: Any) -> Options:
    return replaced(common, is_log_prob=True, returns_entropy=bool(return_entropy))


def forward(arrays: Arrays, options: Options, inplace: bool, return_saved: bool) -> tuple[Any, Any, LossSaved | None]:
    """Either loss, with checked options. Returns y, the entropy and `saved`."""
    x = as_array("x", arrays.x)
    operands = x, checked_target(arrays.target, x, options), arrays.weight
    operation = FORWARD_IN_PLACE if inplace and is_recording((x,)) and may_overwrite(x) else FORWARD
    if not return_saved:
        y, entropy, *_ = operation.call(operands, (options, False, False))
        return y, entropy, None
    (y, entropy, *_), saved = LossSaved.forward(operation, operands, (options, True, True))
    return y, entropy, saved


def checked_target(target: Any, x: Any, options: Options, classes: float | None = None) -> Any:
    """A target on the host is checked, and beside a GPU's tensor it is uploaded once for forward and backward."""
    name = options.target_name()
    checks.given(name, target)
    classes = x.shape[options.class_axis(x.ndim)] if classes is None else classes
    if not is_tensor(x):
        return planner.checked_target(target, options, classes)
    import torch

    import eaves.runtime.arrays.tensor as arrays
    import eaves.runtime.pytorch.tensors as tensors

    if isinstance(target, torch.Tensor):
        if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
            raise TypeError(f"{name} must hold integers, not {target.dtype}")
        if x.is_cpu or not target.is_cpu:
            return target
    if torch.compiler.is_compiling():
        return torch.as_tensor(target, device=x.device)
    tensors.floats("x", x, x)  # A nested tensor has no number of classes to compare with.
    return arrays.to_tensor(name, planner.checked_target(target, options, classes), x.device)


def may_overwrite(x: Any) -> bool:
    import eaves.runtime.pytorch.tensors as tensors

    return tensors.may_overwrite(x)


def _check_saved(saved: Any, *, is_log_prob: bool) -> None:
    if not isinstance(saved, LossSaved) or saved._call().options.is_log_prob != is_log_prob:
        came = "the other loss's" if isinstance(saved, LossSaved) else f"a {type(saved).__name__}"
        function = "log_prob" if is_log_prob else "cross_entropy"
        raise TypeError(f"saved must come from {function}(..., return_saved=True), not be {came}")


def _checking_targets(run: Run, call: Call) -> Run:
    """On the CPU, a target that is no class is an error. It makes its row NaN, so only a NaN calls for a search."""
    return symbolic.partial(_run_and_check, run, call.options) if call.x.is_cpu else run


def _run_and_check(run: Run, options: Options, x: Any, target: Any, weight: Any) -> Any:
    y, *_ = results = run(x, target, weight)
    if math.isnan((y.sum() if y.ndim else y).item()):
        planner.checked_target(target, options, x.shape[options.class_axis(x.ndim)])
    return results


def _gradient(call: Call, backward: Operation, *options: Any) -> Backward:
    reads = {"target": "target_copy", "weight": "weight_copy"} if call.keeps else {}
    return Backward(backward, (call.options, *options), reads)


@composed(integers=["target"])
def _backward_over_x(arrays: BackwardArrays, /, options: Options, spares_retained: bool) -> Any:
    from eaves.runtime.pytorch.private.autograd import keeps_graph

    x = arrays.x.detach()  # This tensor has no history, and shares the version of x.
    return BACKWARD.call((x, *arrays[1:], None if spares_retained and keeps_graph() else x), (options,))


FORWARD = Operation(
    "loss",
    planner.forward,
    ("y", "entropy", "statistics", "target_copy", "weight_copy"),
    constants=("weight",),
    exact=("statistics",),
    checks_results=_checking_targets,
    parameter="weight",
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=lambda call, _: _gradient(call, BACKWARD),
)
BACKWARD: Operation = Operation(
    "loss_backward",
    planner.backward,
    ("dx",),
    outs={"dx": "out"},
    exact=("statistics",),
    parameter="weight",
    decomposition=f"{__package__}.decomposition:backward",
)
BACKWARD_OVER_X = Operation(
    "loss_backward_over_x",
    _backward_over_x,
    ("dx",),
    exact=("statistics",),
    is_traceable=False,
    decomposition=lambda call: BACKWARD.call((*fields_of(call, BackwardArrays), None), (call.options,)),
)
FORWARD_IN_PLACE = FORWARD.variant("loss_in_place", gradient=lambda call, _: _gradient(call, BACKWARD_OVER_X, False))
FORWARD_OF_COPY = FORWARD.variant("loss_of_copy", gradient=lambda call, _: _gradient(call, BACKWARD_OVER_X, True))
