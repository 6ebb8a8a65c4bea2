"""Threads, processes, broken caches and interruptions."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from backends import random
from calls import CALLS, SHAPE
from scripts import PRELUDE, finish, start

import eaves
from eaves.runtime.cache import cached


def test_eight_threads_at_once(backend):
    jobs = [(call, random((40 + n, SHAPE[1], 1200), seed=n)) for n in range(2) for call in CALLS.values()]

    def work(job):
        call, x = job
        held = backend.put(x)
        return {backend.get(call(held)).tobytes() for _ in range(5)}

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, jobs * 2))
    assert together == [work(job) for job in jobs] * 2
    assert all(len(results) == 1 for results in together)


def test_forked_and_spawned_workers(tmp_path):
    pytest.importorskip("torch")
    script = """
if __name__ == "__main__":
    import torch
    torch.set_num_threads(3)
    eaves.softmax(torch.from_numpy(x))  # OpenMP's threads now run, and a fork loses them
    print(digest())
    for method in ("fork", "spawn"):
        print(*torch.utils.data.DataLoader(range(2), collate_fn=digest, num_workers=1, multiprocessing_context=method))
    import os
    if not os.fork():
        eaves.softmax(torch.from_numpy(x))
        os._exit(0)
    assert os.wait()[1] == 0
"""
    digests = finish(start(PRELUDE + script, tmp_path))
    assert digests == digests[:1] * 5


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
import os, threading, time
threading.Thread(target=digest).start()
for _ in range(3):
    time.sleep(0.05)
    if not os.fork():
        print(digest(), flush=True)
        os._exit(0)
    os.wait()
print(digest())
"""
    digests = finish(start(PRELUDE + script, tmp_path, EAVES_CACHE_DIR=str(tmp_path / "cache")))
    assert digests == digests[:1] * 4


def test_shared_corrupt_and_unwritable_caches(tmp_path):
    script, cache = PRELUDE + "print(digest())", tmp_path / "cache"
    racers = [start(script, tmp_path, EAVES_CACHE_DIR=str(cache)) for _ in range(3)]
    digests = [finish(racer) for racer in racers]

    entries = sorted(cache.glob("cpu/*"))
    sound = [entry.read_bytes() for entry in entries]
    assert len(entries) >= len(CALLS)
    # Each object file is stored twice after a checksum: under its sources, and under its text.
    codes = sorted({content[32:] for content in sound})
    other = next(content for content in sound if content.endswith(codes[-1]))
    damages = [lambda _: b"", lambda old: old[:-99], lambda _: other, lambda old: old[:99] + b"x" * 9 + old[108:]]
    for code, damage in zip(codes, damages, strict=False):
        for entry, content in zip(entries, sound, strict=True):
            if content.endswith(code):
                entry.write_bytes(damage(content))
    digests.append(finish(start(script, tmp_path, EAVES_CACHE_DIR=str(cache))))
    assert [entry.read_bytes() for entry in entries] == sound

    # Not even root can make a folder inside a file.
    digests.append(finish(start(script, tmp_path, EAVES_CACHE_DIR=str(entries[0] / "cache"))))
    assert digests == digests[:1] * 5


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def write_half(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setenv("EAVES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert cached("cpu", "key", lambda: b"code") == b"code"
    assert not list(tmp_path.glob("cpu/*"))


def test_interrupts_leave_the_library_usable(tmp_path):
    script = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
eaves.log_softmax(x)  # Python's own imports do not survive every interrupt.
import eaves.ops.lrn.cpu.plan, eaves.ops.batch_norm.cpu.plan, eaves.ops.row_conv.cpu.plan
for delay in [0.03] * 6 + [None] + [0.0007 * n for n in range(1, 30)]:
    if delay is None:
        print(digest())
        continue
    try:
        signal.setitimer(signal.ITIMER_REAL, delay, 1)  # It repeats, since a finalizer swallows an interrupt.
        while True:
            digest()
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
print(digest())
"""
    first, second = finish(start(PRELUDE + script, tmp_path, EAVES_CACHE_DIR=str(tmp_path / "cache")))
    assert first == second


@pytest.mark.parametrize("backend", ["numpy", "torch", "cuda", "cupy"], indirect=True)
def test_running_out_of_memory(backend):
    row = random((1, 1024))
    held = backend.put(row)
    vast = backend.view(
        backend.guarded[-1][0], 256, np.broadcast_to(row, (1 << (36 if backend.kernels == "cpu" else 28), 1024))
    )
    with pytest.raises((MemoryError, RuntimeError)):
        eaves.softmax(vast)
    assert backend.get(eaves.softmax(held)).sum() == pytest.approx(1)


@pytest.mark.parametrize("backend", ["numpy", "torch"], indirect=True)
def test_changing_shapes_do_not_grow_memory(backend, request, monkeypatch):
    monkeypatch.setattr("eaves.runtime.cache._MOST_REMEMBERED", 10)
    gc.freeze()  # Or each collection walks all that earlier tests left.
    request.addfinalizer(gc.unfreeze)
    block = backend.put(random((4000, SHAPE[1], 4)))

    def objects_after(batches):
        for batch in batches:
            for call in CALLS.values():
                call(block[:batch])
        for _ in range(4):  # Each collection stops counting one more level of nested tuples.
            gc.collect()
        return len(gc.get_objects())

    # The first round fills the caches. A loss on tensors plans only the few calls whose target is unaligned.
    full = objects_after(range(1000, 1300))
    assert objects_after(range(1300, 1900)) - full < 600


def test_import_brings_in_no_compiler_and_no_extra(tmp_path):
    modules = finish(start("import sys, eaves; print(*sys.modules)", tmp_path))
    assert not {"torch", "llvmlite", "pyopencl", "cuda", "cupy", "typer", "rich", "matplotlib"} & set(modules)
