"""A write that does not finish leaves the old file."""

import errno
import os
import signal
import stat
import sys

import pytest
from small_suite import run

import kdtr
from kdtr.files import atomic_write

# The kernel stops the write at 4 KiB: with an error, or with a signal that kills without clean-up.
LIMITED_SAVE = """
import resource, signal, sys
import numpy, kdtr
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    kdtr.save(sys.argv[1], {"x": numpy.zeros(int(sys.argv[3]), "u1")})
except OSError as error:
    print(error.errno, error.filename)
"""


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.kdtr"
    kdtr.save(path, {"x": "old"})
    return path


@pytest.mark.parametrize(
    ("handler", "size"),
    [("SIG_DFL", 100_000), ("SIG_IGN", 4000), ("SIG_IGN", 100_000)],
    ids=["killed", "a full disk at the flush", "a full disk at a write"],
)
def test_a_save_that_is_cut_short(old, handler, size):
    done = run([sys.executable, "-c", LIMITED_SAVE, old, handler, str(size)], old.parent)
    assert kdtr.load(old) == {"x": "old"}
    drafts = [draft.stat().st_size for draft in old.parent.iterdir() if draft != old]
    if handler == "SIG_DFL":
        assert (done.returncode, drafts) == (-signal.SIGXFSZ, [4096])
    else:
        assert (done.stdout, drafts) == (f"{errno.EFBIG} {old}\n", [])


def test_an_interrupt(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old):
        raise KeyboardInterrupt
    assert kdtr.load(old) == {"x": "old"}
    assert list(old.parent.iterdir()) == [old]


def test_a_new_file_has_the_permissions_that_open_gives_and_a_replaced_one_its_own(old):
    plain = old.with_name("plain")
    plain.touch()
    assert old.stat().st_mode == plain.stat().st_mode
    old.chmod(0o640)
    kdtr.save(old, {})
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(old):
    old.chmod(0o444)
    with pytest.raises(PermissionError):
        kdtr.save(old, {})
    assert kdtr.load(old) == {"x": "old"}


@pytest.mark.parametrize("target", ["old.kdtr", "absent.kdtr"])
def test_a_link_is_written_through(old, target):
    link = old.with_name("link")
    link.symlink_to(target)
    kdtr.save(link, {"x": "new"})
    assert link.is_symlink()
    assert kdtr.load(old.with_name(target)) == {"x": "new"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(path) as file:
            file.write(b"through")
        assert reader.read() == b"through"
    assert path.is_fifo()


def test_the_longest_file_name(tmp_path):
    path = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    kdtr.save(path, {"x": "long"})
    assert kdtr.load(path) == {"x": "long"}


@pytest.mark.parametrize(
    ("name", "error"),
    [("absent/x", FileNotFoundError), ("", IsADirectoryError), ("old.kdtr/x", NotADirectoryError)],
)
def test_an_error_names_the_destination(old, name, error):
    with pytest.raises(error) as caught:
        kdtr.save(old.parent / name, {})
    assert caught.value.filename == str(old.parent / name)
