"""The batch norm modules. They keep no state of their own, so a PyTorch module becomes one by changing its class."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._prims_common import is_channels_last_contiguous
from torch.nn.modules.batchnorm import _BatchNorm

from eaves.distributed import normalization
from eaves.nn.inputs import is_ordinary
from eaves.ops.batch_norm import api
from eaves.runtime import checks

ACTIVATIONS = {None: lambda z: z, "relu": nn.functional.relu, "silu": nn.functional.silu}


class FusingBatchNorm(_BatchNorm):
    """What the four batch norm modules share."""

    def forward(
        self, x: Tensor, *, residual: Tensor | None = None, activation: str | None = None, lengths: Any = None
    ) -> Tensor:
        """Return `activation(batch_norm(x) + residual)`, leaving out the padding beyond `lengths`."""
        if not is_ordinary(x):
            if isinstance(x, fx.Proxy):
                # torch.fx keeps only PyTorch's own modules whole, and the checks below cannot be traced.
                options = {"residual": residual, "activation": activation, "lengths": lengths}
                given = {name: value for name, value in options.items() if value is not None}
                return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x,), given)
            if lengths is None and activation in ACTIVATIONS and not self._synchronizes():
                z = super().forward(x)
                return ACTIVATIONS[activation](z if residual is None else z + residual)
        self._check_input_dim(x)
        if not (x.is_contiguous() or _is_channels_last(x.stride()) or self._pytorch_keeps_order(x)):
            x = x.contiguous()
        weight, bias, mean, var, count = self._tensors()
        training, momentum = self.training, self.momentum
        if training and not self.track_running_stats:
            mean = var = count = None
        count = count if training else None
        # A momentum of None is 1 / the count of batches. Without a count it is 0, as in PyTorch.
        if momentum is not None or count is None:
            momentum = checks.number("momentum", momentum or 0.0)
        arrays = x, None, residual, lengths, weight, bias, mean, var, count
        options = api.checked_options(1, activation, training, momentum, self.eps)
        if self._synchronizes():
            return normalization.normalize(arrays, options, False, self.process_group)
        return api.normalize(arrays, options)

    def _tensors(self) -> tuple[Any, ...]:
        """Five trips through `Module.__getattr__` would cost more than all the rest of `forward`."""
        parameters, buffers = self._parameters, self._buffers
        try:
            statistics = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
            return parameters["weight"], parameters["bias"], *statistics
        except KeyError:  # Pruning, parametrizations and DataParallel keep them elsewhere.
            return self.weight, self.bias, self.running_mean, self.running_var, self.num_batches_tracked

    def _synchronizes(self) -> bool:
        return False

    def _pytorch_keeps_order(self, x: Tensor) -> bool:
        """Whether PyTorch's result has the memory order of an unusual `x`. A later `view` may depend on it."""
        if not x.is_cuda or torch.compiler.is_compiling():
            return is_channels_last_contiguous(x)
        # On a GPU, PyTorch's own kernels do and cuDNN's do not. Of the statistics, it only matters that there are some.
        weight, bias = self.weight, self.bias
        if weight is None or bias is None:
            return True
        return (
            torch._C._select_batch_norm_backend(x, weight, bias, bias, bias, self.training, self.eps).name == "Native"
        )


def _is_channels_last(strides: tuple[int, ...]) -> bool:
    # Tensor.is_contiguous cannot be asked about this format under vmap.
    if len(strides) == 4:
        return strides[0] >= strides[2] >= strides[3] >= strides[1] > 0
    return len(strides) == 5 and strides[0] >= strides[2] >= strides[3] >= strides[4] >= strides[1] > 0


class BatchNorm1d(FusingBatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, whose `forward` also takes `residual`, `activation` and `lengths`."""


class BatchNorm2d(FusingBatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, whose `forward` also takes `residual` and `activation`."""


class BatchNorm3d(FusingBatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, whose `forward` also takes `residual` and `activation`."""


class SyncBatchNorm(FusingBatchNorm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` for CPUs and GPUs, whose `forward` also takes `residual`, `activation` and `lengths`."""

    def _synchronizes(self) -> bool:
        return self.training

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's method, which would otherwise build PyTorch's modules."""
        converted = super().convert_sync_batchnorm(module, process_group)
        if type(converted) is nn.SyncBatchNorm:
            converted.__class__ = cls
        return converted


def _admit_to_data_parallel() -> None:
    """DistributedDataParallel refuses each `nn.SyncBatchNorm` on a CPU, where PyTorch's cannot run. Ours can."""
    parallel = nn.parallel.DistributedDataParallel
    refuse = parallel._passing_sync_batchnorm_handle

    def refuse_others(self: Any, module: nn.Module) -> None:
        if any(isinstance(each, nn.SyncBatchNorm) and not isinstance(each, SyncBatchNorm) for each in module.modules()):
            refuse(self, module)

    parallel._passing_sync_batchnorm_handle = refuse_others  # type: ignore[method-assign]


if hasattr(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"):
    _admit_to_data_parallel()
