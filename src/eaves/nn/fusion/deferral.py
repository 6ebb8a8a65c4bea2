"""The run-time side of fusion: a norm that a rewritten method calls is held back until its result is used.

If an add or an activation uses it, one kernel does all. Anything else makes the norm run first, as it would have, so at
most one is pending and norms keep their order. Each call decides anew from the modules and tensors that it meets: a
hook, a swapped child or another branch needs no new `convert`.

A group norm waits one step longer. If a convolution alone takes its result, that is made in the type and the memory
order that the convolution would turn it into. A depthwise `Conv1d` is held back like a norm, for an activation alone.

For large tensors on a GPU, a convolution's bias is held back like a norm too, and a batch norm also waits to see
whether its result has two consumers or goes to a max pool. neighbours.py, forks.py and pooled_norm.py have what then
runs. Such a batch norm may even wait behind the next one, in case their results are added.
"""

from collections.abc import Callable, Iterable, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import group_norm, internals
from eaves.nn.fusion import neighbours, operations, pooled_norm
from eaves.nn.fusion.deferred import Deferred
from eaves.nn.fusion.forks import Fork, Parts
from eaves.nn.fusion.methods import METHODS, Method, find_method
from eaves.nn.fusion.operations import BIAS, LAYERS, Layer, Norm, Step
from eaves.ops.common.activations import RELU
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.routing import KERNELS, route

SKIPPED = "_eaves_skipped"
"""The attribute of a module that must always be called as it is."""

_FORK_SIZES = 2
"""A twin saves less than the other neighbours do, so its tensor must be this many times as large."""
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (list, tuple, dict, range)
_MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ITERATE_SEQUENTIAL = nn.Sequential.__iter__
_INERT = (type(None), int, float, str, nn.Module, *_CONTAINERS)
"""Testing, comparing or indexing these computes nothing from a tensor."""


