"""`rmm-ext run`.

It puts the options in the environment and replaces itself with the program, so that arguments,
`__main__`, tracebacks, signals and the exit status are the program's own. The `sitecustomize` that
it adds to PYTHONPATH does the rest, in every Python below.
"""

import argparse
import errno
import os
import shutil
import signal
import sys
from typing import NoReturn

from rmm_ext._cli import CommandError, variables

DESCRIPTION = """Run an unchanged program, or any command that starts one, on the pool.

    In every Python process below it, PyTorch, RAPIDS, CuPy and Numba then share one
    pool on each GPU that the process uses. Each option is also a variable, such as
    RMM_EXT_MAXIMUM_POOL_SIZE=80% or RMM_EXT_STATS=1; the flag wins.
    """
EXAMPLES = """\
examples:
  rmm-ext run --stats train.py --epochs 3
  rmm-ext run --maximum-pool-size 80% -m my_package.train
  rmm-ext run --record traces -- torchrun --nproc-per-node 8 train.py
  rmm-ext run -- jupyter lab
"""

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | -c code | -- command) [arguments]"
    about = "what you would give to python, or any command"
    parser.add_argument("program", nargs=argparse.REMAINDER, help=about)
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("-m", dest="kind", action="store_const", const="-m", help="the program is a module")
    kind("-c", dest="kind", action="store_const", const="-c", help="the program is code")
    variables.add_arguments(parser)


def execute(options: argparse.Namespace) -> NoReturn:
    after_dashes = options.program[:1] == ["--"]
    program = options.program[after_dashes:]
    if not program or not (program[0] or options.kind):
        raise CommandError("name the program, as in `rmm-ext run train.py`.")
    path = None if options.kind else _find_command(program[0], after_dashes=after_dashes)
    if path:
        words = [*program, *options.launcher_arguments]
    else:
        path = sys.executable
        head = [options.kind, program[0]] if options.kind else program[:1]
        words = [path, *_interpreter_options(), *head, *options.launcher_arguments, *program[1:]]
    variables.export(options)
    _exec(path, words)


def _find_command(word: str, *, after_dashes: bool) -> str | None:
    """The file to execute, or None if the word is for Python."""
    if word.startswith("-") or os.path.isfile(os.path.join(word, "__main__.py")):
        return None
    found = shutil.which(word)
    if after_dashes and found and os.sep not in word and not word.endswith(_PYTHON_SUFFIXES):
        return found  # as in a shell, a file here named `env` or `ray` does not hide the command
    if os.path.isfile(word):
        return None if _is_script(word, after_dashes=after_dashes) else word
    if found:
        return found
    if after_dashes and not word.endswith(_PYTHON_SUFFIXES) and not os.path.exists(word):
        raise CommandError(f"{word}: command not found. Check its spelling and PATH.", 127)
    return None  # Python reports a missing script itself


def _is_script(path: str, *, after_dashes: bool) -> bool:
    if path.endswith(_PYTHON_SUFFIXES) or not os.access(path, os.R_OK):
        return True
    with open(path, "rb") as file:
        line = file.readline(256)
    if line.startswith(b"#!") and b"python" in line:
        # As a command, such as another environment's `jupyter`, it chooses its own Python.
        return not (after_dashes and os.access(path, os.X_OK))
    return not line.startswith((b"#!", b"\x7fELF")) and not path.endswith(".sh")


def _exec(path: str, words: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # the command would inherit that
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(path, words)
    except OSError as error:
        if error.errno == errno.ENOEXEC and path.endswith(".sh"):  # no #! line, which shells allow
            os.execv("/bin/sh", ["sh", path, *words[1:]])
        cure = "Make it executable, and check the interpreter in its first line"
        raise CommandError(f"cannot start {path}: {error.strerror}. {cure}.", 126) from None


def _interpreter_options() -> list[str]:
    """What stood before `-m rmm_ext`, such as torchrun's -u."""
    main = sys.modules["__main__"].__spec__
    if main is None or main.name != "rmm_ext.__main__":
        return []  # the options in a console script's first line are not the user's
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise CommandError(
            "python's -E, -I and -S keep the pool from being set up; leave them out."
        )
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not last.startswith("-"):
        last = options.pop()
    joined = last[: last.index("m")]  # as in -um
    return options if joined == "-" else [*options, joined]
