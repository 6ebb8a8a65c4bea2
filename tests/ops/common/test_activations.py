"""The forms of each activation agree with each other, and with PyTorch."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from eaves.ops.common import activations, normal
from eaves.ops.common.activations import ACTIVATIONS, Keeps, lookup
from eaves.runtime.accuracy import Expected, assert_close

EVERY = [*filter(None, ACTIVATIONS.values()), lookup(("leaky_relu", -2.5))]
Z = np.concatenate([np.arange(-8, 8.5, 0.5), np.random.default_rng(0).normal(0, 3, 100)])


@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_the_definition_and_the_pytorch_form_match_autograd(activation):
    torch = pytest.importorskip("torch")
    z, dy = torch.tensor(Z, requires_grad=True), np.cos(Z)
    options = {"leaky_relu": {"negative_slope": activation.slope}, "gelu_tanh": {"approximate": "tanh"}}
    if activation is activations.QUICK_GELU:
        y = z * torch.sigmoid(1.702 * z)
    else:
        y = getattr(torch.nn.functional, activation.name.removesuffix("_tanh"))(z, **options.get(activation.name, {}))
    (dz,) = torch.autograd.grad(y, z, torch.tensor(dy))

    expected_y = Expected(activation.reference.forward(np, Z, activation.slope), np.abs(Z))
    expected_dz = activation.reference.backward(np, dy, Z, activation.slope)
    assert_close(y.detach(), expected_y)
    assert_close(dz, expected_dz)
    assert_close(activation.pytorch.forward(torch, z.detach(), activation.slope), expected_y)
    assert_close(activation.pytorch.backward(torch, torch.tensor(dy), z.detach(), activation.slope), expected_dz)


@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_a_record_lists_its_steps_and_says_if_a_bit_is_enough(activation):
    def gradient(z):
        return activation.reference.backward(np, np.ones_like(z), z, activation.slope).value

    assert tuple(Z[np.abs(gradient(Z + 1e-9) - gradient(Z - 1e-9)) > 1e-6]) == activation.steps
    assert (set(gradient(Z)) == {1, *gradient(np.array([-1.0]))}) == (activation.keeps is Keeps.MASK)


@pytest.mark.parametrize("activation", [activations.GELU_TANH, activations.QUICK_GELU], ids=str)
def test_the_pytorch_form_of_an_approximate_gelu_does_not_overflow(activation):
    torch = pytest.importorskip("torch")
    z, form = torch.tensor([-3e38, 3e38]), activation.pytorch
    assert form.forward(torch, z, 0.0).tolist() == z.relu().tolist()
    assert form.backward(torch, torch.ones(2), z, 0.0).tolist() == [0, 1]


def test_the_c_form_of_gelu_has_the_fitted_coefficients():
    text = Path(activations.__file__).with_suffix(".cl").read_text()
    written = re.search(r"coefficients\[\] = \{(.*)\}", text)[1].replace("f", "").split(",")
    np.testing.assert_allclose([float(number) for number in written], normal.tail_coefficients(4), rtol=1e-8)


def test_names_and_slopes():
    assert lookup("swish") is lookup("silu")
    assert lookup("leaky_relu") == lookup(("leaky_relu", 0.01)) != lookup(("leaky_relu", 0.2))
    assert pickle.loads(pickle.dumps(lookup(("leaky_relu", 0.2)))).slope == 0.2


@pytest.mark.parametrize(
    "argument",
    [
        "tanh",
        "quick_gelu",
        "ReLU",
        1,
        (),
        ("relu", 0.1),
        ("leaky_relu",),
        ("leaky_relu", np.nan),
        ("leaky_relu", np.inf),
    ],
    ids=str,
)
def test_anything_else_is_refused(argument):
    with pytest.raises(ValueError, match="activation"):
        lookup(argument)
