"""Reads what Eaves has pickled. This is the one home of migrations.

A pickle names each class and function by its module. Importing Eaves makes the names that earlier releases stored
resolve again, so plain `pickle.load` and `torch.load` open their files. Nothing here imports PyTorch.
"""

import copyreg
import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from eaves.ops.common.norm import Gradients
from eaves.ops.depthwise_conv.op import DepthwiseGradients
from eaves.ops.layer_norm.op import LayerNormGradients
from eaves.ops.row_conv.op import RowConvGradients
from eaves.runtime import dtypes
from eaves.runtime.saved import VERSION, Saved
from eaves.runtime.view import contiguous_strides, memory_order

State = dict[str, Any]


def load_saved(state: State) -> Saved:
    """The `saved` of a backward function, from the plain values that `Saved.__reduce__` gives."""
    if state["version"] > VERSION:
        raise ValueError(f"this saved has version {state['version']}, and needs a later release of Eaves")
    return resolve_name(_SAVED_TYPES[state["operation"]])._from_state(state)


_SAVED_TYPES = {
    "batch_norm_backward": "eaves.ops.batch_norm.op:BatchNormSaved",
    "batch_norm_over_ranks_backward": "eaves.distributed.normalization:BatchNormSaved",
    "group_norm_backward": "eaves.ops.group_norm.op:GroupNormSaved",
    "layer_norm_backward": "eaves.ops.layer_norm.op:LayerNormSaved",
    "loss_backward": "eaves.ops.loss.op:LossSaved",
}
"""By the name of the backward operation. Importing the module declares that operation."""


def load_gradients(name: str, *gradients: Any) -> Any:
    """The named tuple that a backward function returned."""
    return _GRADIENT_TYPES[name](*gradients)


_GRADIENT_TYPES = {
    "norm": Gradients,
    "layer_norm": LayerNormGradients,
    "row_conv": RowConvGradients,
    "depthwise_conv": DepthwiseGradients,
}
for _name, _type in _GRADIENT_TYPES.items():
    copyreg.pickle(_type, partial(lambda name, gradients: (load_gradients, (name, *gradients)), _name))


# Releases 0.1 and 0.2 pickled `saved` as its attributes, which were named tuples of private modules.


class _Tuple(tuple[Any, ...]):
    """Stands for a named tuple that no longer exists."""

    def __new__(cls, *fields: Any) -> "_Tuple":
        return super().__new__(cls, fields)


class _OldSaved:
    """Becomes today's `saved` as soon as pickle hands it its attributes."""

    def __setstate__(self, attributes: State) -> None:
        saved: Any = load_saved({"version": 1, **self.migrated(attributes)})
        self.__dict__, self.__class__ = vars(saved), type(saved)

    def migrated(self, attributes: State) -> State:
        raise NotImplementedError


class _OldBatchNormSaved(_OldSaved):
    def migrated(self, attributes: State) -> State:
        shape, strides, axes, activation, uses_batch = attributes["_context"]
        strides = contiguous_strides([2] * len(shape), memory_order(shape, strides))
        options = {"strides": strides, "axes": axes, "uses_batch": uses_batch, "summarises": False}
        operands = {name: attributes[f"_{name}"] for name in ("statistics", "mask", "residual", "lengths", "exchange")}
        is_synchronized = uses_batch and operands["exchange"] is not None
        operation = "batch_norm_over_ranks_backward" if is_synchronized else "batch_norm_backward"
        return _norm_state(operation, operands, options, shape, activation, attributes["_had"])


class _OldGroupNormSaved(_OldSaved):
    def migrated(self, attributes: State) -> State:
        groups, axis, activation = attributes["_options"]
        options = {"groups": groups, "axis": axis, "dtype": _type_name(attributes["_dtype"])}
        operands = {name: attributes[f"_{name}"] for name in ("statistics", "residual", "eps")}
        shape, had = attributes["_shape"], attributes["_had"]
        return _norm_state("group_norm_backward", operands, options, shape, activation, had)


class _OldLossSaved(_OldSaved):
    def migrated(self, attributes: State) -> State:
        operands = {name: attributes[f"_{name}"] for name in ("statistics", "target", "weight")}
        state = {"operation": "loss_backward", "operands": operands, "options": attributes["_options"]._asdict()}
        return state | {"shape": attributes["_shape"], "given": ()}


