import shutil
from itertools import pairwise
from pathlib import Path

import pytest


def test_a_golden_survives_every_format_in_turn(cli, suite):
    shutil.copy(suite / "greedy_step/small.kdtr", "a.kdtr")
    names = ["a.kdtr", "a.H5", "a.npz", "a.npz", "a.safetensors", "a.json", "a.hdf5", "b.kdtr"]
    for source, destination in pairwise(names):
        assert cli("convert", source, destination).output == f"wrote {destination}\n"
    assert Path("b.kdtr").read_bytes() == Path("a.kdtr").read_bytes()


def test_a_null_entry_is_not_left_out_in_silence(cli):
    Path("a.json").write_text('{"a": 1, "b": null}')
    assert cli("convert", "a.json", "a.npz").stderr == "note: left out the null entries b\n"


@pytest.mark.parametrize(
    ("content", "destination", "message"),
    [
        ("unread", "b.csv", "b.csv: unknown format"),
        ("unread", "b.pt", "b.pt: kdtr only reads this format"),
        ("unread", "nowhere/b.npz", "nowhere/b.npz: No such file"),
        ('{"a": [null]}', "b.npz", "a.json: entry 'a': element [0] is null"),
        ('{"\\u001b": 1}', "b.kdtr", r"b.kdtr: cannot store the name '\x1b'"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, tmp_path, content, destination, message):
    Path("a.json").write_text(content)
    (line,) = cli("convert", "a.json", destination, status=2).stderr.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]
