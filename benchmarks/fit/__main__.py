"""python -m benchmarks.fit [--checkouts FOLDER] [--write] [TABLE ...]

It needs no GPU. It fails if a target is missed, after printing every row.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.fit import cases
from benchmarks.fit.running import Run, fit
from benchmarks.machine import ROOT
from benchmarks.report.page import rewrite
from rmm_ext._base.sizes import format_bytes

_HERE = Path(__file__).parent
_SCRIPTS = {name: shlex.quote(f"{_HERE / name}.py") for name in ("described", "llama", "offline")}
_MANUAL = ROOT / "docs" / "fit.md"
_TOLERANCE = 0.02

Row = tuple[list[str], bool]
"""Its cells, and whether it meets its target."""


def _run(options: str, command: str, folder: Path, *, weighs: bool = False) -> Run:
    if not folder.is_dir():
        sys.exit(f"{folder} is missing. docs/fit.md lists what --checkouts must hold.")
    words = [*options.split(), "--timeout", "1800"]
    return fit(words, ["sh", "-c", command.format(**_SCRIPTS)], folder, weighs=weighs)


def _under_torch(case: cases.Peak | cases.Account, checkouts: Path) -> Any:
    run = _run(f"{case.options} --torch-only", case.command, checkouts / case.folder)
    return run.answer["torch"]


def _link(path: str) -> str:
    name = path.partition("/")[2].replace("/issues/", " #")
    return f"[{name}](https://github.com/{path})"


def _peaks(checkouts: Path) -> Iterator[Row]:
    yield ["Program", "Source", "Its torch", "Peak", "Published", "Simulated", "Off by"], True
    for case in cases.PEAKS:
        answer = _under_torch(case, checkouts)
        found = answer[f"peak_{case.figure}_bytes"]
        error = found / case.bytes - 1
        is_met = abs(error) <= _TOLERANCE and answer["verdict"] != "unknown"
        result = answer["cause"] if answer["verdict"] == "unknown" else f"{error:+.1%}"
        cells = [case.name, _link(case.source), case.torch, case.figure]
        yield [*cells, format_bytes(case.bytes), format_bytes(found), result], is_met


def _accounts(checkouts: Path) -> Iterator[Row]:
    yield ["Job", "Report", "Card", "On the card", "Simulated peak", "Verdict"], True
    for case in cases.ACCOUNTS:
        answer = _under_torch(case, checkouts)
        expected = ("too large",) if case.ran_out else ("fits", "tight")
        cells = [case.name, _link(case.issue), case.options.split()[1]]
        cells += [
            "ran out" if case.ran_out else "ran",
            format_bytes(answer["peak_allocated_bytes"]),
        ]
        yield [*cells, answer["verdict"]], answer["verdict"] in expected


def _costs(checkouts: Path) -> Iterator[Row]:
    from benchmarks.fit import llama

    yield ["Job", "Verdict", "Host memory", "Seconds", "CPU seconds", "Target"], True
    with tempfile.TemporaryDirectory() as folder:
        llama.write_checkpoint("7B", Path(folder))
        for name, options, command, seconds, gib in (
            ("Llama 2 7B, built on the host", "--gpu h200", "python {llama} 7B", 60, 4),
            (
                "Llama 2 7B, `from_pretrained` and Trainer",
                "--gpu h200",
                "python {llama} 7B .",
                60,
                4,
            ),
            ("Llama 2 70B, FSDP2", "--gpu b200", "torchrun --nproc-per-node 8 {llama} 70B", 300, 8),
        ):
            run = _run(options, command, Path(folder), weighs=True)
            # An idle machine takes no longer than either time.
            is_met = min(run.seconds, run.cpu_seconds) < seconds and run.host_bytes < gib << 30
            verdict = run.answer["torch"]["verdict"]
            cells = [name, verdict, format_bytes(run.host_bytes)]
            cells += [f"{run.seconds:.0f}", f"{run.cpu_seconds:.0f}"]
            yield [*cells, f"{gib} GiB, {seconds} s"], is_met and verdict == "fits"


def _programs(checkouts: Path) -> Iterator[Row]:
    yield ["Program", "Verdict", "Reserved by PyTorch", "By rmm_ext", "CPU seconds"], True
    timm = "train.py --data-dir images --model resnet50 -b 128 --amp --channels-last -j 1"
    nanogpt = "torchrun --nproc_per_node=8 train.py config/train_gpt2.py --wandb_log=False"
    for name, command, folder in (
        ("nanoGPT's GPT-2, compiled, on 8 ranks", nanogpt, "nanoGPT"),
        (
            "timm's ResNet-50 on 2 ranks",
            f"torchrun --nproc_per_node=2 {timm}",
            "pytorch-image-models",
        ),
    ):
        run = _run("--gpu h100", "python {offline} && " + command, checkouts / folder)
        answers = run.answer["torch"], run.answer["rmm_ext"]
        peaks = [format_bytes(answer["peak_reserved_bytes"]) for answer in answers]
        cells = [name, answers[1]["verdict"], *peaks, f"{run.cpu_seconds:.0f}"]
        yield cells, all(answer["verdict"] == "fits" for answer in answers)


_TABLES = {"peaks": _peaks, "reports": _accounts, "cost": _costs, "programs": _programs}


def _example() -> str:
    command = ["--gpu", "h100", "--", "python", "llama.py", "7B"]
    words = [sys.executable, "-m", "rmm_ext", "fit", *command]
    screen = subprocess.run(words, cwd=_HERE, stdout=subprocess.PIPE, text=True, check=True).stdout
    return f"```text\n$ rmm-ext fit {' '.join(command)}\n{screen}```"


def _table(rows: Iterator[Row]) -> tuple[str, bool]:
    titles, _ = next(rows)
    lines, met = [titles, ["---"] * len(titles)], []
    for cells, is_met in rows:
        lines.append(cells if is_met else [*cells[:-1], f"**{cells[-1]}**"])
        met.append(is_met)
        print(" | ".join(lines[-1]), flush=True)
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{text}\n\n{sum(met)} of {len(met)} meet the target.", all(met)


def main() -> int:
    names = ["example", *_TABLES]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(names))
    parser.add_argument("--checkouts", type=Path, default=Path(), help="holds the outside programs")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/fit.md")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(names):
        parser.error(f"there is no table {unknown.pop()!r}; choose from {', '.join(names)}")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    all_met = True
    for name in options.tables or names:
        if name == "example":
            print(text := _example())
        else:
            text, is_met = _table(_TABLES[name](options.checkouts))
            all_met &= is_met
            print(text.rpartition("\n")[2])
        if options.write:
            rewrite(_MANUAL, {f"fit-{name}": text})
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