def _norm_state(operation: str, operands: State, options: State, shape: Any, activation: Any, had: Any) -> State:
    # Release 0.1 stored the activation's name, and release 0.2 its record.
    name, slope = getattr(activation, "name", activation), getattr(activation, "slope", 0.0)
    _, weight, bias, has_residual = had
    options |= {"activation_name": name, "activation_slope": slope, "wanted_x": True, "wanted_residual": has_residual}
    for key, parameter in (("wanted_weight", weight), ("wanted_bias", bias)):
        parameter_shape, dtype = parameter or (None, None)
        options |= {key: parameter is not None, f"{key}_shape": parameter_shape, f"{key}_dtype": _type_name(dtype)}
    given = ("residual",) if has_residual else ()
    return {"operation": operation, "operands": operands, "options": options, "shape": shape, "given": given}


def _type_name(dtype: Any) -> str | None:
    return None if dtype is None else dtypes.float_type("dtype", dtype).name


# Releases 0.1 and 0.2 pickled a converted block as its class and a recipe for deriving another. Their converted layers
# are modules of `eaves.nn`, which still load as they are.


def _new_old_block(block_class: type, recipe: str = "rewrite") -> Any:
    """An empty module, for pickle to fill."""
    if recipe in ("frozen", "stochastic_depth"):  # Its parent's rewritten code now knows such a layer by its class.
        return object.__new__(block_class)
    if recipe == "norm_act" and block_class.__name__ == "SyncBatchNormAct":
        return resolve_name("eaves.nn:_new_synchronized")(block_class)
    return resolve_name("eaves.nn:_new_block")(block_class, ["forward"])


def look_up_in_nn(name: str) -> Any:
    """The names that are gone from `eaves.nn`, which `import eaves` does not load."""
    return _look_up("eaves.nn", {"_new_derived": _new_old_block, "_new_fused_block": _new_old_block}, name)


def forget_old_marks(attributes: State) -> None:
    """Remove what `convert` of release 0.2 left among a module's attributes."""
    attributes.pop("_eaves_left_alone", None)
    given_loss = resolve_name("eaves.compat:causal_lm_loss")
    if attributes.pop("_eaves_gave_loss", False) and attributes.get("_loss_function") is given_loss:
        del attributes["_loss_function"]


def _moved(layer: str, *names: str) -> dict[str, Any]:
    return {name: f"eaves.ops.{layer}.op:{name}" for name in names}


_REMOVED_MODULES: dict[str, dict[str, Any]] = {
    "eaves.ops.batch_norm.api": _moved("batch_norm", "batch_norm", "batch_norm_backward", "batch_norm_saved"),
    "eaves.ops.batch_norm.calls": {"Gradients": Gradients, "Saved": _OldBatchNormSaved},
    "eaves.ops.batch_norm.saved": {"Saved": _OldBatchNormSaved},
    "eaves.ops.group_norm.api": _moved("group_norm", "group_norm", "group_norm_backward"),
    "eaves.ops.group_norm.saved": {"Saved": _OldGroupNormSaved},
    "eaves.ops.loss.api": _moved("loss", "cross_entropy", "cross_entropy_backward", "log_prob", "log_prob_backward"),
    "eaves.ops.loss.saved": {"Saved": _OldLossSaved},
    "eaves.ops.lrn.api": _moved("lrn", "lrn", "lrn_backward"),
    "eaves.ops.row_conv.api": _moved("row_conv", "row_conv", "row_conv_backward", "RowConvGradients"),
    "eaves.ops.softmax.api": _moved("softmax", "softmax", "softmax_backward", "log_softmax", "log_softmax_backward"),
}
"""For each module that is gone, what its names stand for: an object, or "module:name", which is imported on use."""

_REMOVED_NAMES: dict[str, dict[str, Any]] = {
    "eaves.ops.batch_norm.planner": {"Context": _Tuple},
    "eaves.ops.common.norm": {"Form": _Tuple},
}
"""The same for the names that are gone from a module which `import eaves` still loads."""


def _look_up(module: str, names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(names[name]) if isinstance(names[name], str) else names[name]


for _name, _names in (_REMOVED_MODULES | _REMOVED_NAMES).items():
    _module = sys.modules.setdefault(_name, ModuleType(_name)) if _name in _REMOVED_MODULES else import_module(_name)
    vars(_module)["__getattr__"] = partial(_look_up, _name, _names)
