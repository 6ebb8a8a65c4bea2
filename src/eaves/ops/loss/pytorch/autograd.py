"""The losses on PyTorch tensors: what api.py calls. It uploads the target, and serves `out` and `saved`."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.loss import planner
from eaves.ops.loss.planner import Arrays, BackwardArrays
from eaves.ops.loss.problem import Options
from eaves.ops.loss.pytorch.operators import BACKWARD, FORWARD
from eaves.ops.loss.saved import Saved
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import to_tensor
from eaves.runtime.pytorch.private import storage
from eaves.runtime.pytorch.private.autograd import has_saved_tensors_hooks
from eaves.runtime.pytorch.routing import KERNELS, is_recording, route, writes_directly
from eaves.runtime.pytorch.tensors import blend, floats


def forward(arrays: Arrays, options: Options, inplace: bool, return_saved: bool) -> tuple[Any, Any, Saved | None]:
    x = arrays.x
    tensors = as_tensors(arrays, options, x.shape[options.class_axis(x.ndim)])
    records = is_recording((x,))
    flags = return_saved or records, inplace and records and may_overwrite(x)
    y, entropy, statistics = FORWARD.call(tuple(tensors), (*options, *flags))
    if not return_saved:
        return y, entropy, None
    weight = None if tensors.weight is None else tensors.weight.detach().clone()
    return y, entropy, Saved(statistics, tensors.target.clone(), weight, tuple(x.shape), options)


def backward(arrays: BackwardArrays, out: Any, options: Options) -> Tensor:
    if out is None:
        return BACKWARD.call(tuple(arrays), tuple(options))
    if writes_directly(*arrays, out):
        return planner.backward(*arrays, out, options)
    checks.dtype("out", out, arrays.x.dtype)
    return blend(BACKWARD.call(tuple(arrays), tuple(options)), out)


def as_tensors(arrays: Arrays, options: Options, classes: float) -> Arrays:
    """Host targets beside a GPU are checked and uploaded here, once for forward and backward."""
    x, target, weight = arrays
    name = options.target_name()
    if isinstance(target, Tensor) and (target.is_floating_point() or target.is_complex() or target.dtype is torch.bool):
        raise TypeError(f"{name} must hold integers, not {target.dtype}")
    if not isinstance(target, Tensor) or (target.is_cpu and not x.is_cpu):
        if torch.compiler.is_compiling():
            target = torch.as_tensor(target, device=x.device)
        else:
            target = to_tensor(name, planner.checked_target(target, options, classes), x.device)
    if is_recording((weight,)):
        raise ValueError("weight gets no gradient, so it must not ask for one: pass weight.detach()")
    return Arrays(x, target, floats("weight", weight, x))


def may_overwrite(x: Tensor) -> bool:
    """Whether backward can write over x without harm to a leaf, and so that any other reader of x would notice."""
    # Autograd does not check the versions of the tensors that hooks keep, as under checkpointing.
    if route(x) != KERNELS or has_saved_tensors_hooks() or storage.views_a_leaf(x):
        return False
    reach = 1
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride < reach:
            return False  # It may overlap itself.
        reach += stride * (length - 1)
    return True
