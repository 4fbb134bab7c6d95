"""A stale build would let a broken source pass, so every change must bring a new one."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import build_cache
import pytest


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(build_cache, "FOLDER", tmp_path / "cache")


def test_workers_share_one_build():
    builds = []

    def read(_):
        path = build_cache.cached("x", 1, lambda path: builds.append(path.write_text("built")))
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(8))) == ["built"] * 8
    assert len(builds) == 1


def test_a_failed_build_is_not_kept():
    def fail(path):
        path.write_text("half")
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        build_cache.cached("x", 1, fail)
    assert build_cache.cached("x", 1, lambda path: path.write_text("all")).read_text() == "all"


def test_a_large_product_replaces_its_last_version():
    def product(key):
        return build_cache.cached("x", key, lambda path: path.write_text(key), keep_older=False)

    old, new = product("old"), product("new")
    assert (old.exists(), new.read_text()) == (False, "new")


def test_a_changed_header_or_flag_brings_a_new_program(tmp_path):
    header, source = tmp_path / "status.h", tmp_path / "main.c"
    source.write_text('#include "status.h"\nint main(void) { int unused; return STATUS; }')
    for status in 3, 4:
        header.write_text(f"#define STATUS {status}")
        assert subprocess.run([build_cache.compiled("gcc", source)]).returncode == status
    with pytest.raises(AssertionError, match="unused"):
        build_cache.compiled("gcc", "-Wall", "-Werror", source)
