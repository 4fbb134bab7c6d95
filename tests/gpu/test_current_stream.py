"""No call changes the caller's current stream or device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from device import Foreign, assert_exact, fetch, golden

from kdtr import gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.registry import OPS
from kdtr.gpu.runtime import device

pytestmark = pytest.mark.gpu

CASES = [f"{name}/default" for name in OPS]


@pytest.fixture
def used_stream(cupy):
    stream = cupy.cuda.Stream()
    stream.use()
    yield stream
    cupy.cuda.Stream.null.use()


@pytest.fixture
def current_device(cupy, monkeypatch):
    """As if the caller had made a second GPU current. The arrays are on the first."""
    current, driver = [1], device.driver()
    push, pop = driver.cuCtxPushCurrent, driver.cuCtxPopCurrent
    monkeypatch.setattr(driver, "cuCtxPushCurrent", lambda to: current.append(0) or push(to))
    monkeypatch.setattr(driver, "cuCtxPopCurrent", lambda: (current.pop(), pop())[1])
    return current


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stream", [None, 0])
def test_an_op_keeps_the_stream_and_the_device(cupy, used_stream, current_device, case, stream):
    expected = golden(case)
    getattr(gpu, expected.op.name)(**upload(expected.inputs), stream=stream)
    assert cupy.cuda.get_current_stream() is used_stream
    assert current_device == [1]


def test_dlpack_is_imported_on_the_arrays_device(cupy, used_stream, current_device, monkeypatch):
    expected = golden("tree_build/default")
    arguments = upload(expected.inputs)
    importing_on, from_dlpack = [], cupy.from_dlpack

    def watched(array):
        importing_on.append(current_device[-1])
        return from_dlpack(array)

    monkeypatch.setattr(cupy, "from_dlpack", watched)
    result = gpu.tree_build(**arguments | {"root_token": Foreign(arguments["root_token"])})
    assert importing_on == [0]
    assert cupy.cuda.get_current_stream() is used_stream
    assert_exact(expected, fetch(result))


@pytest.mark.parametrize("case", ["tree_build/default", "verify_attn_gqa/default"])
def test_a_new_thread_can_call(case):
    expected = golden(case)
    function, arguments = getattr(gpu, expected.op.name), upload(expected.inputs)
    out = function(**arguments)
    for buffer in vars(out).values():
        buffer[...] = 7
    thread = threading.Thread(target=function, kwargs=arguments | {"out": out})
    thread.start()
    thread.join()
    assert_exact(expected, fetch(out))


@pytest.mark.hardware
@pytest.mark.parametrize("case", CASES)
def test_a_new_thread_is_left_without_a_context(case):
    """Or a call on another GPU would leave it with one on GPU 0."""
    expected = golden(case)
    function, arguments = getattr(gpu, expected.op.name), upload(expected.inputs)

    def call():
        out = function(**arguments)
        for _ in range(2):
            function(**arguments, out=out)
        return int(device.checked(device.driver().cuCtxGetCurrent()))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result() == 0
