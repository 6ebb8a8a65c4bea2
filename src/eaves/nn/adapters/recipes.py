"""The norms and the stochastic depth that several libraries have each written for themselves.

A recipe takes a class only if its `forward` reads no names but the known ones, and gives the expected results on a
small example. So it steps aside when a library changes.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import originals
from eaves.nn.batch_norm import State
from eaves.nn.fusion.calls import Call, Describe
from eaves.nn.fusion.operations import batch_norm, group_norm
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.namesake import Result
from eaves.nn.originals import Originals
from eaves.nn.rewrite.source import names_in
from eaves.ops.batch_norm.op import normalize
from eaves.runtime.pytorch.routing import is_recording

Recipe = Callable[[Any], Call]
"""From a class to the call that its `forward` makes. It raises `Unknown` if the class will not do."""


class Unknown(Exception):
    """A library's code is not what Eaves knows. The message says so, to the reader of `summary`."""


_STATE = ("weight", "bias", "running_mean", "running_var")
_FROZEN_NAMES = {*_STATE, "eps", "reshape", "rsqrt", "act", "drop"}
_NORM_ACT_NAMES = {
    *(*_STATE, "eps", "momentum", "training", "track_running_stats", "num_batches_tracked", "act", "drop"),
    *("_assert", "ndim", "add_", "float", "F", "batch_norm", "super", "forward", "hasattr"),
}
_GROUP_NORM_NAMES = {
    *("weight", "bias", "eps", "num_groups", "act", "drop", "activation"),
    *("F", "nn", "functional", "group_norm", "_fast_norm", "fast_norm", "fast_group_norm"),
}
_DEFAULT_EPS = 1e-5
_CHILDREN: dict[str, Callable[[Tensor], Tensor]] = {"drop": lambda y: 3 * y, "act": torch.tanh, "activation": torch.sin}
"""The children that may follow a norm, in their order, and what stands in for each in the example."""

Example = Callable[[Tensor, dict[str, Tensor], bool, float], Tensor]
"""What a norm should give for x, its four tensors, `training` and `eps`."""


class FrozenBatchNorm(WithEpilogue):
    name = "batch_norm"
    keeps_more_than_pytorch = True

    def __init__(self, module: Any, x: Any) -> None:
        eps = module.eps if "eps" in module.__dict__ else _DEFAULT_EPS
        self.x, self.tensors, self.eps = x, tuple([getattr(module, name) for name in _STATE]), eps

    def fits(self, x: Any) -> bool:
        weight, *_ = tensors = self.tensors
        if not (has_kernels(x) and x.ndim == 4 and all(map(is_ordinary, tensors))) or is_recording(tensors):
            return False
        are_alike = all(each.dtype == weight.dtype and each.shape == x.shape[1:2] for each in tensors)
        return are_alike and all(each.device == x.device for each in tensors) and 0 <= self.eps <= 1

    def result(self) -> Result:
        """The original multiplies x by a tensor of the buffers' type, so that is the least type of its result."""
        weight, *_ = self.tensors
        return Result(torch.promote_types(self.x.dtype, weight.dtype), True)

    def pytorch_keeps_x(self) -> bool:
        """The original keeps nothing, and Eaves keeps x only for an activation that a mask cannot describe."""
        return not self.keeps_residual()

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        state = State(*self.tensors, None, 0.0, self.eps)  # type: ignore[call-arg]
        return normalize(x.to(self.result().dtype), residual, state, self.activation, False)


def _norm_call(module_class: Any, describe: Describe, known_names: set[str], example: Example, code: Originals) -> Call:
    """`code` is that of PyTorch which the class's `forward` calls."""
    written = next(base for base in module_class.__mro__ if "forward" in vars(base))
    names = checked_names(written, known_names)
    children = tuple(name for name in _CHILDREN if name in names)
    # A synchronized norm would start a collective in training.
    for training in (False,) if issubclass(written, nn.SyncBatchNorm) else (False, True):
        _check_example(written, children, training, example, has_eps="eps" in names)
    return Call(describe, Originals((module_class, "forward"), of_pytorch=False) + code, children=children)


def checked_names(module_class: Any, known: set[str]) -> set[str]:
    code = getattr(module_class.forward, "__code__", None)
    names = {*names_in(code)} if code else set()
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount or not names <= known:
        raise Unknown(f"{module_class.__name__} does not have the code that Eaves knows")
    return names


