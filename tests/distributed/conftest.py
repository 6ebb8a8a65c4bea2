import pytest
from ranks import Ranks

torch = pytest.importorskip("torch")


@pytest.fixture(scope="session")
def ranks():
    """Four Gloo ranks. `run(..., size=2)` uses the first two."""
    with Ranks(4) as four:
        yield four


@pytest.fixture(scope="session")
def nccl_rank():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with Ranks(1, "nccl") as one:
        yield one


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param
