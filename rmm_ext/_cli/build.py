"""`rmm-ext build`."""

import argparse
from importlib import import_module

from rmm_ext._base.errors import AdaptorError
from rmm_ext._cli import CommandError

DESCRIPTION = """Compile the PyTorch adaptor now, and not on first use.

    It needs a C++ compiler (CXX) and the torch that it will run with, but no GPU.
    Prints the path of the result, which lies under RMM_EXT_CACHE_DIR if that is set.
    """
EXAMPLES = """\
example, for a container image:
  RMM_EXT_CACHE_DIR=/opt/rmm_ext rmm-ext build
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def execute(options: argparse.Namespace) -> int:
    try:
        import_module("torch")  # first, because under `run` its import uses the builder
        from rmm_ext._adaptor.builder import build_ahead, load

        path = build_ahead()
        load()  # so that a binary which does not load fails the image, and not the job
        print(path)
    except AdaptorError as error:
        raise CommandError(error) from None
    except ImportError as error:
        raise CommandError(f"{error}. `rmm-ext doctor` says what to install.") from None
    return 0
