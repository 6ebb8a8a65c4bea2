"""cuDNN's own softmax and LRN, which PyTorch ships but never calls."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_void_p
from functools import cache, partial
from math import prod

import torch
from torch import Tensor

from eaves.bench.layers import Arrays
from eaves.bench.layers.lrn import Lrn
from eaves.bench.layers.softmax import Softmax
from eaves.bench.trial import Contender, Trial
from eaves.runtime import system

# The values of cuDNN's enumerations.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
FORMATS = {"contiguous": 0, "channels_last": 1}
SOFTMAX_ACCURATE, SOFTMAX_LOG = 1, 2
MODE_INSTANCE, MODE_CHANNEL = 0, 1
LRN_CROSS_CHANNEL = 0

LONGEST_LRN_WINDOW = 16


def contenders(trial: Trial) -> list[Contender]:
    layer, x, dy = trial.layer, trial.inputs["x"], trial.inputs["dy"]
    settings: tuple[object, ...]
    shape: tuple[int, ...]
    if isinstance(layer, Softmax) and layer.merged_shape and layer.layout == "contiguous":
        name, shape, backward_inputs = "Softmax", (*layer.merged_shape, 1), [dy]
        settings = SOFTMAX_LOG if layer.log else SOFTMAX_ACCURATE, MODE_INSTANCE if shape[2] == 1 else MODE_CHANNEL
    elif (
        isinstance(layer, Lrn)
        and layer.region == "across"
        and x.ndim > 2
        and layer.layout in FORMATS
        and isinstance(layer.size, int)
        and layer.size <= LONGEST_LRN_WINDOW
    ):
        name, shape, backward_inputs = "LRNCrossChannel", (*x.shape[:2], prod(x.shape[2:-1]), x.shape[-1]), [dy, x]
        settings = _lrn_descriptor(layer.size, layer.alpha, layer.beta, layer.k), LRN_CROSS_CHANNEL
    else:
        return []

    _call("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))
    descriptor = _tensor_descriptor(layer.layout, layer.dtype, shape)
    one, zero = (byref((c_double if layer.dtype == "float64" else c_float)(value)) for value in (1, 0))

    def run(function: str, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(x)
        described = [item for tensor in inputs for item in (descriptor, c_void_p(tensor.data_ptr()))]
        _call(function, _handle(), *settings, one, *described, zero, descriptor, c_void_p(output.data_ptr()))
        return output

    forward: Callable[[], Tensor] = partial(run, f"{name}Forward", x)

    def train() -> Arrays:
        y = forward()
        return {"y": y, "dx": run(f"{name}Backward", y, *backward_inputs)}

    return [Contender(forward, train)]


@cache
def _library() -> ctypes.CDLL:
    """PyTorch has loaded it by this name, so the loader hands back the same copy."""
    library = ctypes.CDLL(system.CUDNN.format(major=torch.backends.cudnn.version() // 10000))
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cudnn{function}")(*arguments):
        raise RuntimeError(f"cudnn{function}: {_library().cudnnGetErrorString(status).decode()}")


def _create(kind: str) -> c_void_p:
    created = c_void_p()
    _call(f"Create{kind}", byref(created))
    return created


@cache
def _handle() -> c_void_p:
    return _create("")


@cache
def _tensor_descriptor(layout: str, dtype: str, shape: tuple[int, ...]) -> c_void_p:
    descriptor = _create("TensorDescriptor")
    _call("SetTensor4dDescriptor", descriptor, FORMATS[layout], DATA_TYPES[dtype], *shape)
    return descriptor


@cache
def _lrn_descriptor(size: int, alpha: float, beta: float, k: float) -> c_void_p:
    descriptor = _create("LRNDescriptor")
    _call("SetLRNDescriptor", descriptor, size, c_double(alpha), c_double(beta), c_double(k))
    return descriptor
