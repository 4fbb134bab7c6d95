"""A speed-up in the README says what it is over."""

import re

import pytest


@pytest.fixture
def read(pytestconfig):
    return lambda name: (pytestconfig.rootpath / name).read_text()


def cells(row):
    return [cell.strip() for cell in row.strip("|").split("|")]


def test_each_speed_up_names_peers_that_were_timed(read):
    section = read("README.md").split("\n## Speed\n")[1].split("\n## ")[0]
    header, _, *rows = map(cells, re.findall(r"^\|.*", section, re.M))
    tables = re.findall(r"^(\|.*speed-up \|)$", read("docs/performance.md"), re.M)
    timed = [column for table in tables for column in cells(table)]
    assert rows
    for row in rows:
        for peer in row[header.index("Peers timed")].split("; "):
            name = peer.split(",")[0]
            assert name
            assert any(column.startswith(name) for column in timed), name


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_kernels_that_were_not_timed_are_named(read, page):
    text = " ".join(read(page).split())
    assert "FlashAttention-4 is not among" in text
    assert "best peer" not in text
