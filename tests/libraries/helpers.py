"""What the tests of other libraries share."""

import ctypes
import importlib
import os
import sys

from pytorch.helpers import MIB, block, span
from support import driver, run


def import_stand_in(folder, name, source=""):
    """A package under the name of a library that cannot start here."""
    package = folder
    for part in name.split("."):
        package /= part
        package.mkdir(exist_ok=True)
        (package / "__init__.py").touch()
    (package / "__init__.py").write_text(source)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def load_empty_library(folder, name):
    run([os.environ.get("CXX", "c++"), "-shared", "-x", "c++", os.devnull, "-o", folder / name])
    return ctypes.CDLL(str(folder / name))


def is_whole(tensor):
    return driver.is_in_one_allocation(*span(tensor))


def has_legacy_ipc(tensor):
    return driver.has_legacy_ipc(tensor.data_ptr())


def leave_idle_pages():
    """So that a paged pool would build the next large block from many."""
    blocks = [block(40 * MIB) for _ in range(12)]
    del blocks
