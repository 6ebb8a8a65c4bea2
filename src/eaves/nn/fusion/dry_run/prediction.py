"""Starts dry runs at each place where ordinary code may call into a model."""

from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType

from torch import nn

from eaves.nn.fusion import callees
from eaves.nn.fusion.dry_run.evaluator import DryEvaluator
from eaves.nn.fusion.dry_run.findings import Findings
from eaves.nn.fusion.helpers import Helpers
from eaves.nn.rewrite import classes, wrappers
from eaves.nn.rewrite.methods import forward_of, own_methods
from eaves.nn.rewrite.source import names_in


def predict(model: nn.Module, as_if_converted: bool = False) -> Findings:
    """What a call of the model would do. A module that the run does not reach from above is followed on its own."""
    names = {module: name for name, module in model.named_modules()}
    findings, helpers = Findings(), Helpers()
    is_transformer = any(map(callees.is_layer_norm, names))
    methods_of: Callable[[type], dict[str, FunctionType]] = cache(own_methods)

    @cache
    def calls_a_kernel(module_class: type) -> bool:
        return any(map(helpers.on_paths_from, methods_of(module_class).values()))

    @cache
    def is_of_interest(module: nn.Module) -> bool:
        below = any(map(is_of_interest, module.children())) or (is_transformer and isinstance(module, nn.Linear))
        return below or callees.is_layer(module) or calls_a_kernel(classes.written_class(type(module)))

    def starts(module: nn.Module) -> Iterator[str]:
        """`forward`, and the other methods that may call a layer themselves, such as a `training_step`."""
        layers = {name for name, child in module.named_children() if _is_called_directly(child)}
        written = classes.written_class(type(module))
        forward = wrappers.innermost(forward_of(type(module)))
        # A wrapper that passes on `**kwargs` hides the arguments on which a call of a loss depends.
        if (module, forward) not in findings.followed or calls_a_kernel(written):
            yield "forward"
        for name, function in methods_of(written).items():
            may_call = not layers.isdisjoint(names_in(function.__code__)) or helpers.on_paths_from(function)
            if name != "forward" and may_call and (module, function) not in findings.followed:
                yield name

    for module in filter(is_of_interest, names):
        if callees.SKIPPED not in vars(module) and (module is model or not callees.is_layer(module)):
            for name in starts(module):
                evaluator = DryEvaluator(names, findings, helpers, as_if_converted)
                evaluator.in_transformer = is_transformer
                evaluator.begin(module, name)
    return findings


def _is_called_directly(module: nn.Module) -> bool:
    """Whether a module is a layer, or holds one without having a `forward`."""
    is_container = forward_of(type(module)) is nn.Module.forward
    return callees.is_layer(module) or (is_container and any(map(_is_called_directly, module.children())))
