"""What the cache of CPU kernels does after an edit of the sources."""

import shutil
from pathlib import Path
from typing import NamedTuple

from scripts import finish, start

import eaves

SCRIPT = """
import sys
sys.path.insert(0, ".")
from unittest import mock
import numpy as np
from eaves.runtime.copy import fill
from eaves.runtime.cpu import compiler, device
from eaves.runtime.program import planned

x = np.zeros(3)
emits = mock.patch.object(device, "trace", side_effect=device.trace).start()
compiles = mock.patch.object(compiler.compiler(), "_compile", side_effect=compiler.compiler()._compile).start()
planned(writes=["x"])(lambda plan, x, /: fill(plan, x, 1.0))(x)
print(int(x[0]), emits.call_count, compiles.call_count)
"""


class Outcome(NamedTuple):
    filled_with: int
    emitted_kernels: int
    compiled_functions: int


def test_only_an_edit_that_changes_the_code_compiles_again(tmp_path):
    package = shutil.copytree(Path(eaves.__file__).parent, tmp_path / "eaves")

    def run():
        return Outcome(*map(int, finish(start(SCRIPT, tmp_path, EAVES_CACHE_DIR=str(tmp_path / "cache")))))

    def run_after_edit(name, old, new):
        path = package / "runtime" / "cpu" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        return run()

    # The second function is the launcher.
    assert run() == Outcome(filled_with=1, emitted_kernels=1, compiled_functions=2)
    assert run() == Outcome(1, 0, 0)
    assert run_after_edit("copy.py", '"""', '# A comment.\n"""Another docstring. ') == Outcome(1, 1, 0)
    assert run_after_edit("copy.py", "] = value", "] = 2 * value") == Outcome(2, 1, 1)
    # This edit is of a function that the kernel and the launcher both call.
    assert run_after_edit("simd/entry.py", '"nounwind"', '"noinline"') == Outcome(2, 1, 2)
    assert run_after_edit("compiler.py", '"speed_level": 2', '"speed_level": 1 ') == Outcome(2, 1, 2)
