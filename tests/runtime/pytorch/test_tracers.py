"""Export, torch.fx and DTensor get what an eager call gives, or an error that says what is wrong."""

import pytest
from calls import CALLS, SHAPE

import eaves

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

FUNCTIONS = {
    "softmax": lambda x: eaves.softmax(x, 1),
    "softmax of two axes": lambda x: eaves.softmax(x, (0, 2)),
    "softmax_backward": lambda x: eaves.softmax_backward(x.contiguous(), x),
    "cross_entropy_backward": lambda x: eaves.cross_entropy_backward(
        x.sum(), x, eaves.cross_entropy(x, x.argmin(1), 1, return_saved=True)[-1]
    ),
    "lrn": lambda x: eaves.lrn(x, 3),
    "lrn_backward": lambda x: eaves.lrn_backward(x.contiguous(), x, 3),
    "batch_norm": lambda x: eaves.batch_norm(x, residual=x.contiguous()),
    "frozen batch_norm": lambda x: eaves.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])),
    "group_norm": lambda x: eaves.group_norm(x, 1, residual=x.contiguous()),
    "layer_norm": lambda x: eaves.layer_norm(x, x.shape[1], axis=1, skip=x.contiguous(), return_sum=True)[1],
    "rms_norm": lambda x: eaves.rms_norm(x, x.shape[2], skip=x.contiguous()),
    "row_conv": lambda x: eaves.row_conv(x, x.new_ones(3, x.shape[2]), lookback=1),
    "row_conv_backward": lambda x: eaves.row_conv_backward(x, x, x.new_ones(3, x.shape[2]), lookback=1).dx,
}


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_exported_result_has_the_same_memory_order(name, order):
    class Viewed(nn.Module):
        def forward(self, x):
            return FUNCTIONS[name](x.permute(order)).permute([order.index(axis) for axis in range(3)]).view(-1)

    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(torch.export.export(Viewed(), (x,)).module()(x), Viewed()(x))


MODULES = {
    "RowConv": lambda: eaves.nn.RowConv(5, 3, lookback=2, bias=True, activation="silu"),
    "BatchNorm1d": lambda: eaves.nn.BatchNorm1d(4, momentum=None),
    "SyncBatchNorm": lambda: eaves.nn.SyncBatchNorm(4),
    "GroupNorm": lambda: eaves.nn.GroupNorm(2, 4),
    "LayerNorm": lambda: eaves.nn.LayerNorm(5),
    "RMSNorm": lambda: eaves.nn.RMSNorm(5),
    "Conv1d": lambda: eaves.nn.Conv1d(4, 4, 3, groups=4),
    "Conv2d": lambda: eaves.nn.Conv2d(3, 3, 3, groups=3),
    "Softmax": lambda: eaves.nn.Softmax(1),
    "LogSoftmax": lambda: eaves.nn.LogSoftmax(1),
    "LocalResponseNorm": lambda: eaves.nn.LocalResponseNorm(2),
}


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda module: module], ids=["child", "root"])
@pytest.mark.parametrize("name", MODULES)
def test_every_module_traces(name, wrap):
    model, x = wrap(MODULES[name]()), torch.randn(3, 4, 5)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("name", CALLS)
def test_a_function_says_that_it_cannot_be_traced(name):
    with pytest.raises(TypeError, match=r"x must .* Proxy"):
        torch.fx.symbolic_trace(
            lambda x: eaves.row_conv(x, [[1]], lookback=0) if name == "row_conv" else CALLS[name](x)
        )


@pytest.fixture
def distribute(tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: distribute_tensor(x, mesh, [Shard(0)])
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("function", [eaves.softmax, eaves.batch_norm])
def test_a_dtensor_gives_the_same_result_compiled_or_not(distribute, function):
    x = torch.randn(SHAPE)
    for form in (function, torch.compile(function, backend="aot_eager")):
        torch.testing.assert_close(form(distribute(x)).full_tensor(), function(x))


@pytest.mark.parametrize("name", ["batch_norm", "row_conv"])
def test_a_dtensor_beside_an_ordinary_array_is_refused(distribute, name):
    with pytest.raises(TypeError, match="x is a DTensor"):
        CALLS[name](distribute(torch.randn(SHAPE)))
