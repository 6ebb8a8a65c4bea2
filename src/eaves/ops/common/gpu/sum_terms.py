"""Launches sum_terms.cl, which finishes the sums that the blocks of an earlier kernel have begun."""

from eaves.runtime.gpu.geometry import kernel_beside
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

SUM_TERMS = kernel_beside(__file__, "sum_terms")

_BLOCK = 256


def sum_terms(plan: Plan, terms: list[View], totals: list[View]) -> None:
    """One launch adds up the first axis of one or two arrays of terms."""
    sources, width = terms[0].shape
    threads = min(_BLOCK, plan.target.max_threads)
    across = threads if sources <= 8 else min(32, threads) if sources <= 64 else 8
    blocks_each = ceil_div(width, across)
    plan.launch(
        SUM_TERMS,
        Grid(blocks_each * len(terms), threads, dependent_launch=True),
        {"ACROSS": across},
        first_terms=terms[0],
        second_terms=terms[-1],
        first=totals[0],
        second=totals[-1],
        sources=sources,
        width=width,
        blocks_each=blocks_each,
    )
