"""The losses as PyTorch operators: for each, its kernels, its fake results, its decomposition and its gradient."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from eaves.ops.loss import planner
from eaves.ops.loss.planner import Arrays, BackwardArrays
from eaves.ops.loss.problem import Options
from eaves.ops.loss.pytorch import decomposition
from eaves.runtime import symbolic
from eaves.runtime.pytorch.fast_path import FastPath
from eaves.runtime.pytorch.gradient import Backward
from eaves.runtime.pytorch.operator import Operator
from eaves.runtime.pytorch.routing import KERNELS, is_recording, route
from eaves.runtime.pytorch.signature import Call, Run, Tensors, fields_of
from eaves.runtime.pytorch.tensors import compute_type, fake_like

_OPTIONS = (
    "int? axis, int ignore_index, float scale, float? softcap, str reduction, float label_smoothing, float z_loss, "
    "bool is_log_prob, bool returns_entropy, int offset"
)
_BACKWARD_SCHEMA = (
    "loss_backward(Tensor x, Tensor target, Tensor? weight, Tensor statistics, Tensor? dy, Tensor? dentropy, "
    f"{_OPTIONS}) -> (Tensor dx)"
)


def _forward_kernels(call: Call) -> "partial[Any]":
    return partial(planner.forward, *fields_of(call, Arrays), fields_of(call, Options), call.saves, False)


def _check_targets(run: Run, call: Call) -> Run:
    """On the CPU, a target that is no class is an error. It makes its row NaN, so only a NaN calls for a search."""
    return symbolic.partial(_run_checked, run, fields_of(call, Options)) if call.x.is_cpu else run


def _run_checked(run: Run, options: Options, x: Tensor, target: Tensor, weight: Tensor | None) -> Any:
    y, _, _ = results = run(x, target, weight)
    if math.isnan((y.sum() if y.ndim else y).item()):
        planner.checked_target(target, options, x.shape[options.class_axis(x.ndim)])
    return results


def _fake_forward(call: Call) -> tuple[Tensor | None, ...]:
    x, options, real = call.x, fields_of(call, Options), compute_type(call.x.dtype)
    shape = planner.check_shapes(fields_of(call, Arrays), options)
    size = options.statistics_size(call.target.numel(), call.weight is not None)
    return (
        x.new_empty(shape if options.reduction == "none" else (), dtype=real),
        x.new_empty(shape, dtype=real) if options.returns_entropy else None,
        x.new_empty(size, dtype=real) if call.saves else None,
    )


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    if not call.saves:
        raise ValueError("saves must be True where a loss is differentiated")
    return Backward(IN_PLACE if call.inplace else BACKWARD, tuple(fields_of(call, Options)), exact=("statistics",))


FORWARD = Operator(
    f"loss(Tensor x, Tensor target, Tensor? weight, {_OPTIONS}, bool saves, bool inplace) "
    "-> (Tensor y, Tensor? entropy, Tensor? statistics)",
    kernels=_forward_kernels,
    fake=_fake_forward,
    decomposition=lambda call: decomposition.forward(fields_of(call, Arrays), fields_of(call, Options), call.saves),
    gradient=_gradient,
    as_given=["target"],
    check_values=_check_targets,
)


def _decomposed_backward(call: Call) -> Tensor:
    return decomposition.backward(fields_of(call, BackwardArrays), fields_of(call, Options))


BACKWARD: Operator = Operator(
    _BACKWARD_SCHEMA,
    kernels=lambda call: partial(planner.backward, *fields_of(call, BackwardArrays), None, fields_of(call, Options)),
    fake=lambda call: fake_like(call.x),
    decomposition=_decomposed_backward,
    as_given=["target"],
)


class _InPlace:
    """Backward that writes dx over x, unless something is watching or differentiating it."""

    signature = BACKWARD.signature
    _overwrite = FastPath(
        _BACKWARD_SCHEMA,
        kernels=lambda call: partial(
            planner.backward, *fields_of(call, BackwardArrays), call.x, fields_of(call, Options)
        ),
        fallback=_decomposed_backward,
        as_given=["target"],
    )

    def call(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensor:
        x, *others = tensors
        if is_recording(tensors) or route(*tensors) != KERNELS:
            return BACKWARD.call(tensors, options)
        # The alias has no history, and shares the version of x.
        return self._overwrite.call((x.detach(), *others), options)


IN_PLACE = _InPlace()
