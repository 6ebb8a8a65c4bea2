"""CUDA devices that Eaves must share: with other streams, with other ranks, or as a green context."""

import ctypes
from unittest import mock

import pytest
from scripts import finish, start

import eaves
from eaves.runtime.gpu import cuda, driver, nvrtc

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.cuda


@pytest.mark.parametrize(
    ("arch", "compiled"),
    [(75, 75), (87, 87), (88, 86), (101, 101), (103, 100), (121, 120), (70, None), (61, None), (130, None)],
)
def test_the_architecture_to_compile_for(arch, compiled):
    known = [61, 75, 80, 86, 87, 89, 100, 101, 120]
    with mock.patch.multiple(nvrtc, architectures=lambda: known, version=lambda: "12.8"):
        if compiled:
            assert cuda.compiled_arch(arch) == compiled
        else:
            with pytest.raises(RuntimeError, match=f"compute capability {arch / 10}"):
                cuda.compiled_arch(arch)


def test_without_nvrtc_the_message_names_both_extras():
    pathfinder = pytest.importorskip("cuda.pathfinder")
    with (
        mock.patch.object(pathfinder, "load_nvidia_dynamic_lib", side_effect=pathfinder.DynamicLibNotFoundError),
        pytest.raises(ImportError, match=r"eaves\[cuda12\] or eaves\[cuda13\]"),
    ):
        nvrtc._library.__wrapped__()


def several_ranks():
    return mock.patch.multiple(torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2)


def switched_off():
    return mock.patch.dict("os.environ", EAVES_COOPERATIVE="0")


@pytest.mark.parametrize("setting", [several_ranks, switched_off])
def test_what_rules_out_grid_barriers(setting):
    assert cuda.allows_grid_barriers()
    with setting():
        assert not cuda.allows_grid_barriers()


def images(batch):
    x = torch.randn(batch, 256, 14, 14, device="cuda", dtype=torch.bfloat16)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def step(x):
    """The results of batch norm in training, and whether each launch was cooperative."""
    with eaves.explain() as launches:
        y = eaves.batch_norm(x, activation="relu")
        (dx,) = torch.autograd.grad(y, x, x.detach())
    return (y, dx), [launch.geometry.cooperative for launch in launches]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-4)


@needs_gpu
def test_batch_norm_finishes_beside_a_small_kernel_on_another_stream():
    x, theirs, ours = images(256), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    with torch.cuda.stream(ours):
        torch.cuda.synchronize()
        assert step(x)[1] == [True, True]
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs):
        torch.cuda._sleep(4_000_000_000)
    with torch.cuda.stream(ours):
        step(x)
    ours.synchronize()
    assert not theirs.query()
    theirs.synchronize()


@needs_gpu
@pytest.mark.parametrize(("setting", "batch"), [(several_ranks, 101), (switched_off, 103)])
def test_plans_made_earlier_or_later_do_without_grid_barriers(setting, batch):
    x = images(batch)
    expected, cooperative = step(x)
    assert all(cooperative)
    with setting():
        found, cooperative = step(x)
        assert not any(cooperative + step(images(batch + 1))[1])
    assert_same(found, expected)


@pytest.fixture
def green_streams(monkeypatch):
    """Two streams of a green context with 16 multiprocessors. Afterwards the device forgets that it was refused."""
    bindings = pytest.importorskip("cuda.bindings.driver")
    torch.zeros(1, device="cuda")
    monkeypatch.setattr(cuda.cuda_device(0), "_refusal", None)

    def checked(status, *values):
        assert not status, status
        return values

    kind = bindings.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = checked(*bindings.cuDeviceGetDevResource(0, kind))
    groups, _, _ = checked(*bindings.cuDevSmResourceSplitByCount(1, whole, 0, 16))
    (description,) = checked(*bindings.cuDevResourceGenerateDesc(groups[:1], 1))
    (context,) = checked(*bindings.cuGreenCtxCreate(description, 0, 1))
    streams = [int(*checked(*bindings.cuGreenCtxStreamCreate(context, 1, 0))) for _ in range(2)]
    torch.cuda.synchronize()
    yield [torch.cuda.ExternalStream(stream) for stream in streams]
    for stream in streams:
        driver.call("cuStreamSynchronize", ctypes.c_void_p(stream))


@needs_gpu
def test_a_green_context_refuses_one_cooperative_launch_and_gets_two_from_then_on(green_streams, monkeypatch):
    x, logits = images(64), torch.randn(8, 500_000, device="cuda")
    expected = step(x)[0], eaves.softmax(logits)
    torch.cuda.synchronize()
    errors = mock.Mock(side_effect=driver.error_for)
    monkeypatch.setattr(driver, "error_for", errors)
    for stream in green_streams:
        with torch.cuda.stream(stream):
            for _ in range(2):
                results, cooperative = step(x)
                assert not any(cooperative)
            found = results, eaves.softmax(logits)
        stream.synchronize()
        assert_same(found, expected)
    assert errors.call_count == 1


@needs_gpu
def test_a_graph_is_captured_in_a_green_context_on_another_stream_than_was_refused(green_streams):
    (warming, capturing), x = green_streams, images(65).detach()
    expected = eaves.batch_norm(x, activation="relu")
    torch.cuda.synchronize()
    with torch.cuda.stream(warming):
        eaves.batch_norm(x, activation="relu")
    warming.synchronize()
    graph = torch.cuda.CUDAGraph()
    with eaves.explain() as launches, torch.cuda.graph(graph, stream=capturing):
        found = eaves.batch_norm(x, activation="relu")
    assert not any(launch.geometry.cooperative for launch in launches)
    with torch.cuda.stream(capturing):
        graph.replay()
    capturing.synchronize()
    assert_same(found, expected)


@needs_gpu
def test_code_that_the_card_cannot_load_leads_to_pytorch_with_one_warning(tmp_path):
    script = """
import warnings, torch, eaves
from eaves.runtime.gpu import cuda
cuda.compiled_arch = lambda arch: 75 if arch >= 80 else 80
x = torch.zeros(2, 4, device="cuda")
with warnings.catch_warnings(record=True, action="always") as caught:
    print(eaves.softmax(x)[0, 0].item(), eaves.softmax(x, 0)[0, 0].item())
print(sum("cannot load" in str(each.message) for each in caught))
"""
    assert finish(start(script, tmp_path)) == ["0.25", "0.5", "1"]
