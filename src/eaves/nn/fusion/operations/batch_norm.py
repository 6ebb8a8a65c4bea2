"""Batch norm, as a module and as a call of `functional.batch_norm`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from eaves.distributed import normalization
from eaves.nn import batch_norm, internals
from eaves.nn.batch_norm import State
from eaves.nn.fusion import calls
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.inputs import HALVES, has_kernels, is_ordinary
from eaves.nn.namesake import Result, with_epilogue
from eaves.ops import fused
from eaves.ops.batch_norm.op import normalize
from eaves.runtime.pytorch.routing import ORDINARY

ANY_RANK = tuple(range(2, 26))


class BatchNorm(WithEpilogue):
    name = "batch_norm"
    is_local = True
    """Whether its statistics are those of this process alone."""

    alias: Any = None
    """A rule's request for a second result: see `rules/aliases.py`."""
    cancelled_bias: Tensor | None = None
    """A bias that was left out of x, and that the running mean must still get."""

    def __init__(self, x: Any, state: State, training: bool, ranks: Any = ANY_RANK) -> None:
        """`ranks` holds the numbers of axes that x may have."""
        self.x, self.state, self.training, self.ranks = x, state, training, ranks

    def fits(self, x: Any) -> bool:
        """These are the checks in which Eaves' function allows more than PyTorch's. `compute` leaves it the others."""
        if not (has_kernels(x) and x.ndim in self.ranks):
            return False
        weight = self.state.running_mean if self.state.weight is None else self.state.weight
        if weight is None:
            return True
        has_type = weight.dtype is x.dtype or (weight.dtype is torch.float32 and x.dtype in HALVES)
        return type(weight) in ORDINARY and has_type and weight.shape == (x.shape[1],)

    def result(self) -> Result:
        return Result(self.x.dtype, batch_norm.keeps_order(self.x, self.state, self.training))

    def pytorch_keeps_x(self) -> bool:
        """cuDNN takes a copy of an input with gaps."""
        x = self.x
        return x.is_cpu or x.is_contiguous() or x.movedim(1, -1).is_contiguous()

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        state = self.state
        written = (state.running_mean, state.running_var, state.batches_tracked) if self.training else ()
        return self.activation.name is None and not _share_memory(reads, written)

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        state, y = self.state, None
        if not batch_norm.keeps_order(x, state, self.training):
            x, self.alias = x.contiguous(), None
        is_alone = self.activation.name is residual is self.alias is None and self.is_local
        if not (is_alone and batch_norm.is_cheaper_in_pytorch(x, state, self.training)):
            try:  # noqa: SIM105  The compiler of PyTorch 2.8 cannot trace `suppress`.
                y = self.launch(x, residual)
            except (TypeError, ValueError):  # Nothing has been written, and PyTorch words its own error.
                pass
        if y is None:
            y = with_epilogue(self.in_pytorch(x), residual, self.activation)
        return y if self.cancelled_bias is None else self.after_update(y)

    def launch(self, x: Tensor, residual: Tensor | None) -> Tensor:
        alias = self.alias
        if alias is None:
            return normalize(x, residual, self.state, self.activation, self.training)
        y, second = fused.batch_norm_with_alias(x, residual, self.state, self.activation, alias.is_of_input)
        alias.fill(second, x if alias.is_of_input else y)
        return y

    def in_pytorch(self, x: Tensor) -> Tensor:
        return batch_norm.in_pytorch(x, self.state, self.training)

    def after_update(self, y: Tensor) -> Tensor:
        """Finish the update of the running statistics, and return y."""
        if self.cancelled_bias is not None:
            fused.track_cancelled_bias(self.cancelled_bias, self.state)
        return y


class SyncBatchNorm(BatchNorm):
    """A synchronized batch norm module in training."""

    is_local = False

    def __init__(self, x: Any, module: Any, ranks: Any = ANY_RANK) -> None:
        super().__init__(x, batch_norm.state_of(module), True, ranks)
        self.module = module

    def obstacle(self) -> str | None:
        """PyTorch's messages differ from Eaves', so a hook on one rank alone would make the ranks fall out of step."""
        if isinstance(self.module, batch_norm.SyncBatchNorm) or not distributed.is_initialized():
            return None
        # PyTorch's layer refuses a CPU, so no rank can send its messages there.
        is_on_cpu = any(each is not None and each.is_cpu for each in (self.state.weight, self.state.running_mean))
        return None if is_on_cpu else "it is PyTorch's SyncBatchNorm: pass sync=True to convert"

    def launch(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return normalization.normalize(x, residual, self.state, self.activation, True, None, self.module.process_group)

    def in_pytorch(self, x: Tensor) -> Tensor:
        return nn.SyncBatchNorm.forward(self.module, x)


def _share_memory(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    first, second = (tuple([each for each in tensors if each is not None]) for tensors in (first, second))
    if is_dynamo_compiling():  # The compiler's tensors have no memory.
        return any(one is other for one in first for other in second)
    if not all(map(is_ordinary, first + second)):
        return True
    storages = [tensor.untyped_storage() for tensor in second]
    return any(tensor.untyped_storage() in storages for tensor in first)


def of_module(ranks: Any, module: Any, input: Any) -> BatchNorm:
    if module.training and isinstance(module, nn.SyncBatchNorm):
        return SyncBatchNorm(input, module, ranks)
    return BatchNorm(input, batch_norm.state_of(module), module.training, ranks)


def _of_call(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> BatchNorm | None:
    if momentum is None or (running_mean is None and training is False):  # PyTorch refuses these.
        return None
    return BatchNorm(input, State(weight, bias, running_mean, running_var, None, momentum, eps), training)


for _ours, _ranks in (
    (batch_norm.BatchNorm1d, (2, 3)),
    (batch_norm.BatchNorm2d, (4,)),
    (batch_norm.BatchNorm3d, (5,)),
    (batch_norm.SyncBatchNorm, ANY_RANK),
):
    calls.layer(_ours.__bases__[-1], partial(of_module, _ranks), "batch_norm", "_check_input_dim")
    calls.namesake(_ours, partial(of_module, _ranks))
calls.function(functional, "batch_norm", _of_call)
calls.kind("batch_norm", internals.BatchNormBase, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
