"""Forward and backward as calls of the planners, for arrays of any kind, and what passes from one to the other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.layout import channel_axes
from eaves.ops.batch_norm.problem import MEAN, VARIANCE
from eaves.runtime.sequences import checked_lengths

Options = tuple[tuple[int, ...], str | None, bool, float | None, float]
"""Channel axes, activation, training, momentum and eps."""

Context = tuple[Any, Any, tuple[int, ...], str | None, bool]
"""The shape and strides of x, channel axes, activation, and whether the statistics are the batch's own."""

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
    _had: planner.Wanted
    _exchange: Exchange | None

    @property
    def mean(self) -> Any:
        return self._statistics[MEAN]

    @property
    def var(self) -> Any:
        return self._statistics[VARIANCE]


def forward(
    x: Any,
    out: Any,
    residual: Any,
    lengths: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    batches: Any,
    options: Options,
    saves: bool,
    exchange: Exchange | None,
) -> tuple[Any, Any, Any]:
    """Returns y and, with `saves`, the statistics and ReLU's mask if there is one."""
    run = planner.quantized if out is not None and is_int8(out) else planner.forward
    if mean is not None and not options[2]:
        return run(x, out, residual, lengths, weight, bias, mean, var, None, None, None, None, *options, saves)
    messages = None if exchange is None else exchange(planner.summarise(x, lengths, options[0]))
    return run(x, out, residual, lengths, weight, bias, None, None, mean, var, batches, messages, *options, saves)


def backward(arrays: tuple[Any, ...], context: Context, wanted: planner.Wanted, exchange: Exchange | None) -> Any:
    """`arrays` are x, dy, the statistics, the mask, the residual and the lengths. Returns the four gradients."""
    if exchange is None or not context[-1]:
        return planner.backward(*arrays, None, *context, wanted, False)[:4]
    # The parameters' gradients stay this rank's share. Every rank sends its sums, whatever it wants itself.
    wants_x, weight, bias, wants_residual = wanted
    _, dweight, dbias, _, message = planner.backward(*arrays, None, *context, (False, weight, bias, False), True)
    dx, _, _, dresidual, _ = planner.backward(
        *arrays, exchange(message), *context, (wants_x, None, None, wants_residual), False
    )
    return dx, dweight, dbias, dresidual


def is_int8(array: Any) -> bool:
    return str(getattr(array, "dtype", None)) in ("int8", "torch.int8")


def host_checked(lengths: Any, x: Any, axes: tuple[int, ...]) -> Any:
    if lengths is None:
        return None
    (channel,) = channel_axes(axes, len(x.shape), is_padded=True)
    return checked_lengths(lengths, x.shape[3 - channel])
