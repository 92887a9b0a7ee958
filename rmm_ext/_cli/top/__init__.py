"""`rmm-ext top`."""

import argparse
import json
import sys

from rmm_ext._cli import CommandError

DESCRIPTION = """List your running jobs and their GPU memory, or explain one of them.

    Every process that has rmm_ext's pool is listed, with no flag or change to the job.
    In a terminal the list refreshes until you press q; otherwise it is printed once.
    With a PID, it prints which lines, kinds and modules hold that process's memory,
    even if the process hangs.
    """
EXAMPLES = """\
examples:
  rmm-ext top
  rmm-ext top 4711
  rmm-ext top --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="the process to explain")
    parser.add_argument("--json", action="store_true", help="print one JSON object, once")


def execute(options: argparse.Namespace) -> int:
    from rmm_ext._cli.top import asking, showing

    try:
        if options.pid is None and not options.json and sys.stdout.isatty():
            showing.keep_showing(asking.ask_all)
            return 0
        rows = asking.ask_all() if options.pid is None else asking.ask_one(options.pid)
    except (FileNotFoundError, PermissionError) as error:
        raise CommandError(f"cannot read {error.filename}: is /proc mounted?") from None
    if options.json:
        print(json.dumps({"processes": rows}))
    elif options.pid is None:
        showing.show_list(rows)
    else:
        showing.show_explanations(rows)
    return 0
