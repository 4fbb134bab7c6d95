"""kdtr.h compiles cleanly wherever it claims to, and the docs' examples are real programs."""

import re
from pathlib import Path

import pytest

USER = """
#include <kdtr.h>
#include <kdtr.h>
int NAME(void) {
  kdtr_bundle bundle;
  const bool ok = kdtr_load(&bundle, "in") && kdtr_save(&bundle, "out");
  kdtr_free(&bundle);
  return ok ? kdtr_serve(NULL, 0) : kdtr_refuse("no");
}
"""


def test_the_command_prints_its_folder(tools):
    folder = Path(tools.run(*tools.kdtr, "include-dir").stdout.removesuffix("\n"))
    assert folder.is_absolute()
    assert (folder / "kdtr.h").samefile(tools.include / "kdtr.h")


@pytest.mark.parametrize(
    "command",
    [
        "gcc -std=c99 -O2",
        "gcc -std=gnu17",
        "g++ -std=c++11 -O2",
        "g++ -std=c++20 -fno-exceptions",
    ],
)
def test_two_files_of_one_program_include_it(tools, tmp_path, command):
    for name in "main", "other":
        (tmp_path / f"{name}.c").write_text(USER.replace("NAME", name))
    fussy = ["-Wshadow", "-Wconversion", "-Wcast-qual", "-Wundef"]
    assert tools.compile(*command.split(), *tools.strict, *fussy, *tmp_path.glob("*.c")).exists()


def test_the_examples_in_the_docs(tools, tmp_path):
    text = (tools.root / "docs" / "protocol.md").read_text()
    examples = re.findall(r"```c\n(.*?)```", text, re.DOTALL)
    assert len(examples) == 2
    for index, code in enumerate(examples):
        (tmp_path / f"{index}.c").write_text(code)
    port, reader = (
        tools.compile("gcc", "-std=c99", *tools.strict, tmp_path / f"{index}.c") for index in (0, 1)
    )
    cases = tools.check(port, "--case", "tree_build/chain", "--require", "valid")
    assert [case["grade"] for case in cases] == ["valid"]
    golden = tools.root / "fixtures" / "v1" / "tree-build.kdtr"
    assert re.fullmatch(r"\d+ requests\n", tools.run(reader, golden).stdout)
