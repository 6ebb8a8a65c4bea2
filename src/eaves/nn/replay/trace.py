"""Has Dynamo trace one call of a module, and runs later calls through that trace while its guards hold.

Dynamo keeps what it makes on the code object that it traced. Each trace therefore gets a code object of its own. No
trace is then shared with the user's `torch.compile`, none counts towards its limits, and a trace is freed with it.
"""

import builtins
import random
import re
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from eaves.nn.fusion.context import original_code
from eaves.nn.replay import internals
from eaves.nn.replay.errors import NotWhole
from eaves.nn.replay.internals import call_of
from eaves.nn.replay.program import where

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""It stands for the graph of operations, and gives the outputs for the inputs."""


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function that Dynamo traces. When a guard fails this code runs as it is, and so reports the miss."""
    if not torch.compiler.is_dynamo_compiling():
        return NotImplemented
    # With this step there is always a graph, and so a place at which to stop the call that is only to be traced.
    torch.empty(0, device="meta")
    return call_of(module)(*args, **kwargs)


class _Traced(Exception):
    """Stops the traced call where its graph would run, which is before any of its side effects."""


class _Backend:
    """Dynamo keeps this where the garbage collector cannot look, so between calls it must refer to nothing."""

    graph: fx.GraphModule | None = None
    run: Run | None = None

    def __call__(self, graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        self.graph = graph
        return self._run

    def _run(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.run is None:
            raise _Traced
        return self.run(inputs)


class Trace:
    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace the call, without making it."""
        names = {"__name__": __name__, "__builtins__": vars(builtins), "torch": torch, "call_of": call_of}
        function = FunctionType(_call.__code__.replace(), names)
        self._backend = _Backend()
        random_state = random.getstate()
        try:
            with (
                internals.dynamo_settings(),
                internals.eager_resizing(),
                original_code(),
                warnings.catch_warnings(action="ignore"),
            ):
                torch.compile(function, backend=self._backend, fullgraph=True, dynamic=False)(module, args, kwargs)
        except _Traced:
            pass
        except Exception as error:
            headline = str(error).strip().partition("\n")[0]
            place = where([(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()])
            raise NotWhole(f"it cannot be traced{place}: {headline}") from None
        finally:
            random.setstate(random_state)
        if any(name.startswith("__gen_rand_values") for name in names):
            raise NotWhole("it draws numbers from Python's `random`")
        if self._backend.graph is None:
            raise NotWhole("Dynamo is turned off")
        self.graph, self._backend.graph = self._backend.graph, None
        self._function, self._guarded = function, internals.without_tracing(function)

    def failing_guard(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The condition that this call breaks, and the line that relied on it."""
        guard = internals.failing_guard(self._function, {"module": module, "args": args, "kwargs": kwargs})
        condition = guard.partition("#")[0].strip()
        return f"`{condition}`" + where(re.findall(r"# (\S+):(\d+) in ", guard))

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run) -> Any:
        """The call's result, with its side effects made. If a guard fails, this only returns NotImplemented."""
        self._backend.run = run
        try:
            return self._guarded(module, args, kwargs)
        finally:
            self._backend.run = None
