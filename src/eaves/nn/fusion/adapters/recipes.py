"""Stand-ins for the norms and the stochastic depth that several libraries have each written for themselves.

A recipe takes a class only if its `forward` reads no names but the known ones, and gives the stand-in's results on a
small example. So it steps aside when a library changes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import batch_norm, group_norm, internals
from eaves.nn.fusion.classes import Recipe
from eaves.nn.fusion.deferral import Deferral
from eaves.nn.fusion.methods import Method
from eaves.nn.fusion.operations import BATCH_NORM, GROUP_NORM, Norm
from eaves.nn.fusion.source import Unfusable, nested_codes
from eaves.nn.inputs import is_ordinary
from eaves.nn.other_tools import named_children
from eaves.ops.batch_norm import op
from eaves.ops.common.activations import Activation
from eaves.runtime.pytorch.routing import is_recording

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


def _prepare_frozen(module: Any, x: Any) -> Tensor | None:
    """The original multiplies x by a tensor of the buffers' type, so that is the least type of its result."""
    state = [getattr(module, name) for name in _STATE]
    if not (is_ordinary(x) and x.ndim == 4 and x.is_floating_point()) or is_recording(state):
        return None
    weight = module.weight
    if x.shape[1:2] != weight.shape or any(each.dtype != weight.dtype or each.device != x.device for each in state):
        return None
    return x.to(torch.promote_types(x.dtype, weight.dtype))


def _run_frozen(module: Any, x: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    eps = module.eps if "eps" in module.__dict__ else _DEFAULT_EPS
    state = module.weight, module.bias, module.running_mean, module.running_var
    return op.normalize(x, residual, (*state, None, 0.0, eps), activation, False)


_FROZEN = Norm(_prepare_frozen, _run_frozen)


def _norm_methods(module_class: Any, norm: Norm, known_names: set[str], example: Example) -> list[Method]:
    original = module_class.forward
    names = _checked_names(module_class, known_names)
    children: list[str] = [name for name in _CHILDREN if name in names]

    def forward(module: nn.Module, deferral: Deferral, x: Any) -> Any:
        y = deferral.defer(norm, module, x)
        if y is None:
            return deferral.run(original, module, x)
        for name in children:
            if (child := internals.child(module, name, None)) is not None:
                y = deferral.apply(child, y)
        return y

    # A synchronized norm would start a collective in training.
    for training in (False,) if issubclass(module_class, nn.SyncBatchNorm) else (False, True):
        _check_example(module_class, children, training, example, has_eps="eps" in names)
    return [Method(module_class, "forward", forward, original.__code__.co_varnames[1])]


def _checked_names(module_class: Any, known: set[str]) -> set[str]:
    code = getattr(module_class.forward, "__code__", None)
    names = {name for each in nested_codes(code) for name in each.co_names} if code else set()
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount or not names <= known:
        raise Unfusable(f"{module_class.__name__} does not have the code that Eaves knows")
    return names


def _bare(module_class: type[nn.Module], **attributes: Any) -> Any:
    """An instance that was never constructed, for trying its `forward` alone."""
    module = object.__new__(module_class)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def _check_example(module_class: Any, children: list[str], training: bool, expect: Example, *, has_eps: bool) -> None:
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
    example = _bare(module_class, **state, **settings, **_CHILDREN, eps=eps, training=training)
    expected = expect(x, expected_state, training, eps)
    for name in children:
        expected = _CHILDREN[name](expected)
    try:
        pairs = [(module_class.forward(example, x), expected), *((state[name], expected_state[name]) for name in state)]
        agrees = all(torch.allclose(found, wanted, rtol=1e-9, atol=0) for found, wanted in pairs)
    except Exception:  # Code that has changed may fail in any way.
        agrees = False
    if not agrees:
        raise Unfusable(f"{module_class.__name__} does not compute what Eaves expects")


def _frozen_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return _batch_norm_example(x, state, False, eps)


def _batch_norm_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return functional.batch_norm(x, **state, training=training, momentum=0.25, eps=eps)


FROZEN = Recipe("frozen", lambda module_class: _norm_methods(module_class, _FROZEN, _FROZEN_NAMES, _frozen_example))
"""A batch norm whose four tensors are buffers, perhaps followed by the children `drop` and `act`."""


def _prepare_norm_act(module: Any, x: Any) -> Tensor | None:
    # The library words its own error for another number of axes.
    return batch_norm.prepare(module, x) if isinstance(x, Tensor) and x.ndim == 4 else None


NORM_ACT = Recipe(
    "norm_act",
    lambda module_class: _norm_methods(
        module_class, replace(BATCH_NORM, prepare=_prepare_norm_act), _NORM_ACT_NAMES, _batch_norm_example
    ),
    members={"named_children": named_children},
)
"""A subclass of one of PyTorch's batch norms, followed by the children `drop` and `act`."""


def _prepare_group_norm(module: Any, x: Any) -> Tensor | None:
    # timm's fast norm has its own way with autocast.
    is_fast = getattr(module, "_fast_norm", False) or getattr(module, "fast_norm", False)
    return None if is_fast else group_norm.prepare(module, x)


def _group_norm_example(x: Tensor, state: dict[str, Tensor], training: bool, eps: float) -> Tensor:
    return functional.group_norm(x, 1, state["weight"], state["bias"], eps)


GROUP_NORM_ACT = Recipe(
    "group_norm_act",
    lambda module_class: _norm_methods(
        module_class, replace(GROUP_NORM, prepare=_prepare_group_norm), _GROUP_NORM_NAMES, _group_norm_example
    ),
)
"""A subclass of PyTorch's group norm, perhaps followed by children."""


def _stochastic_depth_methods(module_class: Any) -> list[Method]:
    original, x = module_class.forward, torch.ones(2, 1, device="cpu")
    code = getattr(original, "__code__", None)
    rate = "drop_prob" if code is not None and "drop_prob" in code.co_names else "p"
    for training, probability in ((True, 0.0), (False, 0.5)):
        example = _bare(module_class, **{rate: probability}, training=training, mode="row", scale_by_keep=True)
        try:
            returns_input = code is not None and code.co_argcount == 2 and original(example, x) is x
        except Exception:  # Code that has changed may fail in any way.
            returns_input = False
        if not returns_input:
            raise Unfusable(f"{module_class.__name__} does not compute what Eaves expects")

    def forward(module: Any, deferral: Deferral, x: Any) -> Any:
        return x if not module.training or getattr(module, rate) == 0 else deferral.run(original, module, x)

    return [Method(module_class, "forward", forward, original.__code__.co_varnames[1])]


STOCHASTIC_DEPTH = Recipe("stochastic_depth", _stochastic_depth_methods)
"""It returns its input in inference, and at a rate of 0."""
