"""Operations on tensors that stand for several steps of a model. Only `convert` calls them.

A norm's `state` is that of `batch_norm.op.State`. Whether a tensor is large enough to gain is the caller's decision.
"""

import eaves.runtime.pytorch.operator  # noqa: F401 (A compiled model must find `Operation.on_tensors` settled.)
from eaves.ops.elementwise.op import can_rotate, copy_into, multiply_add, rotate, sum_rows
from eaves.ops.fused.affine import add_bias, gate
from eaves.ops.fused.aliases import alias_or_tensor, batch_norm_with_alias, group_norm_with_alias, layer_norm_with_alias
from eaves.ops.fused.cancelled_bias import track_cancelled_bias, weight_for_cancelled_bias
from eaves.ops.fused.normed_depthwise import Filter, convolution_for, convolve_between_norms, train_norm_and_convolve
from eaves.ops.fused.pair import batch_norm_pair, can_pair
from eaves.ops.fused.plane_means import plane_means
from eaves.ops.fused.pooled_norm import batch_norm_max_pool, can_pool_batch_norm
from eaves.ops.pool.op import avg_window, max_pool_planes, max_window, pool
from eaves.ops.pool.problem import Options as Window
from eaves.ops.resize.op import resize
from eaves.ops.resize.problem import Options as Sampling

__all__ = [
    "Filter",
    "Sampling",
    "Window",
    "add_bias",
    "alias_or_tensor",
    "avg_window",
    "batch_norm_max_pool",
    "batch_norm_pair",
    "batch_norm_with_alias",
    "can_pair",
    "can_pool_batch_norm",
    "can_rotate",
    "convolution_for",
    "convolve_between_norms",
    "copy_into",
    "gate",
    "group_norm_with_alias",
    "layer_norm_with_alias",
    "max_pool_planes",
    "max_window",
    "multiply_add",
    "plane_means",
    "pool",
    "resize",
    "rotate",
    "sum_rows",
    "track_cancelled_bias",
    "train_norm_and_convolve",
    "weight_for_cancelled_bias",
]
