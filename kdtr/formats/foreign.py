"""What the readers that lean on another library share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kdtr.container import Value
from kdtr.errors import FormatError

__all__ = ["as_value", "blaming"]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn any failure into a `FormatError` that starts with `subject`.

    On damaged input the libraries raise anything from `KeyError` to `MemoryError`.
    """
    try:
        yield
    except Exception as error:
        raise FormatError(f"{subject}: {str(error) or type(error).__name__}") from error


def as_value(array: NDArray[Any]) -> Value:
    """Return a single string as `str`, and anything else as an array in native byte order."""
    if array.ndim == 0 and array.dtype.kind in "SU":
        text: bytes | str = array.item()
        return text.decode() if isinstance(text, bytes) else text
    if array.dtype == np.dtype("V2"):
        # numpy and h5py both store bfloat16 as two opaque bytes.
        return np.asarray(array.view(ml_dtypes.bfloat16))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
