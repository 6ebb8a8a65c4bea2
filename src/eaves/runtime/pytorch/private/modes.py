"""Which of PyTorch's tracers and transforms are active, and what its compiler must be told."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from eaves.runtime.pytorch.private import always, look_up

has_dispatch_mode: Callable[[], Any] = look_up("torch._C:_len_torch_dispatch_stack", always)
has_func_transform: Callable[[], bool] = look_up("torch._C:_are_functorch_transforms_active", always)
may_autocast: Callable[[], bool] = look_up("torch._C:_is_any_autocast_enabled", always)
_HAS_FORWARD_LEVEL = look_up("torch.autograd.forward_ad:_current_level") is not None
_HAS_EXPORT_FLAG = look_up("torch.compiler:_is_exporting_flag") is not None


def has_forward_ad() -> bool:
    return not _HAS_FORWARD_LEVEL or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether Dynamo, a dispatch mode or forward-mode autograd is active. It is one call, since every launch asks."""
    return is_dynamo_compiling() or has_dispatch_mode() or not _HAS_FORWARD_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under `torch.compile`, PyTorch 2.11 and earlier take the public function to be always true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def constant_under_compile(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes over a second to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def announce_to_inductor(name: str) -> None:
    """Tell Inductor, if it is loaded, that it must call this operator as it is.

    Otherwise it logs the first call, and PyTorch 2.11 words that with all that went before: in exponential time.
    """
    getattr(sys.modules.get("torch._inductor.lowering"), "FALLBACK_ALLOW_LIST", set[str]()).add(name)


_dispatch_modes = look_up("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)


def must_dispatch() -> bool:
    """Whether a dispatch mode must see Eaves' calls. A mode with the attribute `lets_eaves_pass` need not."""
    count = has_dispatch_mode()
    return count > 0 and count > sum(hasattr(mode, "lets_eaves_pass") for mode in _dispatch_modes())


def announce_flops(overload: Any, formula: Callable[..., int]) -> None:
    """Give each `FlopCounterMode` that is active the formula for this operator.

    The public `register_flop_formula` would import Triton, and would miss a counter that had been made before.
    """
    for mode in _dispatch_modes():
        getattr(getattr(mode, "counter", None), "flop_registry", {})[overload.overloadpacket] = formula
