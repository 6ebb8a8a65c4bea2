"""The cases that `pytest --short` has run reach every kernel. These tests run only with that option, and last."""

import ast
import re
from pathlib import Path

import pytest
from selection import launched

import eaves
from eaves.runtime.plan import GpuKernel

PACKAGE = Path(eaves.__file__).resolve().parent
ADVICE = "mark a small test of each kernel that did not run `short`"


def name_of(path, function):
    return f"{Path(path).resolve().relative_to(PACKAGE).as_posix()}: {function}"


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_every_cpu_kernel_ran(backend):
    # A CPU kernel is a function that takes `tasks` first, and returns nothing.
    kernels = {
        name_of(path, node.name)
        for path in PACKAGE.rglob("cpu/*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
        and [argument.arg for argument in node.args.args[:1]] == ["tasks"]
        and ast.unparse(node.returns) == "None"
    }
    ran = {name_of(code.__code__.co_filename, code.__name__) for code in launched if not isinstance(code, GpuKernel)}
    assert ran == kernels, ADVICE


@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_every_gpu_kernel_ran(backend):
    kernels = {
        name_of(path, name)
        for path in PACKAGE.rglob("*.cl")
        for name in re.findall(r"^KERNEL (\w+)\(", path.read_text("utf-8"), re.MULTILINE)
    }
    assert {name_of(code.path, code.name) for code in launched if isinstance(code, GpuKernel)} == kernels, ADVICE
