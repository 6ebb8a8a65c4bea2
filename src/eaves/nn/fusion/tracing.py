"""Recording a block's forward as a torch.fx graph, with the conditions under which the graph is that forward.

The forward runs on stand-ins for its module and its globals. The functions and children that it calls are recorded
and never run, and everything else that it reads becomes a guard: a condition, in Python, for the generated forward.
"""

import builtins
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from eaves.nn.fusion.codegen import HOOKS, PREFIX, Constants, is_required
from eaves.nn.fusion.values import Globals, ModuleStandIn, Place, StandIn, Symbol
from eaves.nn.fusion.vetting import Unfusable, is_constant, tests_a_variable_for_none, vet_function, vet_methods

Path = tuple[str, ...]

ORIGINAL_CLASS = "_eaves_original_class"

_PURE_BUILTINS = (abs, bool, dict, enumerate, float, int, len, list, max, min, range, reversed, sum, tuple, zip)
_SEQUENCES = (nn.Sequential, nn.ModuleList)
_ABSENT = object()


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before it was fused."""
    return vars(type(module)).get(ORIGINAL_CLASS, type(module))


def is_standard(node: fx.Node) -> bool:
    """Whether the node is a layer or tensor operation of PyTorch's, which touches only what it is given."""
    if node.op == "call_module":
        return _is_standard_layer(node.meta["place"].module)
    if node.op == "call_function":
        return _is_standard_function(node.target) and bool(node.all_input_nodes)
    return True


def _is_standard_layer(module: nn.Module) -> bool:
    known = type(module).__module__.startswith(("torch.nn.modules.", "eaves.nn"))
    return known and not module._modules and "forward" not in vars(module)


def _is_standard_function(function: Any) -> bool:
    home = getattr(function, "__module__", None)
    return function is getattr or home in (
        "_operator",
        "torch",
        "torch.functional",
        "torch.nn.functional",
        "torch._C._nn",
    )


