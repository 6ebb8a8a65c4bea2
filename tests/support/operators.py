"""PyTorch's own checks of the operators that a function calls."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "eaves":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def opcheck(function, *, with_autograd=True):
    """Check the schema and the fake results of each operator that the function calls, and return their names.

    An operator that is called with a tensor that needs a gradient is also checked under autograd and the compiler.
    """
    with _Calls() as mode:
        function()
    for operator, args in mode.calls:
        name = operator.name().removeprefix("eaves::")
        has_gradient = with_autograd and name in (
            "batch_norm",
            "batch_norm_training",
            "depthwise_conv",
            "group_norm",
            "layer_norm",
            "linear_loss",
            "loss",
            "lrn",
            "row_conv",
            "softmax",
        )
        args = [_leaf(each, has_gradient) if torch.is_tensor(each) else each for each in args]
        if any(torch.is_tensor(each) and each.requires_grad for each in args):
            torch.library.opcheck(operator, args)
        else:
            torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))
    return [operator.name().removeprefix("eaves::") for operator, _ in mode.calls]


def _leaf(tensor, may_need_gradient):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and may_need_gradient)
