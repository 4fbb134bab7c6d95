"""One view of CuPy arrays, torch tensors and DLPack arrays: a pointer and a layout."""

import functools
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import ml_dtypes  # noqa: F401  (lets numpy and CuPy know bfloat16 by name)

from kdtr.errors import InputError
from kdtr.gpu.runtime.device import is_torch, load_cupy, using

REAL_TYPES = ("bfloat16", "float16", "float32")

_DLPACK_CUDA = (2, 13)  # device memory, managed memory


class CudaArray(Protocol):
    """A CuPy array, a torch tensor on a GPU, or any other CUDA array that has DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


# A result's arrays are CuPy's, apart from those that `out` gave.
if TYPE_CHECKING:
    import cupy

    CupyArray: TypeAlias = cupy.ndarray
else:
    CupyArray = CudaArray


class ArrayView(NamedTuple):
    owner: Any  # keeps the memory alive
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def layout(self) -> tuple[object, ...]:
        return self.shape, self.strides, self.dtype

    def contiguous_from(self, axis: int) -> bool:
        """Whether the axes from `axis` on are laid out as in a C array."""
        if 0 in self.shape:
            return True
        step = self.itemsize
        for size, stride in zip(self.shape[axis:][::-1], self.strides[axis:][::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True


def device_of(name: str, value: Any) -> int:
    """The index of the GPU that holds `value`."""
    if is_torch(value, "Tensor"):
        if value.is_cuda:
            return int(value.get_device())
    elif isinstance(value, load_cupy().ndarray):
        return int(value.device.id)
    elif hasattr(value, "__dlpack_device__"):
        kind, index = value.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return int(index)
    else:
        raise InputError(
            f"{name} must be a CuPy array, a torch tensor or a CUDA array with DLPack, "
            f"not {type(value).__name__}"
        )
    raise InputError(f"{name} is in host memory: move it to a CUDA device")


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _tensor_view(name: str, tensor: Any) -> ArrayView:
    """Read directly: an import by DLPack takes longer than most of the kernels."""
    size, pointer, start = tensor.element_size(), 0, 0
    with suppress(RuntimeError):  # some kinds of tensor raise this for want of an address
        pointer, start = tensor.data_ptr(), tensor.storage_offset() * size
    if tensor.numel() and pointer == start:  # a kernel would take it for an argument left out
        raise InputError(
            f"{name} is a {type(tensor).__name__} without dense storage of its own: pass a plain "
            "tensor, such as a DTensor's to_local() or an AsyncCollectiveTensor's wait()"
        )
    strides = tuple(stride * size for stride in tensor.stride())
    return ArrayView(tensor, pointer, tuple(tensor.shape), strides, _dtype_name(tensor.dtype), size)


def view(name: str, value: Any, device: int, stream: Any) -> ArrayView:
    """Describe a device array without copying it. A DLPack producer is told of `stream`."""
    if is_torch(value, "Tensor"):
        return _tensor_view(name, value)
    cupy = load_cupy()
    array = value
    if not isinstance(value, cupy.ndarray):
        try:
            with using(device, stream):
                array = cupy.from_dlpack(value)
        except (BufferError, TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be read by DLPack: {error}") from error
    return ArrayView(
        array, array.data.ptr, array.shape, array.strides, _dtype_name(array.dtype), array.itemsize
    )


def require_rows(name: str, array: ArrayView, *, strided: bool = False) -> None:
    """`array` must be contiguous, or only its last axis if it may be `strided`."""
    if not array.contiguous_from(-1 if strided else 0):
        part = f"the last axis of {name}" if strided else name
        raise InputError(f"{part} must be contiguous, but the byte strides are {array.strides}")
    require_alignment(name, array, array.itemsize)


def is_aligned(array: ArrayView, size: int) -> bool:
    """Whether every row of `array` starts at a multiple of `size` bytes."""
    steps = (step for n, step in zip(array.shape[:-1], array.strides, strict=False) if n > 1)
    return not array.nbytes or math.gcd(size, array.pointer, *steps) == size


def require_alignment(name: str, array: ArrayView, size: int) -> None:
    if not is_aligned(array, size):
        raise InputError(
            f"{name} must be aligned to {size} bytes, but starts at {array.pointer:#x} "
            f"with byte strides {array.strides}"
        )
