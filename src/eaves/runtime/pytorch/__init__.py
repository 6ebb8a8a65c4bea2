"""What the operations share on PyTorch tensors. Importing this imports PyTorch."""

from eaves.runtime.pytorch.gradient import Gradient, classic_function, spread
from eaves.runtime.pytorch.operator import Operator
from eaves.runtime.pytorch.routing import KERNELS, PLAIN, is_recording, route, writes_directly
from eaves.runtime.pytorch.shortcuts import Memo, shortcut
from eaves.runtime.pytorch.tensors import autocast_type, blend, bounds, compute_type, fake_like, float_type, floats

__all__ = [
    "KERNELS",
    "PLAIN",
    "Gradient",
    "Memo",
    "Operator",
    "autocast_type",
    "blend",
    "bounds",
    "classic_function",
    "compute_type",
    "fake_like",
    "float_type",
    "floats",
    "is_recording",
    "route",
    "shortcut",
    "spread",
    "writes_directly",
]
