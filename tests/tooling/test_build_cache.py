"""A stale build would let a broken source pass, so every change must bring a new one."""

import subprocess

import build_cache
import pytest


def test_a_changed_header_or_flag_brings_a_new_program(tmp_path, monkeypatch):
    monkeypatch.setattr(build_cache, "FOLDER", tmp_path / "cache")
    header, source = tmp_path / "status.h", tmp_path / "main.c"
    source.write_text('#include "status.h"\nint main(void) { int unused; return STATUS; }')
    for status in 3, 4:
        header.write_text(f"#define STATUS {status}")
        assert subprocess.run([build_cache.compiled("gcc", source)]).returncode == status
    with pytest.raises(AssertionError, match="unused"):
        build_cache.compiled("gcc", "-Wall", "-Werror", source)
