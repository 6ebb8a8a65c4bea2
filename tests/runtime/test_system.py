"""What differs between Linux, macOS and Windows. `.ci/windows` runs these tests under Wine too."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scripts import finish, start

import eaves
from eaves.runtime import system
from eaves.runtime.cpu.machine import Machine
from eaves.runtime.gpu import source


@pytest.mark.parametrize(
    ("triple", "is_x86"),
    [("x86_64-pc-windows-msvc", True), ("x86_64-unknown-linux-gnu", True), ("arm64-apple-darwin24.1.0", False)],
)
def test_the_architecture_is_known_on_each_system(triple, is_x86):
    machine = Machine(triple, "generic", frozenset(), "")
    assert (machine.is_x86, machine.converts_float16) == (is_x86, not is_x86)


def test_gpu_sources_are_the_same_in_a_checkout_with_crlf(tmp_path):
    package = Path(eaves.__file__).parent
    shutil.copytree(package, tmp_path / "eaves", ignore=shutil.ignore_patterns("*.py*"))
    names = [path.relative_to(package) for path in package.rglob("*.cl")]
    for name in names:
        (tmp_path / "eaves" / name).write_text((package / name).read_text("utf-8"), "utf-8", newline="\r\n")
    assert names
    assert [source._read(tmp_path / "eaves" / name) for name in names] == [source._read(package / n) for n in names]


def test_memory_is_counted_in_bytes():
    held = np.ones(64 << 20, np.uint8)
    assert held.nbytes < system.peak_memory_bytes() < system.memory_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no getrusage")
def test_macos_reports_its_peak_in_bytes(monkeypatch):
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_maxrss=5000))
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    assert system.peak_memory_bytes() == 5000


def test_the_pools_clock_counts_seconds(tmp_path):
    """The emitted code reads it between two readings of Python's, which is the same clock or runs at its rate."""
    script = """
import ctypes, time
from llvmlite import ir
from eaves.runtime.cpu import compiler, pool
from eaves.runtime.cpu.simd.entry import begin
from eaves.runtime.cpu.simd.value import F64, Emitter
def emit():
    module = ir.Module()
    begin(module, "now", F64)
    Emitter.builder.ret(pool._now().ir)
    return str(module)
now = ctypes.CFUNCTYPE(ctypes.c_double)(*compiler.compiler().load(emit, None, emit, ["now"]))
before, start, _, stop, after = time.perf_counter(), now(), time.sleep(0.05), now(), time.perf_counter()
print(0.04 < stop - start < after - before + 0.001)
"""
    assert finish(start(script, tmp_path)) == ["True"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' llvmlite may lack the target")
def test_kernels_compile_for_apples_arm(tmp_path):
    """Each layer's first case of `eaves check` is compiled, with the launcher and the pool. Nothing is linked."""
    script = """
import json
from unittest import mock
import llvmlite.binding as llvm
from eaves.bench.workloads import CHECKS
from eaves.runtime import system
from eaves.runtime.cpu import compiler, launcher, pool

llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
host = {"get_process_triple": "arm64-apple-darwin", "get_host_cpu_name": "apple-m1"}
for name, value in (host | {"get_host_cpu_features": llvm.FeatureMap()}).items():
    mock.patch.object(llvm, name, return_value=value).start()

def compile_only(self, origin, variant, emit, exports):
    image = self._object_of_variant(origin, variant, emit)
    mach_o_for_arm64 = bytes.fromhex("cffaedfe0c000001")
    print(origin.__module__, image.startswith(mach_o_for_arm64))
    return [0]

from eaves.bench.devices.cpu import Cpu
from eaves.bench.measure import measure
with mock.patch.object(compiler.Compiler, "load", compile_only):
    launcher._launch(), pool._serve()
    with mock.patch.object(launcher, "bind", return_value=lambda *_: None):
        for workload in {each["op"]: each for each in reversed(json.loads(CHECKS.read_bytes()))}.values():
            assert not measure(workload, Cpu(), check=False, timed=False).failures
"""
    words = finish(start(script, tmp_path, EAVES_CPU=None))
    assert set(words[1::2]) == {"True"}
    layers = {module.split(".")[2] for module in words[::2]}
    assert layers >= {"cpu", "softmax", "loss", "lrn", "batch_norm", "group_norm", "row_conv"}
