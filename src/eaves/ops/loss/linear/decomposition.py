"""The same losses with all the logits at once, for export, transforms, second derivatives and other devices."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from eaves.ops.loss import decomposition, op
from eaves.ops.loss.linear.blocks import first_largest
from eaves.ops.loss.linear.problem import Gradients, Tensors
from eaves.ops.loss.linear.results import in_own_types
from eaves.runtime.signature import Call, fields_of


def _operands(call: Call) -> list[Any]:
    """x, the weight and the bias in the type of the logits."""
    given = call.x, call.linear_weight, call.linear_bias
    return [None if each is None else each.to(call.settings.logits_type) for each in given]


def forward(call: Call) -> tuple[Tensor | None, ...]:
    logits, options = functional.linear(*_operands(call)), call.settings.loss
    y, entropy, *_ = op.FORWARD.call((logits, call.target, call.weight), (options, False, False))
    argmax = first_largest(logits, call.target.long(), options.ignore_index) if call.settings.returns_argmax else None
    return y, entropy, argmax, None, None, None, None


def backward(call: Call) -> tuple[Tensor | None, ...]:
    x, weight, bias = _operands(call)
    logits, dentropy = functional.linear(x, weight, bias), getattr(call, "dentropy", None)
    operands = logits, call.target, call.weight, None, call.dy, dentropy, None
    dlogits = decomposition.backward(op.BACKWARD.signature.call_type(*operands, call.settings.loss))
    rows = dlogits.reshape(call.target.numel(), len(weight))
    gradients = Gradients(
        dlogits @ weight if call.wanted.x else None,
        rows.T @ x.reshape(len(rows), x.shape[-1]) if call.wanted.linear_weight else None,
        rows.sum(0) if call.wanted.linear_bias else None,
    )
    return in_own_types(gradients, fields_of(call, Tensors))
