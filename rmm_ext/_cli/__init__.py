"""The `rmm-ext` command. Every program under `run` imports this package, so it imports little."""

import io
import os
import sys
from collections.abc import Sequence


class CommandError(Exception):
    """An expected failure: printed as one message, with no traceback."""

    def __init__(self, message: object, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. `run` does not return: it becomes the program."""
    from rmm_ext._cli.parser import parse

    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        status: int = options.execute(options)
        sys.stdout.flush()
    except CommandError as error:
        print(f"rmm-ext {options.command}: error: {error}", file=sys.stderr)
        return error.status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would complain
        return 141
    except KeyboardInterrupt:
        return 130
    return status
