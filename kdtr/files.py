"""Writing a file so that a reader sees the old content or the new, never a part."""

import errno
import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


def json_bytes(content: object) -> bytes:
    """The one layout of reports and manifests, by which they are recognised later."""
    return json.dumps(content, indent=2).encode() + b"\n"


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Give a binary file that replaces `path` once the block ends without an error.

    As with `open`, a symbolic link is written through, an existing file keeps its permissions
    and a new one follows the umask. A pipe or device cannot be replaced, so it is written to.
    """
    try:
        old_mode = os.stat(path).st_mode
    except FileNotFoundError:
        old_mode = None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        with open(path, "wb") as file:
            yield file
        return
    if old_mode is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = Path(os.path.realpath(path))
    # Beside the target, because a rename is atomic only within one file system.
    draft = target.with_name(f".kdtr-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "x+b") as file:
            if old_mode is not None:
                draft.chmod(stat.S_IMODE(old_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        # The caller knows the destination's name, not the draft's.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if draft.exists():
            draft.unlink()
