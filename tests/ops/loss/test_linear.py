"""The losses behind a linear layer, beside the same losses of all the logits."""

import math

import numpy as np
import pytest

import eaves

torch = pytest.importorskip("torch")

from operators import opcheck  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from eaves.ops.loss.linear import blocks, products  # noqa: E402

CLASSES, FEATURES = 13, 8
EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.1, "scale": 0.7, "softcap": 2.0}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def blocks_of(monkeypatch):
    return lambda rows: monkeypatch.setattr(blocks, "block_rows", lambda *_: rows)


@pytest.fixture
def head(device, blocks_of):
    """x, the weight, the bias and the targets. The 10 rows make two whole blocks and a part of one."""
    blocks_of(4)
    torch.manual_seed(0)
    shapes = (2, 5, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    return *leaves, torch.tensor([[0, -100, 4, 12, 7], [2, 2, 1, -100, 9]], device=device)


def fused(x, weight, bias, target, **options):
    function = eaves.linear_log_prob if "return_entropy" in options else eaves.linear_cross_entropy
    class_weight = {"weight": options.pop("class_weight")} if "class_weight" in options else {}
    return function(x, weight, target, linear_bias=bias, **class_weight, **options)


def unfused(x, weight, bias, target, **options):
    function = eaves.log_prob if "return_entropy" in options else eaves.cross_entropy
    class_weight = {"weight": options.pop("class_weight")} if "class_weight" in options else {}
    return function(functional.linear(x, weight, bias), target, -1, **class_weight, **options)


def step(function, *tensors, **options):
    """Each result has a gradient of its own."""
    results = function(*tensors, **options)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), leaves)


def in_type(head, dtype):
    return *(each.detach().to(dtype).requires_grad_() for each in head[:3]), head[3]


def leaf(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_values_and_gradients_are_pytorchs(head, reduction):
    def pytorch(x, weight, bias, target, class_weight, **options):
        return functional.cross_entropy(functional.linear(x, weight, bias).mT, target, class_weight, **options)

    options = {"class_weight": torch.rand(CLASSES).to(head[0]), "reduction": reduction, "label_smoothing": 0.2}
    with eaves.explain() as launches:
        found = step(fused, *head, **options)
    torch.testing.assert_close(found, step(pytorch, *head, **options), rtol=1e-12, atol=1e-12)
    assert sum(launch.kernel.endswith("backward") for launch in launches) == 3


@pytest.mark.parametrize("options", [EVERY_OPTION, {"return_entropy": True, "scale": 1.3}], ids=["loss", "log_prob"])
def test_every_option_and_both_derivatives(head, options):
    torch.testing.assert_close(step(fused, *head, **options), step(unfused, *head, **options), rtol=1e-12, atol=1e-12)
    *leaves, target = head
    assert torch.autograd.gradgradcheck(lambda *each: fused(*each, target, **options), leaves, fast_mode=True)


def test_the_entropy_alone_has_a_gradient(head):
    found, expected = (
        step(lambda *each, function=function: function(*each, return_entropy=True)[1], *head)
        for function in (fused, unfused)
    )
    torch.testing.assert_close(found, expected)


def test_each_row_has_its_own_dy(device):
    x, weight = leaf([[1], [2]], device), leaf([[1], [0]], device)
    loss = eaves.linear_cross_entropy(x, weight, [0, 1], reduction="none")
    loss.backward(torch.tensor([0.0, 3.0], device=device))
    expected = [0.3132617, 2.126928], [[0], [2.642391]], [[5.284783], [-5.284783]]
    torch.testing.assert_close([loss, x.grad, weight.grad], [torch.tensor(each, device=device) for each in expected])


@pytest.mark.parametrize("rows", [1, 2048])
def test_the_weights_gradient_is_summed_in_float32(device, blocks_of, rows):
    blocks_of(rows)
    weight = leaf([[0], [0]], device, torch.bfloat16)
    eaves.linear_cross_entropy(weight.new_ones(2048, 1), weight, [0] * 2048, reduction="sum").backward()
    assert weight.grad.tolist() == [[-1024], [1024]]


def test_autocast_does_not_round_the_gradient_of_a_float32_weight(device):
    weight = leaf([[0], [0]], device)
    with torch.autocast(weight.device.type, torch.bfloat16):
        loss = eaves.linear_cross_entropy(weight.new_ones(2049, 1), weight, [0] * 2049, reduction="sum")
    loss.backward()
    assert weight.grad.tolist() == [[-1024.5], [1024.5]]


@pytest.mark.parametrize("has_wide_addend", [False, True])
@pytest.mark.parametrize("has_wide_product", [False, True])
def test_a_half_product_is_not_rounded_before_it_is_added(device, has_wide_product, has_wide_addend, monkeypatch):
    monkeypatch.setattr(products, "_PART_ELEMENTS", 16)
    for name, is_kept in (("_has_wide_product", has_wide_product), ("_has_wide_addend", has_wide_addend)):
        if not is_kept:
            monkeypatch.setattr(products, name, lambda *_: False)
    left, right = (torch.randint(256, shape, device=device).bfloat16() for shape in ((8, 5), (8, 3)))
    total = torch.full((5, 3), math.nan, device=device)
    for is_first in (True, False):
        products.add_product(total, left.T, right, is_first=is_first)
    assert torch.equal(total.double(), 2 * left.double().T @ right.double())


@pytest.mark.parametrize(
    ("x", "weight", "dtype"),
    [([[1]], [[2**24], [2**24]], torch.float32), ([[16, 1]], [[16, 1], [16, 0]], torch.bfloat16)],
    ids=["large", "rounded"],
)
def test_logits_that_tie_as_the_unfused_ones_do(device, x, weight, dtype):
    loss = eaves.linear_cross_entropy(leaf(x, device, dtype), leaf(weight, device, dtype), [0])
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_under_autocast_types_and_values_are_the_unfused_ones(head, device, stored, reduction):
    def under_autocast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    found, expected = (
        step(under_autocast(each), *in_type(head, stored), reduction=reduction) for each in (fused, unfused)
    )
    torch.testing.assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-6 * theirs.abs().max().item())


