"""Chooses the blocks that get entries into rewritten code: those that call a layer or carry a fusion, and no others."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import fx, nn

from eaves.nn.fusion import callees, layer_drop
from eaves.nn.fusion.dry_run.findings import Site
from eaves.nn.fusion.dry_run.prediction import predict
from eaves.nn.fusion.evaluator import start
from eaves.nn.fusion.helpers import Helpers
from eaves.nn.fusion.transformers import NEEDS_LARGE_INPUT
from eaves.nn.rewrite import classes, entries, functions
from eaves.nn.rewrite.class_tests import ClassTest, class_tests
from eaves.nn.rewrite.methods import forward_of, own_methods, reachable_methods
from eaves.nn.rewrite.source import NotRewritable


def fuse(model: nn.Module) -> None:
    """Give entries to each block that needs them, in training or in inference. No block may have any yet."""
    needed: dict[nn.Module, set[str]] = {}
    at_any_size: set[nn.Module] = set()
    callers: dict[nn.Module, nn.Module] = {}
    reached: set[Site] = set()
    for training in (True, False):
        with _in_mode(model, training):
            findings = predict(model, as_if_converted=True)
        for module, methods in findings.needed.items():
            needed.setdefault(module, set()).update(methods)
        at_any_size |= findings.needed_at_any_size
        for frame in findings.writers if findings.keeps_inputs or findings.keeps_large_inputs else ():
            needed.setdefault(frame.module, set()).update(filter(None, [frame.method]))
            at_any_size.update([frame.module] if findings.keeps_inputs else [])
        callers, reached = findings.callers | callers, reached | findings.outcomes.keys()
    # A real call may find a layer where the dry run lost its way, and a lazy layer will soon be an ordinary one.
    for name, module in model.named_modules():
        is_missed = Site(module) not in reached or isinstance(module, nn.modules.lazy.LazyModuleMixin)
        is_missed = is_missed and callees.is_layer(module) and callees.SKIPPED not in vars(module)
        if is_missed and (caller := caller_of(model, name)) is not None:
            needed.setdefault(caller, set())
            at_any_size.update([] if callees.is_layer_norm(module) else [caller])
        if layer_drop.is_in(forward_of(type(module))):  # Replay can trace such a loop only in its rewritten form.
            needed.setdefault(module, set())

    keeping, helpers = must_keep_class(model), Helpers()
    for module in list(needed):
        is_at_any_size = module in at_any_size
        while module in keeping and not isinstance(module, fx.GraphModule) and module in callers:
            module = callers[module]  # Its caller can enter it.
            if module in needed and (module in at_any_size or not is_at_any_size):
                break
            needed.setdefault(module, set())
            at_any_size.update([module] if is_at_any_size else [])
    for module in needed:
        if isinstance(module, fx.GraphModule):
            _fuse_graph(module)
            continue
        written = classes.written_class(type(module))
        names = _want_methods(written, needed[module], helpers)
        if names and module not in keeping:
            classes.replace_base(module, written, _derive(written, names, module not in at_any_size))


def unfuse(module: nn.Module) -> None:
    """Give one module its own methods back."""
    module_class = type(module)
    if isinstance(module, fx.GraphModule):
        if target := entries.target_of(module_class.forward):
            module_class.forward = target.owner.forward
        for name in ("__deepcopy__", "__reduce__", _FUSED_GRAPH) if _FUSED_GRAPH in vars(module_class) else ():
            delattr(module_class, name)
    for derived in filter(classes.is_derived, module_class.__mro__):
        classes.replace_base(module, derived, derived.__bases__[-1])


def caller_of(model: nn.Module, name: str) -> nn.Module | None:
    """The nearest module above the one with this name that has a `forward`."""
    while name:
        name, _, _ = name.rpartition(".")
        if forward_of(type(parent := model.get_submodule(name))) is not nn.Module.forward:
            return parent
    return None


def must_keep_class(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that may not get a derived class, each with the reason."""
    keeping: dict[nn.Module, str] = {}
    tests_of: Callable[[type], list[ClassTest]] = cache(class_tests)
    for module in model.modules():
        written = classes.written_class(type(module))
        if why := _why_not_derived(module, written, is_model=module is model):
            keeping[module] = why
        for test in tests_of(written) if list(module.children()) else ():
            if test.among is None:
                seen = [module, *_nearest_descendants(module)]
            else:
                seen = [each for each in module.modules() if classes.written_class(type(each)) in test.among]
            keeping |= dict.fromkeys(seen, f"{test.method} looks at the exact classes of modules")
    return keeping


