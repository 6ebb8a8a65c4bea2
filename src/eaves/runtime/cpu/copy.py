"""The CPU's strided copy and fill."""

from collections.abc import Iterable

from eaves.runtime.cpu.simd import Array, Value, ceil_div, loop, minimum, spans, unravel


def copy(tasks: Iterable[Value], destination: Array, source: Array, *, tile: tuple[int, int]) -> None:
    """A task is one tile of the last two axes, so that a transposed source stays in the cache."""
    *planes, rows, columns = destination.shape
    for task in tasks:
        *plane, down, along = unravel(task, (*planes, ceil_div(rows, tile[0]), ceil_div(columns, tile[1])))
        first_row, first_column = down * tile[0], along * tile[1]
        width = minimum(tile[1], columns - first_column)
        for row in loop(first_row, minimum(first_row + tile[0], rows)):
            to, of = (array.at(*plane, row).narrow(0, first_column, width) for array in (destination, source))
            for span in spans(width):
                if to.dtype == of.dtype:
                    to.store_bits(span, of.load_bits(span))
                else:
                    to[span] = of[span]


def fill(tasks: Iterable[Value], destination: Array, value: Value) -> None:
    for task in tasks:
        line = destination.at(*unravel(task, destination.shape[:-1]))
        for span in spans(line.shape[0]):
            line[span] = value
