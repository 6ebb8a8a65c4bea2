from functools import partial

import pytest
from backends import bfloat16, random

import eaves
from eaves.ops.lrn import reference
from eaves.runtime.accuracy import assert_close

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402

CALLS = [
    {"size": 4},
    {"size": (2, 0), "region": "within", "beta": 0.6},
    {"size": 3, "channel_axis": -1, "return_scale": True},
]


@pytest.mark.parametrize("options", CALLS, ids=["across", "within", "scale"])
def test_first_and_second_derivatives(torch_backend, options):
    x = torch_backend.put(random((1, 5, 2, 3), "f8")).clone().requires_grad_()
    function = partial(eaves.lrn, alpha=1.5, **options)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)


def test_gradients_of_both_results_add_up(torch_backend):
    x = torch_backend.put(random((2, 9, 3), "f8")).clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: torch.mul(*eaves.lrn(x, 4, 1.5, return_scale=True)), x)


def test_training_keeps_only_x(torch_backend):
    x, dy = random((4, 20, 30), bfloat16), random((4, 20, 30), bfloat16, seed=1)
    held = torch_backend.put(x).requires_grad_()
    y, _ = eaves.lrn(held, 5, 1.0, return_scale=True)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [held.data_ptr()]
    with eaves.explain() as launches:
        y.backward(torch_backend.put(dy))
    assert len(launches) == 1
    assert_close(torch_backend.get(held.grad), reference.lrn_backward(dy, x, 5, 1.0))


@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 7, 3, 5)])
@pytest.mark.parametrize("size", [4, 5])
def test_matches_pytorch_in_and_out_of_autocast(torch_backend, shape, size):
    x, window = torch_backend.put(random(shape)), (size // 2, (size - 1) // 2)
    theirs = torch.nn.functional.local_response_norm
    torch.testing.assert_close(eaves.lrn(x, window, 1.0), theirs(x, size, 1.0))
    with torch.autocast(x.device.type, torch.bfloat16):
        assert eaves.lrn(x.bfloat16(), window).dtype == theirs(x.bfloat16(), size).dtype


@pytest.mark.parametrize("size", [1, 6, (0, 7), 23, 10**12])
@pytest.mark.parametrize("region", ["across", "within"])
def test_plain_form_matches_the_definition(torch_backend, size, region):
    x, dy = random((2, 2, 19, 5, 18)), random((2, 2, 19, 5, 18), seed=1)
    x[0, 0, 3, 2, 4] = 1e9
    options = {"size": size, "alpha": 30.0, "region": region}
    y = torch.vmap(partial(eaves.lrn, **options))(torch_backend.put(x))
    dx = torch.vmap(partial(eaves.lrn_backward, **options))(torch_backend.put(dy), torch_backend.put(x))
    assert_close(torch_backend.get(y[0]), reference.lrn(x[0], **options))
    assert_close(torch_backend.get(dx[0]), reference.lrn_backward(dy[0], x[0], **options))


def test_out_is_refused_while_recording(torch_backend):
    x = torch_backend.put(random((2, 3))).requires_grad_()
    for call in (partial(eaves.lrn, x), partial(eaves.lrn_backward, x.detach(), x)):
        with pytest.raises(ValueError, match="autograd is recording"):
            call(out=torch.empty_like(x))


def test_opcheck(torch_backend):
    x = torch_backend.put(random((2, 6, 3, 4))).contiguous(memory_format=torch.channels_last)
    x.requires_grad_()

    def calls():
        eaves.lrn(x, 4, 1.0).sum().backward()
        eaves.lrn(x, 4, 1.0, return_scale=True)

    assert opcheck(calls) == ["lrn", "lrn_backward", "lrn"]


def test_compiles_to_our_kernels(torch_backend):
    compiled = torch.compile(lambda x: eaves.lrn(x, 5, 1.0).sum(), fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (2, 3):
        x = torch_backend.put(random((batch, 9, 20))).clone().requires_grad_()
        with eaves.explain() as launches:
            (ours,) = torch.autograd.grad(compiled(x), x)
        assert len(launches) == 2
        theirs = torch.nn.functional.local_response_norm(x, 5, 1.0)
        torch.testing.assert_close(ours, torch.autograd.grad(theirs.sum(), x)[0])


def test_compiles_with_out(torch_backend):
    def both(x, y, dx):
        eaves.lrn_backward(x, x, 5, 1.0, out=dx)
        return eaves.lrn(x, 5, 1.0, out=y, return_scale=True)[1]

    x = random((2, 9, 20))
    held, y, dx = (torch_backend.put(x).clone() for _ in range(3))
    scale = torch.compile(both, fullgraph=True, backend="aot_eager")(held, y, dx)
    expected = *reference.lrn(x, 5, 1.0, return_scale=True), reference.lrn_backward(x, x, 5, 1.0)
    for result, wanted in zip((y, scale, dx), expected, strict=True):
        assert_close(torch_backend.get(result), wanted)
