"""`LayerNorm` and `RMSNorm` match their namesakes, and take the add before them."""

import pytest

import eaves

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

MODULES = [
    ("LayerNorm", {"normalized_shape": 6}),
    ("LayerNorm", {"normalized_shape": (4, 6), "bias": False, "eps": 0.1}),
    ("RMSNorm", {"normalized_shape": 6}),
    ("RMSNorm", {"normalized_shape": [6], "elementwise_affine": False, "eps": 0.1}),
]


def pair(name, device, **options):
    torch.manual_seed(0)
    theirs, ours = (getattr(library, name)(**options, device=device) for library in (nn, eaves.nn))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)], ids=str)
@pytest.mark.parametrize(("name", "options"), MODULES, ids=str)
def test_values_strides_and_gradients_are_the_namesakes(torch_backend, name, options, order):
    ours, theirs = pair(name, torch_backend.device, **options)
    x = torch.randn(2, 3, 4, 6, device=torch_backend.device).permute(order).contiguous()
    x = x.permute([order.index(axis) for axis in range(4)]).requires_grad_()
    with eaves.explain() as launches:
        results = [module(x) for module in (ours, theirs)]
    assert launches
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(*results, check_stride=True)
    modules = zip((ours, theirs), results, strict=True)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, *module.parameters()], x.cos()) for module, y in modules))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_the_add_the_activation_and_the_type(name, is_subclass):
    class Subclass(torch.Tensor):
        """The namesake takes it."""

    ours, theirs = pair(name, "cpu", normalized_shape=6)
    x, skip = torch.randn(2, 3, 6)
    held = x.as_subclass(Subclass) if is_subclass else x
    with eaves.explain() as launches:
        found = ours(held, skip=skip, activation="relu", dtype=torch.float16, return_sum=True)
    assert len(launches) == (0 if is_subclass else 1)
    expected = theirs(x + skip).relu().half(), x + skip
    torch.testing.assert_close([each.as_subclass(torch.Tensor) for each in found], list(expected))


def test_fx_traces_a_model_that_holds_one():
    model, x = nn.Sequential(eaves.nn.LayerNorm(6), eaves.nn.RMSNorm(6)), torch.randn(2, 6)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_wrong_shape_gets_the_namesakes_error():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        eaves.nn.LayerNorm(6)(torch.randn(2, 5))
