"""The exceptions that kdtr raises on purpose. Each message names the cause."""


class KdtrError(Exception):
    """Base of every error that is the input's or the machine's fault rather than kdtr's."""


class FormatError(KdtrError, ValueError):
    """A file or byte stream is malformed."""


class InputError(KdtrError, ValueError):
    """An argument has the wrong type, shape or value."""


class GpuUnavailableError(KdtrError, RuntimeError):
    """CuPy, the driver or a GPU is missing."""
