"""The docs' links, and their examples that need no model and no GPU."""

import re
import sys
from types import SimpleNamespace

import pytest
from doc_examples import PAGES, ROOT, examples, run_example

from kdtr import reference

# Tests of their own run these: beside the models', the kernels' and the audit's.
ELSEWHERE = r"import (torch|decode|dflash)|import gpu|kdtr\.gpu import|committed.: output|def log\("
ON_THE_HOST = [
    pytest.param(page, example, id=f"{page}-{i}")
    for page in PAGES
    for i, example in enumerate(examples(page))
    if not re.search(ELSEWHERE, example)
]


@pytest.mark.parametrize(("page", "example"), ON_THE_HOST)
def test_it_runs_and_prints_what_its_comments_say(page, example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "check_port.py").write_text("from kdtr.reference import tree_build")
    engine = SimpleNamespace(
        build_tree=reference.build_ddtree_tree_from_topk, follow_tree=reference.follow_verified_tree
    )
    monkeypatch.setitem(sys.modules, "my_engine", engine)
    run_example(page, example)
    printed = iter(capsys.readouterr().out.splitlines())
    for said in re.findall(r"^print\(.*\)  # (\[.*)$", example, re.M):
        assert said in printed


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", (ROOT / page).read_text()
    ):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
