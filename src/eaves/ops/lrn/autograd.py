"""LRN on PyTorch tensors: the operators and their gradient."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.lrn import plain, planner
from eaves.ops.lrn.problem import Options, interpret
from eaves.runtime import autograd, checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.autograd import Operator

_OPTIONS = "int before, int after, float alpha, float beta, float k, str region, int channel_axis"


def forward(x: Tensor, out: Any, options: Options, return_scale: bool) -> Any:
    autograd.floats("x", x, x)
    if out is None:
        # PyTorch's layer widens under autocast: at its power on a GPU, and at its 3-D pooling on the CPU.
        widens = autograd.autocast_type(x) is not None and (x.ndim > 3 or not x.is_cpu)
        return (WITH_SCALE if return_scale else FORWARD)(x, torch.float32 if widens else x.dtype, *options)
    if autograd.writes_directly(x, out):
        return planner.forward(x, out, options, None, return_scale)
    if not return_scale:
        return autograd.blend(FORWARD(x, out.dtype, *options), out)
    y, scale = WITH_SCALE(x, out.dtype, *options)
    return autograd.blend(y, out), scale


def backward(x: Tensor, dy: Any, out: Any, options: Options) -> Any:
    x, dy = autograd.floats("x", x, x), autograd.floats("dy", dy, x)
    if out is None:
        return BACKWARD(x, dy, *options)
    if autograd.writes_directly(x, dy, out):
        return planner.backward(x, dy, out, options)
    return autograd.blend(BACKWARD(x.to(torch.promote_types(x.dtype, out.dtype)), dy, *options), out)


def _run_forward(x: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    return planner.forward(x, None, options, NUMPY_TYPES[dtype], False)


def _run_with_scale(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    return planner.forward(x, None, options, NUMPY_TYPES[dtype], True)


def _run_backward(x: Tensor, dy: Tensor, *options: Any) -> Tensor:
    return planner.backward(x, dy, None, options)


def _fake_forward(x: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    interpret(options, x.ndim)
    return autograd.fake_like(x, dtype)


def _fake_with_scale(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    return _fake_forward(x, dtype, *options), autograd.fake_like(x, autograd.compute_type(x.dtype))


def _fake_backward(x: Tensor, dy: Tensor, *options: Any) -> Tensor:
    checks.shape("dy", dy, x.shape)
    return _fake_forward(x, x.dtype, *options)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(inputs[0])
    ctx.set_materialize_grads(False)  # The scale seldom has a gradient.


def _gradient(ctx: Any, dy: Tensor | None, dscale: Tensor | None = None) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    dx = None if dy is None else BACKWARD(x, dy, *ctx.options)
    if dscale is not None:
        through_scale = plain.scale_backward(x, dscale, *ctx.options)
        dx = (through_scale if dx is None else dx + through_scale).to(x.dtype)
    return dx, None, *[None] * len(ctx.options)


FORWARD = Operator(
    f"lrn(Tensor x, ScalarType dtype, {_OPTIONS}) -> Tensor",
    run=_run_forward,
    fake=_fake_forward,
    plain=plain.forward,
    setup=_setup,
    backward=_gradient,
)
WITH_SCALE = Operator(
    f"lrn_with_scale(Tensor x, ScalarType dtype, {_OPTIONS}) -> (Tensor, Tensor)",
    run=_run_with_scale,
    fake=_fake_with_scale,
    plain=plain.forward_with_scale,
    setup=_setup,
    backward=_gradient,
)
BACKWARD = Operator(
    f"lrn_backward(Tensor x, Tensor dy, {_OPTIONS}) -> Tensor",
    run=_run_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
