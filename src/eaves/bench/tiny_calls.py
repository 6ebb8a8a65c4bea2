"""What a call costs when its tensor is too small to matter, beside PyTorch's own."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

import eaves
import eaves.nn
from eaves.bench.tables import new_table
from eaves.compat import causal_conv1d_fn

Layer = Callable[[torch.Tensor], torch.Tensor]

_SHAPE = (4, 16, 8)
_CALLS = 200
_ROUNDS = 9
_NEW_SIZE = ", new size"
"""Such a call has another length each time. But for the first few, no plan is ever kept for one."""


@dataclass(frozen=True)
class CallCost:
    name: str
    training: bool
    our_seconds: float
    pytorch_seconds: float


def measure(device: str) -> list[CallCost]:
    """Time each layer forward without gradients, and forward plus backward."""
    x = torch.randn(_SHAPE, device=device, requires_grad=True)
    growing = [torch.randn(*_SHAPE[:2], 40 + step, device=device, requires_grad=True) for step in range(_CALLS)]
    costs = []
    for name, layers in _contenders(device).items():
        torch.testing.assert_close(*(layer(x) for layer in layers), rtol=1e-2, atol=1e-2)  # conv1d may use TF32.
        inputs = growing if name.endswith(_NEW_SIZE) else [x] * _CALLS
        for training in (False, True):
            with torch.set_grad_enabled(training):
                # Taking turns spreads any drift of the host's clock rate over both.
                times = [[_seconds_per_call(layer, inputs) for layer in layers] for _ in range(_ROUNDS)]
            costs.append(CallCost(name, training, *map(statistics.median, zip(*times, strict=True))))
    return costs


def compare(device: str, console: Console) -> list[CallCost]:
    """Measure each call, and print the table."""
    costs = measure(device)
    table = new_table(f"Tiny calls: float32 {_SHAPE} on {device}", "call", "phase", "eaves us", "PyTorch us", "ratio")
    for cost in costs:
        table.add_row(
            cost.name,
            "train" if cost.training else "forward",
            f"{cost.our_seconds * 1e6:.1f}",
            f"{cost.pytorch_seconds * 1e6:.1f}",
            f"{cost.our_seconds / cost.pytorch_seconds:.2f}",
        )
    console.print(table)
    return costs


def _contenders(device: str) -> dict[str, tuple[Layer, Layer]]:
    samples, channels, width = _SHAPE
    target = torch.randint(channels, (samples, width), device=device)
    mean, var = torch.zeros(channels, device=device), torch.ones(channels, device=device)
    affine = [torch.ones(channels, device=device, requires_grad=True) for _ in range(2)]
    taps = torch.randn(width, 1, 3, device=device, requires_grad=True)
    by_channel = torch.randn(channels, 4, device=device, requires_grad=True)
    window = torch.randn(channels, 1, 3, device=device, requires_grad=True)
    row_affine = [torch.ones(width, device=device, requires_grad=True) for _ in range(2)]

    def modules(build: Callable[[], nn.Module]) -> tuple[Layer, Layer]:
        theirs = build().to(device)
        return eaves.nn.convert(copy.deepcopy(theirs)), theirs

    def scheduled(module: Any) -> Layer:
        def call(x: torch.Tensor) -> torch.Tensor:
            module.momentum *= 0.9999
            return module(x)

        return call

    def functions(ours: Any, theirs: Any, *arguments: Any) -> tuple[Layer, Layer]:
        return lambda x: ours(x, *arguments), lambda x: theirs(x, *arguments)

    ours, theirs = map(scheduled, modules(lambda: nn.BatchNorm1d(channels)))
    return {
        "softmax": functions(eaves.softmax, functional.softmax, -1),
        "log_softmax": functions(eaves.log_softmax, functional.log_softmax, -1),
        "cross_entropy": (lambda x: eaves.cross_entropy(x, target, 1), lambda x: functional.cross_entropy(x, target)),
        "log_prob": (
            lambda x: eaves.log_prob(x, target, 1),
            lambda x: functional.log_softmax(x, 1).gather(1, target[:, None])[:, 0],
        ),
        "lrn": functions(eaves.lrn, functional.local_response_norm, 5),
        "batch_norm": functions(eaves.batch_norm, functional.batch_norm, mean, var, *affine, True),
        "group_norm": functions(eaves.group_norm, functional.group_norm, 4, *affine),
        "layer_norm": functions(eaves.layer_norm, functional.layer_norm, (width,), *row_affine),
        "depthwise_conv": (
            lambda x: eaves.depthwise_conv(x, window, padding=1),
            lambda x: functional.conv1d(x, window, padding=1, groups=channels),
        ),
        "row_conv": (
            lambda x: eaves.row_conv(x, taps, lookback=1),
            lambda x: functional.conv1d(x.mT, taps, padding=1, groups=width).mT,
        ),
        "causal_conv1d": (
            lambda x: causal_conv1d_fn(x, by_channel),
            lambda x: functional.conv1d(x, by_channel[:, None], padding=3, groups=channels)[..., :width],
        ),
        "depthwise": modules(lambda: nn.Conv1d(channels, channels, 3, padding=1, groups=channels)),
        "Softmax": modules(lambda: nn.Softmax(-1)),
        "BatchNorm1d": modules(lambda: nn.BatchNorm1d(channels)),
        "BatchNorm1d, eval": modules(lambda: nn.BatchNorm1d(channels).eval()),
        "BatchNorm1d, new momentum": (ours, theirs),
        **{
            f"BatchNorm1d + ReLU{sizes}": modules(lambda: nn.Sequential(nn.BatchNorm1d(channels), nn.ReLU(True)))
            for sizes in ("", _NEW_SIZE)
        },
    }


def _seconds_per_call(layer: Layer, inputs: list[torch.Tensor]) -> float:
    gradients, training = {x: torch.ones_like(layer(x)) for x in set(inputs)}, torch.is_grad_enabled()
    calls = [(x, gradients[x]) for x in inputs]
    synchronize = torch.get_device_module(inputs[0].device).synchronize
    synchronize()
    started = time.perf_counter()
    for x, dy in calls:
        y = layer(x)
        if training:
            y.backward(dy)
    synchronize()
    return (time.perf_counter() - started) / len(calls)
