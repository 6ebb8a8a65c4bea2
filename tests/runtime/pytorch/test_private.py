"""Eaves uses PyTorch's private names in two places, and gives the same results without any one of them."""

import ast
import re
from pathlib import Path

import pytest
from scripts import finish, start

import eaves

torch = pytest.importorskip("torch")

from eaves.nn import internals  # noqa: E402
from eaves.runtime.pytorch import private  # noqa: E402

# PyTorch itself needs its private names, so each is hidden from the look-up alone. Forks share the cost of its import.
WITHOUT_EACH = """
import os
os.environ["OMP_NUM_THREADS"] = "1"  # After `set_num_threads`, PyTorch 2.8 cannot run backward in a fork.
import builtins, copy, pkgutil, sys, warnings, torch
from torch import nn

def steps(model):
    x = torch.linspace(-2, 3, 60, dtype=torch.float64, device=DEVICE).sin().view(3, 4, 5).requires_grad_()
    for _ in range(3):
        y = model(x)
        y.sin().sum().backward()
    return y, x.grad, model[1].weight.grad, model.state_dict()

def without(hidden, resolve=pkgutil.resolve_name, has=hasattr):
    pkgutil.resolve_name = lambda name: resolve(name + "_is_gone" * (name == hidden))
    builtins.hasattr = lambda owner, name: hidden != f"torch.nn:Module.{name}" and has(owner, name)
    with warnings.catch_warnings(action="error", category=UserWarning):
        import eaves.nn
    builtins.hasattr = has
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.LocalResponseNorm(3), nn.Softmax(1)
    model = nn.Sequential(*layers).double().to(DEVICE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = steps(eaves.nn.convert(copy.deepcopy(model)))
    assert [hidden in str(each.message) for each in caught if "Eaves" in str(each.message)] == [True], caught
    torch.testing.assert_close(found, steps(model))
    print(hidden, flush=True)

import torch._dynamo, eaves  # Neither looks up a private name, so the forks share them too.
eaves.softmax([1.0])
steps(nn.Sequential(nn.Identity(), nn.BatchNorm1d(4)).double()) if DEVICE == "cpu" else None
for name in NAMES:
    if not os.fork():
        without(name)
        os._exit(0)
    assert os.wait()[1] == 0, name
"""


def test_this_pytorch_has_every_name():
    assert [name for name, is_present in private.PRIVATE_NAMES.items() if not is_present] == []


def test_without_any_one_name_the_results_are_the_same_with_one_warning(tmp_path):
    names, device = list(private.PRIVATE_NAMES), "cuda" if torch.cuda.is_available() else "cpu"
    assert len(names) > 15
    assert finish(start(f"NAMES, DEVICE = {names}, {device!r}{WITHOUT_EACH}", tmp_path)) == names


def test_no_other_file_uses_a_private_name_of_pytorch():
    owners = torch, torch.Tensor, torch._C, torch.nn.BatchNorm1d(1), torch.nn.functional, torch.nn.modules.batchnorm
    names = {name for owner in owners for name in dir(owner) if re.fullmatch(r"_[^_].*", name)}
    uses = set()
    allowed = {*Path(internals.__file__).parent.rglob("internals.py"), *Path(private.__file__).parent.glob("*.py")}
    for path in set(Path(eaves.__file__).parent.rglob("*.py")) - allowed:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                words = [*node.module.split("."), *(alias.name for alias in node.names)]
                uses |= {(path.name, word) for word in words if word.startswith("_")}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                is_private = node.attr in names or re.match(r"torch\b.*\._[^_]", ast.unparse(node))
                uses |= {(path.name, node.attr)} if is_private else set()
    assert not uses
