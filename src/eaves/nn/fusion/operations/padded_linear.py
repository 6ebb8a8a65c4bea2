"""A linear layer whose width is no multiple of 8, as with the 50,257 tokens of GPT-2.

cuBLAS has its fast kernels for the half types only if each row starts on 16 bytes. Zeros that pad the weight to such a
width change no result, and the copies that they need take far less time than the three products gain.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from eaves.nn.fusion import sizes
from eaves.nn.inputs import HALVES
from eaves.runtime.pytorch.tensors import autocast_type

_MULTIPLE = 8
FEWEST_FEATURES = 512
FEWEST_ROWS = 1024
"""With fewer features the copies of the result cost too much, and with fewer rows that of the weight does."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, through a padded weight where that is faster. Inductor decides that for itself."""
    if is_dynamo_compiling() or weight.ndim != 2 or weight.shape[0] % _MULTIPLE == 0 or not _gains(x, weight, bias):
        return functional.linear(x, weight, bias)
    width = len(weight)
    extra = -width % _MULTIPLE
    padded = functional.pad(weight, (0, 0, 0, extra)), None if bias is None else functional.pad(bias, (0, extra))
    return functional.linear(x, *padded)[..., :width].contiguous()


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    width, features = weight.shape
    if not (sizes.is_on_gpu(x) and x.shape[-1:] == (features,) and (bias is None or bias.shape == (width,))):
        return False
    is_half = (autocast_type(x) or x.dtype) in HALVES
    if not (is_half and x.is_contiguous() and features >= FEWEST_FEATURES and features % _MULTIPLE == 0):
        return False
    rows = x.numel() // features
    return rows >= FEWEST_ROWS and rows * width >= sizes.fewest_elements()
