"""A large window as separate passes over memory. Each sums along one axis, and may then apply part of the formula."""

from collections.abc import Iterator
from dataclasses import dataclass

from eaves.ops.lrn.problem import Problem, Window
from eaves.runtime.plan import Plan
from eaves.runtime.view import View

SUMS, RESULT, TERMS, GRADIENT = range(4)


@dataclass(frozen=True)
class Pass:
    """What becomes of the sums depends on the stage.

    stage      reads       out                        extra
    SUMS                   the sums
    RESULT     x           y                          scale, if it is wanted
    TERMS      x, dy       dy * y / scale             dy * scale**-beta
    GRADIENT   x, dy       dx, where dy is the `extra` of TERMS
    """

    stage: int
    axis: int
    window: Window
    squares: bool
    source: View
    out: View
    x: View | None = None
    dy: View | None = None
    extra: View | None = None

    @property
    def named(self) -> dict[str, View | None]:
        return {"source": self.source, "x": self.x, "dy": self.dy, "out": self.out, "extra": self.extra}


def passes(plan: Plan, problem: Problem) -> Iterator[Pass]:
    x, scratch = problem.x, list[View]()

    def spare(*busy: View) -> View:
        if all(view in busy for view in scratch):
            scratch.append(plan.empty(x.shape, plan.real))
        return next(view for view in scratch if view not in busy)

    window, source = problem.window, x
    direct = plan.empty(x.shape, plan.real) if problem.is_backward else None
    for last_stage in (TERMS, GRADIENT) if problem.is_backward else (RESULT,):
        for axis in window.axes:
            stage = last_stage if axis == window.axes[-1] else SUMS
            out = problem.out if stage in (RESULT, GRADIENT) else spare(source)
            others = {SUMS: (), RESULT: (x, None, problem.scale), TERMS: (x, problem.dy, direct), GRADIENT: (x, direct)}
            yield Pass(stage, axis, window.within(x.shape[axis]), source is x, source, out, *others[stage])
            source = out
        window = window.mirrored()
