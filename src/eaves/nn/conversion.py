"""`convert` and `revert`: put Eaves into a model, and take it out again."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from torch import nn

from eaves.nn import internals
from eaves.nn.fusion.adapters import adapter_for
from eaves.nn.fusion.adapters.ultralytics import warn_of_trainer
from eaves.nn.fusion.blocks import fuse, unfuse
from eaves.nn.fusion.classes import original_class
from eaves.nn.fusion.deferral import SKIPPED
from eaves.nn.fusion.eligibility import ClassTest, class_tests
from eaves.nn.fusion.methods import METHODS
from eaves.nn.fusion.operations import LAYERS, Role
from eaves.nn.report import LEFT_ALONE, check_model, obstacle_of, summary

Model = TypeVar("Model", bound=nn.Module)
Skip = str | type[nn.Module]


def convert(
    model: Model, *, sync: bool = False, group: Any = None, report: bool = False, skip: Skip | Iterable[Skip] = ()
) -> Model:
    """Make `model` use Eaves, in place.

    Softmax, cross entropy, LRN, norm and depthwise `Conv1d` modules are replaced, and so are the loss and the short
    convolutions of a language model of `transformers`. Each batch, group or instance norm is fused with the add and
    the activation that follow it, and each `Conv1d` with the activation.
    Whatever cannot be shown to give the same result is left alone. It warns if that leaves nothing.

    Args:
        model: Any module. It keeps its attributes, hooks, parameter objects and `state_dict` keys.
        sync: Make every batch norm a synchronized one. One that already is keeps its group.
        group: The process group for `sync`; by default, all ranks.
        report: Print the `summary`.
        skip: Module classes, and `fnmatch` patterns of module names. Those modules and all below them are left alone.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is no module, or `skip` holds something else than classes and strings.
        ValueError: `group` is given without `sync`.
    """
    check_model(model)
    if group is not None and not sync:
        raise ValueError(f"group={group!r} has no effect without sync=True")
    skipped = _skipped(model, skip)
    untouched = _seen_by_class(model) | dict.fromkeys(skipped, "it was skipped")
    warn_of_trainer(model)

    for name, module in model.named_modules():
        _forget_marks(module)
        adapter = adapter_for(module)
        if module in skipped and _may_be_bypassed(module):
            vars(module)[SKIPPED] = True
        if adapter is not None and module in untouched:
            vars(module)[LEFT_ALONE] = untouched[module]
        elif adapter is not None and obstacle_of(module, adapter) is None:
            if not adapter.is_applied(module):
                adapter.apply(module)
            if sync:
                adapter.synchronize(module, group)
        is_unsynchronized = isinstance(module, internals.BatchNormBase) and not isinstance(module, nn.SyncBatchNorm)
        if sync and is_unsynchronized and module not in skipped:
            reason = adapter and obstacle_of(module, adapter)
            warnings.warn(f"{name or 'the model'} is not synchronized: {reason or 'it is a subclass'}", stacklevel=2)
    fuse(model, untouched)

    rows = summary(model)
    if not any(row.converted for row in rows):
        warnings.warn("eaves.nn.convert found nothing in this model that Eaves can run", stacklevel=2)
    if report:
        print(rows)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place. The model has its own classes and code again, and pickles without Eaves.

    A batch norm that was made synchronized stays so, and Eaves modules that you built yourself stay too.

    Args:
        model: Any module, converted or not.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is no module.
    """
    check_model(model)
    for module in model.modules():
        _forget_marks(module)
        unfuse(module)
        if adapter := adapter_for(module):
            adapter.revert(module)
    return model


def _forget_marks(module: nn.Module) -> None:
    for mark in (SKIPPED, LEFT_ALONE):
        vars(module).pop(mark, None)


def _may_be_bypassed(module: nn.Module) -> bool:
    layer = LAYERS.get(type(module))
    return hasattr(type(module), METHODS) if layer is None else layer.role != Role.LINEAR


def _skipped(model: nn.Module, skip: Any) -> set[nn.Module]:
    items = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, (str, nn.Module)) else [skip]
    for item in items:
        if not isinstance(item, str) and not (isinstance(item, type) and issubclass(item, nn.Module)):
            raise TypeError(f"skip must hold module classes and patterns of names, not a {type(item).__name__}")
    return {
        below
        for name, module in model.named_modules(remove_duplicate=False)
        if any(fnmatchcase(name, item) if isinstance(item, str) else isinstance(module, item) for item in items)
        for below in module.modules()
    }


def _seen_by_class(model: nn.Module) -> dict[nn.Module, str]:
    """The modules whose exact class some `forward` may test, which must therefore keep it."""
    seen: dict[nn.Module, str] = {}
    tests_of: Callable[[Any], list[ClassTest]] = cache(class_tests)
    for module in model.modules():
        for test in tests_of(original_class(module)) if list(module.children()) else ():
            if test.among is None:
                exposed = [module, *_nearest_descendants(module)]
            else:
                exposed = [each for each in module.modules() if type(each) in test.among]
            seen |= dict.fromkeys(exposed, f"{test.method} looks at the exact classes of modules")
    return seen


def _nearest_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            yield from _nearest_descendants(child)
