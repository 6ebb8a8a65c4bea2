"""Processes as they are outside a workstation: containers, frozen programs, and modules that are only half there."""

import sys
import zipfile
from pathlib import Path

import pytest
from backends import opencl_queue
from scripts import PRELUDE, finish, start

import eaves
from eaves.runtime import cache

SOFTMAX = """
import numpy as np, eaves
print(eaves.softmax(np.zeros((2, 4), "f4"))[0, 0])
"""

ON_OPENCL = """
import pyopencl as cl, pyopencl.array
queue = cl.CommandQueue(cl.create_some_context(interactive=False))
print(eaves.softmax(cl.array.to_device(queue, np.zeros((2, 4), "f4"))).get()[0, 0])
"""


@pytest.mark.parametrize("stand_in", ["None", "types.ModuleType(name)"], ids=["blocked", "half_imported"])
def test_other_libraries_need_not_be_whole(tmp_path, stand_in):
    script = f"""
import sys, types, numpy as np, eaves
for name in ("torch", "torch.distributed", "cupy", "pyopencl", "pyopencl.array", "numpy.ma"):
    sys.modules[name] = {stand_in}
print(eaves.softmax([0, 0, 0, 0], dtype="float32")[0], eaves.softmax(np.zeros(4, "f4").view(np.recarray))[0])
"""
    assert finish(start(script, tmp_path)) == ["0.25"] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="every user of Windows has a profile")
def test_a_user_without_a_home(tmp_path):
    script = """
import pwd
def unknown(user):
    raise KeyError(user)
pwd.getpwuid = unknown
"""
    info = "from eaves.runtime import cache; print(cache.folder())"
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "EAVES_CACHE_DIR"])
    assert finish(start(script + SOFTMAX + info, tmp_path, **unset)) == ["0.25", "None"]
    assert [path.suffix for path in tmp_path.iterdir()] == [".py"]


def test_a_tilde_in_the_cache_folder_is_the_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path / "home"))
    monkeypatch.setenv("EAVES_CACHE_DIR", "~/kernels")
    cache.cached("cpu", "key", lambda: b"code")
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / "home" / "kernels" / "cpu"]


def zipped(archive, change=lambda path, content: content):
    package = Path(eaves.__file__).parent
    with zipfile.ZipFile(archive, "w") as files:
        for path in package.rglob("*"):
            if path.suffix in (".py", ".cl"):
                files.writestr(str(path.relative_to(package.parent)), change(path, path.read_text()))
    return f"import sys; sys.path.insert(0, {str(archive)!r})"


def test_each_zip_file_runs_its_own_kernels(tmp_path):
    script = """
import numpy as np
from eaves.runtime.copy import fill
from eaves.runtime.program import planned
x = np.zeros(3)
planned(writes=["x"])(lambda plan, x, /: fill(plan, x, 1.0))(x)
print(x[0])
"""

    def doubled(path, content):
        return content.replace("] = value", "] = 2 * value") if path.match("cpu/copy.py") else content

    imports = zipped(tmp_path / "first.zip"), zipped(tmp_path / "second.zip", doubled)
    results = [finish(start(line + script, tmp_path, EAVES_CACHE_DIR=str(tmp_path / "cache"))) for line in imports]
    assert results == [["1.0"], ["2.0"]]


def test_opencl_sources_are_read_from_a_zip_file(tmp_path):
    opencl_queue(None)
    script = zipped(tmp_path / "eaves.zip") + SOFTMAX + ON_OPENCL + "print('.zip' in eaves.__file__)"
    assert finish(start(script, tmp_path)) == ["0.25", "0.25", "True"]


def test_every_cpu_kernel_runs_on_threads_with_small_stacks(tmp_path):
    """The calls are large enough for Eaves' own threads, which get the same small stack."""
    script = """
import threading
def step(x):
    eaves.softmax_backward(x, eaves.softmax(x, 1), 1), eaves.log_softmax(x), eaves.softmax(x[..., :5].copy())
    for region in ("across", "within"):
        for size in (3, 21):
            eaves.lrn_backward(eaves.lrn(x, size, region=region), x, size, region=region)
    for axis in (1, 2):
        eaves.batch_norm_backward(x, x, eaves.batch_norm(x, channel_axis=axis, return_saved=True)[1])
    for rows in (x, x.mT):
        for context in (4, 100):
            options = {"weight": np.ones((context, rows.shape[-1])), "lookback": 2, "activation": "silu"}
            eaves.row_conv_backward(eaves.row_conv(rows, **options), rows, **options)
    print(digest())
threading.stack_size(64 << 10)
thread = threading.Thread(target=step, args=(x.reshape(60, 60, 300),))
thread.start(), thread.join()
print(digest())
"""
    on_small_stack, on_main_thread = finish(start(PRELUDE + script, tmp_path))
    assert on_small_stack == on_main_thread


def test_opencl_compiles_on_a_thread_with_a_small_stack(tmp_path):
    opencl_queue(None)
    script = f"""
import threading
threading.stack_size(128 << 10)
threading.Thread(target=exec, args=({SOFTMAX + ON_OPENCL!r}, {{}})).start()
"""
    uncached = {"EAVES_CACHE_DIR": str(tmp_path / "cache"), "PYOPENCL_NO_CACHE": "1", "POCL_KERNEL_CACHE": "0"}
    assert finish(start(script, tmp_path, **uncached)) == ["0.25"] * 2
