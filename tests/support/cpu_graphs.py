"""A recorder for the CPU that has the hazards of CUDA graphs, so that replay is tested without a GPU.

A graph keeps addresses, and not tensors. Recording has no effect on any tensor, and cannot read a value. A pool gives
freed memory out again, to any graph in it, and its contents are NaN until a replay writes them.
"""

import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from eaves.nn.replay.internals import borrow
from eaves.nn.replay.tensors import copy_into, memory_of

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
READS = {aten._local_scalar_dense, aten.nonzero, aten.equal}


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Block:
    def __init__(self, size):
        self.memory, self.user = torch.empty(size, dtype=torch.uint8), None


class CpuPool:
    def __init__(self):
        self.blocks = []

    def copy_in(self, tensor):
        """A copy of a new tensor, in the smallest free block that holds it."""
        size = tensor.untyped_storage().nbytes()
        free = [block for block in self.blocks if len(block.memory) >= size and block.user.expired()]
        if not free:
            self.blocks.append(Block(size))
        block = min(free or self.blocks[-1:], key=lambda block: len(block.memory))
        storage = torch._C._construct_storage_from_data_pointer(block.memory.data_ptr(), tensor.device, size)
        block.user, storage.memory = StorageWeakRef(storage), block.memory  # A tensor may outlive its pool.
        block.memory[:size] = bytes_of(tensor)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class CpuGraph:
    def __init__(self, pool):
        self.pool, self.steps = pool, []

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, targets in self.steps:
                for target, result in zip(targets, tree_leaves(operator(*args, **kwargs)), strict=True):
                    if target is not None:
                        copy_into(target, result)


class CpuRecorder(TorchDispatchMode):
    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.pools, self._graph, self._used_pools, self._originals = weakref.WeakSet(), None, set(), {}
        self._pool = None

    def reserved_bytes(self):
        return sum(len(block.memory) for pool in self.pools for block in pool.blocks)

    def obstacle(self):
        return None

    def new_pool(self):
        self.pools.add(pool := CpuPool())
        return pool

    def launching(self):
        return nullcontext()

    @contextmanager
    def recording_stream(self):
        try:
            with self:
                yield
        finally:
            while self._originals:
                memory, original = self._originals.popitem()[1]
                memory.copy_(original)
            while self._used_pools:
                for block in self._used_pools.pop().blocks:
                    block.memory.fill_(255)

    def free_cached_memory(self):
        pass

    @contextmanager
    def allocating_from(self, pool):
        self._pool = pool
        try:
            yield
        finally:
            self._pool = None

    def allocated_bytes(self, pool):
        return sum(len(block.memory) for block in pool.blocks if not block.user.expired())

    def prepare(self):
        pass

    def begin(self, pool):
        assert self._graph is None
        self._graph, self._pool = CpuGraph(pool), pool
        self._used_pools.add(pool)
        return self._graph

    def end(self, graph):
        assert graph is self._graph
        self._graph = self._pool = None

    def abandon(self, graph, pool):
        self.end(graph)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._pool is None or operator.overloadpacket is aten.set_ or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if self._graph and operator.overloadpacket in READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        pooled = {block.memory.data_ptr() for pool in self.pools for block in pool.blocks}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        given = {memory_of(each): each for each in tensors if each.is_cpu}
        for address in given.keys() - pooled - self._originals.keys() if self._graph else ():
            memory = bytes_of(given[address])
            self._originals[address] = memory, memory.clone()

        def is_new(value):
            return isinstance(value, torch.Tensor) and value.numel() and value.is_cpu and memory_of(value) not in given

        def address_of(tensor):
            return borrow(tensor) if memory_of(tensor) in pooled else tensor.detach()

        results = operator(*args, **kwargs)
        results = tree_map_only(is_new, self._pool.copy_in, results)
        if operator.overloadpacket in ALLOCATIONS and is_new(results):
            bytes_of(results).zero_()  # This recording really computes, so its indices must be in range.
        targets = [borrow(each) if is_new(each) else None for each in tree_leaves(results)]
        has_effect = operator._schema.is_mutable or any(target is not None for target in targets)
        if self._graph and has_effect and operator.overloadpacket not in ALLOCATIONS:
            self._graph.steps.append((operator, *tree_map_only(torch.Tensor, address_of, (args, kwargs)), targets))
        return results
