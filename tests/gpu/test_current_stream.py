"""No call changes the caller's current stream or device."""

import threading

import pytest
from device import assert_exact, fetch, golden

from kdtr import gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.registry import OPS

pytestmark = pytest.mark.gpu

CASES = [f"{name}/default" for name in OPS]


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: (2, 0)


@pytest.fixture
def used_stream(cupy):
    stream = cupy.cuda.Stream()
    stream.use()
    yield stream
    cupy.cuda.Stream.null.use()


@pytest.fixture
def current_device(cupy, monkeypatch):
    """As if the caller had made a second GPU current. The arrays are on the first."""
    current = [1]
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: current[-1])
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", current.append)
    return current


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stream", [None, 0])
def test_an_op_keeps_the_stream_and_the_device(cupy, used_stream, current_device, case, stream):
    expected = golden(case)
    getattr(gpu, expected.op.name)(**upload(expected.inputs), stream=stream)
    assert cupy.cuda.get_current_stream() is used_stream
    assert 0 in current_device
    assert current_device[-1] == 1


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
