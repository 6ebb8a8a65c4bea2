"""A function of tensors as an operator in `torch.ops.eaves`, which `torch.compile` and dispatch modes can see."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from eaves.runtime.pytorch import gradient as gradients
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.fast_path import FastPath, Kernels, Wrapper
from eaves.runtime.pytorch.gradient import Gradient
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.routing import DISPATCHER, is_recording, route
from eaves.runtime.pytorch.signature import Call

_LIBRARY = torch.library.Library("eaves", "DEF")


class Operator(FastPath):
    """One function in all its forms. `call` picks one: the kernels, the dispatcher or the decomposition.

    Args:
        schema: In PyTorch's notation, with named results: see `Signature`. A result that may be None is a `Tensor?`.
        fake: Gives empty results with the shapes, types and strides of the kernels'.
        decomposition: Uses PyTorch's own operations. It serves export, `torch.func`, other devices, and autograd
            where there is no `gradient`.
        kernels, gradient, as_given, check_values: As for `FastPath`.
    """

    def __init__(
        self,
        schema: str,
        *,
        kernels: Kernels,
        fake: Callable[[Call], Any],
        decomposition: Callable[[Call], Any],
        gradient: Gradient | None = None,
        as_given: Collection[str] = (),
        check_values: Wrapper = lambda run, _: run,
    ) -> None:
        super().__init__(
            schema,
            kernels=kernels,
            fallback=self._indirect,
            gradient=gradient,
            as_given=as_given,
            check_values=check_values,
        )
        self._fake, self._decomposition, self._dispatched = fake, decomposition, CallCache(self.signature)
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._below_dispatcher, key)
        self.overload = getattr(torch.ops.eaves, name).default
        torch.library.register_fake(self.overload, self._traced, lib=_LIBRARY)
        if gradient is not None:
            gradients.register(self.overload, self.signature, gradient, _LIBRARY)

    def _indirect(self, call: Call) -> Any:
        tensors = tuple(call)[: len(self.signature.operands)]  # PyTorch 2.8 cannot trace a slice of a named tuple.
        if route(*tensors) == DISPATCHER and (self._recorder is not None or not is_recording(tensors)):
            return self.overload(*call)
        return self._decomposition(call)

    def _traced(self, *arguments: Any) -> Any:
        modes.announce_to_inductor(self.overload.name())
        return self._fake(self.signature.bind(arguments))

    def _below_dispatcher(self, *arguments: Any) -> Any:
        call, count = self.signature.bind(arguments), len(self.signature.operands)
        return self._launch(self._dispatched, call[:count], call[count:], None)
