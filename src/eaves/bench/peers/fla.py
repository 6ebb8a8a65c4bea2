"""The decoding step of Flash Linear Attention, which is a Triton kernel."""

from eaves.bench.devices.base import Array
from eaves.bench.layers.conv1d import DecodeStep
from eaves.bench.trial import Contender, Trial


def contenders(trial: Trial) -> list[Contender]:
    layer, inputs = trial.layer, trial.inputs
    if not isinstance(layer, DecodeStep) or layer.shape[2] != 1 or layer.activation not in (None, "silu"):
        return []
    from fla.modules.causal_conv1d import causal_conv1d_update

    x, options = inputs["x"].squeeze(2), {"bias": inputs.get("bias"), "activation": layer.activation}

    def forward() -> Array:
        y, _ = causal_conv1d_update(x, inputs["conv_state"], weight=inputs["weight"], **options)
        return y.unsqueeze(2)

    return [Contender(forward)]
