"""Group norm on PyTorch tensors: what api.py calls. It chooses the result's type, and serves `out` and `saved`."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.common.norm import Wanted
from eaves.ops.common.pytorch.norm import form, kept_residual
from eaves.ops.group_norm import planner
from eaves.ops.group_norm.planner import Arrays, Options
from eaves.ops.group_norm.pytorch.operators import BACKWARD, FORWARD, settings_of
from eaves.ops.group_norm.saved import Saved
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES, TORCH_TYPES
from eaves.runtime.pytorch.routing import is_recording, writes_directly
from eaves.runtime.pytorch.tensors import autocast_type, blend, float_type, floats


def default_type(x: Tensor) -> torch.dtype:
    """The type of the result of PyTorch's group norm."""
    return torch.float32 if not x.is_cpu and autocast_type(x) else x.dtype


def forward(arrays: Arrays, options: Options, dtype: Any, return_saved: bool) -> Any:
    x, out, residual, weight, bias, eps = arrays
    if dtype is not None:
        dtype = float_type("dtype", dtype)
    else:
        dtype = default_type(x) if out is None else floats("out", out, x).dtype
    if not return_saved:
        y, _ = _results(arrays, options, dtype, False)
        return y

    residual, weight, bias = floats("residual", residual, x), floats("weight", weight, x), floats("bias", bias, x)
    kept, version = kept_residual(residual if options.activation else None, out)
    y, statistics = _results(Arrays(x, out, residual, weight, bias, eps), options, dtype, True)
    had = Wanted(True, form(weight), form(bias), residual is not None)
    return y, Saved(statistics, kept, tuple(x.shape), options, eps, dtype, had, version)


def _results(arrays: Arrays, options: Options, dtype: torch.dtype, saves: bool) -> Any:
    x, out, residual, weight, bias, eps = arrays
    tensors = x, weight, bias, residual, eps
    if out is None:
        return FORWARD.call(tensors, (*settings_of(options, dtype), saves or is_recording(tensors)))
    if writes_directly(floats("x", x, x), *arrays):
        return planner.forward(*arrays, options, NUMPY_TYPES[dtype], saves)
    checks.dtype("out", out, dtype)
    y, statistics = FORWARD.call(tensors, (*settings_of(options, dtype), saves))
    return blend(y, out), statistics


def backward(x: Tensor, dy: Any, saved: Saved, wanted: Wanted) -> tuple[Tensor | None, ...]:
    statistics, residual = saved._statistics, saved._residual
    checks.shape("x", floats("x", x, x), saved._shape)
    saved._check_residual()
    if residual is not None and not is_recording((x, dy)):
        residual = residual.detach()
    types = [
        None if each is None else statistics.dtype if each.dtype is None else TORCH_TYPES[each.dtype]
        for each in (wanted.weight, wanted.bias)
    ]
    options = *settings_of(saved._options, saved._dtype), wanted.x, wanted.residual, *types
    return BACKWARD.call((x, dy, statistics, residual, None, None, None, saved._eps), options)
