"""`kdtr include-dir`: where the C header is."""

from pathlib import Path

import click


@click.command("include-dir")
def include_dir() -> None:
    """Print the folder of kdtr.h, the header for ports in C, C++ and CUDA."""
    click.echo(Path(__file__).resolve().parents[1] / "include")
