"""Writing a file whole or not at all, with the protections of the one that it replaces."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` if the block succeeds. Errors name `path`."""
    try:
        older = _replaceable(path)
        target = os.path.realpath(path)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
            draft = os.path.join(folder, "draft")
            with open(draft, "wb") as file:
                if older is not None:
                    _copy_owner(older, draft)
                    shutil.copystat(target, draft)  # the mode, and on Linux any access list
                    os.utime(draft)
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a crash could leave neither file's content
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _replaceable(path: str) -> os.stat_result | None:
    """The older file's status, if there is one. Renaming over it would ask none of this."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):  # a folder's name
            raise
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file, but a pipe, a socket or a device")
    # The mode counts for root too, whom `access` allows everything.
    if not ("w" in stat.filemode(status.st_mode) and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")
    return status


def _copy_owner(older: os.stat_result, draft: str) -> None:
    """As far as it is allowed: only root gives a file away, and only a member to a group."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, older.st_gid), (older.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