def test_a_loss_scaler_keeps_float16_gradients_from_underflowing(device):
    x, weight = leaf([[1]], device, torch.float16), leaf([[20], [0]], device, torch.float16)
    (65536 * eaves.linear_cross_entropy(x, weight, [0])).backward()
    assert weight.grad[1].item() == pytest.approx(65536 * math.exp(-20), rel=1e-3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_retained_graph_gives_a_second_backward(head, reduction):
    def twice(function):
        loss = function(*head, reduction=reduction).sum()
        first = torch.autograd.grad(3 * loss, head[:3], retain_graph=True)
        return first, torch.autograd.grad(5 * loss, head[:3])

    torch.testing.assert_close(twice(fused), twice(unfused))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_a_checkpoint(head, use_reentrant):
    expected = torch.autograd.grad(3 * unfused(*head), head[:3])
    (3 * checkpoint(fused, *head, use_reentrant=use_reentrant)).backward()
    torch.testing.assert_close([each.grad for each in head[:3]], expected)


def test_the_argmax_is_the_first_largest_class(head, device):
    x, weight, bias, target = head
    loss, argmax = fused(*head, return_argmax=True)
    assert torch.equal(argmax, functional.linear(x, weight, bias).argmax(-1).masked_fill(target == -100, -100))
    torch.testing.assert_close(loss, unfused(*head))
    tied = leaf([[0], [3], [3]], device)
    assert eaves.linear_cross_entropy(tied.new_ones(1), tied, 0, return_argmax=True)[1].item() == 1


def test_any_layout_and_any_kind_of_target(head):
    x, weight, bias, target = head
    strided = x.mT.contiguous().mT[:, 1:], weight.T.contiguous().T, bias.repeat_interleave(2)[::2]
    expected = step(unfused, *strided, target[:, 1:])
    torch.testing.assert_close(step(fused, *strided, target.to(torch.int8)[:, 1:]), expected)
    on_host = fused(*strided[:2], bias.tolist(), target[:, 1:].cpu().numpy(), class_weight=np.ones(CLASSES))
    torch.testing.assert_close(on_host, expected[0])


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_mean_over_no_rows_is_nan_with_gradients_of_zero(head, rows, dtype):
    x, weight, bias, target = in_type(head, dtype)
    loss = fused(x[:, :rows], weight, bias, torch.full_like(target[:, :rows], -100))
    assert loss.isnan()
    assert not any(each.any() for each in torch.autograd.grad(loss, (x, weight, bias)))


@pytest.mark.parametrize(
    ("trained", "reduction", "count"), [(0, "mean", 1), (1, "mean", 2), (2, "mean", 3), (1, "none", 3), (2, "none", 4)]
)
def test_the_count_of_products(head, trained, reduction, count, monkeypatch):
    x, weight = (each.detach().requires_grad_(index < trained) for index, each in enumerate(head[:2]))
    multiplications = []

    def counting(function):
        return lambda *args, **kwargs: (
            multiplications.append(args[-2].numel() * args[-1].shape[1]) or function(*args, **kwargs)
        )

    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, counting(getattr(torch, name)))
    with FlopCounterMode(display=False) as counter:
        loss = eaves.linear_cross_entropy(x, weight, head[3], reduction=reduction)
        if trained:
            loss.sum().backward()
    assert sum(multiplications) == count * x.numel() * CLASSES == counter.get_total_flops() / 2


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_block_is_the_largest_power_of_two_that_fits(kind):
    for row_bytes in (2, 2 * 50_264, 2 * 151_936, 4 * 262_144):
        rows = blocks.block_rows(row_bytes, torch.device(kind))
        assert rows.bit_count() == 1
        assert 96 << 20 < rows * row_bytes <= 640 << 20
    assert blocks.block_rows(1 << 40, torch.device(kind)) == 1


