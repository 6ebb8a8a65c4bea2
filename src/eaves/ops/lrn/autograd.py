"""LRN on PyTorch tensors: the operators and their gradient."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.lrn import plain, planner
from eaves.ops.lrn.problem import Options, interpret
from eaves.runtime import checks, pytorch
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.pytorch import Gradient, Operator

_OPTIONS = "int before, int after, float alpha, float beta, float k, str region, int channel_axis"


def forward(x: Tensor, out: Any, options: Options, return_scale: bool) -> Any:
    operator = WITH_SCALE if return_scale else FORWARD
    if out is None:
        # PyTorch's layer widens under autocast: at its power on a GPU, and at its 3-D pooling on the CPU.
        widens = pytorch.autocast_type(x) is not None and (x.ndim > 3 or not x.is_cpu)
        return operator.call((x,), (torch.float32 if widens else x.dtype, *options))
    if pytorch.writes_directly(pytorch.floats("x", x, x), out):
        return planner.forward(x, out, options, None, return_scale)
    results = operator.call((x,), (out.dtype, *options))
    return (pytorch.blend(results[0], out), results[1]) if return_scale else pytorch.blend(results, out)


def backward(x: Tensor, dy: Any, out: Any, options: Options) -> Any:
    if out is None:
        return BACKWARD.call((x, dy), options)
    if pytorch.writes_directly(pytorch.floats("x", x, x), dy, out):
        return planner.backward(x, dy, out, options)
    return pytorch.blend(BACKWARD.call((x.to(torch.promote_types(x.dtype, out.dtype)), dy), options), out)


def _arrange_forward(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Any, ...]:
    return x, None, options, NUMPY_TYPES[dtype], False


def _arrange_with_scale(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Any, ...]:
    return x, None, options, NUMPY_TYPES[dtype], True


def _arrange_backward(x: Tensor, dy: Tensor, *options: Any) -> tuple[Any, ...]:
    return x, dy, None, options


def _fake_forward(x: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    interpret(options, x.ndim)
    return pytorch.fake_like(x, dtype)


def _fake_with_scale(x: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    return _fake_forward(x, dtype, *options), pytorch.fake_like(x, pytorch.compute_type(x.dtype))


def _fake_backward(x: Tensor, dy: Tensor, *options: Any) -> Tensor:
    checks.shape("dy", dy, x.shape)
    return _fake_forward(x, x.dtype, *options)


def _setup_with_scale(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(inputs[0])
    ctx.set_materialize_grads(False)  # The scale seldom has a gradient.


def _gradient_with_scale(ctx: Any, dy: Tensor | None, dscale: Tensor | None) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    dx = None if dy is None else BACKWARD.call((x, dy), ctx.options)
    if dscale is not None:
        through_scale = plain.scale_backward(x, dscale, *ctx.options)
        dx = (through_scale if dx is None else dx + through_scale).to(x.dtype)
    return dx, None, *[None] * len(ctx.options)


BACKWARD = Operator(
    f"lrn_backward(Tensor x, Tensor dy, {_OPTIONS}) -> Tensor",
    planner=planner.backward,
    arrange=_arrange_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
FORWARD = Operator(
    f"lrn(Tensor x, ScalarType dtype, {_OPTIONS}) -> Tensor",
    planner=planner.forward,
    arrange=_arrange_forward,
    fake=_fake_forward,
    plain=plain.forward,
    gradient=Gradient(BACKWARD, lambda wanted, x, dtype, *options: options),
)
WITH_SCALE = Operator(
    f"lrn_with_scale(Tensor x, ScalarType dtype, {_OPTIONS}) -> (Tensor, Tensor)",
    planner=planner.forward,
    arrange=_arrange_with_scale,
    fake=_fake_with_scale,
    plain=plain.forward_with_scale,
    setup=_setup_with_scale,
    backward=_gradient_with_scale,
)
