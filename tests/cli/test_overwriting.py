"""No slip on the command line replaces a file that is not a report."""

import json
import shlex
from pathlib import Path

import pytest
from small_suite import KDTR, run, write_port

import kdtr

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
        (f"{CHECK} --json new/", "needs a file's name, not new/"),
        (f"{CHECK} --json /dev/fd/987", "/dev/fd/987 is not open"),
        ("stress --save --json", "needs a folder's name, not '--json'"),
        ("stress --save=", "needs a folder's name, not ''"),
        ("stress --save port.py/finds", "port.py: Not a directory"),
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


@pytest.mark.parametrize("ending", ["/dev/stdout >>log", "/dev/stderr 2>>log", "/dev/fd/3 3>>log"])
def test_a_redirected_stream_keeps_its_text_and_gets_the_final_report(suite, tmp_path, ending):
    (tmp_path / "log").write_text("earlier\n")
    done = run(["sh", "-c", f"{shlex.join(KDTR)} {CHECK} --json {ending}"], tmp_path)
    log = (tmp_path / "log").read_text()
    assert (done.returncode, log.count('"passed"'), log.count('"passed": true')) == (0, 1, 1)
    assert log.startswith("earlier\n")
    assert "PASSED" in log + done.stdout


def test_goldens_do_not_replace_a_ports_results(cli):
    Path("out/tree_accept").mkdir(parents=True)
    kdtr.save("out/tree_accept/default.kdtr", {"note": "mine"})
    assert "is not a golden" in cli("gen", "out", "--op", "tree_accept", status=2).output
    assert kdtr.load("out/tree_accept/default.kdtr") == {"note": "mine"}
