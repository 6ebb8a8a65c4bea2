"""Count how many norms `convert` fuses in public vision, diffusion and medical models.

    python tools/census.py                    # every model
    python tools/census.py 'timm/*' --check   # some, with their results compared too

A norm counts if, in a training step of the original model, its only consumer is an activation, or an add whose only
consumer is one. It is fused if an operator of Eaves takes that activation in the converted model. Both numbers come
from the operators that really run, and not from `summary`. The exit status is 1 if under 95% are fused, or if a
result differs.
"""

import argparse
import copy
import sys
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any, NamedTuple

import torch
from census_models import MODELS
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import eaves.nn

GOAL = 0.95

_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "native_group_norm")
# Those that Eaves has no kernel for count too, as misses.
_ACTIVATIONS = ("relu", "hardtanh", "silu", "hardswish", "leaky_relu", "gelu", "_prelu_kernel", "elu", "mish", "celu")


@dataclass(eq=False)
class _Step:
    """One operator that ran, and those that took its first result."""

    name: str
    consumers: list["_Step"] = field(default_factory=list)

    def next_if(self, *names: str) -> "_Step | None":
        return self.consumers[0] if len(self.consumers) == 1 and self.consumers[0].name in names else None


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.norms: list[_Step] = []
        self.fused = 0
        self._makers: dict[int, tuple[Tensor, _Step]] = {}
        self._is_in_frozen_norm = False
        self._frozen = [module for module in model.modules() if "FrozenBatchNorm" in type(module).__name__]

    def watch_frozen_norms(self) -> None:
        """Such a norm is a multiply and then an add, which only the module that runs them can identify."""
        for module in self._frozen:
            module.register_forward_pre_hook(lambda *_: setattr(self, "_is_in_frozen_norm", True))

    def following_activations(self) -> Counter[str]:
        """The activations that follow a norm. Two norms into one add make one."""
        following = {(norm.next_if("add") or norm).next_if(*_ACTIVATIONS) for norm in self.norms}
        return Counter(step.name for step in following if step is not None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        step = _Step(operator.__name__.split(".")[0].removesuffix("_"))
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if step.name == "detach":
            return result
        if step.name == "view" and id(args[0]) in self._makers:
            # PyTorch's instance norm is a batch norm, and then a view that gives it its shape back.
            _, maker = self._makers[id(args[0])]
            if maker.name in _NORMS and args[0].shape[0] == 1 and args[0].ndim == result.ndim:
                self._makers[id(result)] = result, maker
                return result
        if step.name == "add" and not (len(tensors) == 2 and tensors[0].shape == tensors[1].shape):
            step.name = "broadcast"
        ends_frozen_norm = self._is_in_frozen_norm and step.name == "broadcast" and len(tensors) == 2
        if step.name in _NORMS or ends_frozen_norm:
            self.norms.append(step)
            self._is_in_frozen_norm = False
        if operator.namespace == "eaves" and step.name in ("batch_norm", "batch_norm_training", "group_norm"):
            names = [argument.name for argument in operator._schema.arguments]
            if args[names.index("activation_name")] is not None:
                self.fused += 1
            elif args[names.index("residual")] is None:
                self.norms.append(step)
            else:
                step.name = "add"
                self.norms.append(_Step("batch_norm", [step]))
        for tensor in tensors:
            if id(tensor) in self._makers:
                _, maker = self._makers[id(tensor)]
                maker.consumers.append(step)
        for first in tree_leaves(result)[:1]:
            self._makers[id(first)] = first, step
        return result


class Count(NamedTuple):
    fused: int
    activations: Counter[str]

    @property
    def total(self) -> int:
        return self.activations.total()


def count(name: str) -> Count:
    """Build a model of `MODELS`, and run one training forward of it before and after `convert`."""
    torch.manual_seed(0)
    original, call = MODELS[name]()
    converted = eaves.nn.convert(copy.deepcopy(original.train()))
    before, after = _Recorder(original), _Recorder(converted)
    before.watch_frozen_norms()
    for recorder, model in ((before, original), (after, converted)):
        torch.manual_seed(1)
        with torch.no_grad(), recorder:
            call(model)
    # Eaves also fuses sums of more than two terms, which are not counted and must not make up for a miss.
    activations = before.following_activations()
    return Count(min(after.fused, activations.total() - after.following_activations().total()), activations)


def check(name: str) -> None:
    """Raise `AssertionError` unless outputs, gradients and running statistics are those of the original, in float64."""
    torch.manual_seed(0)
    original, call = MODELS[name]()
    original.double()
    for buffer_name, tensor in original.state_dict().items():
        # Many models start their last norms at a weight of 0, where a mistake could hide.
        if tensor.is_floating_point() and tensor.ndim == 1 and buffer_name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.0)
    results = []
    for model in (original, eaves.nn.convert(copy.deepcopy(original))):
        torch.manual_seed(1)
        outputs = [each for each in tree_leaves(call(model.train())) if torch.is_tensor(each) and each.requires_grad]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        loss = sum(output.sin().sum() for output in outputs)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        results.append({"outputs": outputs, "gradients": gradients, "state": list(model.state_dict().values())})
    expected, found = results
    for part, tensors in expected.items():
        scale = max(float(tensor.detach().abs().max()) for tensor in tensors if tensor.numel())
        torch.testing.assert_close(found[part], tensors, rtol=1e-7, atol=1e-8 * scale)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of models, as library/model")
    parser.add_argument("--check", action="store_true", help="also compare each model's results")
    options = parser.parse_args()
    names = [name for name in MODELS if any(fnmatch(name, pattern) for pattern in options.patterns)]
    if not names:
        parser.error(f"no model matches {' '.join(options.patterns)}")

    fused: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for name in names:
        found = count(name)
        if options.check:
            check(name)
        print(f"{name:48}{found.fused:5} of {found.total:4}  {', '.join(found.activations)}", flush=True)
        for group in (name.split("/")[0], "all"):
            fused[group] += found.fused
            totals[group] += found.total
    for group in sorted(totals, key="all".__eq__):
        print(f"{group:48}{fused[group]:5} of {totals[group]:4}  {fused[group] / max(totals[group], 1):.1%}")
    return int(fused["all"] < GOAL * totals["all"])


if __name__ == "__main__":
    sys.exit(main())