def bare(module_class: type[nn.Module], **attributes: Any) -> Any:
    """An instance that was never constructed, for trying its `forward` alone."""
    module = object.__new__(module_class)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def on_own_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that tries examples. A new thread has none of the caller's modes, autocast or hooks."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _check_example(
    module_class: Any, children: tuple[str, ...], training: bool, expect: Example, *, has_eps: bool
) -> None:
    eps = 1e-3 if has_eps or issubclass(module_class, nn.SyncBatchNorm) else _DEFAULT_EPS
    # The variance is small enough for eps to matter.
    values = 0.01 * torch.linspace(0.1, 7, 24, dtype=torch.float64, device="cpu").sin()
    x, state = values[:16].view(2, 2, 2, 2), dict(zip(_STATE, values[16:].square().view(4, 2), strict=True))
    expected_state = {name: tensor.clone() for name, tensor in state.items()}
    settings: dict[str, Any] = {
        "momentum": 0.25,
        "track_running_stats": True,
        "num_batches_tracked": None,
        "process_group": None,
    }
    settings |= {"num_groups": 1, "_fast_norm": False, "fast_norm": False}
    example = bare(module_class, **state, **settings, **_CHILDREN, eps=eps, training=training)
    expected = expect(x, expected_state, training, eps)
    for name in children:
        expected = _CHILDREN[name](expected)
    states = [(state[name], expected_state[name]) for name in state]
    check_agrees(module_class, lambda: [(module_class.forward(example, x), expected), *states])


def check_agrees(module_class: type, pairs: Callable[[], list[tuple[Tensor, Tensor]]]) -> None:
    """`pairs` runs the class's code on an example, and gives each result beside the one that Eaves expects."""
    try:
        agrees = all(torch.allclose(found, wanted, rtol=1e-9, atol=0) for found, wanted in pairs())
    except Exception:  # Code that has changed may fail in any way.
        agrees = False
    if not agrees:
        raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")


def _frozen_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return _batch_norm_example(x, state, False, eps)


def _batch_norm_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return functional.batch_norm(x, **state, training=training, momentum=0.25, eps=eps)


def _group_norm_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return functional.group_norm(x, 1, state["weight"], state["bias"], eps)


def frozen(module_class: Any) -> Call:
    """A batch norm whose four tensors are buffers, perhaps followed by the children `drop` and `act`."""
    return _norm_call(module_class, FrozenBatchNorm, _FROZEN_NAMES, _frozen_example, Originals())


def batch_norm_with_activation(module_class: Any) -> Call:
    """A subclass of one of PyTorch's batch norms for images, followed by the children `drop` and `act`."""
    is_synchronized = issubclass(module_class, nn.SyncBatchNorm)
    code = (
        originals.of_layer(nn.SyncBatchNorm, "batch_norm") if is_synchronized else originals.of_function("batch_norm")
    )
    describe = partial(batch_norm.of_module, batch_norm.ANY_RANK if is_synchronized else (4,))
    return _norm_call(module_class, describe, _NORM_ACT_NAMES, _batch_norm_example, code)


def group_norm_with_activation(module_class: Any) -> Call:
    """A subclass of PyTorch's group norm, perhaps followed by children."""
    code = originals.of_function("group_norm")
    return _norm_call(module_class, _group_norm, _GROUP_NORM_NAMES, _group_norm_example, code)


def _group_norm(module: Any, x: Any) -> group_norm.GroupNorm | None:
    # timm's fast norm has its own way with autocast.
    is_fast = module.__dict__.get("_fast_norm") or module.__dict__.get("fast_norm")
    return None if is_fast else group_norm.of_module(module, x)


def stochastic_depth(module_class: Any) -> Call:
    """A layer that returns its input in inference, and at a rate of 0."""
    forward, x = module_class.forward, torch.ones(2, 1, device="cpu")
    code = getattr(forward, "__code__", None)
    rate = "drop_prob" if code is not None and "drop_prob" in code.co_names else "p"
    for training, probability in ((True, 0.0), (False, 0.5)):
        example = bare(module_class, **{rate: probability}, training=training, mode="row", scale_by_keep=True)
        try:
            returns_input = code is not None and code.co_argcount == 2 and forward(example, x) is x
        except Exception:  # Code that has changed may fail in any way.
            returns_input = False
        if not returns_input:
            raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")

    def describe(module: Any, x: Any) -> Any:
        return x if not module.training or getattr(module, rate) == 0 else None

    return Call(describe, Originals((module_class, "forward"), of_pytorch=False))
