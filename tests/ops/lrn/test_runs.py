"""The CPU's sums over large windows."""

import numpy as np
import pytest
from backends import random

import eaves
from eaves.ops.lrn import reference
from eaves.ops.lrn.cpu.runs import LONGEST_RUN, Runs
from eaves.runtime.accuracy import assert_close
from eaves.runtime.cpu.simd import Var, splat
from eaves.runtime.plan import Tasks
from eaves.runtime.program import planned


def count_terms(tasks, sums, reads, before, after):
    """Every term is 1, so each sum is the size of its window."""
    for _ in tasks:
        count = Var(0)

        def term(place, count=count):
            count += 1
            return splat(1.0)

        for index, total in Runs(term, (0, sums.shape[0]), 1, before, after).sums(Var(0), sums.shape[0]):
            sums[index] = total[0]
        reads[0] = count.astype(np.dtype(np.float32))


@planned(writes=["sums", "reads"])
def counted(plan, sums, reads, /, before, after):
    plan.launch(count_terms, Tasks(1, 0), sums=sums, reads=reads, before=before, after=after)


@pytest.mark.parametrize("length", [1, 33, 1025, LONGEST_RUN])
def test_a_run_reads_a_few_terms_for_each_result_however_large_the_window(length):
    sums, reads, places = np.zeros(length, np.float32), np.zeros(1, np.float32), np.arange(length)
    before, after = length // 3, length - length // 3
    counted(sums, reads, before, after)
    np.testing.assert_array_equal(sums, np.minimum(places + after + 1, length) - np.maximum(places - before, 0))
    assert 0 < reads[0] <= 7 * length


@pytest.mark.parametrize("size", [(700, 400), 4001])
@pytest.mark.parametrize("channel_axis", [0, 1])
def test_a_huge_value_or_a_nan_touches_only_its_windows(channel_axis, size):
    x, dy = (np.moveaxis(random((2500, 3), seed=seed), 0, channel_axis).copy() for seed in range(2))
    np.moveaxis(x, channel_axis, 0)[[100, 2400], [0, 1]] = 1e12, np.nan
    options = {"size": size, "alpha": 1.5, "channel_axis": channel_axis}
    with eaves.explain() as launches:
        assert_close(eaves.lrn(x, **options), reference.lrn(x, **options))
    assert_close(eaves.lrn_backward(dy, x, **options), reference.lrn_backward(dy, x, **options))
    assert launches[0].arguments["run"] > 32
