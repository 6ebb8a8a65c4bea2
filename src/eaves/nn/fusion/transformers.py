"""When the rules for transformers pay: those of layer and RMS norm, and of the element-wise steps round them.

PyTorch runs each such step as one cheap call. So a block that has no other fusion runs its original code unless its
input is large. A small step of `generate` waits for the host, and so runs the original code of every block.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Value
from eaves.nn.inputs import has_kernels
from eaves.runtime.pytorch.routing import ORDINARY

NEEDS_LARGE_INPUT = "_eaves_needs_large_input"
"""The attribute of a derived class whose entries serve only these rules."""

FEWEST_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 22}
"""The size from which an input is large."""
_ELEMENTS_OF_A_TOKEN = 1024
"""An input of integers is taken for tokens, each of which becomes a vector of about this width."""


def takes(x: Any) -> bool:
    """Whether the rules serve a tensor at all. The compiler fuses these steps by itself."""
    return not is_dynamo_compiling() and has_kernels(x) and x.numel() > 0


def is_large(x: Any) -> bool:
    return takes(x) and (x.numel() >= FEWEST_ELEMENTS["cuda" if x.is_cuda else "cpu"] or sizes.CAPTURE.is_on)


def is_large_on_gpu(x: Any) -> bool:
    return is_large(x) and sizes.is_on_gpu(x)


def is_cache(value: Any) -> bool:
    """Whether a value is one of the caches of `transformers`, which grow as a model decodes."""
    return hasattr(type(value), "get_seq_length")


def is_small_step_of_generate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call records nothing, and either extends a cache by a few tokens or wants only their last logits."""
    if is_grad_enabled() or is_dynamo_compiling():
        return False
    kept = kwargs.get("logits_to_keep")
    if not ((type(kept) is int and kept == 1) or any(map(is_cache, kwargs.values()))):
        return False
    # The original short convolutions would ignore a `seq_idx`. An encoder's tokens and mask are not the step's.
    return kwargs.get("seq_idx") is None and is_better_left_alone((kwargs.get("decoder_input_ids"), *args), kwargs)


def is_better_left_alone(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a block should run its original code, judged by the first tensor among its arguments."""
    if is_dynamo_compiling() or internals.has_function_mode() or internals.is_jit_tracing():
        return True
    for argument in (*args, *kwargs.values()):
        x = argument.tensor if type(argument) is Value else argument
        if type(x) in ORDINARY:
            count = x.numel() if x.dtype.is_floating_point else x.numel() * _ELEMENTS_OF_A_TOKEN
            return count < FEWEST_ELEMENTS["cuda" if x.is_cuda else "cpu"]
        if x is not argument or isinstance(x, Tensor):  # A pending value may gain, and a subclass cannot.
            return x is argument
    return False
