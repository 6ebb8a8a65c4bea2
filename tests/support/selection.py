"""A pytest plugin with two selections for slow platforms.

`--short` runs the first case of each test that is marked `sanitize`, and all cases that are marked `short`. Then
`test_short_set.py` checks that they have reached every kernel. `--first-cases` runs the first case of every test.
"""

import re

import pytest

import eaves

launched = set()
"""The code of each kernel that the short set has run."""


def with_short(cases, short_case):
    """The cases for `parametrize`, with one of them marked `short`."""
    assert short_case in cases
    return [pytest.param(case, marks=[pytest.mark.short] * (case == short_case)) for case in cases]


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="Run about one case for each kernel. It needs one process.")
    parser.addoption(
        "--first-cases", action="store_true", help="Run the first case of each test, on each kind of array."
    )


def pytest_ignore_collect(collection_path, config):
    """Importing the files that have no marks would take an emulator longer than the short set does."""
    if config.getoption("--short") and collection_path.match("test_*.py"):
        return not re.search(r"mark\.sanitize|mark\.short|from selection", collection_path.read_text("utf-8")) or None
    return None


def pytest_collection_modifyitems(config, items):
    checks = [item for item in items if item.path.name == "test_short_set.py"]
    kept = [item for item in items if item not in checks]
    if config.getoption("--short"):
        firsts = _first_cases(item for item in kept if item.get_closest_marker("sanitize"))
        kept = [item for item in kept if item in firsts or item.get_closest_marker("short")] + checks
    elif config.getoption("--first-cases"):
        firsts = _first_cases(kept)
        kept = [item for item in kept if item in firsts]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _first_cases(items):
    """The first case of each test on each kind of array."""
    firsts = {}
    for item in items:
        kind = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        firsts.setdefault((item.function, kind), item)
    return set(firsts.values())


@pytest.fixture(autouse=True)
def _note_the_kernels_that_run(pytestconfig):
    if not pytestconfig.getoption("--short"):
        yield
        return
    with eaves.explain() as launches:
        yield
    launched.update(launch.code for launch in launches)
