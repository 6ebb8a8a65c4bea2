"""`convert` and `revert`: put Eaves into a model, and take it out again."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from eaves import stored
from eaves.nn import internals, namesake, replay
from eaves.nn.adapters import timm, transformers
from eaves.nn.adapters.ultralytics import warn_of_trainer
from eaves.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from eaves.nn.fusion import obstacles
from eaves.nn.fusion.blocks import fuse, unfuse
from eaves.nn.fusion.callees import SKIPPED, is_layer
from eaves.nn.fusion.graph import MAY_DEFER
from eaves.nn.namesake import REPLACED, Namesake
from eaves.nn.report import check_model, survey
from eaves.nn.rewrite import classes
from eaves.runtime.pytorch.private import PRIVATE_NAMES, warn_of_missing_names

Model = TypeVar("Model", bound=nn.Module)
Skip = str | type[nn.Module]

_OUR_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm)
_BATCH_NORMS = (*_OUR_BATCH_NORMS, *map(namesake.namesake_of, _OUR_BATCH_NORMS))


def convert(
    model: Model,
    *,
    sync: bool = False,
    group: Any = None,
    report: bool = False,
    skip: Skip | Iterable[Skip] = (),
    graph: bool = False,
    keep_logits: bool = True,
) -> Model:
    """Make `model` use Eaves, in place.

    The model's softmax, cross entropy, LRN, norms and depthwise convolutions then run on Eaves, be they modules or
    calls of functions, fused with the add and the activation that follow them. The layers keep their classes. Whatever
    cannot be shown to give the same result is left to PyTorch. It warns if that is everything, or if a block cannot be
    rewritten.

    Args:
        model: Any module. It keeps its attributes, hooks, parameter objects and `state_dict` keys.
        sync: Make every batch norm a synchronized one. One that already is keeps its group.
        group: The process group for `sync`; by default, all ranks.
        report: Print the `summary`.
        skip: Module classes, and `fnmatch` patterns of module names. Those modules and all below them are left alone.
        graph: Also replay the model's forward and backward from CUDA graphs, once a few calls have had the same sizes.
            The training loop stays as it is, and whatever cannot be replayed runs as it would without this.
        keep_logits: If False, a causal language model of `transformers` that is training, and is given labels, computes
            its loss by `linear_cross_entropy` and returns `logits=None`.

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
    warn_of_trainer(model)
    warn_of_missing_names()
    replay.detach(model)

    for name, module in model.named_modules():
        _reset(module)
        if module in skipped:
            vars(module)[SKIPPED] = True
        elif sync and isinstance(module, internals.BatchNormBase) and (why := _synchronize(module, group)):
            warnings.warn(f"{name or 'the model'} is not synchronized: {why}", stacklevel=2)
    if is_layer(model) and obstacles.why_not_a_known_layer(model) is None:
        _become_namesake(model)
    if not keep_logits:
        _mark_heads(model, skipped)
    fuse(model)
    if graph:
        replay.attach(model)

    rows, unrewritten = survey(model)
    if unrewritten:
        warnings.warn(
            f"PyTorch's own layers run where Eaves cannot rewrite the code: {'; '.join(unrewritten)}", stacklevel=2
        )
    if not (graph or any(row.converted for row in rows)) and all(PRIVATE_NAMES.values()):
        warnings.warn("eaves.nn.convert found nothing in this model that Eaves can run", stacklevel=2)
    if report:
        print(rows)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place. The model has its own classes and code again, and pickles without Eaves.

    Its CUDA graphs are freed. A batch norm that was made synchronized stays so, and Eaves modules that you
    built yourself stay too.

    Args:
        model: Any module, converted or not.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is no module.
    """
    check_model(model)
    replay.detach(model)
    for module in model.modules():
        _reset(module)
        if vars(module).pop(REPLACED, False):
            ours = classes.written_class(type(module))
            classes.replace_base(module, ours, namesake.namesake_of(ours))
    return model


def _reset(module: nn.Module) -> None:
    unfuse(module)
    vars(module).pop(SKIPPED, None)
    vars(module).pop(MAY_DEFER, None)
    stored.forget_old_marks(vars(module))


def _mark_heads(model: nn.Module, skipped: set[nn.Module]) -> None:
    heads = {module: head for module in model.modules() if (head := transformers.head_of(module)) is not None}
    if not heads:
        warnings.warn("keep_logits=False has no effect: this is no language model of transformers", stacklevel=3)
    for module, head in heads.items():
        if head not in skipped:
            vars(module)[MAY_DEFER] = vars(head)[MAY_DEFER] = True


def _become_namesake(layer: nn.Module) -> None:
    """No block calls a layer that is the whole model, so its own class must lead to Eaves."""
    if (ours := namesake.module_for(type(layer))) is not None:
        vars(layer)[REPLACED] = True
        classes.replace_base(layer, type(layer), ours)


def _synchronize(norm: nn.Module, group: Any) -> str | None:
    """Make a batch norm a synchronized one of Eaves, or say why it must stay as it is."""
    theirs, was_synchronized = type(norm), isinstance(norm, nn.SyncBatchNorm)
    ours = timm.synchronized_class(theirs) or (SyncBatchNorm if theirs in _BATCH_NORMS else None)
    if ours is None or "forward" in vars(norm):
        return None if was_synchronized else obstacles.why_not_a_known_layer(norm) or "it is a subclass"
    if not was_synchronized:
        vars(norm)["process_group"] = group
    if not issubclass(theirs, Namesake):
        vars(norm)[REPLACED] = True
    norm.__class__ = ours
    return None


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
