"""Times one workload for Eaves, its peers and a copy, and checks each result."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import eaves
from eaves.bench.devices.base import Device
from eaves.bench.layers import Layer, Workload, layer_of
from eaves.bench.layers.head import LinearCrossEntropy
from eaves.bench.peers import PEERS
from eaves.bench.results import OURS, Result, Timing
from eaves.bench.trial import Contender, Trial
from eaves.runtime.system import libc

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def measure(
    workload: Workload, device: Device, peers: Sequence[str] = (), *, check: bool = True, timed: bool = True
) -> Result:
    """A contender that raises or is wrong is noted in the result's `failures`, and the others still run."""
    _reuse_freed_memory()
    layer, result = layer_of(workload), Result(workload)
    # Every pass is a tensor, and one more leaves room for scratch space.
    result.skipped = device.refusal(layer.dtype, layer.copy_size, max(layer.passes.values()) + 1)
    if layer.needs_tensors and not device.has_tensors:
        result.skipped = "it runs only on PyTorch's tensors"
    if result.skipped:
        return result

    def time_phases(name: str, contender: Contender) -> None:
        for phase, passes in layer.passes.items():
            if result.copy_seconds and (call := getattr(contender, phase)):
                seconds, launch_seconds = device.time(call)
                timings = result.timings.setdefault(name, {})
                if phase not in timings or seconds < timings[phase].seconds:
                    timings[phase] = Timing(seconds, result.copy_seconds * passes / 2 / seconds, launch_seconds)

    with _noting_failure(result, OURS):
        if timed:
            result.copy_seconds = min(device.time(floor).seconds for floor in layer.floors(device))
        trial = _trial_of(layer, device)
    if result.failures:
        return result

    with _noting_failure(result, OURS):
        ours = trial.eaves()
        with eaves.explain() as launches:
            getattr(ours, list(layer.passes)[-1])()
        result.kernels = [launch.kernel for launch in launches]
        time_phases(OURS, ours)
        if check:
            trial.check(ours)
    for name in peers:
        with _noting_failure(result, name):
            for contender in PEERS[name].load()(trial):
                time_phases(name, contender)
                if check:
                    trial.check_peer(contender)
    return result


def _trial_of(layer: Layer, device: Device) -> Trial:
    if not isinstance(layer, LinearCrossEntropy):
        return Trial(layer, device)
    from eaves.bench.head_trial import HeadTrial

    return HeadTrial(layer, device)


@contextmanager
def _noting_failure(result: Result, contender: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.failures[contender] = f"{type(error).__name__}: {error}"


@cache
def _reuse_freed_memory() -> None:
    """Page faults on a fresh result can cost more than the layer, and would hit the contenders unevenly."""
    if platform.libc_ver()[0] == "glibc":
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
