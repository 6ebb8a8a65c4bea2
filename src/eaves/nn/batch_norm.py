"""The batch norm modules. They keep no state of their own, so a PyTorch module becomes one by changing its class."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from eaves.distributed import normalization
from eaves.nn import internals, other_tools
from eaves.nn.inputs import REPLACED, is_channels_last, is_ordinary
from eaves.ops import fused
from eaves.ops.batch_norm import op
from eaves.ops.common import activations
from eaves.runtime.pytorch.routing import is_recording

_FEW_ELEMENTS = 1 << 14
"""On a GPU, the kernels for so few take less time than the host does to call them."""


class FusingBatchNorm(other_tools.Namesake, internals.BatchNormBase):
    """What the four batch norm modules share."""

    named_children = other_tools.named_children

    def forward(
        self,
        x: Any = None,
        *,
        residual: Tensor | None = None,
        activation: activations.Argument = None,
        lengths: Any = None,
        input: Tensor | None = None,
    ) -> Tensor:
        """Return `activation(batch_norm(x) + residual)`, leaving out the padding beyond `lengths`.

        The arguments and errors are those of `eaves.batch_norm`. `input` is PyTorch's name for `x`.
        """
        x = input if x is None else x
        if is_ordinary(x):
            if x.is_cuda and residual is activation is lengths is None and _is_cheaper_in_pytorch(self, x):
                return _train_in_pytorch(self, x)
            return normalize(self, prepare(self, x), residual, activation, lengths)
        if isinstance(x, fx.Proxy):
            return self._trace(x, residual=residual, activation=activation, lengths=lengths)
        if lengths is None and not _synchronizes(self):
            record, z = activations.lookup(activation), super().forward(x)
            return record.pytorch.forward(torch, z if residual is None else z + residual, record.slope)
        internals.check_dimensions(self, x)
        return normalize(self, x, residual, activation, lengths)

    def _trace(self, x: Any, **options: Any) -> Any:
        """torch.fx keeps only PyTorch's own modules whole, and our checks cannot be traced."""
        other_tools.warn_if_folding()
        given = {name: value for name, value in options.items() if value is not None}
        if path := x.tracer.path_of_module(self):
            return x.tracer.create_proxy("call_module", path, (x,), given)
        settings = self.training, self.track_running_stats, self.momentum, self.eps
        return x.tracer.create_proxy("call_function", _traced, (x, internals.batch_norm_state(self), settings), given)


def prepare(module: Any, x: Any) -> Any:
    """An ordinary x, checked, and in the memory order that PyTorch's result would have. None for any other."""
    if not is_ordinary(x):
        return None
    internals.check_dimensions(module, x)
    return x if x.is_contiguous() or is_channels_last(x.stride()) or _pytorch_keeps_order(module, x) else x.contiguous()


def normalize(module: Any, x: Tensor, residual: Tensor | None, activation: Any, lengths: Any = None) -> Tensor:
    """Run a batch norm module, ours or PyTorch's, on a prepared x."""
    state, training, record = state_of(module), module.training, activations.lookup(activation)
    if training and isinstance(module, nn.SyncBatchNorm):
        return normalization.normalize(x, residual, state, record, True, lengths, module.process_group)
    return op.normalize(x, residual, state, record, training, lengths)


def normalize_and_fork(
    module: Any, x: Tensor, residual: Tensor | None, activation: Any, forks_input: bool
) -> tuple[Tensor, Tensor | None]:
    """`normalize`, with the twin of its result or of x where backward can take one: see fork.py."""
    if not (is_recording((x,)) and trains_alone(module)):
        return normalize(module, x, residual, activation), None
    return fused.batch_norm_with_alias(x, residual, state_of(module), activation, forks_input)


def normalize_pair(
    module: Any, x: Tensor, activation: Any, earlier: Any, earlier_x: Tensor
) -> tuple[Tensor, Tensor] | None:
    """`activation(earlier(earlier_x) + module(x))` and its twin, or None if the two must run apart: see pair.py."""
    arguments = x, state_of(module), earlier_x, state_of(earlier), activation
    is_possible = trains_alone(module) and trains_alone(earlier) and fused.can_pair(*arguments)
    return fused.batch_norm_pair(*arguments) if is_possible else None


def trains_alone(module: Any) -> bool:
    return module.training and not _synchronizes(module)


def state_of(module: Any) -> op.State:
    settings = module.training, module.track_running_stats, module.momentum, module.eps
    return _state(internals.batch_norm_state(module), settings)


def _state(tensors: Any, settings: Any) -> op.State:
    (weight, bias, mean, var, count), (training, tracks, momentum, eps) = tensors, settings
    if training and not tracks:
        mean = var = count = None
    return weight, bias, mean, var, count, momentum, eps


def cancels_bias(module: Any, x: Tensor, bias: Tensor) -> bool:
    """Whether the module gives the same for x without a bias for each channel. Its running mean then gets that here."""
    momentum, mean = module.momentum, module.running_mean if module.track_running_stats else None
    if not module.training or (mean is not None and (mean.shape != bias.shape or not 0 < (momentum or 0) <= 0.5)):
        return False
    if mean is not None:
        mean.add_(bias.detach(), alpha=momentum / (1 - momentum))  # The update that follows scales this down.
    return True


def _is_cheaper_in_pytorch(module: Any, x: Tensor) -> bool:
    """Whether a converted module trains on a tiny input. PyTorch's backward then wins, since it runs no Python."""
    if not (module.training and x.requires_grad and REPLACED in module.__dict__) or torch.compiler.is_compiling():
        return False
    return x.numel() <= _FEW_ELEMENTS and module.track_running_stats and module.momentum and not _synchronizes(module)


def _train_in_pytorch(module: Any, x: Tensor) -> Tensor:
    internals.check_dimensions(module, x)
    weight, bias, mean, var, count = internals.batch_norm_state(module)
    if count is not None:
        count.add_(1)
    return functional.batch_norm(x, mean, var, weight, bias, True, module.momentum, module.eps)


def _traced(
    x: Tensor, state: Any, settings: Any, residual: Any = None, activation: Any = None, lengths: Any = None
) -> Tensor:
    """A module that was the root of a trace, which cannot call itself."""
    return op.normalize(x, residual, _state(state, settings), activations.lookup(activation), settings[0], lengths)


def _synchronizes(module: nn.Module) -> bool:
    return isinstance(module, nn.SyncBatchNorm) and module.training


def _pytorch_keeps_order(module: Any, x: Tensor) -> bool:
    """Whether PyTorch's result has the memory order of an unusual `x`. A later `view` may depend on it."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous()
    # On a GPU, PyTorch's own kernels do and cuDNN's do not.
    weight, bias = module.weight, module.bias
    if weight is None or bias is None:
        return True
    return not internals.batch_norm_uses_cudnn(x, weight, bias, module.training, module.eps)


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


CLASSES = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm)
_STANDARD_FORWARDS = (FusingBatchNorm.forward, nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)

internals.admit_to_data_parallel(SyncBatchNorm)
other_tools.refuse_quantization_fusers({ours.__bases__[-1]: ours for ours in CLASSES})
