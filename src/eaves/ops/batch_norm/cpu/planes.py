"""The CPU kernel for tensors whose neighbours in memory belong to one channel, as in NCHW.

A task is a part of one channel, or all of it: then the second pass finds it in the cache.
"""

from collections.abc import Iterable
from typing import Any

from eaves.ops.batch_norm.cpu.formula import Channels, coefficients_of, coupled, read_gradient_sums, write_partial
from eaves.ops.common.cpu.epilogue import Coefficients
from eaves.ops.common.cpu.lines import Formula, Lines
from eaves.ops.common.cpu.planes import Part, gradient_sums_of, moments_of
from eaves.ops.common.norm import Phase
from eaves.runtime.cpu.simd import (
    Array,
    Value,
    unravel,
)


def planes(
    tasks: Iterable[Value],
    lengths: Array | None,
    mask: Array | None,
    sums: Array | None,
    counts: Array | None,
    parts: Value,
    *,
    formula: Formula,
    phase: Phase,
    **arrays: Any,
) -> None:
    """Tensors are (outer, channels, middle)."""
    lines, others = Lines.among(arrays, formula, mask)
    channels, count = Channels(**others), lines.x.shape[1]
    for task in tasks:
        index, channel = unravel(parts * count - 1 - task if phase == Phase.REDUCE else task, (parts, count))
        part = Part(lines, lengths, channel, index, parts)
        partial = _backward(part, channels, sums, phase) if lines.is_backward else _forward(part, channels, phase)
        if phase == Phase.REDUCE:
            write_partial(sums, counts, index, channel, partial)


def _forward(part: Part, channels: Channels, phase: Phase) -> Any:
    moments = None if phase == Phase.APPLY else moments_of(part.stretches())
    if moments is not None and phase == Phase.BOTH:
        channels.finalize_batch(part.member, moments, moments.size)
    if phase != Phase.REDUCE:
        _write(part, coefficients_of(channels.saved, part.member), phase)
    return moments


def _backward(part: Part, channels: Channels, sums: Array | None, phase: Phase) -> Any:
    channel, is_coupled = part.member, part.lines.formula.is_coupled
    coefficients = coefficients_of(channels.saved, channel)
    totals: Any
    if phase == Phase.APPLY:
        totals = sums and read_gradient_sums(sums, 0, channel)
    else:
        totals = gradient_sums_of(part.stretches(clears_padding=not is_coupled), coefficients)
    if phase == Phase.BOTH:
        channels.finalize_gradients(channel, totals)
    if is_coupled and phase != Phase.REDUCE:
        _write(part, coupled(coefficients, channels.saved, channel, totals), phase)
    elif phase == Phase.APPLY:
        _write(part, coefficients, phase)
    return totals


def _write(part: Part, coefficients: Coefficients, phase: Phase) -> None:
    for line in part.stretches(clears_padding=True):
        part.write(line, coefficients, prefetches=phase == Phase.BOTH)
