"""The rules that hold for every function, tried on each layer."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from backends import LAYOUTS, float16, float32, float64, kernels_of, random
from calls import CALLS, SHAPE
from numpy.lib.stride_tricks import as_strided

import eaves
from eaves.runtime.gpu.source import Variant


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def test_lists_and_integers_become_float64(call):
    x = np.arange(np.prod(SHAPE)).reshape(SHAPE) % 5
    for held in (x, x.tolist(), x.astype(np.uint8), x > 2):
        y = call(held)
        assert y.dtype == float64
        np.testing.assert_array_equal(y, call(np.asarray(held, float64)))


@pytest.mark.parametrize(
    "x",
    [np.ones(SHAPE, complex), np.ones(SHAPE, object), np.ma.ones(SHAPE), np.ones(SHAPE, np.longdouble), "text", None],
    ids=["complex", "object", "masked", "longdouble", "str", "none"],
)
def test_other_types_are_refused(call, x):
    with pytest.raises(TypeError, match="x must"):
        call(x)


def test_ragged_lists_are_refused(call):
    with pytest.raises(ValueError, match="x must be a rectangular array"):
        call([[[1.0, 2.0], [3.0]]])


def test_integer_and_complex_tensors_are_refused(call):
    torch = pytest.importorskip("torch")
    for dtype in (torch.int64, torch.bool, torch.complex64):
        with pytest.raises(TypeError, match="x must have dtype"):
            call(torch.ones(SHAPE, dtype=dtype))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_nested_tensors_are_refused(call):
    torch = pytest.importorskip("torch")
    x = torch.ones(SHAPE)
    for held in (x.to_sparse(), torch.nested.as_nested_tensor(x, layout=torch.jagged)):
        with pytest.raises(TypeError, match="x must be an ordinary dense tensor"):
            call(held)
    with pytest.raises(TypeError, match="out must be an ordinary dense tensor"):
        call(x, out=x.to_sparse())


def test_tensors_without_memory(torch_backend, call):
    torch = torch_backend.torch
    x = torch.zeros(SHAPE, device=torch_backend.device)
    torch.testing.assert_close(call(torch._efficientzerotensor(SHAPE, device=x.device)), call(x))
    views = x[:2], x[2:]
    call(views[0])
    x.untyped_storage().resize_(0)  # As FSDP does to the parameters that it shards.
    for view in views:
        with pytest.raises(ValueError, match="x must have memory"):
            call(view)


@pytest.mark.parametrize("layout", ["fortran", "channels_last"])
def test_result_has_the_kind_type_and_order_of_x(backend, call, layout):
    x = backend.put(LAYOUTS[layout](random(SHAPE)))
    y = call(x)
    assert (type(y), y.dtype) == (type(x), x.dtype)
    assert backend.get(y).strides == backend.get(x).strides


def test_read_only_memory_mapped_and_broadcast_inputs(call, tmp_path):
    x = random(SHAPE)
    np.save(tmp_path / "x.npy", x)
    np.testing.assert_array_equal(call(np.load(tmp_path / "x.npy", mmap_mode="r")), call(x))
    wide = np.broadcast_to(x[:1], SHAPE)
    np.testing.assert_allclose(call(wide), call(wide.copy()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layout", ["unaligned", "swapped"])
def test_a_layout_that_no_kernel_reads_costs_one_copy(call, layout):
    x = random(SHAPE)
    with eaves.explain() as direct:
        expected = call(x)
    with eaves.explain() as launches:
        y = call(LAYOUTS[layout](x))
    found = kernels_of(launches)
    if call in (CALLS["cross_entropy"], CALLS["log_prob"]):
        assert found.pop(-2) == "copy"  # A loss is run in both directions, and its backward kernel needs x again.
    assert found == ["copy", *kernels_of(direct)]
    np.testing.assert_array_equal(y, expected)
    out = LAYOUTS[layout](np.zeros_like(x))
    assert call(x, out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_the_input(backend, call, shift):
    block = backend.put(random((SHAPE[0] + 2, *SHAPE[1:])))
    x, out = block[1:-1], block[1 + shift : 1 + shift + SHAPE[0]]
    expected = backend.get(call(x)).copy()
    assert call(x, out=out) is out
    np.testing.assert_allclose(backend.get(out), expected, rtol=1e-5, atol=1e-6)


def test_bad_outs_are_refused_before_anything_is_written(call):
    x, block = random(SHAPE), np.zeros(SHAPE, float32)
    read_only = block.view()
    read_only.flags.writeable = False
    for out, error, words in [
        (read_only, ValueError, "out must be writable"),
        (as_strided(block, SHAPE, (0, *block.strides[1:])), ValueError, "out must not overlap itself"),
        (as_strided(block, SHAPE, (8, 4, 4)), ValueError, "out must not overlap itself"),
        (block[1:], ValueError, "out must have shape"),
        (block.view(np.int32), TypeError, "out must have dtype"),
        (block.tolist(), TypeError, "out is written to"),
    ]:
        with pytest.raises(error, match=words):
            call(x, out=out)
    assert not block.any()


def test_out_whose_strides_interleave_without_overlap():
    out = as_strided(np.zeros(8, float32), (2, 3), (12, 8))
    x = random((2, 3))
    np.testing.assert_allclose(eaves.softmax(x, out=out), eaves.softmax(x), rtol=1e-6)


@pytest.mark.parametrize("backend", ["opencl", "cuda", "cupy"], indirect=True)
def test_out_on_another_device_is_refused(backend, call):
    with pytest.raises(ValueError, match="out must be where x is"):
        call(backend.put(random(SHAPE)), out=random(SHAPE))


def test_empty_batches(backend, call):
    assert tuple(call(backend.put(np.zeros((0, *SHAPE[1:]), float32))).shape) == (0, *SHAPE[1:])


def test_same_bits_whatever_the_thread_count(call):
    x, before = random((600, SHAPE[1], 300)), eaves.get_num_threads()
    try:
        results = [(eaves.set_num_threads(threads), call(x).tobytes())[1] for threads in (1, 2, 7)]
    finally:
        eaves.set_num_threads(before)
    assert len(set(results)) == 1


@pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
def test_new_batch_sizes_need_few_variants(backend, call):
    with eaves.explain() as launches:
        for batch in range(2, 60):
            call(backend.put(random((batch, *SHAPE[1:]))))
    assert len({Variant.of(launch) for launch in launches}) <= 8


def test_writes_bump_the_version(torch_backend, call):
    x, out = torch_backend.put(random(SHAPE)), torch_backend.put(random(SHAPE))
    before = out._version
    call(x, out=out)
    assert out._version > before


def test_cuda_calls_never_wait(call):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    x = torch.randn(SHAPE, device="cuda", requires_grad=True)
    for _ in range(2):  # Loading a kernel may wait, and PyTorch loads one more to add to a gradient.
        call(x).sum().backward()
    torch.cuda._sleep(2_000_000_000)
    marker = torch.cuda.Event()
    marker.record()
    call(x).sum().backward()
    assert not marker.query()


def test_cupy_runs_on_its_current_stream(call):
    cupy = pytest.importorskip("cupy")
    x = random(SHAPE)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = cupy.zeros(SHAPE, float32)
        busy = cupy.ones((4096, 4096))
        late += cupy.asarray(x) + 0 * (busy @ busy)[0, 0].astype(float32)
        y = call(late).get(stream)
    np.testing.assert_allclose(y, call(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_waits_for_and_records_events(backend, call):
    cl, values = backend.cl, random(SHAPE)
    x = backend.put(np.zeros(SHAPE, float32))
    call(x)
    gate, other_queue = cl.UserEvent(x.context), cl.CommandQueue(x.context)
    x.add_event(
        cl.enqueue_copy(other_queue, x.base_data, values, dst_offset=x.offset, wait_for=[gate], is_blocking=False)
    )
    y = call(x)
    pending = y.events[-1].command_execution_status
    gate.set_status(cl.command_execution_status.COMPLETE)
    other_queue.flush()
    assert pending != cl.command_execution_status.COMPLETE
    np.testing.assert_allclose(backend.get(y), call(values), rtol=1e-4, atol=1e-5)


def test_a_device_without_float64_says_so(small_device, call):
    with pytest.raises(TypeError, match="has no float64"):
        call(small_device.put(random(SHAPE, float64)))


@pytest.mark.parametrize(("device", "words"), [("mps", "no kernels for mps"), ("cuda", r"eaves\[cuda\]")])
def test_other_devices_get_the_decomposition_and_one_warning(device, words):
    pytest.importorskip("torch")
    from eaves.runtime.gpu import nvrtc
    from eaves.runtime.pytorch import routing

    flags = {"is_cpu": False, "is_meta": False, "is_cuda": device == "cuda"}
    tensor = SimpleNamespace(**flags, device=SimpleNamespace(type=device, index=99), get_device=lambda: 99)
    with (
        mock.patch.dict(sys.modules, {"cuda.pathfinder": None}),
        mock.patch.object(nvrtc, "_library", nvrtc._library.__wrapped__),
        pytest.warns(UserWarning, match=words) as caught,
    ):
        assert [routing.route(tensor) for _ in range(3)] == [routing.DECOMPOSITION] * 3
    assert len(caught) == 1


def test_the_decomposition_matches_the_kernels(call):
    torch = pytest.importorskip("torch")

    class Subclass(torch.Tensor):
        """Like a tensor on another device, this is beyond the kernels."""

    x = torch.from_numpy(random(SHAPE))
    with eaves.explain() as launches:
        decomposed = call(x.as_subclass(Subclass))
    assert not launches
    torch.testing.assert_close(decomposed.as_subclass(torch.Tensor), call(x))


def test_explain_prints_a_table():
    with eaves.explain() as outer, eaves.explain() as launches:
        eaves.softmax(random((4, 100), float16))
    eaves.softmax(random((4, 100), float16))
    header, row = str(launches).splitlines()
    assert header.split() == ["backend", "kernel", "geometry", "constants"]
    assert row.split()[:3] == ["cpu", "rows", "count=4"]
    assert outer == launches


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (2.0, TypeError)])
def test_bad_thread_counts(count, error):
    with pytest.raises(error, match="n must"):
        eaves.set_num_threads(count)


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_no_option_that_is_used_takes_a_number_that_is_not_finite(number):
    x, mean, var, out = random((4, 3)), np.zeros(3), np.ones(3), np.zeros((4, 3), float32)
    for name, bad_call in {
        "momentum": lambda **bad: eaves.batch_norm(x, mean, var, training=True, **bad),
        "eps": lambda **bad: eaves.batch_norm(x, **bad),
        "out_scale": lambda **bad: eaves.softmax(x, out=out, **bad),
        "accumulate": lambda **bad: eaves.row_conv(x, x, lookback=0, out=out, **bad),
        "beta": lambda **bad: eaves.lrn(x, **bad),
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be finite"):
            bad_call(**{name: number})
    assert not mean.any()
    assert not out.any()
    np.testing.assert_allclose(eaves.batch_norm(x, mean, var, momentum=number, eps=0), x)
