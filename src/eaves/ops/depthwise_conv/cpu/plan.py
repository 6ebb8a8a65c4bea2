"""Divides the images into tasks, and launches the CPU kernels."""

import math

from eaves.ops.common.activations import IDENTITY
from eaves.ops.depthwise_conv.cpu import kernels
from eaves.ops.depthwise_conv.cpu.blocks import Box, Form
from eaves.ops.depthwise_conv.problem import Gradients, Problem
from eaves.runtime import symbolic
from eaves.runtime.copy import copy, fill
from eaves.runtime.plan import Plan, Tasks
from eaves.runtime.view import View, ceil_div

_LONGEST_UNROLLED = 32
_LARGEST_UNROLLED_STRIDE = 4
_MOST_BLOCKS = 128
"""Of one channel in one task. Each adds to the task's float32 sums, whose rounding must stay within the tolerance."""
_FEWEST_BLOCKS = 8
_FEWEST_TASKS = 64


def forward(plan: Plan, problem: Problem, y: View) -> None:
    _convolve(plan, problem, problem.x, _table(plan, problem), y)


def backward(plan: Plan, problem: Problem, dy: View, dz: View | None, gradients: Gradients) -> None:
    """`dz` is space for the gradient before the activation, if there is one."""
    dx, dweight, dbias = gradients.dx, gradients.dweight, gradients.dbias
    table = _table(plan, problem) if dx or dz else None
    if table and dz:
        _convolve(plan, problem, problem.x, table, dz, gate=dy)
        dy = dz
    if table and dx:
        _convolve(plan, problem, dy, table, dx, is_transposed=True)
    if not (dweight or dbias):
        return
    form = _form(plan, problem, is_transposed=False)
    whole = _whole(plan, problem, form)
    share = _share(whole, form, fills="samples")
    counts = Box(*map(ceil_div, whole, share))
    # A gap follows each task's sums. A core's prefetcher would otherwise take the lines that the next task adds to.
    parts = math.prod(counts) // counts.channels
    partials = plan.empty((parts, 2, problem.taps + 1, problem.channels), plan.real).select(1, 0)
    plan.launch(
        kernels.gather_partials,
        Tasks(math.prod(counts), _work_bytes(problem, dy)),
        {"form": form},
        x=problem.x.permute(problem.order),
        dy=dy.permute(problem.order),
        partials=partials,
        depth=problem.depth,
        height=problem.height,
        width=problem.width,
        whole=whole,
        share=share,
    )
    tasks = Tasks(problem.taps + 1, partials.nbytes)
    plan.launch(kernels.sum_partials, tasks, partials=partials, dweight=dweight, dbias=dbias)


def _table(plan: Plan, problem: Problem) -> View:
    table = plan.empty((problem.taps + 1, problem.channels), plan.real)
    copy(plan, table.narrow(0, 0, problem.taps).reshape(problem.weight.shape), problem.weight)
    if problem.bias:
        copy(plan, table.select(0, problem.taps), problem.bias)
    else:
        fill(plan, table.select(0, problem.taps), 0.0)
    return table


def _convolve(
    plan: Plan,
    problem: Problem,
    source: View,
    table: View,
    target: View,
    gate: View | None = None,
    is_transposed: bool = False,
) -> None:
    form, activation = _form(plan, problem, is_transposed), IDENTITY if is_transposed else problem.activation
    whole = _whole(plan, problem, form)
    share = _share(whole, form, fills="samples" if form.is_channels_last else "channels")
    # Non-temporal stores must fill whole cache lines.
    fills_lines = form.is_channels_last and plan.lanes * target.itemsize == 64 and target.has_vectors(plan.lanes)
    bypasses_cache = fills_lines and plan.bypasses_cache(target.nbytes)
    plan.launch(
        kernels.convolve,
        Tasks(math.prod(map(ceil_div, whole, share)), _work_bytes(problem, source if is_transposed else target)),
        {"form": form, "activation": activation.generic, "bypasses_cache": bypasses_cache},
        source=source.permute(problem.order),
        table=table,
        gate=gate and gate.permute(problem.order),
        target=target.permute(problem.order),
        depth=problem.depth,
        height=problem.height,
        width=problem.width,
        whole=whole,
        share=share,
        slope=activation.slope,
    )


def _form(plan: Plan, problem: Problem, is_transposed: bool) -> Form:
    down = problem.width if problem.is_channels_last else problem.height
    # Seven divides the usual sizes of images. A block's sums take at most half of the registers.
    block = 7 if plan.target.vector_registers >= 32 else 4
    if is_transposed and down.stride > 2:
        block //= 2
    return Form(
        tuple(symbolic.pinned(axis.size) for axis in problem.axes),
        tuple(axis.stride for axis in problem.axes),
        tuple(symbolic.pinned(axis.dilation) for axis in problem.axes),
        problem.is_channels_last,
        block if down.size <= _LONGEST_UNROLLED and down.stride <= _LARGEST_UNROLLED_STRIDE else 0,
        is_transposed,
    )


def _whole(plan: Plan, problem: Problem, form: Form) -> Box:
    """The size of the image that a walk covers."""
    planes, rows, columns = (axis.length if form.is_transposed else axis.result_length for axis in problem.axes)
    down, length = (problem.width, columns) if form.is_channels_last else (problem.height, rows)
    if form.block and form.is_transposed:
        length = ceil_div(length + down.padding % down.stride, down.stride)
    blocks = ceil_div(length, form.block or 1)
    if form.is_channels_last:
        return Box(problem.samples, planes, rows, blocks, problem.channels)
    vectors = ceil_div(columns, plan.lanes * (problem.width.stride if form.is_transposed else 1))
    return Box(problem.samples, planes, blocks, vectors, problem.channels)


def _share(whole: Box, form: Form, fills: str) -> Box:
    """What one task takes: whole axes from the fastest on, and of the axis `fills` what is then left of its blocks."""
    blocks = math.prod(whole) // (whole.channels if form.is_channels_last else 1)
    room = symbolic.minimum(symbolic.maximum(blocks // _FEWEST_TASKS, _FEWEST_BLOCKS), _MOST_BLOCKS)
    share = {"samples": 1, "channels": whole.channels if form.is_channels_last else 1}
    for name in ("columns", "rows", "planes", fills):
        length = getattr(whole, name)
        share[name] = ceil_div(length, ceil_div(length, room))
        room //= share[name]
    return Box(**share)


def _work_bytes(problem: Problem, y: View) -> int:
    """A core makes about one vector's multiply-adds in the time that it takes to move 8 bytes."""
    return problem.x.nbytes + y.nbytes + y.size * problem.taps // 2
