"""Joins the commands' parsers. A command's module imports nothing heavy until it executes."""

import argparse
import inspect
import re
from collections.abc import Sequence

import rmm_ext
from rmm_ext._cli import build, doctor, env, fit, report, run, top

_COMMANDS = {
    "run": run,
    "env": env,
    "top": top,
    "doctor": doctor,
    "report": report,
    "fit": fit,
    "build": build,
}

_EXAMPLES = """\
examples:
  rmm-ext doctor
  torchrun --nproc-per-node 8 -m rmm_ext run --record traces train.py
  rmm-ext report traces
"""


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rmm-ext",
        description="One GPU memory pool for PyTorch and RAPIDS.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rmm-ext {rmm_ext.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        description = inspect.cleandoc(module.DESCRIPTION)
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=module.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)

    # DeepSpeed and torch.distributed.launch put this first, taking us for the training script.
    arguments = list(arguments)
    for_program = []
    if arguments and re.fullmatch(r"--local[-_]rank=-?\d+", arguments[0]):
        for_program.append(arguments.pop(0))
    options = parser.parse_args(arguments, argparse.Namespace(launcher_arguments=for_program))
    if options.command is None:
        parser.error(f"choose a command: {', '.join(_COMMANDS)}")
    return options
