"""The tests' own check of the plans for other processors can fail."""

import os
import sys

from vector_widths import REGISTERS_BY_WIDTH

from eaves.runtime.cpu.machine import machine

TESTS = """
import numpy as np, eaves

def kernel_for(width):
    with eaves.explain() as launches:
        eaves.softmax(np.zeros((100, width), "f4"))
    return launches[0].kernel

def test_holds_everywhere():
    assert kernel_for(100) == "rows"

def test_holds_only_here():
    widest_packed = max(width for width in (4, 8, 16) if kernel_for(width) == "packed_rows")
    assert 4 * widest_packed == {own}
"""


def test_a_test_that_holds_only_for_this_processor_fails(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    own = machine().vector_bytes
    pytester.makepyfile(TESTS.format(own=own))
    result = pytester.runpytest_subprocess("-p", "vector_widths")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [f"*failed with the plans for vectors of {min(REGISTERS_BY_WIDTH.keys() - {own})} bytes*"]
    )
