"""The batch norm modules, and what `convert` shares with them to match PyTorch's layer."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from eaves.distributed import normalization
from eaves.nn import internals
from eaves.nn.inputs import is_channels_last, is_ordinary
from eaves.nn.namesake import REPLACED, Namesake, traced_call, with_epilogue
from eaves.ops.batch_norm.op import normalize
from eaves.ops.common import activations

_FEW_ELEMENTS = 1 << 14
"""On a GPU, the kernels for so few take less time than the host does to call them."""


class State(NamedTuple):
    """What one call of a batch norm reads and updates."""

    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    batches_tracked: Any
    momentum: Any
    """None asks for a cumulative average."""
    eps: Any


def state_of(module: Any) -> State:
    weight, bias, mean, var, count = internals.batch_norm_tensors(module)
    if not module.training:
        count = None
    elif not module.track_running_stats:
        mean = var = count = None
    return State(weight, bias, mean, var, count, module.momentum, module.eps)


def keeps_order(x: Tensor, state: State, training: bool) -> bool:
    """Whether PyTorch's result has the memory order of x. If not it is contiguous, as a `view` may expect."""
    if x.is_contiguous() or is_channels_last(x.stride()):
        return True
    if not x.is_cuda or torch.compiler.is_compiling():
        return x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous()
    # On a GPU, PyTorch's own kernels keep any order and cuDNN's do not.
    if state.weight is None or state.bias is None:
        return True
    return not internals.batch_norm_uses_cudnn(x, state.weight, state.bias, training, state.eps)


def is_cheaper_in_pytorch(x: Tensor, state: State, training: bool) -> bool:
    """Whether a converted norm with nothing to fuse trains on a tiny input. PyTorch's backward wins there."""
    if not (training and x.is_cuda and x.requires_grad) or torch.compiler.is_compiling():
        return False
    return x.numel() <= _FEW_ELEMENTS and state.momentum is not None


def in_pytorch(x: Tensor, state: State, training: bool) -> Tensor:
    """What PyTorch's module does."""
    weight, bias, mean, var, count, momentum, eps = state
    if count is not None:
        count.add_(1)
    if momentum is None:
        momentum = 0.0 if count is None else 1.0 / float(count)
    return functional.batch_norm(x, mean, var, weight, bias, training or (mean is None and var is None), momentum, eps)


class FusingBatchNorm(Namesake, internals.BatchNormBase):
    """What the four batch norm modules share."""

    def forward(
        self,
        x: Any = None,
        *,
        residual: Tensor | None = None,
        activation: activations.Argument = None,
        lengths: Any = None,
        input: Tensor | None = None,
    ) -> Any:
        """Return `activation(batch_norm(x) + residual)`, leaving out the padding beyond `lengths`.

        The arguments and errors are those of `eaves.batch_norm`. `input` is PyTorch's name for `x`.
        """
        x = input if x is None else x
        if isinstance(x, fx.Proxy):
            node = traced_call(self, x, residual=residual, activation=activation, lengths=lengths)
            arguments = x, residual, tuple(state_of(self)), activation, self.training, lengths
            return x.tracer.create_proxy("call_function", _traced, arguments, {}) if node is None else node
        record = activations.lookup(activation)
        # Every rank must send the same messages, so a hook on one of them must not lead to PyTorch's code.
        synchronizes = self.training and isinstance(self, nn.SyncBatchNorm) and not self.is_patched()
        if lengths is None and not synchronizes and (not is_ordinary(x) or self.is_left_to_pytorch()):
            return with_epilogue(super().forward(x), residual, record)
        internals.check_dimensions(self, x)
        state = state_of(self)
        is_alone = residual is activation is lengths is None and REPLACED in self.__dict__ and not synchronizes
        if is_alone and is_cheaper_in_pytorch(x, state, self.training):
            return in_pytorch(x, state, True)
        if is_ordinary(x) and not keeps_order(x, state, self.training):
            x = x.contiguous()
        if synchronizes:
            return normalization.normalize(x, residual, state, record, True, lengths, self.process_group)
        return normalize(x, residual, state, record, self.training, lengths)


def _traced(x: Tensor, residual: Any, state: Any, activation: Any, training: bool, lengths: Any) -> Tensor:
    """A module that was the root of a trace, which cannot call itself."""
    return normalize(x, residual, state, activations.lookup(activation), training, lengths)


class BatchNorm1d(FusingBatchNorm, nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d`, whose `forward` also takes `residual`, `activation` and `lengths`."""


class BatchNorm2d(FusingBatchNorm, nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d`, whose `forward` also takes `residual` and `activation`."""


class BatchNorm3d(FusingBatchNorm, nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d`, whose `forward` also takes `residual` and `activation`."""


class SyncBatchNorm(FusingBatchNorm, nn.SyncBatchNorm):  # type: ignore[misc]
    """`torch.nn.SyncBatchNorm` for CPUs and GPUs, whose `forward` also takes `residual`, `activation` and `lengths`."""

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's method, but it builds our modules. A subclass with its own `forward` stays, with a warning."""
        if isinstance(module, internals.BatchNormBase) and type(module).forward not in _STANDARD_FORWARDS:
            if not isinstance(module, nn.SyncBatchNorm):
                name = type(module).__name__
                warnings.warn(f"{name} has a forward of its own, so it is not synchronized", stacklevel=2)
            for name, child in list(module.named_children()):
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        converted = super().convert_sync_batchnorm(module, process_group)
        if type(converted) is nn.SyncBatchNorm:
            converted.__class__ = cls
            vars(converted).update({name: value for name, value in vars(module).items() if name.startswith("_eaves")})
        return converted


_STANDARD_FORWARDS = (FusingBatchNorm.forward, nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)

internals.admit_to_data_parallel(SyncBatchNorm)
