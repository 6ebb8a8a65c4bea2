"""The geometry of update.cl."""

from typing import NamedTuple

from eaves.ops.row_conv.gpu.arguments import BLOCK_SIZE, strided
from eaves.ops.row_conv.problem import Update
from eaves.runtime.gpu.geometry import kernel_beside, widest_vector
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan
from eaves.runtime.view import ceil_div

UPDATE = kernel_beside(__file__, "update")
UPDATE_ONE_ROW = GpuKernel(UPDATE.path, "update_one_row", layer=UPDATE.layer)

_LONGEST_HELD_STATE = 8
_ITEMS = 2


class Sizes(NamedTuple):
    """The struct of this name in update.cl."""

    batch: int
    time: int
    width: int
    context: int
    slots: int
    length: int
    across: int


def update(plan: Plan, problem: Update) -> None:
    (batch, time, width), (slots, length, _), (context, _) = problem.x.shape, problem.state.shape, problem.weight.shape
    threads = min(BLOCK_SIZE, plan.target.max_threads)
    across = ceil_div(width, threads)
    arguments: dict[str, Argument] = {
        **strided(x=problem.x, state=problem.state, weight=problem.weight, bias=problem.bias, y=problem.y),
        "slots": problem.slots,
        "sizes": Sizes(batch, time, width, context, slots, length, across),
        "slope": problem.activation.slope,
    }
    constants: dict[str, int | str] = {"ACTIVATION": problem.activation.c}
    if time > 1 or problem.positions or not 0 < length <= _LONGEST_HELD_STATE:
        plan.launch(UPDATE, Grid(batch * across, threads), constants, **arguments, positions=problem.positions)
        return
    # Several samples keep more loads in flight, once there are enough to fill the device.
    items = _ITEMS if batch * width >= _ITEMS * plan.target.units * plan.target.sm_threads else 1
    vec = widest_vector([problem.state.permute((0, 2, 1))])
    constants |= {"VEC": vec, "LENGTH": length, "TAPS": context, "ITEMS": items, "SLOTTED": problem.slots is not None}
    plan.launch(UPDATE_ONE_ROW, Grid(ceil_div(batch, items) * across, threads), constants, **arguments)
