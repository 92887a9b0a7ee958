"""`rmm-ext fit`. The work is in rmm_ext._fit, which is imported only when the command runs."""

import argparse
import dataclasses
import os

from rmm_ext._cli import CommandError, variables

DESCRIPTION = """Tell whether an unchanged job fits a GPU, on a machine that has none.

    The job runs on simulated GPUs, under PyTorch's allocator and under rmm_ext's, until its
    third optimizer step or its end. It cannot change your files or reach another host.
    The exit status follows rmm_ext's verdict: 0 fits or tight, 3 too large, 4 unknown.
    """
EXAMPLES = """\
examples:
  rmm-ext fit --gpu h100 -- torchrun --nproc-per-node 8 train.py
  rmm-ext fit --gpu 24GiB --largest 1:128 -- python train.py --batch-size {}
  rmm-ext fit --gpu l4 --fetch Qwen/Qwen2.5-7B -- python finetune.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --gpu NAME-or-SIZE [options] -- command [arguments]"
    add = parser.add_argument
    add("program", nargs=argparse.REMAINDER, metavar="command", help="what starts the job")
    add("--gpu", required=True, metavar="NAME-or-SIZE", help="such as h100, l4, 4090 or 24GiB")
    add("--steps", type=int, default=3, metavar="N", help="optimizer steps to run; default: 3")
    add("--largest", metavar="LOW:HIGH", help="find the largest number that fits in place of {}")
    add("--json", action="store_true", help="print the answer as one JSON object")
    add(
        "--gpus", type=int, default=1, metavar="N", help="GPUs that the job sees; default: 1 a rank"
    )
    add("--ranks", metavar="LIST", help="the ranks to run, such as 0,7 or all; default: 0")
    add("--allowance", metavar="SIZE", help="memory outside PyTorch; default: 1GiB, 3GiB with NCCL")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each run; default: 600")
    about = "get a Hugging Face model's small files and shapes, without its weights"
    add("--fetch", action="append", default=[], metavar="MODEL", help=about)
    about = "leave out rmm_ext's allocator, which halves the work; the status follows PyTorch's"
    add("--torch-only", action="store_true", help=about)
    add("--show-output", action="store_true", help="copy what the job prints to stderr")
    about = "let the job write real files and reach other hosts"
    add("--no-sandbox", dest="sandbox", action="store_false", help=about)


def _pool_variables() -> dict[str, str]:
    """What `rmm-ext run` would set, given no options."""
    parser, before = argparse.ArgumentParser(), dict(os.environ)
    variables.add_arguments(parser)
    try:
        return variables.export(parser.parse_args([]))
    finally:
        os.environ.clear()
        os.environ.update(before)


def execute(options: argparse.Namespace) -> int:
    from rmm_ext._fit.command import Question, answer
    from rmm_ext._fit.errors import FitError

    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Question)}
    try:
        return answer(Question(**given), _pool_variables())
    except FitError as error:
        raise CommandError(error) from None
