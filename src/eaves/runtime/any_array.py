"""What a public function must ask PyTorch before it calls an operation. Other kinds of array do not import it."""

from typing import Any

from eaves.runtime import dtypes
from eaves.runtime.arrays import is_tensor


def float_type(name: str, value: Any, x: Any) -> Any:
    """The argument as a type of PyTorch if x is a tensor, and else as one of NumPy. None stays None."""
    if value is None:
        return None
    if not is_tensor(x):
        return dtypes.float_type(name, value)
    import eaves.runtime.pytorch.tensors as tensors

    return tensors.float_type(name, value)


def autocast_type(x: Any) -> Any:
    """The half type of the autocast region that x is in, or None."""
    if not is_tensor(x):
        return None
    import eaves.runtime.pytorch.tensors as tensors

    return tensors.autocast_type(x)


def widened_type(x: Any, *, on_cpu: bool = False) -> Any:
    """float32 under autocast, for a layer that PyTorch runs in that type on a GPU and perhaps `on_cpu`. Else None."""
    if autocast_type(x) is None or (x.is_cpu and not on_cpu):
        return None
    import torch

    return torch.float32


def is_recording(arrays: Any) -> bool:
    """Whether autograd would record an operation on these arrays."""
    if not is_tensor(arrays[0]):
        return False
    import eaves.runtime.pytorch.routing as routing

    return routing.is_recording(arrays)
