"""Accelerate's hooks, which put a function of their own in the place of a module's `forward`."""

from typing import Any

from torch import nn


def forward_called(module: nn.Module) -> Any:
    """The `forward` that a call of the module comes to. A hook calls the one that it has put aside."""
    state = vars(module)
    return (
        state["_old_forward"] if "_hf_hook" in state and "_old_forward" in state else getattr(module, "forward", None)
    )