class Trace(GraphAppendingTracer):
    """One run of a block's forward, in one training mode.

    A child is traced into if `inlined` holds its path, or, when that is None, wherever it can be. Every node's
    `meta["scope"]` lists the children that it was recorded inside.
    """

    def __init__(self, block: nn.Module, training: bool, inlined: set[Path] | None, constants: Constants) -> None:
        super().__init__(fx.Graph())
        self.training = training
        self.inlined = inlined
        self.constants = constants
        self.guards: list[str] = []
        self.bypassed: list[Place] = []
        self.reads_training = False
        self.pass_throughs: set[Path] = set()  # Children that record nothing, such as Identity.
        self.inspected: set[nn.Module] = set()  # Modules whose tensors the forward reads for itself.
        self._scope: tuple[Path, ...] = ()
        self._variables: dict[Path, str] = {}

        vet_function(forward := original_class(block).forward)
        own, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
        inputs = {p: self.create_proxy("placeholder", p.name, (), {}) for p in parameters if is_required(p)}
        args = [value for p, value in inputs.items() if p.kind is not p.KEYWORD_ONLY]
        kwargs = {p.name: value for p, value in inputs.items() if p.kind is p.KEYWORD_ONLY}
        result = self._run_method(Place(block, (), own.name), original_class(block), "forward", *args, **kwargs)
        self.create_node("output", "output", (self.create_arg(result),), {})

    def proxy(self, node: fx.Node) -> Symbol:
        node.meta["scope"] = self._scope
        return Symbol(node, self)

    def bypass(self, place: Place) -> None:
        """Hold only while nobody is watching the calls of this module."""
        hooks = " or ".join(f"{place.variable}.{name}" for name in HOOKS)
        self.guards += [f"not ({hooks})", f"'forward' not in {place.variable}.__dict__"]
        self.bypassed.append(place)

    def call_module(self, place: Place, /, *args: Any, **kwargs: Any) -> Any:
        _refuse_containers(args, kwargs)
        if self._should_inline(place):
            nodes, guards, bypassed, scope = len(self.graph.nodes), len(self.guards), len(self.bypassed), self._scope
            self._scope = (*scope, place.path)
            try:
                vet_methods(original_class(place.module), "__call__", "_call_impl", "_wrapped_call_impl")
                self.bypass(place)
                result = self._run_method(place, original_class(place.module), "forward", *args, **kwargs)
            except Exception:  # Whatever the child's code raised, it can still be called as it is.
                for node in reversed(list(self.graph.nodes)[nodes:]):
                    self.graph.erase_node(node)
                del self.guards[guards:], self.bypassed[bypassed:]
            else:
                if len(self.graph.nodes) == nodes:
                    self.pass_throughs.add(place.path)
                return result
            finally:
                self._scope = scope
        call = self.create_proxy("call_module", place.variable, args, kwargs)
        call.node.meta["place"] = place
        return call

    def read(self, place: Place, name: str) -> Any:
        """An attribute of a module, found without running any of its code."""
        module, module_class = place.module, original_class(place.module)
        vet_methods(module_class)
        self._refuse_if_called(place, name)
        inherited = inspect.getattr_static(module_class, name, _ABSENT)
        if isinstance(inherited, (types.FunctionType, property)) and name not in vars(module):
            self.guards.append(f"{name!r} not in {place.variable}.__dict__")
            if name == "forward":  # A fused child's class has another.
                return StandIn(call=functools.partial(self._run_method, place, module_class, name))
            self._guard(f"{self.constants[type]}({place.variable}).{name}", inherited)
            if isinstance(inherited, property):
                return self._run(place, inherited.fget)
            return StandIn(call=functools.partial(self._run, place, inherited))
        if module._modules.get(name) is not None:
            return self._child(place, name)

        stores = (vars(module), module._parameters, module._buffers, module._modules)
        value: Any = next((store[name] for store in stores if name in store), inherited)
        source = f"{self.constants[getattr]}({place.variable}, {name!r}, ...)"
        if isinstance(value, Tensor):
            self.guards.append(f"{self.constants[isinstance]}({source}, {self.constants[Tensor]})")
            self.inspected.add(module)
            return self.create_proxy("get_attr", source, (), {})
        if name == "training":
            self.reads_training, value = True, self.training
        if not (is_constant(value) or isinstance(value, (types.FunctionType, types.BuiltinFunctionType))):
            raise Unfusable(f"it reads the attribute {name}, which is not a module, tensor, function or constant")
        self._guard(source, value)
        return value if is_constant(value) else self._recorded(value)

    def items(self, place: Place) -> list[ModuleStandIn]:
        """The children of a Sequential or ModuleList."""
        module = place.module
        for name in ("__iter__", "__len__", "__getitem__", "__bool__"):
            if not any(getattr(type(module), name, None) is getattr(base, name, None) for base in _SEQUENCES):
                raise Unfusable(f"it uses a {type(module).__name__} as a sequence")
        self._refuse_if_called(place, "children")
        self.guards.append(f"{self.constants[list]}({place.variable}._modules) == {list(module._modules)!r}")
        return [self._child(place, name) for name in module._modules]

    def _should_inline(self, place: Place) -> bool:
        module = place.module
        if self.inlined is not None:
            return place.path in self.inlined
        return not (isinstance(module, _BatchNorm) or (module._parameters and not module._modules))

    def _child(self, parent: Place, name: str) -> ModuleStandIn:
        module, path = parent.module._modules[name], (*parent.path, name)
        if module is None:
            raise Unfusable(f"its child {name} is None")
        variable = self._variables.setdefault(path, f"{PREFIX}module{len(self._variables)}")
        # The class, not the object: copies and replicas of the block then share its forward.
        self._guard(f"{self.constants[type]}({variable} := {parent.variable}._modules.get({name!r}))", type(module))
        return ModuleStandIn(self, Place(module, path, variable))

    def _refuse_if_called(self, place: Place, name: str) -> None:
        """Guards are checked on entry, so they say nothing of what a child has done to itself since."""
        for node in self.graph.find_nodes(op="call_module", sort=False):
            if not is_standard(node) and place.module in node.meta["place"].module.modules():
                raise Unfusable(f"it reads {name} of {place.name} after calling it")

    def _guard(self, source: str, value: Any) -> None:
        if value is None or isinstance(value, bool) or not is_constant(value):
            self.guards.append(f"{source} is {self.constants[value]}")
        else:  # 1 == 1.0, yet they promote differently.
            self._guard(f"{self.constants[type]}({source})", type(value))
            self.guards.append(f"{source} == {self.constants[value]}")

    def _run_method(self, place: Place, owner: type, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in vars(place.module):
            raise Unfusable(f"its {name} has been replaced")
        self._guard(f"{self.constants[owner]}.{name}", getattr(owner, name))
        return self._run(place, inspect.getattr_static(owner, name), *args, **kwargs)

    def _run(self, place: Place, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        vet_function(method)
        namespace = Globals(functools.partial(self._read_global, place, method))
        watched = types.FunctionType(method.__code__, namespace, None, method.__defaults__, method.__closure__)
        watched.__kwdefaults__ = method.__kwdefaults__
        result = watched(ModuleStandIn(self, place), *args, **kwargs)
        if tests_a_variable_for_none(method.__code__) and not all(map(_is_never_none, self.graph.nodes)):
            raise Unfusable(f"{method.__name__} tests for None where a traced value might be None")
        return result

    def _read_global(self, place: Place, method: types.FunctionType, name: str) -> Any:
        if name in method.__globals__:
            source = f"{self.constants[method.__globals__]}.get({name!r})"
            return self._admit_global(source, name, method.__globals__[name], fixed=False)
        builtin = getattr(builtins, name)
        if builtin is super:
            return StandIn(call=lambda: StandIn(read=functools.partial(self._read_inherited, place, method)))
        if builtin is getattr:
            return StandIn(call=lambda owner, attribute: getattr(owner, attribute))
        if builtin not in _PURE_BUILTINS:
            raise Unfusable(f"it uses {name}")
        recorded = self._recorded(builtin)
        return StandIn(call=lambda *a, **k: (recorded if any(type(v) is Symbol for v in a) else builtin)(*a, **k))

    def _admit_global(self, source: str, name: str, value: Any, fixed: bool) -> Any:
        if isinstance(value, types.ModuleType):
            self._guard(source, value)
            fixed = value.__name__ in ("torch", "math")  # torch.float32, math.pi
            return StandIn(
                read=lambda inner: self._admit_global(
                    f"{self.constants[value]}.{inner}", f"{name}.{inner}", getattr(value, inner), fixed
                )
            )
        if fixed and is_constant(value):
            return value
        if not (inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.isclass(value)):
            raise Unfusable(f"it reads the global {name}")
        self._guard(source, value)
        return self._recorded(value)

    def _read_inherited(self, place: Place, method: types.FunctionType, name: str) -> StandIn:
        """`super().name`, which the real `super` would run unwatched."""
        bases = original_class(place.module).__mro__
        (defining_class,) = (cell.cell_contents for cell in method.__closure__ or ())
        owner = next(base for base in bases[bases.index(defining_class) + 1 :] if name in vars(base))
        return StandIn(call=functools.partial(self._run_method, place, owner, name))

    def _recorded(self, function: Callable[..., Any]) -> StandIn:
        def record(*args: Any, **kwargs: Any) -> fx.Proxy:
            if not _is_standard_function(function):
                _refuse_containers(args, kwargs)
            return self.create_proxy("call_function", function, args, kwargs, name="call")

        return StandIn(call=record)


def _refuse_containers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The graph builds a list or dict afresh for each use, and so would lose a change made by the callee."""
    leaves = tree_leaves((*args, *kwargs.values()), is_leaf=lambda value: type(value) is not tuple)
    if any(type(leaf) in (list, dict) for leaf in leaves):
        raise Unfusable("it passes on a list or dict, which the callee might change")


def _is_never_none(node: fx.Node) -> bool:
    return is_standard(node) and node.target is not operator.getitem
