"""The short causal convolutions of Mamba and its kin in `transformers`. A model's file has two functions for them."""

import inspect
from functools import lru_cache
from typing import Any

import torch

from eaves.compat.causal_conv1d import causal_conv1d_update, convolve
from eaves.nn.adapters.library import FindCall
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.originals import Originals
from eaves.nn.rewrite import wrappers
from eaves.runtime.pytorch.routing import is_recording

_ACTIVATIONS = (None, "silu", "swish", "relu", "relu6", "gelu")
"""These names mean the same in both libraries."""
_MOST_FUNCTIONS = 256


class ShortConvolution(Operation):
    name = "causal_conv1d_fn"

    def __init__(
        self,
        hidden_states: Any,
        weight: Any,
        bias: Any = None,
        activation: Any = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> None:
        self.x, self.weight, self.bias, self.activation = hidden_states, weight, bias, activation
        self.dilation, self.seq_idx, self.starts = dilation, kwargs.get("seq_idx"), kwargs.get("cu_seqlens")

    def fits(self, x: Any) -> bool:
        keeps_sequences_apart = self.starts is None if self.seq_idx is None else self.dilation == 1
        return keeps_sequences_apart and has_kernels(x) and is_ordinary(self.weight) and self.activation in _ACTIVATIONS

    def run(self) -> Any:
        return convolve(self.x, self.weight, self.bias, self.activation, dilation=self.dilation, seq_idx=self.seq_idx)


class DecodingStep(Operation):
    name = "causal_conv1d_update"
    condition = "when its input is large"

    def __init__(
        self, hidden_states: Any, conv_state: Any, weight: Any, bias: Any = None, activation: Any = None
    ) -> None:
        self.x, self.state, self.weight, self.bias, self.activation = (
            hidden_states,
            conv_state,
            weight,
            bias,
            activation,
        )

    def fits(self, x: Any) -> bool:
        """Their function lets gradients flow through the state."""
        is_usual = has_kernels(x) and is_ordinary(self.weight) and self.activation in _ACTIVATIONS
        return is_usual and not is_recording((x, self.state))

    def run(self) -> Any:
        return causal_conv1d_update(self.x, self.state, self.weight, self.bias, self.activation)


def is_of_transformers(function: Any) -> bool:
    """Whether a function and all that it wraps are. A wrapper copies a function's name, but keeps its own globals."""
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in wrappers.chain(function)]
    return bool(homes) and all(home.startswith("transformers.") for home in homes)


@lru_cache(_MOST_FUNCTIONS)
def _call_of(function: Any) -> Call | None:
    """Their function must take no argument that ours lacks, and give the known result on an example."""
    operation = ShortConvolution if function.__name__ == ShortConvolution.name else DecodingStep
    theirs = wrappers.innermost(function)
    parameters, known = (list(inspect.signature(each).parameters) for each in (theirs, operation))
    if not is_of_transformers(function) or parameters not in (known, [each for each in known if each != "dilation"]):
        return None
    x, state, weight = torch.tensor([[[3, 4]], [[1, 2]], [[1, 10]]], dtype=torch.float32, device="cpu").split(1)
    with torch.autocast("cpu", enabled=False):
        y = theirs(x, weight[0]) if operation is ShortConvolution else theirs(x, state, weight[0])
    is_right = (y.tolist(), state.tolist()) in (([[[30, 43]]], [[[1, 2]]]), ([[[32, 43]]], [[[3, 4]]]))
    return Call(operation, Originals()) if is_right else None


FUNCTIONS: dict[str, FindCall] = {ShortConvolution.name: _call_of, DecodingStep.name: _call_of}
