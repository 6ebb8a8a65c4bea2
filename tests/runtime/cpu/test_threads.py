"""How many threads run, in a container, in a forked child, and where the system starts no more."""

import sys
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
from scripts import finish, start

import eaves
from eaves.runtime import stacks, system
from eaves.runtime.cpu import launcher, quota, threads
from eaves.runtime.cpu.pool import Pool

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

VERSION_1 = {"cpu/cpu.cfs_period_us": "100000\n", "cpu/cpu.cfs_quota_us": "200000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 96),
        ("0::/", {"cpu.max": "20000000 100000\n"}, 96),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, 3),
        ("0::/pod/job", {"pod/job/cpu.max": "400000 100000\n", "pod/other/cpu.max": "1000 100000\n"}, 4),
        ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/", VERSION_1, 2),
        ("3:cpu:/", VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 96),
        ("3:cpuset:/", VERSION_1, 96),
        (None, {}, 96),
    ],
)
def test_the_default_respects_a_containers_quota(tmp_path, monkeypatch, membership, files, cores):
    for name, content in (files | ({"cgroup": membership + "\n"} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(system, "OWN_PROCESS", tmp_path)
    monkeypatch.setattr(quota, "_MOUNT", tmp_path)
    monkeypatch.setattr(system, "allowed_cores", lambda: 96)
    monkeypatch.setattr(threads, "_thread_count", None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert eaves.get_num_threads() == cores


def test_tensors_run_on_pytorchs_threads(monkeypatch, request):
    torch = pytest.importorskip("torch")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setattr(launcher, "_pool", None)
    x = torch.randn(500, 1000)
    torch.testing.assert_close(eaves.softmax(x), x.softmax(-1))


@needs_linux
def test_a_forked_child_may_be_the_first_to_import_or_call_eaves(tmp_path):
    pytest.importorskip("torch")
    script = """
import os, signal, torch
torch.set_num_threads(3)
x = torch.zeros(500, 1024)
x.softmax(-1)  # OpenMP's threads now run, and a fork loses them.
for _ in range(2):
    if not os.fork():
        signal.alarm(60)
        import eaves
        print(1 / eaves.softmax(x)[-1, -1].item(), flush=True)
        os._exit(0)
    os.wait()
    import eaves
"""
    assert finish(start(script, tmp_path)) == ["1024.0"] * 2


@needs_linux
def test_a_call_runs_with_little_address_space_left(tmp_path):
    """60 MB hold all the helpers' stacks. 20 MB hold a few, and 2 MB none."""
    script = """
import resource, threading, numpy as np, psutil, eaves
x = np.zeros((2000, 1024), "f4")
eaves.set_num_threads(2)
out = eaves.softmax(x, out=np.empty_like(x))
eaves.set_num_threads(16)
for megabytes in (2, 20, 60):
    limit = psutil.Process().memory_info().vms + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    out[:] = 0
    print(1 / eaves.softmax(x, out=out).min(), threading.active_count())
    eaves.runtime.cpu.launcher._pool._next_attempt = 0
"""
    pytest.importorskip("psutil")
    words = finish(start(script, tmp_path))
    none, few, every = map(int, words[1::2])
    assert words[::2] == ["1024.0"] * 3
    assert 2 == none < few < every == 16


def test_a_refused_thread_is_not_asked_for_at_each_call(monkeypatch):
    monkeypatch.setattr(launcher, "_pool", Pool())
    monkeypatch.setattr(threads, "_thread_count", 4)
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")) as attempt:
        for _ in range(3):
            assert (eaves.softmax(np.zeros((500, 1024), "f4")) == 1 / 1024).all()
    assert attempt.call_count == 1


def test_a_compiler_runs_on_its_caller_if_no_thread_starts(monkeypatch):
    monkeypatch.setattr(threading, "main_thread", lambda: None)
    assert stacks.on_large_stack(threading.current_thread) is not threading.current_thread()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert stacks.on_large_stack(threading.current_thread) is threading.current_thread()


def test_the_programs_stack_size_stays(request):
    request.addfinalizer(lambda: threading.stack_size(0))
    threading.stack_size(512 << 10)
    assert stacks.start_thread(lambda: None, 1 << 20)
    assert threading.stack_size() == 512 << 10
