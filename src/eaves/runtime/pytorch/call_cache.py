"""Finding the fast path that was made for an earlier call, which differed only in its tensors' addresses and values."""

from collections.abc import Callable, Hashable

from torch import Tensor, is_grad_enabled

from eaves.runtime.cache import build_lock, remember
from eaves.runtime.explain import listeners
from eaves.runtime.operation import Operation
from eaves.runtime.pytorch.codegen import define
from eaves.runtime.pytorch.dynamic_sizes import Family
from eaves.runtime.pytorch.private import storage
from eaves.runtime.pytorch.private.modes import is_watched
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.signature import Operands, Run

_MOST_OF_ONE_SIZE = 16


class CallCache:
    """PyTorch's guards compare the tensors natively, with the dispatch keys that autocast and transforms switch."""

    def __init__(self, operation: Operation) -> None:
        self._known: dict[Hashable, tuple[tuple[Callable[..., bool], Run], ...]] = {}
        self._families: dict[Hashable, Family] = {}
        self._parameter = operation.signature.operands.index(operation.parameter) if operation.parameter else None

    def find(self, tensors: Operands, options: Hashable) -> Run | None:
        x = tensors[0]
        if is_watched() or type(x) not in ORDINARY:
            return None
        for matches, run in self._known.get((options, x.numel(), is_grad_enabled()), ()):
            if matches(*tensors):
                return run
        family = self._families.get(self._family_key(tensors, options))
        # A trace keeps no launches for `explain` to show.
        return None if family is None or listeners else family.find(tensors)

    def add(self, tensors: Operands, options: Hashable, run: Run, specialize: Callable[[Operands], Run | None]) -> None:
        """Keep `run`, which `specialize` made for these tensors."""
        names = [f"tensor{position}" for position in range(len(tensors))]
        given = {name: tensor for name, tensor in zip(names, tensors, strict=True) if isinstance(tensor, Tensor)}
        matches = storage.tensor_guard(list(given.values()))
        if len(given) < len(names):
            absent = [name for name, tensor in zip(names, tensors, strict=True) if tensor is None]
            tests = [*(f"{name} is None" for name in absent), f"guard({', '.join(given)})"]
            source = f"def matches({', '.join(names)}):\n    return {' and '.join(tests)}"
            matches = define("matches", source, {"guard": matches})
        key = options, tensors[0].numel(), is_grad_enabled()
        remember(self._known, key, ((matches, run), *self._known.get(key, ()))[:_MOST_OF_ONE_SIZE])
        if not listeners:
            with build_lock:
                family_key = self._family_key(tensors, options)
                family = self._families.get(family_key) or remember(self._families, family_key, Family())
                family.add(tensors, specialize)

    def _family_key(self, tensors: Operands, options: Hashable) -> Hashable:
        parameter = None if self._parameter is None else tensors[self._parameter]
        return options, is_grad_enabled(), parameter.numel() if isinstance(parameter, Tensor) else None
