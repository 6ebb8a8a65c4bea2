"""What autograd saves for backward during a warm-up and during a capture."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from eaves.nn.replay import internals
from eaves.nn.replay.errors import NotWhole
from eaves.nn.replay.recorder import Recorder
from eaves.nn.replay.tensors import copy_into

_SMALL = 4096
"""A warm-up keeps tensors of up to this many elements, such as statistics and divisors."""


def forgetting_activations(recorder: Recorder) -> saved_tensors_hooks:
    """A warm-up only has to meet each kernel, so its backward gets zeros, and it holds no second set of activations."""
    largest = 0

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.numel() <= _SMALL or not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor.detach().detach
        return partial(zeros, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def zeros(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        nonlocal largest
        if shape.numel() > largest:  # Backward meets ever larger tensors, which fit none of the blocks it has freed.
            largest = shape.numel()
            recorder.free_cached_memory()
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return copy_into(tensor, tensor.new_zeros(()).expand(shape))

    return saved_tensors_hooks(pack, lambda make: make())


class _Saved:
    def __init__(self, tensor: Tensor, is_in_pool: bool) -> None:
        self.owner: Tensor | None = tensor.detach()
        self.tensor = internals.borrow(tensor) if is_in_pool else tensor.detach()
        self.version = internals.version_of(tensor)


class SavedTensors:
    """Lets a capture keep its autograd graph without keeping its pool's memory from other uses.

    Each saved tensor is held twice: by an owner, and as a borrowed address. The owners are dropped as the capture of
    backward passes them, so memory is reused as in an eager step, and the next capture finds the whole pool free. The
    addresses stay, for a backward pass that has no graph.
    """

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self.inputs_saved: set[int] = set()
        self._index_of = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._device = device
        self._all: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._in_use: list[_Saved] = []
        self._user: int | None = None

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, self._unpack)

    def check_unchanged(self) -> None:
        """Autograd does not make this check of tensors that hooks have packed."""
        if any(each.owner is not None and internals.version_of(each.owner) != each.version for each in self._all):
            raise NotWhole("it changes a tensor in place that backward needs")

    def drop_owners(self) -> None:
        for saved in self._all:
            saved.owner = None
        self._in_use.clear()

    def _pack(self, tensor: Tensor) -> _Saved:
        index = self._index_of.get(id(internals.base_of(tensor)))
        if index is not None:
            self.inputs_saved.add(index)
        is_ordinary = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        saved = _Saved(tensor, index is None and is_ordinary and tensor.device == self._device)
        self._all.add(saved)
        return saved

    _pack.refuses_writes = True  # type: ignore[attr-defined]
    """This tells a layer that keeps its input to make no copy of it: `check_unchanged` would find a write."""

    def _unpack(self, saved: _Saved) -> Tensor:
        node = internals.running_node()
        if saved.owner is None:
            # Outside a capture, this one kernel reads its dropout's seed and offset on the host.
            is_seed = saved.tensor.dtype == torch.int64 and "EfficientAttention" in type(node).__name__
            return saved.tensor.cpu() if is_seed and saved.tensor.ndim == 0 else saved.tensor
        # A node may unpack a tensor several times, so its tensors are dropped only when the next node begins.
        if node is not None and internals.creation_order(node) != self._user:
            self._user = internals.creation_order(node)
            while self._in_use:
                self._in_use.pop().owner = None
        if node is not None:
            self._in_use.append(saved)
        return saved.owner
