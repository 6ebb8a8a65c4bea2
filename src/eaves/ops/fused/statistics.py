"""The first pass of batch norm in training, for the fusions that never write the norm's whole result."""

from eaves.ops.batch_norm import decomposition, planner
from eaves.ops.batch_norm.op import UPDATES
from eaves.runtime.operation import Operation

MEASURE = Operation(
    "batch_norm_statistics",
    planner.measure,
    ("statistics",),
    updates=UPDATES,
    exact=("statistics",),
    parameter="weight",
    decomposition=lambda call: decomposition.forward(call)[1],
)
