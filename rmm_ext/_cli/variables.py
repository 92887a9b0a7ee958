"""Turns the options of `run` and `env` into the variables that switch the pool on."""

import argparse
import os
import re
import sys
import warnings

from rmm_ext._base import linking
from rmm_ext._base.environment import keep_nccl_registration_off
from rmm_ext._base.options import parse_options
from rmm_ext._base.sizes import SizeWarning
from rmm_ext._cli import CommandError, settings

_SITE = os.path.join(os.path.dirname(__file__), "site")
_OPTIONS = (*settings.POOL_OPTIONS, "stats", "record", "keep", "metrics")
_POOL_HELP = "virtual (ours, the default), rmm (RMM's classic), none, or torch (PyTorch's own)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--stats", action=switch, help="print each rank's live, peak and held bytes at exit")
    add("--record", metavar="DIR", help="write one trace per rank, for `rmm-ext report DIR`")
    add("--keep", metavar="SIZE", help="bound each trace to its latest events, such as 200MB")
    add("--metrics", metavar="FILE", help="keep a Prometheus text file up to date, one per process")

    add = parser.add_argument_group("pool options").add_argument
    add("--pool", metavar="KIND", help=_POOL_HELP)
    add("--initial-pool-size", metavar="SIZE", help="such as 2GiB, 500MB or 25%%; default: empty")
    add("--maximum-pool-size", metavar="SIZE", help="default: the whole GPU")
    add("--overflow", metavar="SIZE", help="host memory to use once the GPU is full; default: none")
    add("--managed-memory", action=switch, help="use managed memory; default: off")
    add("--cross-stream-reuse", action=switch, help="reuse other streams' memory; default: on")
    add("--move-pages", action=switch, help="move idle pages under large requests; default: on")
    add("--stacks", metavar="MODE", help="which blocks get a line: sampled (the default), all, off")


def export(options: argparse.Namespace) -> dict[str, str]:
    """Checks the options and puts them in our environment. Returns all that a program needs."""
    _check_rmm()
    for name in _OPTIONS:
        if (value := getattr(options, name)) is not None:
            if not str(value).strip():  # as from a shell variable that is not set
                raise CommandError(f"--{name.replace('_', '-')} is empty. Give it a value.")
            os.environ[settings.variable(name)] = str(int(value) if type(value) is bool else value)
    names = ["PYTHONPATH", *map(settings.variable, _OPTIONS)]
    if _checked_pool() == "virtual":
        keep_nccl_registration_off()  # NCCL may start before the first allocation
        names.append("NCCL_GRAPH_REGISTER")
    if folder := settings.text("record"):
        os.environ[settings.variable("record")] = _prepare_folder(folder)
    elif options.keep:
        raise CommandError("--keep bounds a recording. Add --record DIR.")
    if file := settings.text("metrics"):
        os.environ[settings.variable("metrics")] = _prepare_metrics(file)
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *(p for p in paths if p != _SITE)])
    return {name: os.environ[name] for name in names if name in os.environ}


def _check_rmm() -> None:
    try:
        if linking.installed_rmm() != linking.built_for_rmm():
            linking.load_librmm()  # which explains
    except ImportError as error:
        raise CommandError(error) from None


def _checked_pool() -> str | None:
    try:
        settings.switch("stats")
        settings.keep_bytes()
        keywords = settings.pool_keywords()
    except ValueError as error:
        raise CommandError(error) from None
    try:
        with warnings.catch_warnings(record=True, action="error") as caught:  # ignored options
            warnings.simplefilter("always", SizeWarning)
            parsed = parse_options(**keywords)
    except (ValueError, UserWarning) as error:
        raise CommandError(_with_flags(error)) from None
    for warning in caught:
        _warn(_with_flags(warning.message))
    if settings.pool() != "torch":
        return parsed.pool
    if keywords:  # not an error, so that the two runs of a comparison differ in one flag
        _warn(_with_flags(f"--pool torch ignores {', '.join(keywords)}."))
    return "torch"


def _with_flags(message: object) -> str:
    names = "|".join((*settings.SIZES, *settings.SWITCHES, "stacks"))
    text = re.sub(names, lambda name: settings.spelling(name[0]), str(message))
    return text.replace("pool_allocator=True", "--pool rmm")


def _warn(message: str) -> None:
    print(f"rmm-ext: warning: {message}", file=sys.stderr)


def _prepare_metrics(file: str) -> str:
    path = os.path.realpath(os.path.expanduser(file))  # replacing a link would cut it
    if file.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise CommandError(f"cannot write metrics to {file}. Name a plain file, such as job.prom.")
    _prepare_folder(os.path.dirname(path), "write metrics")
    return path


def _prepare_folder(folder: str, purpose: str = "record") -> str:
    folder = os.path.abspath(os.path.expanduser(folder))  # the program may change directory
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise CommandError(
            f"cannot {purpose} to {folder}: {reason}. Name another folder."
        ) from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise CommandError(
            f"cannot {purpose} to {folder}: it is not writable. Name another folder."
        )
    return folder
