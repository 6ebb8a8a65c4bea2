"""Element-wise steps, such as those of a transformer. Only `convert` uses them, and only on a GPU."""

from collections.abc import Sequence
from typing import Any

from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.norm import ShapeAndType
from eaves.ops.elementwise import planner
from eaves.ops.elementwise.problem import WHOLE, Options, Wanted
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.signature import Call


def copy_into(out: Any, x: Any) -> Any:
    """`out.copy_(x)` for two tensors of one shape, outside autograd."""
    return COPY.on_tensors.call((x, out), (out.dtype,))


def sum_rows(x: Any, dtype: Any) -> Any:
    """`x.sum(1, keepdim=True)` for `(samples, rows, channels)`. That is the gradient of a `skip` for each sample."""
    wanted = Wanted(None, None, None, ShapeAndType((WHOLE, 1, WHOLE), dtype))
    *_, sums = MULTIPLY_ADD_BACKWARD.on_tensors.call((x, None, None, None), (Options(IDENTITY, 2), wanted))
    return sums


def multiply_add(x: Any, bias: Any, factor: Any, skip: Any, options: Options, dtype: Any) -> Any:
    """`activation(x + bias) * factor + skip`. Each of the three may be None, or have a shape that `takes_operand`."""
    return MULTIPLY_ADD.on_tensors.call((x, bias, factor, skip), (options, dtype))


def rotate(x: Any, cos: Any, sin: Any, dtype: Any) -> Any:
    """`x * cos + cat((-high, low), -1) * sin`, for the two halves of the last axis of x. The tables get no gradient."""
    return ROTATE.on_tensors.call((x, cos, sin), (dtype,))


def can_rotate(x: Any, table_shape: Sequence[int]) -> bool:
    """Whether x has whole pairs of channels without gaps, and a table of this shape holds them all and fits x."""
    if not 0 < len(table_shape) <= x.ndim <= MOST_DIMS or x.stride(-1) != 1 or 0 in x.stride():
        return False
    lengths = zip(table_shape, x.shape[x.ndim - len(table_shape) :], strict=True)
    return x.shape[-1] % 2 == 0 and table_shape[-1] == x.shape[-1] and all(n in (1, of_x) for n, of_x in lengths)


def _gradient(call: Call, names: frozenset[str]) -> Backward:
    def form(name: str) -> ShapeAndType:
        operand = getattr(call, name)
        lengths = zip(operand.shape, call.x.shape[call.x.ndim - operand.ndim :], strict=True)
        return ShapeAndType(tuple([WHOLE if length == of_x else 1 for length, of_x in lengths]), operand.dtype)

    passes_dy = "skip" in names and call.skip.shape == call.x.shape
    made = names - {"skip"} if passes_dy else names
    wanted = Wanted(*[form(name) if name in made else None for name in Wanted._fields])
    # Backward keeps no operand that PyTorch's own steps would not keep.
    reads: dict[str, str | None] = {} if call.options.activation or wanted.factor else {"x": None, "bias": None}
    if not (wanted.x or wanted.bias):
        reads["factor"] = None
    return Backward(MULTIPLY_ADD_BACKWARD, (call.options, wanted), reads, {"skip": "dy"} if passes_dy else {})


COPY = Operation(
    "copy", planner.convert, ("y",), outs={"y": "out"}, decomposition=f"{__package__}.decomposition:convert"
)
MULTIPLY_ADD = Operation(
    "multiply_add",
    planner.multiply_add,
    ("y",),
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=f"{__package__}.decomposition:multiply_add",
    gradient=_gradient,
)
MULTIPLY_ADD_BACKWARD: Operation = Operation(
    "multiply_add_backward",
    planner.multiply_add_backward,
    ("dx", "dbias", "dfactor", "dskip"),
    lacks_kernels=lambda call: call.dy.is_cpu,
    decomposition=f"{__package__}.decomposition:multiply_add_backward",
)
ROTATE = Operation(
    "rotate",
    planner.rotate,
    ("y",),
    constants=("cos", "sin"),
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=f"{__package__}.decomposition:rotate",
    gradient=lambda call, _: Backward(ROTATE_BACKWARD, (call.x.dtype,)),
)
ROTATE_BACKWARD: Operation = Operation(
    "rotate_backward",
    planner.rotate_backward,
    ("dx",),
    lacks_kernels=lambda call: call.dy.is_cpu,
    decomposition=f"{__package__}.decomposition:rotate_backward",
)
