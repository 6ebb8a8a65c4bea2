"""How an operation becomes a PyTorch operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from eaves.runtime.program import Planned
from eaves.runtime.pytorch.gradient import Gradient, Options, Tensors
from eaves.runtime.pytorch.routing import DISPATCHER, PLAIN, is_recording, route
from eaves.runtime.pytorch.shortcuts import Memo, shortcut
from eaves.runtime.pytorch.tensors import floats

_LIBRARY = torch.library.Library("eaves", "DEF")


class Operator:
    """One function of tensors in all its forms. Each takes the schema's arguments by position, the tensors first.

    The kernels' form is `planner(*arrange(*arguments))`, which `finish` may then bring to the schema's results, given
    the first tensor too. `fake` gives empty results of the same shapes, types and strides. `plain` uses PyTorch's own
    operations, and serves export, `torch.func`, other devices and an operator without a gradient. A gradient that is
    no `Gradient` comes as the `setup` and `backward` of `torch.library.register_autograd`, and costs more to call.
    """

    def __init__(
        self,
        schema: str,
        *,
        planner: Planned,
        arrange: Callable[..., tuple[Any, ...]],
        finish: Callable[[Any, Any], Any] | None = None,
        fake: Callable[..., Any],
        plain: Callable[..., Any],
        gradient: Gradient | None = None,
        setup: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self._planner, self._arrange, self._finish, self._plain = planner, arrange, finish, plain
        self.memo: Memo[Callable[..., Any]] = Memo()
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._run, key)
        self.overload = getattr(torch.ops.eaves, name).default
        torch.library.register_fake(self.overload, fake, lib=_LIBRARY)
        # The name of each tensor that must hold floats.
        names = [argument.name for argument in self.overload._schema.arguments if "Tensor" in str(argument.type)]
        self._floats = [None if name in planner.roles.integers else name for name in names]
        self._is_differentiable = gradient is not None or backward is not None
        self._record = None if gradient is None else gradient.recorder(name)
        if gradient is not None:
            gradient.register(self.overload, len(names), _LIBRARY)
        elif backward is not None:
            torch.library.register_autograd(self.overload, backward, setup_context=setup, lib=_LIBRARY)

    def call(self, tensors: Tensors, options: Options) -> Any:
        """Those of the tensors that hold floats may still be lists or NumPy arrays, but for the first."""
        run = self.memo.find(tensors, options)
        if run is not None:
            return run(*tensors)

        x = tensors[0]
        tensors = tuple(
            [floats(name, each, x) if name else each for name, each in zip(self._floats, tensors, strict=True)]
        )
        way, recording = route(*tensors), is_recording(tensors)
        if way == PLAIN or (recording and not self._is_differentiable):
            return self._plain(*tensors, *options)
        if way == DISPATCHER or (recording and self._record is None):
            return self.overload(*tensors, *options)
        return (self.memo.find(tensors, options) or self._decide(tensors, options, recording))(*tensors)

    def _decide(self, tensors: Tensors, options: Options, recording: bool) -> Callable[..., Any]:
        arguments = self._arrange(*tensors, *options)
        repeat = shortcut(self._planner, arguments, tensors)
        run = repeat or (lambda *_: self._planner(*arguments))
        if self._finish is not None:
            run = partial(_finished, self._finish, run)
        if recording and self._record is not None:
            run = self._record(run, tensors, options)
        if repeat is not None:
            self.memo.add(tensors, options, run)
        return run

    def _run(self, *arguments: Any) -> Any:
        results = self._planner(*self._arrange(*arguments))
        return results if self._finish is None else self._finish(results, arguments[0])


def _finished(finish: Callable[[Any, Any], Any], run: Callable[..., Any], *tensors: Any) -> Any:
    return finish(run(*tensors), tensors[0])