@pytest.mark.parametrize("options", [{"return_argmax": True}, {"return_entropy": True}], ids=["loss", "log_prob"])
def test_the_compiler_needs_one_graph_for_any_count_of_rows(head, options):
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: fused(*each, **options), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((3, "default"), (11, "fail_on_recompile")):
        x, target = torch.randn(rows, FEATURES).to(head[0]).requires_grad_(), torch.arange(rows).to(head[3])
        tensors = x, head[1], head[2] if "return_entropy" in options else None, target
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, *tensors), step(fused, *tensors, **options))


def test_the_operators_pass_pytorchs_checks(head):
    names = opcheck(lambda: step(fused, *in_type(head, torch.float32), reduction="none"))
    assert names == ["linear_loss", "linear_loss_backward"]
    assert opcheck(lambda: step(fused, *in_type(head, torch.bfloat16)), with_autograd=False) == ["linear_loss"]


def test_transforms_and_meta_tensors(head):
    x, weight, bias, target = head
    found, expected = (
        torch.func.vmap(torch.func.grad(each, 1), (0, None, None, 0))(x, weight, bias, target)
        for each in (fused, unfused)
    )
    torch.testing.assert_close(found, expected)
    assert fused(*(each.to("meta") for each in head), reduction="none").shape == target.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((2, 3))}, TypeError, "x must be a PyTorch tensor, not a ndarray"),
        ({"x": torch.ones(2, 3).long()}, TypeError, "x must have dtype"),
        ({"x": torch.ones(())}, ValueError, "x must have an axis"),
        ({"linear_weight": torch.ones(3, 4)}, ValueError, r"linear_weight must have shape \(classes, 3\)"),
        ({"linear_weight": torch.ones(())}, ValueError, "linear_weight must have shape"),
        ({"linear_weight": torch.ones(4, 3).half()}, TypeError, "linear_weight must have dtype torch.float32"),
        ({"linear_weight": torch.ones(4, 3, device="meta")}, ValueError, "linear_weight must be on the device of x"),
        ({"linear_bias": torch.ones(3)}, ValueError, r"linear_bias must have shape \(4,\)"),
        ({"weight": torch.ones(4, requires_grad=True)}, ValueError, "weight must not require a gradient"),
        ({"target": [0]}, ValueError, r"target must have shape \(2,\)"),
        ({"target": torch.ones(2)}, TypeError, "target must hold integers"),
        ({"target": torch.tensor([0, 4])}, ValueError, r"target must lie in \[0, 4\)"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
    ],
)
def test_errors(change, error, message):
    arguments = {"x": torch.ones(2, 3), "linear_weight": torch.ones(4, 3), "target": [0, 1]}
    with pytest.raises(error, match=message):
        eaves.linear_cross_entropy(**arguments | change)
