"""Why a module is called as it is, or a block's code cannot be rewritten, in words for the user."""

from typing import Any

from torch import nn

from eaves.nn import adapters, internals
from eaves.nn.fusion import callees, context
from eaves.nn.fusion.evaluator import redecorated
from eaves.nn.inputs import has_kernels
from eaves.nn.rewrite import classes, functions, wrappers
from eaves.nn.rewrite.methods import forward_of

PATCHED = "runs code that has been patched"
WATCHED = "a global hook, a mode or a tracer must see PyTorch's own layers"


def why_called_as_it_is(module: nn.Module) -> str | None:
    """What an evaluator must not pass over in a call of the module. The words follow the module's name."""
    if callees.SKIPPED in vars(module):
        return "was skipped"
    if internals.has_hooks(module):
        return "has a hook"
    if internals.only_forward(module) is not forward_of(type(module)):
        return "has a call of its own"
    layer = callees.layer_of(type(module))
    return None if layer is None or layer.originals.are_intact() else PATCHED


def why_not_a_known_layer(module: nn.Module) -> str | None:
    """Why a module of a kind that Eaves has does not run on it, whichever code calls it."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not run yet"
    if why := why_called_as_it_is(module):
        return f"it {why}"
    layer = callees.layer_of(type(module))
    if layer is None:
        return adapters.obstacle(type(module)) or f"{type(module).__name__} is a subclass, which may behave differently"
    if not context.may_fuse():
        return WATCHED
    return why_settings_have_no_kernel(module)


def why_settings_have_no_kernel(module: Any) -> str | None:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.is_floating_point() and not (tensor.is_meta or tensor.is_cpu or has_kernels(tensor.new_empty(0))):
            return f"Eaves has no kernels for {tensor.device}"
    layer = callees.layer_of(type(module))
    if layer is None:
        return None
    inputs = [None] * max(wrappers.innermost(forward_of(type(module))).__code__.co_argcount - 1, 1)
    operation = layer.describe(module, *inputs)
    return "its settings have no kernel" if operation is None else operation.obstacle()


def why_not_rewritten(module: nn.Module) -> str | None:
    """What keeps a block's `forward` from having a rewritten form."""
    written = classes.written_class(type(module))
    forward = forward_of(written)
    if not callees.is_python_code(forward):
        return f"the forward of {written.__name__} is PyTorch's own, or is no Python function"
    if obstacle := functions.rewritten(wrappers.innermost(forward)).obstacle:
        return obstacle
    is_hidden = callees.is_decorated(forward) and redecorated(forward) is forward
    return f"{written.__name__}.forward has a decorator that Eaves cannot see through" if is_hidden else None
