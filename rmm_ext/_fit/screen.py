"""The answer, as a screen of text and as JSON."""

import os
import re
import shutil
import textwrap
from dataclasses import asdict
from typing import Any

from rmm_ext._base.sizes import format_bytes
from rmm_ext._fit.cards import Card
from rmm_ext._fit.messages import HARMLESS, Contents
from rmm_ext._fit.progress import as_text
from rmm_ext._fit.verdicts import Answer

_TITLES = {"torch": "PyTorch", "rmm_ext": "rmm_ext"}
_SHOWN, _OUTPUT_LINES = 4, 8
_NOT_SEEN = (
    "whatever the job does later or with other data, such as an evaluation, a checkpoint or a "
    "longer batch"
)


def _deciding(answers: dict[str, Answer]) -> Answer:
    return answers.get("rmm_ext", answers["torch"])


def _merged(answers: dict[str, Answer], name: str) -> list[str]:
    return [*dict.fromkeys(each for answer in answers.values() for each in getattr(answer, name))]


def _not_seen(answer: Answer) -> list[str]:
    unseen = [_NOT_SEEN]
    if 0 < len(answer.ranks) < answer.world_size:
        ranks = f"rank{'s' * (len(answer.ranks) > 1)} {', '.join(map(str, answer.ranks))}"
        unseen.append(f"other ranks: only {ranks} of {answer.world_size} ran (see --ranks)")
    return unseen


def as_json(card: Card, answers: dict[str, Answer], *, has_largest: bool) -> dict[str, Any]:
    left_out = {"guesses", "contents", *([] if has_largest else ["largest"])}
    result: dict[str, Any] = {
        "gpu": {
            "name": card.name,
            "capacity_bytes": card.capacity,
            "compute_capability": f"{card.capability // 10}.{card.capability % 10}",
        }
    }
    for name, answer in answers.items():
        result[name] = {key: value for key, value in asdict(answer).items() if key not in left_out}
    contents = answers["torch"].contents
    return result | {
        "at_peak": {
            "live_bytes": contents.total,
            "kinds": contents.kinds,
            "modules": contents.modules,
            "lines": contents.lines,
        },
        "guesses": _merged(answers, "guesses"),
        "not_seen": _not_seen(_deciding(answers)),
    }


def as_screen(card: Card, answers: dict[str, Answer], *, has_largest: bool) -> str:
    ours = _deciding(answers)
    lines = _paragraph(
        f"Simulated {card.name}: {format_bytes(card.capacity)}, of which "
        f"{format_bytes(ours.allowance_bytes)} is the allowance for memory outside PyTorch."
    )
    lines += ["", *_table(card, answers, has_largest=has_largest), ""]
    lines += _by_allocator(answers, "cause", "{}")
    if output := [line for line in as_text(ours.output).splitlines() if line.strip()]:
        lines += ["Its last output:", *(f"  {line:.200}" for line in output[-_OUTPUT_LINES:])]
    lines += _by_allocator(answers, "progress", "The job {}.")
    for note in _merged(answers, "notes"):
        lines += _paragraph(note)
    if ours.verdict != "unknown":
        lines += _paragraph(f"Not seen: {'; '.join(_not_seen(ours))}.")
    lines += _contents(answers["torch"])
    if guesses := sorted(_merged(answers, "guesses"), key=lambda each: each.endswith(HARMLESS)):
        lines += ["", "These lines read values that were guessed:"]
        lines += [f"  {_short(guess)}" for guess in guesses[:_SHOWN]]
        if more := guesses[_SHOWN:]:
            lines.append(f"  and {len(more)} more, which --json lists")
    return as_text("\n".join(lines))


def _short(text: str) -> str:
    text = re.sub(r"(?<!\S)/\S*/(site|dist)-packages/(\w+/)(\S+/)?", r"\2", text)
    return text.replace(f" {os.getcwd()}/", " ").removeprefix(f"{os.getcwd()}/")


def _paragraph(text: str) -> list[str]:
    width = min(shutil.get_terminal_size((100, 0)).columns, 120)
    options: Any = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(_short(text), width, **options)


def _by_allocator(answers: dict[str, Answer], name: str, form: str) -> list[str]:
    texts = {_TITLES[key]: getattr(answer, name) for key, answer in answers.items()}
    if len(distinct := set(texts.values())) == 1:
        return [line for text in distinct if text for line in _paragraph(form.format(text))]
    titled = [f"{title}: {form.format(text)}" for title, text in texts.items() if text]
    return [line for text in titled for line in _paragraph(text)]


def _table(card: Card, answers: dict[str, Answer], *, has_largest: bool) -> list[str]:
    rows = [["Allocator", "Verdict", "Largest", "Peak allocated", "Peak reserved", "Of the card"]]
    for name, answer in answers.items():
        share = (answer.peak_reserved_bytes + answer.allowance_bytes) / card.capacity
        peaks = map(format_bytes, (answer.peak_allocated_bytes, answer.peak_reserved_bytes))
        largest = "none" if answer.largest is None else str(answer.largest)
        rows.append([_TITLES[name], answer.verdict, largest, *peaks, f"{share:.0%}"])
    return [
        f"{title:<11}{verdict:<9}{f'{largest:>9}' * has_largest}{''.join(f'{x:>16}' for x in rest)}"
        for title, verdict, largest, *rest in rows
    ]


def _contents(answer: Answer) -> list[str]:
    contents: Contents = answer.contents
    if not contents.total or answer.verdict == "unknown":
        return []
    share = contents.total / answer.peak_allocated_bytes
    lines = ["", f"What was live {'at' if share > 0.99 else f'at {share:.0%} of'} the peak:"]
    for title, sizes, count in (
        ("Kinds", contents.kinds, 5),
        ("Modules", contents.modules, _SHOWN),
    ):
        largest = sorted(sizes.items(), key=lambda item: -item[1])[:count]
        if parts := [f"{name} {format_bytes(size)}" for name, size in largest if size]:
            lines.append(f"  {title + ':':<9}{', '.join(parts)}")
    for line, size in list(contents.lines.items())[:_SHOWN]:
        lines.append(f"  {format_bytes(size):>10}  {_short(line)}")
    return lines
