"""No slip on the command line replaces a file that is not a report."""

import json
from pathlib import Path

import pytest
from small_suite import write_port

CHECK = "check golden --impl kdtr.reference"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("check --json port.py", "port.py is not a report"),
        ("stress --junit port.py", "port.py is not a report"),
        ("mutants --json port.py", "port.py is not a report"),
        ("bench --json port.py", "port.py is not a report"),
        (f"{CHECK} --json link.json", "link.json is not a report"),
        (f"{CHECK} --junit golden/tree_build/one.kdtr", "one.kdtr is not a report"),
        (f"{CHECK} --junit out/tree_build/one.json", "one.json is not a report"),
        ("check --json --impl port.py", "needs a file's name, not --impl"),
        (f"{CHECK} --json -", "needs a file's name, not -"),
        (f"{CHECK} --json new --junit ./new", "which is the report of --json"),
        (f"{CHECK} --junit known --expected-failures known", "the list of expected failures"),
        (f"{CHECK} --json golden/manifest.json", "the goldens' manifest"),
        ("check golden --outputs out --json out/tree_build/one.json", "one of the --outputs"),
        ("gen site --op tree_accept", "manifest.json is not kdtr's"),
    ],
)
def test_it_is_refused_with_nothing_written(cli, suite, tmp_path, command, words):
    Path("link.json").symlink_to(write_port(tmp_path))
    Path("known").touch()
    for name in "out/tree_build/one.json", "site/manifest.json":
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text('{"tokens": [1]}')
    before = contents()
    assert words in cli(*command.split(), status=2).output
    assert contents() == before


@pytest.mark.parametrize(
    ("names", "old"), [(("a.JSON", "b.xml"), "anything"), (("a.out", "b.out"), "")]
)
def test_reports_replace_their_own_kind(cli, suite, names, old):
    report, junit = map(Path, names)
    for path in report, junit:
        path.write_text(old)
    for case in "one", "three":
        cli(*CHECK.split(), "--case", case, "--json", report.name, "--junit", junit.name)
        assert [each["case"] for each in json.loads(report.read_text())["cases"]] == [case]
        assert f'name="{case}"' in junit.read_text()
