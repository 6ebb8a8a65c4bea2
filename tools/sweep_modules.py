"""Times the modules of `eaves.nn` beside PyTorch's, on the shapes that the benchmark's random sweep draws.

A module gives its result PyTorch's memory order and type, so it can cost more than the function does. Run it as
`python tools/sweep_modules.py --device cuda`. It lists the draws that are over 5% behind.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import typer
from torch import nn

import eaves.nn
from eaves.bench.devices import DeviceName, open_device
from eaves.bench.layers import layer_of
from eaves.bench.trial import Trial
from eaves.bench.workloads import draw_workloads

ALLOWED = 1.05


def _depthwise(library: Any, layer: Any, size: int, stride: int) -> nn.Module:
    channels, kind = layer.shape[1], getattr(library, f"Conv{len(layer.shape) - 2}d")
    return kind(channels, channels, size, stride, size // 2 * layer.dilation, layer.dilation, channels, layer.bias)


def _layer_norm(library: Any, layer: Any) -> nn.Module | None:
    return (library.RMSNorm if layer.rms else library.LayerNorm)(layer.shape[-1]) if layer.axis == -1 else None


def _batch_norm(library: Any, layer: Any) -> nn.Module:
    return getattr(library, f"BatchNorm{max(len(layer.shape) - 2, 1)}d")(layer.shape[1]).train(layer.training)


MODULES: dict[str, Callable[[Any, Any], nn.Module | None]] = {
    "softmax": lambda library, layer: (library.LogSoftmax if layer.log else library.Softmax)(layer.axis),
    "cross_entropy": lambda library, layer: library.CrossEntropyLoss(),
    "lrn": lambda library, layer: library.LocalResponseNorm(layer.size, beta=layer.beta),
    "batch_norm": _batch_norm,
    "group_norm": lambda library, layer: library.GroupNorm(layer.groups, layer.shape[1]),
    "layer_norm": _layer_norm,
    "depthwise": lambda library, layer: _depthwise(library, layer, layer.context, 1),
    "depthwise_conv": lambda library, layer: _depthwise(library, layer, layer.size, layer.stride),
}
"""For each layer that has namesakes, its module from either library."""


def seconds(module: nn.Module, trial: Trial) -> dict[str, float]:
    x, others = trial.inputs["x"], [trial.inputs[name] for name in ("target",) if name in trial.inputs]
    module.to(x.device, x.dtype)
    leaves = [x.detach().requires_grad_(), *module.parameters()]
    dy = torch.randn_like(module(x, *others))

    def train() -> object:
        return torch.autograd.grad(module(leaves[0], *others), leaves, dy)

    calls = {"forward": torch.no_grad()(partial(module, x, *others)), "train": train}
    return {phase: trial.device.time(call).seconds for phase, call in calls.items()}


def main(device: DeviceName = "cpu", draws: int = 200, seed: int = 0) -> None:
    target, timed = open_device(device), 0
    for workload in draw_workloads(draws, seed, target.is_gpu):
        layer, build = layer_of(workload), MODULES.get(workload["op"])
        modules = [build and build(library, layer) for library in (eaves.nn, nn)]
        if None not in modules:
            trial = Trial(layer, target)
            try:
                ours, theirs = (seconds(module, trial) for module in modules)
            except NotImplementedError:  # PyTorch's LRN takes no half type on a CPU.
                continue
            timed += 1
            if behind := {
                phase: theirs[phase] / ours[phase] for phase in ours if ours[phase] > ALLOWED * theirs[phase]
            }:
                print(workload, *(f"{phase} at {speed:.2f}" for phase, speed in behind.items()), flush=True)
    print(f"{timed} draws have modules, and were timed on {target.hardware}.")


if __name__ == "__main__":
    typer.run(main)
