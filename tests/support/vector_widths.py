"""A pytest plugin: what a test asserts of a CPU plan must hold for every vector width.

After a test that has read kernels or constants from `explain`, its CPU calls are also planned for the widths that this
processor lacks. If those plans differ in what was read, the test runs again, and `explain` shows them. The kernels that
run are always this processor's, so nothing more is compiled.
"""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest

from eaves.runtime.cpu.machine import machine
from eaves.runtime.explain import Launches
from eaves.runtime.plan import Launch
from eaves.runtime.program import Planned

REGISTERS_BY_WIDTH = {16: 16, 32: 16, 64: 32}
"""Each width in bytes, and how many such registers an x86 processor has."""

_shown_width = None
"""While a test runs again, the width whose plans `explain` shows."""
_shown_calls = {}
_read_fields = set()


class _CpuLaunches(list):
    """A program's launches. `for_width(width)` gives those of the same call on a processor with other vectors."""

    def __init__(self, launches, for_width):
        super().__init__(launches)
        self.for_width = cache(for_width)


class _WatchedLaunch(Launch):
    def __getattribute__(self, name):
        if name in ("kernel", "constants"):
            _read_fields.add(name)
        return super().__getattribute__(name)


def shown_vector_bytes():
    """The vector width of the plans that `explain` shows now."""
    return _shown_width or machine().vector_bytes


def pytest_configure(config):
    compile_program = Planned._compile

    def compile_and_keep_the_call(self, x, described, options, *more):
        program = compile_program(self, x, described, options, *more)
        target = program.target

        def for_width(width):
            other = replace(target, vector_bytes=width, vector_registers=REGISTERS_BY_WIDTH[width])
            return self.plan(other, described, options)[0].launches

        if target.backend == "cpu":
            program.launches = _CpuLaunches(program.launches, for_width)
        return program

    for patch in (
        mock.patch.object(Planned, "_compile", compile_and_keep_the_call),
        mock.patch.object(Launches, "__iadd__", _show),
    ):
        patch.start()
        config.add_cleanup(patch.stop)


def _show(shown, launches):
    if isinstance(launches, _CpuLaunches):
        _shown_calls[id(launches)] = launches
        planned = launches.for_width(_shown_width) if _shown_width else launches
        launches = [_WatchedLaunch(**vars(launch)) for launch in planned]
    shown.extend(launches)
    return shown


def _plans_differ(width):
    return any(
        [getattr(launch, field) for launch in own] != [getattr(launch, field) for launch in own.for_width(width)]
        for own in _shown_calls.values()
        for field in _read_fields
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _shown_calls.clear()
    _read_fields.clear()
    yield
    for width in [width for width in REGISTERS_BY_WIDTH if width != machine().vector_bytes and _plans_differ(width)]:
        try:
            with mock.patch(f"{__name__}._shown_width", width):
                item.runtest()
        except Exception as error:
            error.add_note(f"The test passed here, and failed with the plans for vectors of {width} bytes.")
            raise
