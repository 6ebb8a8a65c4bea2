"""Forward and backward as calls of the planners, for arrays of any kind, and what passes from one to the other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.layout import time_axis
from eaves.ops.batch_norm.planner import Context, Options, Wanted
from eaves.ops.batch_norm.problem import MEAN, VARIANCE
from eaves.runtime import sequences

Arrays = tuple[Any, ...]
"""Forward's x, out, residual, lengths, weight, bias, running mean, running variance and count of batches."""

Kept = tuple[Any, ...]
"""Backward's x, dy, statistics, mask, residual and lengths."""

Exchange = Callable[[Any], Any]
"""From this rank's message to those of all ranks, stacked."""


class Gradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any
    dresidual: Any


@dataclass(eq=False, repr=False)
class Saved:
    """What `batch_norm_backward` needs beside x. `mean` and `var` are the statistics that were used."""

    _statistics: Any
    _mask: Any
    _residual: Any
    _lengths: Any
    _context: Context
    _had: Wanted
    _exchange: Exchange | None

    @property
    def mean(self) -> Any:
        return self._statistics[MEAN]

    @property
    def var(self) -> Any:
        return self._statistics[VARIANCE]


def forward(arrays: Arrays, options: Options, saves: bool, exchange: Exchange | None) -> tuple[Any, Any, Any]:
    """Returns y and, with `saves`, the statistics and ReLU's mask if there is one."""
    x, out, _, lengths, _, _, mean, _, _ = arrays
    axes, _, training, _, _ = options
    messages = None
    if exchange is not None and (training or mean is None):
        messages = exchange(planner.summarise(x, lengths, axes))
    return planner.forward(training, is_int8(out))(*arrays, messages, options, saves)


def backward(arrays: Kept, context: Context, wanted: Wanted, exchange: Exchange | None) -> Any:
    """Returns the four gradients."""
    if exchange is None or not context[-1]:
        return planner.backward(*arrays, None, context, wanted, False)[:4]
    # The parameters' gradients stay this rank's share. Every rank sends its sums, whatever it wants itself.
    wants_x, weight, bias, wants_residual = wanted
    _, dweight, dbias, _, message = planner.backward(*arrays, None, context, (False, weight, bias, False), True)
    dx, _, _, dresidual, _ = planner.backward(
        *arrays, exchange(message), context, (wants_x, None, None, wants_residual), False
    )
    return dx, dweight, dbias, dresidual


def is_int8(array: Any) -> bool:
    return array is not None and str(getattr(array, "dtype", None)) in ("int8", "torch.int8")


def checked_lengths(lengths: Any, x: Any, axes: tuple[int, ...]) -> Any:
    return None if lengths is None else sequences.checked("lengths", lengths, x.shape[time_axis(axes, x.ndim)])
