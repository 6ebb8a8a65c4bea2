"""The operator tests that the installed `onnx` package generates."""

from importlib import import_module

import numpy as np
import pytest

import eaves

onnx = pytest.importorskip("onnx")


def softmax(backend, x, axis=-1):
    return [backend.get(eaves.softmax(backend.put(x), axis))]


def log_softmax(backend, x, axis=-1):
    return [backend.get(eaves.log_softmax(backend.put(x), axis))]


def cross_entropy(backend, x, target, weight=None, reduction=b"mean", ignore_index=-100):
    options = {"weight": backend.put(weight), "reduction": reduction.decode(), "ignore_index": ignore_index}
    loss = eaves.cross_entropy(backend.put(x), backend.put(target), 1, **options)
    return [backend.get(loss).astype(x.dtype), *log_softmax(backend, x, 1)]


def lrn(backend, x, size, alpha=1e-4, beta=0.75, bias=1.0):
    return [backend.get(eaves.lrn(backend.put(x), size, alpha, beta, bias))]


def batch_norm(backend, x, weight, bias, mean, var, epsilon=1e-5, momentum=0.9, training_mode=0):
    held = [backend.put(array) for array in (x, mean, var, weight, bias)]
    y, saved = eaves.batch_norm(*held, bool(training_mode), 1 - momentum, epsilon, return_saved=True)
    if not training_mode:
        return [backend.get(y)]
    # ONNX's running variance takes the biased one.
    return [backend.get(y), backend.get(held[1]), momentum * var + (1 - momentum) * backend.get(saved.var)]


def group_norm(backend, x, weight, bias, num_groups=None, epsilon=1e-5):
    groups = x.shape[1] if num_groups is None else num_groups
    return [backend.get(eaves.group_norm(backend.put(x), groups, backend.put(weight), backend.put(bias), epsilon))]


def layer_norm(backend, x, weight, bias, axis=-1, epsilon=1e-5):
    held = backend.put(x), x.shape[axis:], backend.put(weight), backend.put(bias)
    y, saved = eaves.layer_norm(*held, epsilon, return_saved=True)
    mean, var = (np.expand_dims(backend.get(each), tuple(range(-weight.ndim, 0))) for each in (saved.mean, saved.var))
    return [backend.get(y), mean, 1 / np.sqrt(var + epsilon)]


def rms_norm(backend, x, weight, axis=-1, epsilon=1e-5):
    return [backend.get(eaves.rms_norm(backend.put(x), x.shape[axis:], backend.put(weight), epsilon))]


def causal_conv(backend, x, weight, bias=None, state=None, activation=b"none", dilation=1):
    lookback = (weight.shape[2] - 1) * dilation
    taps = np.zeros((*weight.shape[:2], lookback + 1), weight.dtype)
    taps[..., ::dilation] = weight
    results = eaves.row_conv(
        backend.put(x.swapaxes(1, 2)),
        backend.put(taps),
        lookback=lookback,
        bias=backend.put(bias),
        activation=None if activation == b"none" else "silu",
        state=None if state is None else backend.put(state.swapaxes(1, 2)),
        return_state=True,
    )
    return [backend.get(result).swapaxes(1, 2) for result in results]


OPERATORS = {
    "Softmax": ("softmax", softmax),
    "LogSoftmax": ("logsoftmax", log_softmax),
    "SoftmaxCrossEntropyLoss": ("softmax_cross_entropy_loss", cross_entropy),
    "LRN": ("lrn", lrn),
    "BatchNormalization": ("batch_normalization", batch_norm),
    "GroupNormalization": ("groupnormalization", group_norm),
    "InstanceNormalization": ("instance_normalization", group_norm),
    "LayerNormalization": ("layernormalization", layer_norm),
    "RMSNormalization": ("rmsnormalization", rms_norm),
    "CausalConvWithState": ("causal_conv_with_state", causal_conv),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_operator(backend, operator):
    module, run = OPERATORS[operator]
    import_module(f"onnx.backend.test.case.node.{module}")
    generated = import_module("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in generated if [node.op_type for node in case.model.graph.node] == [operator]]
    assert cases
    for case in cases:
        (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        given = iter(inputs)
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        results = run(backend, *(next(given) if name else None for name in node.input), **attributes)
        for result, expected in zip(results[: len(node.output)], outputs, strict=True):
            np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name, strict=True)
