"""`kdtr convert`: the same entries in another format."""

from pathlib import Path

import click

from kdtr import formats
from kdtr.check.formatting import printable
from kdtr.cli.text import say
from kdtr.fixtures.coerce import some_of


@click.command()
@click.argument("source", metavar="SRC", type=click.Path(path_type=Path))
@click.argument("destination", metavar="DST", type=click.Path(dir_okay=False, path_type=Path))
def convert(source: Path, destination: Path) -> None:
    """Write SRC's entries to DST without loss.

    The extensions choose the formats: .kdtr, .npz, .h5 or .hdf5, .safetensors and .json.
    SRC may also be a torch.save file (.pt or .pth) or a folder of .npy files.
    """
    formats.writer(destination)  # a bad name is refused before a large source is read
    with formats.listed(source) as entries:
        values = formats.load(entries)
    formats.write(destination, {name: value for name, value in values.items() if value is not None})
    if nulls := [name for name, value in values.items() if value is None]:
        click.echo(printable(f"note: left out the null entries {some_of(nulls)}"), err=True)
    say(f"wrote {destination}")
