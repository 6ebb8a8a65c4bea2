"""The CPU kernels: one for y and dx, and two for the parameters' gradients. blocks.py has their loops.

`table` and each part of `partials` are (taps + 1, channels): the window row by row, and then the bias.
"""

import math
from collections.abc import Iterable, Iterator
from operator import add

from eaves.ops.common.activations import Activation
from eaves.ops.depthwise_conv.cpu.blocks import Block, Box, Form, Lanes, Product, Task, Walk
from eaves.ops.depthwise_conv.problem import Axis
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    branches,
    fma,
    lanes,
    local_array,
    loop,
    real,
    spans,
    splat,
    unravel,
    when,
)
from eaves.runtime.dtypes import float64

_MOST_PLAIN_TERMS = 128
"""A larger window is summed in float64 from line to line, since float32 could leave the tolerance."""


def convolve(
    tasks: Iterable[Value],
    source: Array,
    table: Array,
    gate: Array | None,
    target: Array,
    depth: Axis,
    height: Axis,
    width: Axis,
    whole: Box,
    share: Box,
    slope: Value,
    *,
    form: Form,
    activation: Activation,
    bypasses_cache: bool,
) -> None:
    """Makes y from x, or dx from dy. With dy as `gate`, it makes the gradient before the activation in place of y."""
    walk = Walk(form, (depth, height, width))
    for index in tasks:
        task = Task.at(index, whole, share)
        for channel in task.channels(form):
            for block in walk.blocks(task.starts, task.stops, channel):
                matrix = block.matrix(target)
                walk.prefetch_source(block, source)
                for image in filter(None, (gate, None if bypasses_cache else target)):
                    walk.prefetch_own(block, image)
                for offset, z in enumerate(_sums(walk, block, source, table)):
                    row = block.first + offset
                    with when(_is_inside(row, matrix)):
                        if gate is None:
                            result = activation.cpu.forward(simd, z, slope)
                        else:
                            result = activation.cpu.backward(simd, block.lanes.load(block.matrix(gate)[row]), z, slope)
                        block.lanes.store(matrix[row], result, bypasses_cache=bypasses_cache)


def _sums(walk: Walk, block: Block, source: Array, table: Array) -> list[Value]:
    taps = math.prod(walk.form.sizes)
    bias = splat(0.0) if walk.form.is_transposed else _parameter(table[taps], block)
    is_large = taps > _MOST_PLAIN_TERMS
    totals = [Var(bias.astype(float64) if is_large else bias) for _ in range(walk.block_rows)]
    for line in walk.lines(block):
        sums = [Var(splat(0.0)) for _ in totals] if is_large else totals
        # Lanes in the padding load zeros, and get weights of zero too, since a weight may not be finite.
        weights = [line.source.lanes.span.where(_parameter(table[tap], block)) for tap in line.taps]
        for value, products in _reads(walk, line.source, source, walk.block_rows):
            for product in products:
                sums[product.row].set(fma(weights[product.tap], value, sums[product.row]))
        if is_large:
            for total, part in zip(totals, sums, strict=True):
                total += part
    return [real(total.get()) for total in totals]


def gather_partials(
    tasks: Iterable[Value],
    x: Array,
    dy: Array,
    partials: Array,
    depth: Axis,
    height: Axis,
    width: Axis,
    whole: Box,
    share: Box,
    *,
    form: Form,
) -> None:
    """Each task sums its share of the parameters' gradients."""
    walk, count = Walk(form, (depth, height, width)), math.prod(form.sizes) + 1
    for index in tasks:
        task = Task.at(index, whole, share)
        part = partials.at(task.part)
        sums = part if form.is_channels_last else local_array((count, lanes()))
        for channel in task.channels(form):
            for tap in loop(count):
                for span in spans(sums.shape[1]):
                    sums[tap, span] = 0.0
            for block in walk.blocks(task.starts, task.stops, channel):
                walk.prefetch_source(block, x)
                walk.prefetch_own(block, dy)
                length = block.matrix(dy).shape[0]
                for is_whole in branches(block.first + walk.block_rows <= length):
                    if is_whole:
                        _add_products(walk, block, walk.block_rows, x, dy, sums)
                        continue
                    for row in loop(block.first, length):
                        _add_products(walk, block._replace(first=row), 1, x, dy, sums)
            if channel is not None:
                for tap in loop(count):
                    part[tap, channel] = across(add, sums[tap, Span(0)])


def _add_products(walk: Walk, block: Block, rows: int, x: Array, dy: Array, sums: Array) -> None:
    span = block.lanes.span if block.channel is None else Span(0)
    gradients = [block.lanes.load(block.matrix(dy)[block.first + row]) for row in range(rows)]
    sums[math.prod(walk.form.sizes), span] += sum(gradients[1:], gradients[0])
    for line in walk.lines(block):
        source, factors = line.source, gradients
        if block.channel is not None:
            # A lane counts only where it has both an input and a result. Elsewhere both factors must be zeros.
            assert source.lanes.span.mask is not None
            both = Span(source.lanes.span.start, block.lanes.span.where(source.lanes.span.mask, False))
            source = source._replace(lanes=Lanes(both, source.lanes.step))
            factors = [both.where(gradient) for gradient in gradients]
        terms = [Var(splat(0.0)) for _ in line.taps]
        for value, products in _reads(walk, source, x, rows):
            for product in products:
                terms[product.tap].set(fma(factors[product.row], value, terms[product.tap]))
        for tap, term in zip(line.taps, terms, strict=True):
            sums[tap, span] += term


def sum_partials(tasks: Iterable[Value], partials: Array, dweight: Array | None, dbias: Array | None) -> None:
    """A task adds all the parts of one tap, or of the bias."""
    parts, count, channels = partials.shape
    for tap in tasks:
        for span in spans(channels):
            total = Var(splat(0.0).astype(float64))
            for part in loop(parts):
                total += partials[part, tap, span]
            for is_bias in branches(tap == count - 1):
                if is_bias and dbias is not None:
                    dbias[span] = total
                if not is_bias and dweight is not None:
                    dweight.at(*unravel(tap, dweight.shape[:-1]))[span] = total


def _reads(walk: Walk, source: Block, image: Array, rows: int) -> Iterator[tuple[Value, list[Product]]]:
    """Each vector that a line reads, with its products. The code for a row in the padding is jumped over."""
    matrix = source.matrix(image)
    for offset, products in walk.products(rows).items():
        row = source.first + offset
        with when(_is_inside(row, matrix)):
            yield source.lanes.load(matrix[row]), products


def _is_inside(row: Value, matrix: Array) -> Value:
    return (row >= 0) & (row < matrix.shape[0])


def _parameter(row: Array, block: Block) -> Value:
    return row[block.lanes.span] if block.channel is None else splat(row[block.channel])
