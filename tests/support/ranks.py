"""Real processes in a `torch.distributed` group on loopback, which run functions of a test file."""

import multiprocessing
import os
import runpy
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from unittest import mock

import quick_builds

PATIENCE_SECONDS = 180
_SLOW_IMPORTS = [
    "pytest",
    "hypothesis",
    "torch._dynamo",
    "torch.distributed.tensor.parallel",
    "eaves.distributed",
    "eaves.nn",
]
"""The ranks are forks of one process, which imports these once for all of them."""


class Ranks:
    """`run(function, *arguments)` calls `function(rank, group, *arguments)` on each rank, and returns their results."""

    def __init__(self, size, backend="gloo", timeout=PATIENCE_SECONDS):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            settings = (theirs, rank, size, backend, timeout, f"file://{self.folder.name}/store")
            self.processes.append(context.Process(target=_serve, args=settings, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *arguments, size=None):
        """With `size`, on a group of just the first so many ranks. A rank that has died gives None."""
        pipes = self.pipes[:size]
        for pipe in pipes:
            pipe.send((function.__code__.co_filename, function.__name__, len(pipes), arguments))
        outcomes = [_receive(pipe) for pipe in pipes]
        for rank, (error, _) in enumerate(outcomes):
            assert error is None, f"rank {rank} failed:\n{error}"
        return [result for _, result in outcomes]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _receive(pipe):
    assert pipe.poll(PATIENCE_SECONDS), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None, None


def _serve(pipe, rank, size, backend, timeout, store):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    quick_builds.use()
    dist.init_process_group(backend, store, timedelta(seconds=timeout), size, rank)
    groups = {count: dist.new_group(list(range(count))) for count in range(2, size)}
    load = cache(runpy.run_path)
    while True:
        path, name, count, arguments = pipe.recv()
        try:
            pipe.send((None, load(path)[name](rank, groups.get(count), *arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


@contextmanager
def counting_collectives():
    """Gives a list of the bytes that this rank sends in each collective."""
    import torch.distributed as dist

    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    original, sent = getattr(dist, name), []

    def counted(gathered, share, *rest):
        sent.append(share.nbytes)
        return original(gathered, share, *rest)

    with mock.patch.object(dist, name, counted):
        yield sent
