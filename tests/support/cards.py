"""NVIDIA cards as planners see them, and the benchmark's launches on each. Nothing here needs a GPU.

The limits of a multiprocessor are those of the card's compute capability in the CUDA programming guide. The number of
multiprocessors and the size of L2 are the product's.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from math import prod
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import numpy as np

import eaves
from eaves.bench.layers import layer_of
from eaves.bench.workloads import PACKAGED, SWEEPS, load_workloads, sweep_workloads
from eaves.runtime.plan import Target


def _card(name, arch, *, units, cache_mb, sm_shared_kb, shared_kb, sm_threads, sm_blocks):
    return Target(
        "cuda",
        name,
        cache_mb << 20,
        units=units,
        max_threads=1024,
        shared_bytes=shared_kb << 10,
        arch=arch,
        max_cluster=8 if arch >= 90 else 1,
        sm_shared_bytes=sm_shared_kb << 10,
        sm_registers=65536,
        sm_threads=sm_threads,
        sm_blocks=sm_blocks,
    )


CARDS = {
    card.name: card
    for card in (
        _card("V100", 70, units=80, cache_mb=6, sm_shared_kb=96, shared_kb=96, sm_threads=2048, sm_blocks=32),
        _card("T4", 75, units=40, cache_mb=4, sm_shared_kb=64, shared_kb=64, sm_threads=1024, sm_blocks=16),
        _card("A100", 80, units=108, cache_mb=40, sm_shared_kb=164, shared_kb=163, sm_threads=2048, sm_blocks=32),
        _card("RTX3090", 86, units=82, cache_mb=6, sm_shared_kb=100, shared_kb=99, sm_threads=1536, sm_blocks=16),
        _card("L4", 89, units=58, cache_mb=48, sm_shared_kb=100, shared_kb=99, sm_threads=1536, sm_blocks=24),
        _card("RTX5090", 120, units=170, cache_mb=96, sm_shared_kb=100, shared_kb=99, sm_threads=1536, sm_blocks=24),
    )
}
WORKLOADS = [each for each in load_workloads(PACKAGED, is_gpu=True) if not layer_of(each).needs_tensors]
SWEPT_WORKLOADS = [workload for name in SWEEPS for workload in sweep_workloads(name, is_gpu=True)]


def launches_on(card, with_sweeps):
    """By the workload's name."""
    return _launches_by_card(with_sweeps)[card]


@cache
def _launches_by_card(with_sweeps):
    # A new process has no plans for the CPU in its caches.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(plan_workloads, WORKLOADS + SWEPT_WORKLOADS * with_sweeps).result()


def plan_workloads(workloads):
    """The calls take NumPy arrays whose pages are never touched, and each card in turn stands in for their device."""
    idle = SimpleNamespace(bind=lambda *_: lambda *_: None)
    planned = {card: {} for card in CARDS.values()}
    with (
        mock.patch("eaves.runtime.cpu.device.processor", return_value=idle),
        mock.patch("eaves.runtime.program.remember", lambda known, key, value: value),
    ):
        for workload in workloads:
            layer = layer_of(workload)
            inputs = {name: _aligned(layer, layer.shape) for name in layer.tensors}
            inputs |= {name: _aligned(layer, layer.result_shape) for name in layer.upstream}
            inputs |= layer.parameters(np.random.default_rng(0))
            for card in CARDS.values():
                idle.target = card
                with eaves.explain() as launches:
                    for phase in layer.passes:
                        getattr(layer, phase)(inputs)
                planned[card][workload["name"]] = list(launches)
    return planned


def _aligned(layer, shape):
    size = layer.tensor_size // prod(layer.shape) * prod(shape)
    memory = np.empty(size + 256, np.uint8)
    start, order = -memory.ctypes.data % 256, layer.memory_order
    stored = memory[start : start + size].view(layer.dtype).reshape([shape[axis] for axis in order])
    return stored.transpose(np.argsort(order))
