"""The layers in PyTorch, eager and compiled."""

from collections.abc import Callable
from functools import partial, singledispatch

import torch
import torch.nn.functional as F
from torch import Tensor

from eaves.bench.layers import Arrays, BatchNorm, Layer, Lrn, RowConv, Softmax
from eaves.bench.trial import Contender, Trial

Form = Callable[[Arrays], Tensor]

MOST_UNROLLED_TAPS = 32  # past this, compiling a sum of shifted rows takes minutes


def eager(trial: Trial) -> list[Contender]:
    return [trial.with_autograd(form) for form in _forms(trial.layer, trial.inputs["x"].device)]


def compiled(trial: Trial) -> list[Contender]:
    layer, device = trial.layer, trial.inputs["x"].device
    if isinstance(layer, RowConv) and layer.context <= MOST_UNROLLED_TAPS:
        forms = [_shifted_rows(layer, device)]
    else:
        forms = _forms(layer, device)[:1]
    torch.compiler.reset()  # or the limit on recompiling a function would soon leave it eager
    return [trial.with_autograd(torch.compile(form, dynamic=False, fullgraph=True)) for form in forms]


@singledispatch
def _forms(layer: Layer, device: torch.device) -> list[Form]:
    return []


@_forms.register
def _softmax(layer: Softmax, device: torch.device) -> list[Form]:
    function, first, last = torch.log_softmax if layer.log else torch.softmax, layer.axes[0], layer.axes[-1]
    if first == last:
        return [lambda inputs: function(inputs["x"], first)]
    if layer.merged_shape is None:
        return []
    return [lambda inputs: function(inputs["x"].flatten(first, last), first).view_as(inputs["x"])]


@_forms.register
def _lrn(layer: Lrn, device: torch.device) -> list[Form]:
    size, alpha, beta, k = layer.size, layer.alpha, layer.beta, layer.k
    if size % 2 == 0:  # PyTorch's even window leans the other way
        return []
    if layer.region == "across":
        return [lambda inputs: F.local_response_norm(inputs["x"], size, alpha, beta, k)]
    average = getattr(F, f"avg_pool{len(layer.window_axes)}d")
    return [lambda inputs: inputs["x"] * (k + alpha * average(inputs["x"].square(), size, 1, size // 2)) ** -beta]


@_forms.register
def _batch_norm(layer: BatchNorm, device: torch.device) -> list[Form]:
    axes, training, activation = layer.independent_axes, layer.training, layer.activation
    front = list(range(1, len(axes) + 1))

    def form(inputs: Arrays) -> Tensor:
        parameters = inputs["running_mean"], inputs["running_var"], inputs["weight"], inputs["bias"]
        if axes == [1]:
            z = F.batch_norm(inputs["x"], *parameters, training)
        else:
            x = inputs["x"].movedim(axes, front)
            z = F.batch_norm(x.flatten(1, len(axes)), *parameters, training).view(x.shape).movedim(front, axes)
        if "residual" in inputs:
            z += inputs["residual"]
        return z.relu_() if activation == "relu" else F.silu(z) if activation else z

    return [form]


@_forms.register
def _row_conv(layer: RowConv, device: torch.device) -> list[Form]:
    """A depthwise convolution. Packed sequences are first moved apart, which wastes less than padding them."""
    context, lookback, width, activation = layer.context, layer.lookback, layer.shape[-1], layer.activation
    sequence = _sequence_of_rows(layer, device)
    spread_rows = torch.arange(len(sequence), device=device) + sequence * (context - 1)
    spread_length = layer.shape[-2] + layer.sequences * (context - 1)
    padding = max(lookback, context - 1 - lookback)
    first = padding - lookback

    def form(inputs: Arrays, channels_last: bool) -> Tensor:
        x, is_packed = inputs["x"], "starts" in inputs
        if is_packed:
            x = x.new_zeros(spread_length, width).index_copy_(0, spread_rows, x)
        planes = x.reshape(-1, 1, *x.shape[-2:]).permute(0, 3, 1, 2)
        planes = planes.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        weight = inputs["weight"].T.contiguous().view(width, 1, 1, context)
        z = F.conv2d(planes, weight, inputs.get("bias"), padding=(0, padding), groups=width)
        z = z[:, :, 0, first : first + x.shape[-2]].mT.reshape(x.shape)
        z = z.index_select(0, spread_rows) if is_packed else z
        return F.silu(z) if activation else z

    return [partial(form, channels_last=False), partial(form, channels_last=True)]


def _shifted_rows(layer: RowConv, device: torch.device) -> Form:
    """A masked sum of shifted rows, which the compiler fuses into one kernel."""
    context, lookback, time, activation = layer.context, layer.lookback, layer.shape[-2], layer.activation
    edges = (0, 0, lookback, context - 1 - lookback)
    sequence = _sequence_of_rows(layer, device)[:, None]
    padded_sequence = F.pad(sequence, edges, value=-1)

    def form(inputs: Arrays) -> Tensor:
        padded, z = F.pad(inputs["x"], edges), inputs.get("bias", 0)
        for tap in range(context):
            term = inputs["weight"][tap] * padded[..., tap : tap + time, :]
            z = z + (term * (padded_sequence[tap : tap + time] == sequence) if "starts" in inputs else term)
        return F.silu(z) if activation else z

    return form


def _sequence_of_rows(layer: RowConv, device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(layer.lengths)).to(device)