class Deferral:
    """The state of one call from ordinary code into a rewritten method. rewriting.py emits calls of its methods."""

    def __init__(self) -> None:
        self.pending: Deferred | None = None
        self._concatenation: Deferred | None = None
        """The last one that a batch norm alone has read."""
        self._has_global_hooks = internals.has_global_hooks()
        # Export and TorchScript record which module each operation came from.
        self._calls_convolutions = not internals.HAS_CONV_FORWARD or modes.is_exporting() or torch.jit.is_tracing()

    # Values.

    def flush(self, consumer: nn.Module | None = None) -> None:
        """Run the pending norm, if there is one. `consumer` is a linear layer that is about to read its result."""
        pending = self.pending
        if pending is not None:
            self.pending = None
            pending.result = self._normalize(pending, consumer)
            pending.x = pending.residual = pending.source = pending.earlier = None

    def value(self, value: Any) -> Any:
        """A real value, with no norm pending."""
        if self.pending is not None:
            self.flush()
        return self.unwrap(value) if type(value) is Deferred else value

    def unwrap(self, value: Any) -> Any:
        """A real value. A norm whose result it is not stays pending."""
        if type(value) is not Deferred:
            return value
        if value.x is not None:
            self.flush()
        value.is_shared = True
        if value.fork is not None:
            value.fork.expose()
        return value.result

    def _operand(self, value: Any) -> Any:
        """`unwrap`, for a step of our own that only reads the tensor, and so may get its twin."""
        if type(value) is not Deferred:
            return value
        if value.x is not None:
            self.flush()
        value.is_shared = True
        return value.result if value.fork is None else value.fork.read(value.result)

    def share(self, value: Any) -> Any:
        if type(value) is Deferred:
            value.is_shared = True
        return value

    def read(self, value: Any) -> Any:
        if self.pending is not None and not isinstance(value, _INERT):
            self.flush()
        return value

    def owner(self, value: Any, attribute: str) -> Any:
        if self.pending is not None and not isinstance(value, (ModuleType, *_CONTAINERS)):
            is_module = isinstance(value, nn.Module)
            if not is_module or isinstance(getattr(type(value), attribute, None), property):
                self.flush()
        return value

    def method(self, value: Any, attribute: str) -> Any:
        """An attribute that is about to be called. The compiler cannot tell the type of a built-in one."""
        found = getattr(self.owner(value, attribute), attribute)
        if torch.compiler.is_dynamo_compiling() and isinstance(value, (Tensor, str, set, *_CONTAINERS)):
            return lambda *args, **kwargs: found(*args, **kwargs)
        return found

    child = staticmethod(internals.child)

    def reflect(self, function: Any, value: Any, attribute: str, *default: Any) -> Any:
        """`getattr` or `hasattr`."""
        return function(self.owner(value, attribute), attribute, *default)

    def iterate(self, container: Any, view: str | None = None) -> Any:
        """The items of a container, or of one of its views such as `values`."""
        if not is_standard_container(container, view):
            self.flush()
            return self._flushing(container if view is None else getattr(container, view)())
        return container if view is None else getattr(container, view)()

    def _flushing(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.flush()

    # Calls.

    def apply(self, callee: Any, x: Any) -> Any:
        """`call` with one argument. Nearly all calls are such, and `*args` would slow them down."""
        layer = LAYERS.get(type(callee))
        if layer is not None:
            if type(callee).forward is layer.forward and self._may_bypass(callee):
                return getattr(self, layer.role)(layer, callee, x)
        elif not isinstance(callee, nn.Module):
            return self._call_other(callee, x, (), {})
        elif (method := self._forward_of(callee)) is not None and self._may_bypass(callee):
            return self._enter(method, callee, x, (), {})
        return self.run(callee, x)

    def call(self, callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs):
            return self.apply(callee, x)
        if not isinstance(callee, nn.Module):
            return self._call_other(callee, x, args, kwargs)
        if (method := self._forward_of(callee)) is not None and self._may_bypass(callee):
            return self._enter(method, callee, x, args, kwargs)
        return self.run(callee, x, *args, **kwargs)

    def _call_other(self, callee: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call of something that is no module."""
        result = None
        if isinstance(callee, MethodType):
            if isinstance(callee.__self__, nn.Module) and (method := self._method_of(callee)) is not None:
                return self._enter(method, callee.__self__, x, args, kwargs)
        elif len(args) == 1 and callee is operations.ADD_FUNCTION and not kwargs:
            result = self._fused_add(x, args[0], False)
        elif callee is operations.CONCATENATE_FUNCTION:
            return self._concatenate(x, args, kwargs)
        else:
            result = self._call_function(callee, x, args, kwargs)
        return result or self.run(callee, x, *args, **kwargs)

    def call_by_keyword(self, callee: Any, keyword: str, x: Any, /, **kwargs: Any) -> Any:
        if not isinstance(callee, nn.Module):
            if keyword == "input" and self._absorbs(callee, x, (), kwargs):
                return x
        elif self._may_bypass(callee):
            method = self._forward_of(callee)
            if keyword == (method.first if method is not None else type(callee) in LAYERS and "input"):
                return self.call(callee, x, **kwargs)
        return self.run(callee, **{keyword: self.value(x)}, **kwargs)

    def call_method(self, receiver: Any, name: str, *args: Any) -> Any:
        """`relu`, `add`, or one of their forms in place."""
        in_place = name.endswith("_")
        if args:
            fused = self._fused_add(receiver, args[0], in_place)
        else:
            fused = receiver if self._activates(receiver, Step(RELU, in_place)) else None
        return fused or self.run(lambda owner, *rest: getattr(owner, name)(*rest), receiver, *args)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        fused = self._fused_add(left, right, in_place)
        if fused is not None:
            return fused
        # Any other type may do as it likes with the other operand.
        take = self._operand if not in_place and self._is_tensor(left) and self._is_tensor(right) else self.unwrap
        return self._sum(self.read(take(left)), self.read(take(right)), in_place)

    def multiply(self, left: Any, right: Any) -> Any:
        product = None
        if type(left) is Tensor and type(right) is Tensor and not torch.compiler.is_compiling():  # It has its own gate.
            product = neighbours.gate(*((left, right) if left.numel() > right.numel() else (right, left)))
        return self.private(left * right if product is None else product)

    def mean(self, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        result = neighbours.mean(receiver, *args, **kwargs) if type(receiver) is Tensor else None
        return receiver.mean(*args, **kwargs) if result is None else result

    def run(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An ordinary call."""
        self.flush()
        return callee(*[self.unwrap(each) if type(each) is Deferred else each for each in args], **kwargs)

    def defer(self, norm: Norm, module: nn.Module, x: Any) -> Deferred | None:
        """Hold back a call of a norm module. The result is None if the module must take this x itself."""
        earlier = self.pending
        if earlier is not None:
            if x is earlier and x.norm is BIAS:
                self._cancel_bias(x, norm, module)
            if x is earlier or not earlier.may_pair_with(norm):
                earlier = None
                self.flush()
        can_fork = norm.run_and_fork is not None and torch.is_grad_enabled()
        forks_input = can_fork and type(x) is Deferred and (x.is_shared or x.parts) and self._is_read_again(x)
        prepared = self._prepare(norm, module, self._operand(x))
        if prepared is None:
            return None
        pending = self.pending = Deferred()
        pending.norm, pending.module, pending.x, pending.earlier = norm, module, prepared, earlier
        if forks_input and prepared is x.result:
            pending.source = x
        elif can_fork and not norm.has_choice:
            pending.may_fork = neighbours.is_large(prepared, _FORK_SIZES)
        return pending

    def _cancel_bias(self, pending: Deferred, norm: Norm, module: nn.Module) -> None:
        """Leave out a pending bias whose only consumer is a norm that would subtract it again."""
        bias, is_plain = pending.module.bias, pending.residual is None and pending.activation.name is None
        if is_plain and not pending.is_shared and norm.cancels_bias and norm.cancels_bias(module, pending.x, bias):
            self.pending, pending.result = None, neighbours.WithoutEffect.apply(pending.x, bias)
            pending.x = None

    def _call_linear(self, layer: Layer, module: nn.Module, x: Any) -> Any:
        if self.pending is not None and x is self.pending:
            self.flush(module)
        x, pending = self._operand(x), self.pending
        if pending is not None:
            must_run_first = pending.norm.is_linear or pending.earlier is not None
            if must_run_first or not self._may_overtake(module, x, pending):
                self.flush()
        is_next = layer.norm is not None and self.pending is None
        return (is_next and self.defer(layer.norm, module, x)) or self._run_linear(module, x)

    def _call_norm(self, layer: Layer, module: nn.Module, x: Any) -> Any:
        if layer.norm.is_linear:
            return self._call_linear(layer, module, x)
        return self.defer(layer.norm, module, x) or self.run(module, x)

    def _call_activation(self, layer: Layer, module: nn.Module, x: Any) -> Any:
        may_fuse = x is self.pending and getattr(functional, layer.function) is layer.original
        return x if may_fuse and self._activates(x, layer.describe(module)) else self.run(module, x)

    def _call_identity(self, layer: Layer, module: nn.Module, x: Any) -> Any:
        return x

    def _call_as_function(self, layer: Layer, module: nn.Module, x: Any) -> Any:
        function, *args = layer.describe(module)
        return self._call_function(function, x, args, {}) or self.run(module, x)

    def _call_function(self, function: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        """The call's result, if it is fused or has a faster form."""
        if self._absorbs(function, x, args, kwargs):
            return x
        for known, faster in operations.POOL_FUNCTIONS:
            if function is known:
                return self._pool(faster, x, args, kwargs)
        return None

    def _absorbs(self, function: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """If x is the pending norm and can take this call, make it the call's result."""
        if self.pending is None or x is not self.pending:
            return False
        for known, describe in operations.ACTIVATION_FUNCTIONS:
            if function is known:
                return self._activates(x, describe(*args, **kwargs))
        for known in operations.DROPOUT_FUNCTIONS:
            if function is known:
                return operations.drops_nothing(*args, **kwargs)
        return False

    def _activates(self, x: Any, step: Step | None) -> bool:
        if self.pending is None or x is not self.pending or step is None or (x.is_shared and not step.in_place):
            return False
        if x.activation.name is not None:
            return False
        x.activation = step.activation
        if not (x.norm.has_choice or x.may_fork):
            self.flush()
        return True

    def _fused_add(self, left: Any, right: Any, in_place: bool) -> Deferred | None:
        """The pending norm with the other operand as its residual, if nobody could tell."""
        pending = self.pending
        if pending is None or (left is pending) == (right is pending) or pending.activation.name is not None:
            return None
        if pending.norm.is_linear:
            return None
        other = right if left is pending else left
        is_private = type(other) is Deferred and not other.is_shared
        # The sum takes the place of the norm's result, and under `+=` that of the left operand as well.
        if left is pending:
            is_hidden = in_place or not pending.is_shared
        else:
            is_hidden = not pending.is_shared and (is_private or not in_place)
        if pending.earlier is not None:
            is_only = other is pending.earlier and is_private and pending.residual is None and not pending.adds_earlier
            if is_only and is_hidden and self._fits(pending, other.x, left is not pending):
                pending.adds_earlier = True
                return pending
            self._run_earlier(pending)
        residual = other.result if type(other) is Deferred else other
        if type(residual) is int and residual == 0 and not pending.is_shared:
            return pending  # Blocks with optional branches start their sums at 0.
        if not (is_hidden and self._fits(pending, residual, left is not pending)):
            return None
        residual = self._operand(other)
        if pending.residual is not None:
            residual, is_private = self._sum_of_residuals(pending.residual, residual), True
        pending.residual, pending.owns_residual = residual, is_private
        return pending

    def _run_earlier(self, pending: Deferred) -> None:
        """Let the norm that waits behind the pending one run alone after all."""
        earlier: Any = pending.earlier
        earlier.result = self._normalize(earlier, None)
        if pending.adds_earlier:
            pending.residual, pending.owns_residual = earlier.result, True
        earlier.x, pending.earlier, pending.adds_earlier = None, None, False

    # A dry run replaces the rest, since it touches tensors or classes.

    def _may_bypass(self, module: nn.Module) -> bool:
        """Whether calling the module only runs its class's `forward`."""
        return not self._has_global_hooks and internals.runs_only_forward(module, SKIPPED)

    def _forward_of(self, module: nn.Module) -> Method | None:
        method = getattr(type(module), METHODS, {}).get("forward")
        return method if method is not None and type(module).forward is method.entry and method.is_current() else None

    def _method_of(self, bound: MethodType) -> Method | None:
        return find_method(getattr(type(bound.__self__), METHODS, {}), bound)

    def _enter(self, method: Method, module: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if method.first and not (args or kwargs):
            return method.deferring(module, self, x)
        args = [self.unwrap(argument) for argument in args]
        return method.deferring(module, self, x if method.first else self.unwrap(x), *args, **kwargs)

    def _prepare(self, norm: Norm, module: nn.Module, x: Any) -> Any:
        return norm.prepare(module, x)

    def _normalize(self, pending: Deferred, consumer: nn.Module | None) -> Any:
        norm, module, x, earlier = pending.norm, pending.module, pending.x, pending.earlier
        wants_twin = consumer is not None and pending.is_shared and pending.may_fork
        if earlier is not None:
            both = pending.adds_earlier and norm.run_pair(module, x, pending.activation, earlier.module, earlier.x)
            if both:
                y, twin = both
                earlier.x, pending.fork = None, Fork(twin, is_input=False) if wants_twin else None
                return y
            self._run_earlier(pending)
        residual = pending.residual
        is_lent = residual is not None and not pending.owns_residual
        if is_lent and norm.keeps_residual(pending.activation) and torch.is_grad_enabled():
            residual = residual.clone()  # Backward reads it again, and other code is free to overwrite it.
        forked = pending.source or (wants_twin and pending)
        if norm.has_choice:
            is_only = consumer is not None and not pending.is_shared
            result = group_norm.result_for(module, x, residual, consumer) if is_only else norm.result(module, x)
            if not forked:
                return norm.run(module, x, residual, pending.activation, result)
            y, twin = norm.run_and_fork(module, x, residual, pending.activation, result)
        elif forked:
            y, twin = norm.run_and_fork(module, x, residual, pending.activation, forked is not pending)
        else:
            return norm.run(module, x, residual, pending.activation)
        forked.fork = None if twin is None else Fork(twin, is_input=forked is not pending)
        return y

    def _is_read_again(self, value: Deferred) -> bool:
        """Whether a twin of a norm's input is likely to find a consumer, and would pay."""
        # Another consumer would see the next concatenation's gradient in that of this one.
        if value.parts is not None and not value.is_shared:
            self._concatenation = value
            return True
        return value.fork is None and value.is_shared and neighbours.is_large(value.result, _FORK_SIZES)

    def _concatenate(self, tensors: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors, axis = self.value(tensors), (*args, *kwargs.values())
        joins_channels = len(axis) == 1 and type(axis[0]) is int and axis[0] == 1 and type(tensors) in (list, tuple)
        # The compiler adds all the slices of a gradient in one pass by itself.
        if not (joins_channels and tensors and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return torch.cat(tensors, *args, **kwargs)
        if set(map(type, tensors)) != {Tensor}:
            return torch.cat(tensors, *args, **kwargs)
        last, parts = self._concatenation, Parts(tensors)
        if last is not None and last.fork and last.parts and (count := last.parts.shared_with(parts)):
            tensors, self._concatenation = [self._operand(last), *tensors[count:]], None
        elif not neighbours.has_kernels(tensors[0]):
            return torch.cat(tensors, *args, **kwargs)
        result = Deferred(torch.cat(tensors, *args, **kwargs))
        result.parts = parts
        return result

    def _pool(self, faster: Callable[..., Any], x: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        if type(x) is Deferred and x is self.pending and faster is neighbours.max_pool2d and x.is_large_and_alone():
            result = pooled_norm.normalize_and_pool(x.module, x.x, x.activation, *args, **kwargs)
            if result is not None:
                self.pending = x.x = None
                return Deferred(result)
        result = faster(self.value(x), *args, **kwargs)
        return None if result is None else Deferred(result)

    def _is_tensor(self, value: Any) -> bool:
        return type(value) in (Tensor, Deferred)

    def _fits(self, pending: Deferred, residual: Any, is_first: bool) -> bool:
        """Whether the add neither broadcasts, nor promotes the type, nor decides the memory order."""
        x = pending.x
        if type(residual) is not Tensor or residual.layout is not torch.strided or residual.is_nested:
            return False
        dtype, keeps_order = pending.norm.result(pending.module, x)
        if residual.dtype != dtype or residual.shape != x.shape or residual.device != x.device:
            return False
        has_same_order = residual.stride() == x.stride() if keeps_order else residual.is_contiguous()
        return has_same_order or not (is_first or 0 in residual.stride())

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        if not in_place:
            return self.private(left + right) if type(left) is Tensor and type(right) is Tensor else left + right
        left += right
        return left

    def _sum_of_residuals(self, first: Any, second: Any) -> Any:
        return first + second

    def _run_linear(self, module: nn.Module, x: Any) -> Any:
        if self._calls_convolutions or type(module) not in _CONVOLUTIONS or type(x) is not Tensor:
            return self.private(module(x))
        weight, bias = internals.weight_and_bias(module)
        if bias is not None and self.pending is None and neighbours.defers_bias(module, x, weight, bias):
            pending = Deferred()
            pending.norm, pending.module, pending.x = BIAS, module, internals.convolve(module, x, weight, None)
            self.pending = pending
            return pending
        return self.private(internals.convolve(module, x, weight, bias))

    def private(self, result: Any) -> Any:
        """A tensor that was just made, so that a norm's result can be added to it in place and still be fused."""
        return Deferred(result) if type(result) is Tensor else result

    def _may_overtake(self, module: Any, x: Any, pending: Deferred) -> bool:
        """Whether a linear layer reads nothing that the pending norm writes."""
        read = [tensor for tensor in (x, module.weight, module.bias) if tensor is not None]
        if torch.compiler.is_compiling() or type(x) is not Tensor or route(*read) != KERNELS:
            return False
        written = [buffer.untyped_storage() for buffer in pending.module.buffers()] if pending.module.training else []
        return not any(_overlap(tensor.untyped_storage(), storage) for tensor in read for storage in written)


def is_standard_container(container: Any, view: str | None) -> bool:
    """Whether iterating over it runs no code of the user's."""
    name = view or "__iter__"
    if view is None and getattr(type(container), name, None) is _ITERATE_SEQUENTIAL:
        return True  # This case is in nearly every model, and the loop is slow.
    for base in (*_MODULE_CONTAINERS, nn.Module, *_CONTAINERS):
        if isinstance(container, base):
            return getattr(type(container), name, None) is getattr(base, name, base)
    return False


def _overlap(first: Any, second: Any) -> bool:
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
