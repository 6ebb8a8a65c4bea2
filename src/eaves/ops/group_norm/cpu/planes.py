"""The CPU kernel for tensors whose neighbours in memory belong to one channel, as in NCHW.

A task is a part of one group, or all of it: then the second pass finds it in the cache.
"""

from collections.abc import Iterable
from typing import Any

from eaves.ops.common.cpu.epilogue import GradientSums
from eaves.ops.common.cpu.lines import Formula, Lines
from eaves.ops.common.cpu.moments import assign, wide
from eaves.ops.common.cpu.planes import Part, gradient_sums_of, moments_of
from eaves.ops.common.norm import Phase
from eaves.ops.group_norm.cpu.formula import Group, Groups
from eaves.runtime.cpu.simd import Array, Value, Var, loop, real, unravel


def planes(
    tasks: Iterable[Value],
    weight: Array,
    bias: Array,
    terms: Array | None,
    parts: Value,
    *,
    formula: Formula,
    phase: Phase,
    prefetches: bool,
    overlaps: bool,
    **arrays: Any,
) -> None:
    """Tensors are (samples, channels of a group, groups, positions). `terms` is (samples * parts, 2, channels)."""
    lines, others = Lines.among(arrays, formula, None)
    groups, (samples, width, per_sample, _) = Groups(**others), lines.x.shape
    for task in tasks:
        order = samples * per_sample * parts - 1 - task if phase == Phase.REDUCE else task
        sample, member, index = unravel(order, (samples, per_sample, parts))
        part, group = Part(lines.at(sample), None, member, index, parts), sample * per_sample + member
        weights, biases = (each.narrow(0, member * width, width) for each in (weight, bias))

        if phase != Phase.APPLY and lines.is_backward:
            own_terms = terms and terms.at(sample * parts + index).narrow(1, member * width, width)
            groups.record(group, index, _gradient_sums(part, groups.read(group), weights, biases, own_terms))
        elif phase != Phase.APPLY:
            groups.record(group, index, moments_of(part.joined().stretches()))
        if phase != Phase.REDUCE:
            shared = groups.read(group, corrected=True)
            write = part.write_overlapping if overlaps else part.write
            for channel, line in part.planes():
                write(line, shared.coefficients(weights[channel], biases[channel]), prefetches=prefetches)


def _gradient_sums(part: Part, group: Group, weights: Array, biases: Array, terms: Array | None) -> GradientSums:
    total = GradientSums(Var(wide(real(0))), Var(wide(real(0))))
    if terms is not None:
        for channel in loop(terms.shape[1]):
            terms[0, channel] = terms[1, channel] = 0.0
    for channel, line in part.planes():
        weight = weights[channel]
        sums = gradient_sums_of([line], group.coefficients(weight, biases[channel]))
        assign(total, total.merged(GradientSums(sums.dz * weight, sums.products * weight)))
        if terms is not None:
            terms[0, channel], terms[1, channel] = sums.dz, sums.products * group.inverse_deviation
    return total
