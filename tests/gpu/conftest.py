import pytest

from kdtr.gpu.runtime.device import load_cupy


@pytest.fixture(autouse=True)
def cupy(request):
    cupy = load_cupy()
    if request.node.get_closest_marker("hardware"):
        yield cupy
        return
    # The pool rounds sizes up, which would hide an overrun from compute-sanitizer.
    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["fastest", pytest.param("portable", marks=pytest.mark.hardware)])
def attention_path(request, monkeypatch):
    """Runs a test on the card's own attention kernels, and again on the portable ones."""
    monkeypatch.setenv("KDTR_PORTABLE", str(int(request.param == "portable")))
    return request.param
