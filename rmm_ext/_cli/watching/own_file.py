"""A file that one process keeps replacing, and that readers never see half written."""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO


class OwnFile:
    """Takes the first of the names that no running process has.

    The owner locks each new version before renaming it into place. So a restarted job can take over
    its old files, and the folder, which a collector reads, needs no lock files.
    """

    def __init__(self, names: Sequence[Path]) -> None:
        names[0].parent.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.path = name
            if self.path.exists() and not self.path.is_file():
                raise OSError(errno.EINVAL, f"{self.path.name} is not a regular file")
            self._version: BinaryIO = self.path.open("ab")
            if _lock(self._version) and self._is_current():
                return
            self._version.close()
        raise OSError(errno.EBUSY, "another process is writing it")

    def write(self, data: bytes) -> None:
        """A failure leaves the last version as it was."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f".rmm_ext-{uuid.uuid4().hex}")
        with contextlib.ExitStack() as undo:
            version = undo.enter_context(partial.open("xb"))
            undo.callback(partial.unlink, missing_ok=True)
            _lock(version)
            version.write(data)
            version.flush()
            partial.replace(self.path)
            undo.pop_all()
        self._version, previous = version, self._version
        previous.close()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        self._version.close()

    def _is_current(self) -> bool:
        """False if we locked an old version, which its owner has since replaced."""
        return os.path.samestat(os.fstat(self._version.fileno()), self.path.stat())


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True
