"""What every benchmark needs before it starts."""

import sys

import click

from kdtr.bench.workload import device_name
from kdtr.errors import GpuUnavailableError

try:
    import torch
except ImportError as error:
    sys.exit(f"Error: the benchmarks need a CUDA build of torch ({error})")


def require_gpu() -> str:
    """The GPU's name, or an error if there is none."""
    try:
        name = device_name()
    except GpuUnavailableError as error:
        raise click.ClickException(str(error)) from None
    if not torch.cuda.is_available():
        raise click.ClickException("the benchmarks need a CUDA build of torch")
    return name
