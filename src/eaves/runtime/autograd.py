"""How an operation becomes a PyTorch operator, and which of its forms a call on tensors takes."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from eaves.runtime import checks
from eaves.runtime.arrays import HOST
from eaves.runtime.arrays.tensor import TORCH_TYPES, to_tensor
from eaves.runtime.dtypes import FLOAT_NAMES, FLOATS, float_type
from eaves.runtime.view import strides_like

_LIBRARY = torch.library.Library("eaves", "DEF")
_FLOATS = tuple(TORCH_TYPES[dtype] for dtype in FLOATS)
_ORDINARY = (Tensor, torch.nn.Parameter)
_HAS_CUDA_KERNELS = torch.version.hip is None

KERNELS, DISPATCHER, PLAIN = "kernels", "dispatcher", "plain"


def route(*tensors: Tensor) -> str:
    """Straight to the kernels; through the dispatcher, for tracers to see; or in plain PyTorch operations."""
    x = tensors[0]
    has_kernels = x.is_cpu or (x.is_cuda and _HAS_CUDA_KERNELS)
    if not has_kernels and not x.is_meta:
        if not is_compiling():
            _warn_of_device(x.device.type)
        return PLAIN
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return PLAIN
    if is_compiling():
        # Under torch.compile, PyTorch 2.11 takes `is_exporting()` to be always true.
        return PLAIN if torch.compiler._is_exporting_flag else DISPATCHER
    if _is_tracing():
        return PLAIN
    if _len_torch_dispatch_stack() or not has_kernels:
        return DISPATCHER
    for tensor in tensors:
        if type(tensor) not in _ORDINARY or not _has_storage(tensor) or tensor.is_neg():
            return PLAIN
    return KERNELS


def is_recording(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


class Operator:
    """One function of tensors in all its forms. Each takes the schema's arguments by position, a tensor first.

    `run` calls the kernels. `fake` gives empty results of the same shapes, types and strides. `plain` uses PyTorch's
    own operations, and serves export, `torch.func`, other devices and any gradient that `backward` does not.
    `setup` and `backward` are those of `torch.library.register_autograd`.
    """

    def __init__(
        self,
        schema: str,
        *,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        plain: Callable[..., Any],
        setup: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, run, key)
        self.overload = getattr(torch.ops.eaves, name).default
        torch.library.register_fake(self.overload, fake, lib=_LIBRARY)
        self._run, self._plain = run, plain
        self._tensor_places = [
            i for i, argument in enumerate(self.overload._schema.arguments) if "Tensor" in str(argument.type)
        ]
        self._differentiable = backward is not None
        if setup is not None and backward is not None:
            torch.library.register_autograd(self.overload, backward, setup_context=setup, lib=_LIBRARY)
            self._apply = _classic_function(name, run, setup, backward)

    def __call__(self, *arguments: Any) -> Any:
        tensors = []
        for place in self._tensor_places:
            if arguments[place] is not None:
                tensors.append(arguments[place])
        way, recording = route(*tensors), is_recording(tensors)
        if way == PLAIN or (recording and not self._differentiable):
            return self._plain(*arguments)
        if way == DISPATCHER:
            return self.overload(*arguments)
        return self._apply(*arguments) if recording else self._run(*arguments)


def _classic_function(
    name: str, run: Callable[..., Any], setup: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The same gradient as an `autograd.Function` without `setup_context`, which is several times cheaper to call."""

    def forward(context: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        setup(context, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Eaves{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    # `Function.apply` only adds what `torch.func` needs, and that never comes this way.
    return super(torch.autograd.Function, function).apply


@cache
def _warn_of_device(device_type: str) -> None:
    warnings.warn(f"Eaves has no kernels for {device_type} tensors, and uses plain PyTorch operations", stacklevel=2)


def floats(name: str, value: Any, beside: Tensor) -> Any:
    """A tensor of floats or None, from that, a list or a NumPy array."""
    if value is None:
        return None
    if not isinstance(value, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(np.asarray(value), device=beside.device).double()
        return to_tensor(name, HOST.convert(name, value), beside.device)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must have dtype {FLOAT_NAMES}, not {value.dtype}")
    return value


def torch_float_type(name: str, value: Any) -> torch.dtype:
    return value if isinstance(value, torch.dtype) and value in _FLOATS else TORCH_TYPES[float_type(name, value)]


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The half type of the autocast region that x's device is in, if any. Autocast leaves float64 alone."""
    if not torch._C._is_any_autocast_enabled() or x.dtype == torch.float64 or x.is_meta:
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def compute_type(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def fake_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What `Plan.empty_like` makes."""
    return x.new_empty_strided(x.shape, strides_like(x.shape, x.stride()), dtype=dtype)


def writes_directly(*arrays: Any) -> bool:
    """For a call with `out` or `out_scale`: refuse it while autograd records, else say if the kernels can write.

    If they cannot, compute the result through the operator and finish with `blend`.
    """
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    if is_recording(tensors):
        raise ValueError(
            "out and out_scale cannot be used while autograd is recording: leave them out, or use torch.no_grad()"
        )
    return route(*tensors) == KERNELS


def blend(result: Tensor, out: Tensor | None, out_scale: float = 1.0, accumulate: float = 0.0) -> Tensor:
    result = result if out_scale == 1 else out_scale * result
    if out is None:
        return result
    checks.shape("out", out, result.shape)
    return out.copy_(result if accumulate == 0 else result + accumulate * out.to(result.dtype))
