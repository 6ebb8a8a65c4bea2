"""Choosing the modules that get rewritten methods: those that a fusion passes through, and no others."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import fx, nn

from eaves.nn.fusion.adapters import is_norm
from eaves.nn.fusion.classes import members_for, original_class, recipe_of
from eaves.nn.fusion.eligibility import REWRITE, rewritten_method
from eaves.nn.fusion.methods import METHODS
from eaves.nn.fusion.prediction import Methods, predict
from eaves.nn.fusion.source import Unfusable


def fuse(model: nn.Module, untouched: Collection[nn.Module] = ()) -> None:
    """Give a derived class to each module that takes part in a fusion, in training or in inference."""
    for module in model.modules():
        if module not in untouched:
            unfuse(module)

    def derive_or_none(module_class: Any) -> type[nn.Module] | None:
        try:
            return REWRITE.derive(module_class)
        except Unfusable:
            return None

    derived: Callable[[Any], Any] = cache(derive_or_none)

    def supposition(module: nn.Module) -> Methods:
        is_leaf_of_pytorch = type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)
        if module in untouched or is_leaf_of_pytorch or hasattr(type(module), METHODS):
            return getattr(type(module), METHODS, {})
        if isinstance(module, fx.GraphModule):
            return _graph_members(module).get(METHODS, {})
        return getattr(derived(type(module)), METHODS, {})

    blocks: set[nn.Module] = set()
    unseen = {module: name for name, module in model.named_modules() if is_norm(module) and module not in untouched}
    for training in (True, False):
        with _in_mode(model, training):
            for norm, outcome in predict(model, holders_of_norms(model), supposition).items():
                blocks |= outcome.blocks
                unseen.pop(norm, None)
    # Where the dry run lost its way, as at a property, a real call may still find something to fuse.
    callers = (caller_of(model, name) for name in unseen.values())
    blocks |= {caller for caller in callers if caller is not None and caller not in untouched and supposition(caller)}
    for block in blocks:
        if isinstance(block, fx.GraphModule):
            _fuse_graph(block)
        elif not hasattr(type(block), METHODS):
            block.__class__ = derived(type(block)) or type(block)


def unfuse(module: nn.Module) -> None:
    """Give one module its own methods back."""
    module_class = type(module)
    if recipe_of(module_class) is REWRITE:
        module.__class__ = original_class(module)
    elif isinstance(module, fx.GraphModule) and METHODS in vars(module_class):
        method = vars(module_class)[METHODS]["forward"]
        if module_class.forward is method.entry:
            module_class.forward = method.original
        for name in (METHODS, "__deepcopy__", "__reduce__"):
            delattr(module_class, name)


def holders_of_norms(model: nn.Module) -> list[nn.Module]:
    """The norms, and the modules above them. Parents come first."""

    @cache
    def holds(module: nn.Module) -> bool:
        return is_norm(module) or any(map(holds, module.children()))

    return list(filter(holds, model.modules()))


def caller_of(model: nn.Module, name: str) -> nn.Module | None:
    """The nearest module above the one with this name that has a `forward`."""
    while name:
        name, _, _ = name.rpartition(".")
        if type(parent := model.get_submodule(name)).forward is not nn.Module.forward:
            return parent
    return None


def why_not_rewritten(module: nn.Module) -> str | None:
    """What keeps the `forward` of a module from taking part in fusion, if anything."""
    try:
        if not isinstance(module, fx.GraphModule):
            REWRITE.derive(original_class(module))
        rewritten_method(original_class(module), "forward", original_class(module))
    except Unfusable as obstacle:
        return str(obstacle)
    return None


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


def _graph_members(module: fx.GraphModule) -> dict[str, Any]:
    owner = SimpleNamespace(forward=type(module).forward)
    try:
        return members_for([rewritten_method(owner, "forward", type(module))], owner)
    except Unfusable:
        return {}


def _fuse_graph(module: Any) -> Any:
    """A GraphModule has a class to itself, and cannot be subclassed. Its copies are built anew from its graph."""
    own_class = type(module)
    if METHODS not in vars(own_class) and (members := _graph_members(module)):
        members["__deepcopy__"] = lambda self, memo: _fuse_graph(super(own_class, self).__deepcopy__(memo))
        members["__reduce__"] = lambda self: (_load_fused_graph, super(own_class, self).__reduce__())
        for name, member in members.items():
            setattr(own_class, name, member)
    return module


def _load_fused_graph(load: Any, arguments: tuple[Any, ...]) -> Any:
    """Stored pickles call this as `eaves.nn._load_fused_graph`."""
    return _fuse_graph(load(*arguments))


def _new_fused_block(block_class: type[nn.Module]) -> nn.Module:
    """An empty block that fuses itself once its state is set. Release 0.1 stored `eaves.nn._new_fused_block`."""

    def set_state(block: nn.Module, state: Any) -> None:
        block.__class__ = block_class
        block.__setstate__(state)
        fuse(block)

    return object.__new__(type(block_class.__name__, (block_class,), {"__setstate__": set_state}))


_load_fused_graph.__module__ = "eaves.nn"
