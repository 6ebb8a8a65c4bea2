"""When the lanes of a vector are spread along a line of rows: see spread.cl."""

from eaves.runtime.view import View, ceil_div

MOST_CLASSES = 24
"""Longer rows give a thread enough to do with one of them."""
_SHORTEST_LINE = 4096
"""The last tile of each line is partly idle."""


def can_spread(views: list[View]) -> bool:
    """The views have their classes first, and last the axis along which rows are adjacent."""
    classes, *_, line = views[0].shape
    return classes <= MOST_CLASSES and line >= _SHORTEST_LINE and all(view.strides[-1] == 1 for view in views)


def count_tiles(rows: int, line: int, tile_rows: int, spreads: bool) -> int:
    return rows // line * ceil_div(line, tile_rows) if spreads else ceil_div(rows, tile_rows)
