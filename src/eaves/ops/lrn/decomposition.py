"""LRN in PyTorch's own operations."""

import torch
from torch import Tensor

from eaves.ops.lrn.problem import Formula, Options, Window, interpret
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    x, dtype, options = call.x, call.dtype or call.x.dtype, call.options
    window, formula = interpret(options, x.ndim)
    values = x.to(compute_type(x.dtype, dtype))
    scale = _scale(values, window, formula)
    y = (values * scale.pow(-formula.beta)).to(dtype)
    return in_order_of(x, y), in_order_of(x, scale.to(compute_type(x.dtype))) if call.return_scale else None


def backward(call: Call) -> Tensor:
    x, dy, options = call.x, call.dy, call.options
    checks.shape("dy", dy, x.shape)
    window, formula = interpret(options, x.ndim)
    values = x.to(compute_type(x.dtype, dy.dtype))
    scale = _scale(values, window, formula)
    direct = scale.pow(-formula.beta) * dy
    dx = scale_backward(values, -formula.beta * (values / scale) * direct, options) + direct
    return in_order_of(x, dx.to(x.dtype))


def scale_backward(x: Tensor, dscale: Tensor, options: Options) -> Tensor:
    window, formula = interpret(options, x.ndim)
    return 2 * formula.weight * x.to(dscale.dtype) * _window_sum(dscale, window.mirrored())


def _scale(x: Tensor, window: Window, formula: Formula) -> Tensor:
    return _window_sum(x * x, window) * formula.weight + formula.k


def _window_sum(terms: Tensor, window: Window) -> Tensor:
    for axis in window.axes:
        length = terms.shape[axis]
        # A small window is left as it is, so that a traced graph holds for any length.
        cut = window if window.is_small else window.within(max(length, 1))
        runs = torch.nn.functional.pad(terms, (0, 0) * (terms.ndim - 1 - axis) + (cut.before, cut.after))
        # Runs of 1, 2, 4... terms, of which the binary digits of the size choose those that make up the window.
        parts, run, covered = [], 1, 0
        while covered < cut.size:
            if cut.size & run:
                parts.append(runs.narrow(axis, covered, length))
                covered += run
            if covered < cut.size:
                count = runs.shape[axis] - run
                runs, run = runs.narrow(axis, 0, count) + runs.narrow(axis, run, count), 2 * run
        terms = sum(parts[1:], parts[0])
    return terms
