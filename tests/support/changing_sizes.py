"""Calls of each layer at ever new sizes, and a card that only takes notes of them."""

import contextlib
import ctypes
import itertools
import random
from types import SimpleNamespace
from unittest import mock

import torch

import eaves
from eaves.runtime import symbolic
from eaves.runtime.gpu import cuda, launcher
from eaves.runtime.program import Planned
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.private import storage

CHANNELS = 16


def layers(device):
    """Each takes (batch, CHANNELS, time)."""
    weight = torch.linspace(1, 2, CHANNELS, device=device, requires_grad=True)
    taps = torch.linspace(-1, 1, 5 * CHANNELS, device=device).view(5, CHANNELS).requires_grad_()
    mean, var = torch.zeros(CHANNELS, device=device), torch.ones(CHANNELS, device=device)

    def targets(x):
        return torch.ones_like(x[:, 0], dtype=torch.int64)

    return {
        "batch_norm": lambda x: eaves.batch_norm(x, mean.clone(), var.clone(), weight, training=True),
        "residual": lambda x: eaves.batch_norm(x, weight=weight, residual=x.detach().clone(), activation="relu"),
        "frozen": lambda x: eaves.batch_norm(x, mean, var, weight.detach(), activation="relu"),
        "group_norm": lambda x: eaves.group_norm(x, 4, weight, activation="silu"),
        "layer_norm": lambda x: eaves.layer_norm(x, CHANNELS, weight, axis=1, skip=x.detach().clone()),
        "softmax": lambda x: eaves.softmax(x, 1),
        "loss": lambda x: eaves.cross_entropy(x, targets(x), 1),
        "lrn": lambda x: eaves.lrn(x, 3, 1.0),
        "depthwise_conv": lambda x: eaves.depthwise_conv(x, taps.T.unsqueeze(1), weight, 2, 2),
        "row_conv": lambda x: eaves.row_conv(x.mT, taps, lookback=2),
    }


def new_sizes(count, most_batch, most_time):
    return random.Random(0).sample(list(itertools.product(range(2, most_batch), range(40, most_time))), count)


def new_input(batch, time, is_channels_last, make, **options):
    x = make((batch, time, CHANNELS), **options).mT if is_channels_last else make((batch, CHANNELS, time), **options)
    return x.requires_grad_()


def train(layer, x):
    y = layer(x)
    (dx,) = torch.autograd.grad(y, x, y.detach())
    return y, dx


def without_the_cache():
    return mock.patch.multiple(CallCache, find=lambda *_: None, add=lambda *_: None)


def counting_plans():
    return mock.patch.object(Planned, "plan", autospec=True, side_effect=Planned.plan)


def compare_launches(target):
    """The card stands in for the CPU. It notes each call's allocations and packed launches, and runs nothing."""
    notes, functions, served = [], {}, {}
    driver = SimpleNamespace(**dict.fromkeys(launcher._DRIVER_FUNCTIONS, ctypes.c_void_p(1)))
    real_launcher, empty = launcher.Launcher(driver, None), storage.empty_strided_cpu

    def bind(*arguments):
        return symbolic.partial(lambda run, *_: notes.append(run.args), real_launcher.bind(*arguments))

    card = object.__new__(cuda.CudaDevice)
    card.limits, card._context, card._current = target, ctypes.c_void_p(), contextlib.nullcontext
    card._refusal = None
    card._function = lambda variant, _: ctypes.c_void_p(functions.setdefault(variant, len(functions) + 1))
    mock.patch("eaves.runtime.cpu.device.processor", return_value=card).start()
    mock.patch.object(cuda, "_launcher", return_value=SimpleNamespace(bind=bind)).start()
    mock.patch.object(storage, "empty_strided_cpu", lambda *layout: notes.append(layout) or empty(*layout)).start()
    mock.patch("eaves.ops.loss.planner.checked_target", side_effect=lambda target, *_: target).start()

    def notes_of(layer, x):
        notes.clear()
        train(layer, x)
        return list(notes)

    for (name, layer), is_channels_last in itertools.product(layers("cpu").items(), (False, True)):
        served[name, is_channels_last] = 0
        for size in new_sizes(80, 4, 30000):
            x = new_input(*size, is_channels_last, torch.empty, dtype=torch.bfloat16)
            with counting_plans() as plan:
                found = notes_of(layer, x)
            if not plan.called:
                served[name, is_channels_last] += 1
                with without_the_cache():
                    assert found == notes_of(layer, x) != []
    return served
