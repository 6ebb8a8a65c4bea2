"""Store what users can store, each thing with the results that it gave: `python tests/stored/store.py RELEASE`.

Run it once for each release, with that release's source and tests/support on PYTHONPATH.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from stored_models import Block, TransformerBlock
from torch import nn

import eaves
import eaves.distributed
import eaves.nn

WIDTH = 4
rng = np.random.default_rng(0)
torch.manual_seed(0)


def numbers(*shape):
    return rng.standard_normal(shape)


def module(model, *shape, is_fused=False, others=()):
    model, x = model.double(), torch.from_numpy(numbers(*shape))
    model(x, *others)  # The running statistics move away from their defaults.
    stored = {"pickle": pickle.dumps(model), "state_dict": copy.deepcopy(model.state_dict()), "x": x, "others": others}
    outputs = {"training": model(x, *others).detach(), "inference": model.eval()(x, *others).detach()}
    return stored | outputs | {"is_fused": is_fused}


def modules():
    def stem(activation):
        return nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH), activation

    image = 3, WIDTH, 2, 3
    others = nn.LocalResponseNorm(2), nn.Softmax(1), nn.LogSoftmax(2)
    return {
        "Softmax": module(eaves.nn.Softmax(1), *image),
        "LogSoftmax": module(eaves.nn.LogSoftmax(1), *image),
        "LocalResponseNorm": module(eaves.nn.LocalResponseNorm(2, 0.5), *image),
        "BatchNorm1d": module(eaves.nn.BatchNorm1d(WIDTH, momentum=None), 5, WIDTH),
        "BatchNorm2d": module(eaves.nn.BatchNorm2d(WIDTH), *image),
        "BatchNorm3d": module(eaves.nn.BatchNorm3d(WIDTH, affine=False), *image, 2),
        "SyncBatchNorm": module(eaves.nn.SyncBatchNorm(WIDTH), *image),
        "RowConv": module(eaves.nn.RowConv(WIDTH, 3, lookback=1, bias=True, activation="silu"), 2, 5, WIDTH),
        "GroupNorm": module(eaves.nn.GroupNorm(2, WIDTH), *image),
        "InstanceNorm1d": module(eaves.nn.InstanceNorm1d(WIDTH), 2, WIDTH, 5),
        "InstanceNorm2d": module(eaves.nn.InstanceNorm2d(WIDTH, affine=True), *image),
        "InstanceNorm3d": module(eaves.nn.InstanceNorm3d(WIDTH), *image, 2),
        "Conv1d": module(eaves.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), 2, WIDTH, 50),
        "Conv2d": module(eaves.nn.Conv2d(WIDTH, WIDTH, 3, 2, 1, groups=WIDTH), *image),
        "Conv3d": module(eaves.nn.Conv3d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), *image, 2),
        "LayerNorm": module(eaves.nn.LayerNorm(WIDTH), 2, 3, WIDTH),
        "RMSNorm": module(eaves.nn.RMSNorm(WIDTH), 2, 3, WIDTH),
        "CrossEntropyLoss": module(
            eaves.nn.CrossEntropyLoss(torch.rand(WIDTH), label_smoothing=0.1), 3, WIDTH, others=[torch.arange(3)]
        ),
        "converted group norm": module(
            eaves.nn.convert(nn.Sequential(nn.GroupNorm(2, WIDTH), nn.SiLU())), *image, is_fused=True
        ),
        "converted block": module(eaves.nn.convert(Block(WIDTH)), *image, is_fused=True),
        "converted transformer": module(
            eaves.nn.convert(nn.Sequential(TransformerBlock(WIDTH), nn.Softmax(1))), 2, 3, WIDTH
        ),
        "replayed block": module(eaves.nn.convert(Block(WIDTH), graph=True), *image, is_fused=True),
        "converted model": module(
            eaves.nn.convert(nn.Sequential(*stem(nn.SiLU()), Block(WIDTH), *others)), *image, is_fused=True
        ),
        "synchronized model": module(
            eaves.nn.convert(nn.Sequential(*stem(nn.ReLU())), sync=True), *image, is_fused=True
        ),
    }


def saved(shape, *arguments, norm="batch_norm", as_array=np.asarray, **options):
    x, dy = as_array(numbers(*shape)), as_array(numbers(*shape))
    _, state = getattr(eaves, norm)(x, *arguments, **options, return_saved=True)
    gradients = getattr(eaves, f"{norm}_backward")(dy, x, state)
    stored = {"pickle": pickle.dumps(state), "x": x, "dy": dy, "mean": state.mean, "var": state.var}
    return stored | {"norm": norm, "gradients": gradients._asdict()}


def saved_states():
    shape, affine = (3, WIDTH, 5), {"weight": numbers(WIDTH), "bias": numbers(WIDTH)}
    return {
        "bare": saved(shape),
        "relu": saved(shape, activation="relu", **affine),
        "relu and residual": saved(shape, activation="relu", residual=numbers(*shape), **affine),
        "silu and residual": saved(shape, activation="silu", residual=numbers(*shape), **affine),
        "frozen": saved(shape, numbers(WIDTH), numbers(WIDTH) ** 2, activation="relu", **affine),
        "lengths": saved(shape, lengths=[5, 2, 3], activation="silu"),
        "two channel axes": saved(shape, channel_axis=(1, 2)),
        "channels last": saved(shape, channel_axis=-1, activation="relu", residual=numbers(*shape)),
        "tensors": saved(shape, as_array=torch.from_numpy, activation="relu", residual=torch.randn(shape).double()),
        "group norm": saved(shape, 2, norm="group_norm", activation="silu", residual=numbers(*shape), **affine),
        "group norm on tensors": saved(shape, 2, norm="group_norm", as_array=torch.from_numpy, activation="relu"),
        "layer norm": saved(shape, WIDTH, axis=1, norm="layer_norm", activation="gelu_tanh", **affine),
        "RMS norm on tensors": saved(shape, 5, norm="rms_norm", as_array=torch.from_numpy),
    }


def saved_loss(loss, dy, **options):
    x = numbers(3, WIDTH)
    *_, state = getattr(eaves, loss)(x, [2, -100, 0], **options, return_saved=True)
    dx = getattr(eaves, f"{loss}_backward")(dy, x, state)
    return {"pickle": pickle.dumps(state), "x": x, "dy": dy, "dx": dx}


def saved_losses():
    return {
        "cross_entropy": saved_loss("cross_entropy", 2.0, weight=numbers(WIDTH) ** 2, label_smoothing=0.1, softcap=3.0),
        "log_prob": saved_loss("log_prob", numbers(3), scale=0.7, return_entropy=True),
    }


def stream(pushes, **options):
    running = eaves.RowConvStream(numbers(3, WIDTH), **options)
    for shape in pushes:
        running.push(numbers(*shape))
    chunk = numbers(*(pushes[-1] if pushes else (4, WIDTH)))
    return {"pickle": pickle.dumps(running), "chunk": chunk, "pushed": running.push(chunk), "flushed": running.flush()}


def streams():
    return {
        "new": stream([], lookback=1),
        "running": stream([(4, WIDTH)], lookback=0, bias=numbers(WIDTH), activation="silu"),
        "batched": stream([(2, 1, WIDTH)], lookback=1),
    }


def results():
    x, image = numbers(5, WIDTH), numbers(2, WIDTH, 3, 3)
    found = {
        "batch_norm": eaves.batch_norm_backward(x, x, eaves.batch_norm(x, return_saved=True)[1]),
        "row_conv": eaves.row_conv_backward(x, x, numbers(3, WIDTH), lookback=1),
        "layer_norm": eaves.layer_norm_backward(x, x, eaves.layer_norm(x, WIDTH, x[0], return_saved=True)[1]),
        "depthwise_conv": eaves.depthwise_conv_backward(image, image, numbers(WIDTH, 1, 3, 3), padding=1),
    }
    return {name: {"pickle": pickle.dumps(result), "fields": result._asdict()} for name, result in found.items()}


def references():
    packages = eaves, eaves.nn, eaves.distributed
    return {f"{p.__name__}:{name}": pickle.dumps(getattr(p, name)) for p in packages for name in p.__all__}


if __name__ == "__main__":
    kinds = modules, saved_states, saved_losses, streams, results, references
    Path(__file__).with_name(f"{sys.argv[1]}.pickle").write_bytes(pickle.dumps({k.__name__: k() for k in kinds}))