def _why_not_derived(module: nn.Module, written: type, is_model: bool) -> str | None:
    if callees.SKIPPED in vars(module):
        return "it was skipped"
    # Quantization and other tools look layers, and PyTorch's own kinds of `Sequential`, up by their exact class.
    is_of_pytorch = written.__module__.startswith("torch.") and written is not nn.Sequential
    if (callees.is_layer(module) and not is_model) or is_of_pytorch:
        return f"{written.__name__} is a layer, and keeps its class"
    try:
        classes.check_derivable(written)
    except NotRewritable as obstacle:
        return str(obstacle)
    return None


def _nearest_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            yield from _nearest_descendants(child)


def _want_methods(written: type, found: Collection[str], helpers: Helpers) -> tuple[str, ...]:
    """Have evaluators enter `forward`, the methods that were `found`, and what they call. Returns their names."""
    own, names = own_methods(written), []
    for method in reachable_methods(written, ["forward", *sorted(found)]):
        is_of_interest = method.name in found or method.name in own or method.name == "forward"
        if is_of_interest and callees.may_rewrite(method.function):
            for function in {method.function, *helpers.on_paths_from(method.function)}:
                functions.want(function)
            names += [method.name] if method.owner is written else []
    return tuple(sorted(names))


def _derive(written: type, names: tuple[str, ...], needs_large_input: bool) -> type:
    mark = {NEEDS_LARGE_INPUT: True} if needs_large_input else {}
    return classes.derive(written, names, start, {"__reduce_ex__": _reduce, **mark})


@contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """This goes round `train`, which users override."""
    before = {module: vars(module)["training"] for module in model.modules() if "training" in vars(module)}
    try:
        for module in before:
            vars(module)["training"] = training
        yield
    finally:
        for module, was_training in before.items():
            vars(module)["training"] = was_training


# Copies and pickles. They hold the original class and the names of the entries, and no code.


def _reduce(module: nn.Module, protocol: int) -> Any:
    module_class = type(module)
    if not classes.is_derived(module_class):  # Another tool has subclassed ours, and has its own way.
        return object.__reduce_ex__(module, protocol)
    arguments = module_class.__bases__[-1], classes.entry_names(module_class), hasattr(module_class, NEEDS_LARGE_INPUT)
    return _new_block, arguments, module.__getstate__()


def _new_block(written: type, names: Collection[str], needs_large_input: bool = False) -> nn.Module:
    """An empty block, for pickle to fill. Stored pickles call this as `eaves.nn._new_block`."""
    try:
        names = _want_methods(written, names, Helpers())
        return object.__new__(_derive(written, names, needs_large_input) if names else written)
    except NotRewritable:  # The class may have changed since the block was stored.
        return object.__new__(written)


_FUSED_GRAPH = "_eaves_is_fused"


def _fuse_graph(module: Any) -> Any:
    """A GraphModule has a class to itself, and cannot be subclassed. Its copies are built anew from its graph."""
    own_class: Any = type(module)
    if entries.target_of(own_class.forward) is None and callees.may_rewrite(own_class.forward):
        own_class.forward = entries.method_entry(SimpleNamespace(forward=own_class.forward), "forward", start)
        own_class.__deepcopy__ = lambda self, memo: _fuse_graph(super(own_class, self).__deepcopy__(memo))
        own_class.__reduce__ = lambda self: (_load_fused_graph, super(own_class, self).__reduce__())
        setattr(own_class, _FUSED_GRAPH, True)
    return module


def _load_fused_graph(load: Any, arguments: tuple[Any, ...]) -> Any:
    """Stored pickles call this as `eaves.nn._load_fused_graph`."""
    return _fuse_graph(load(*arguments))


_new_block.__module__ = _load_fused_graph.__module__ = "eaves.nn"
