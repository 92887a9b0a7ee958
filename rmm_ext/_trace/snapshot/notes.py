"""What the report says of a snapshot beyond its verdict."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.usage import Usage
from rmm_ext._trace.format import Kind
from rmm_ext._trace.snapshot.history import History
from rmm_ext._trace.snapshot.limits import LimitExceeded

if TYPE_CHECKING:
    from rmm_ext._trace.snapshot.estimate import Peak

_RECORD = "Call torch.cuda.memory._record_memory_history() before building the model"
_NOTABLE_SHARE = 0.02


def notes(name: str, history: History, usage: Usage, devices: int) -> Iterator[tuple[str, str]]:
    """Marks and their texts."""
    who = f"{name}, GPU {usage.device}"
    yield "replay", f"{who}: {_replay(history, usage, devices)}"
    for gap in _gaps(history, usage):
        yield "partial", f"{who}: {gap}"


def _replay(history: History, usage: Usage, devices: int) -> str:
    theirs, live = usage.peak_held_bytes, usage.peak.live_bytes
    opening = f"PyTorch held {format_bytes(theirs)} for {format_bytes(live)} live"
    try:
        from rmm_ext._trace.snapshot.estimate import estimate

        ours = estimate(history, usage, devices)
    except ImportError as error:  # the pool's library links to RMM's
        return f"{opening}. Not replayed: {error}"
    except LimitExceeded as error:
        return f"{opening}. The replay was given up: it {error}."
    repeating = ours.higher_peak if ours.higher_peak and usage.has_history else ours.peak
    usage.would_hold_bytes = repeating.most_held_bytes
    usage.would_be_live_bytes = repeating.live_bytes
    if usage.has_history:
        amount = _amount(ours.peak, theirs, live)
        sentences = [f"{opening} at the peak; rmm_ext would hold {amount}."]
        if ours.higher_peak:
            sentences = [
                f"{opening} at the peak; so far rmm_ext would have held {amount}. If the job "
                f"repeats these requests, what they leave behind adds to the next peak, and "
                f"rmm_ext would hold {format_bytes(repeating.most_held_bytes)} for "
                f"{format_bytes(repeating.live_bytes)} live. Record a later step to compare that "
                "with PyTorch."
            ]
        if repeating.is_rising:
            sentences.append("The pool was still growing when the replay ended.")
        sentences += _cached_at_start(history, theirs)
    else:
        sentences = [
            f"{opening}; rmm_ext would hold {format_bytes(usage.would_hold_bytes)} for those "
            "blocks alone, and more for any earlier peak."
        ]
    if history.capacity:
        outcome = "have served" if ours.serves_failed_request else "also have refused"
        sentences.append(
            f"In the {format_bytes(history.capacity.bytes)} that PyTorch could have, rmm_ext would "
            f"{outcome} the last request that failed."
        )
    return " ".join(sentences)


def _amount(ours: "Peak", theirs: int, live: int) -> str:
    bounds = sorted({ours.least_held_bytes, ours.most_held_bytes})
    text = " to ".join(map(format_bytes, bounds))
    if theirs >= live > 0:  # otherwise PyTorch's figure is inconsistent
        text += f" ({' to '.join(_change(bound, theirs) for bound in bounds)})"
    return text + (", depending on how its streams overlap" if len(bounds) > 1 else "")


def _change(ours: int, theirs: int) -> str:
    percent = round(100 * (ours / theirs - 1), 1)
    return f"{abs(percent):.1f}% {'less' if percent < 0 else 'more'}" if percent else "no gain"


def _cached_at_start(history: History, peak_held: int) -> Iterator[str]:
    *older, held = history.events["bytes"][: history.start].tolist()
    if (idle := held - sum(older)) > _NOTABLE_SHARE * peak_held:
        yield (
            f"PyTorch had {format_bytes(idle)} cached when the history starts; if an earlier peak "
            "was higher, rmm_ext would hold more too."
        )


def _gaps(history: History, usage: Usage) -> Iterator[str]:
    events = history.events
    older = events[: history.start - 1]
    without_stack = int(older["bytes"][older["origin"] == 0].sum())
    if not history.has_allocations:
        yield f"there is no history, so a leak or a spike would not show. {_RECORD}."
    elif not events["origin"][events["kind"] == Kind.ALLOCATE].any():
        yield f"the history has no stacks, so no line can be named. {_RECORD}, with its defaults."
    elif without_stack > _NOTABLE_SHARE * usage.peak.live_bytes:
        yield (
            f"{format_bytes(without_stack)} in blocks older than the history have no stack. "
            f"{_RECORD}, with room in max_entries."
        )
    if history.has_allocations and not usage.has_history:
        yield "the history is too short to show a leak or a spike. Record several steps."
    if not history.agrees_with_end or usage.peak.live_bytes > usage.peak_held_bytes:
        yield (
            "the history and the segments disagree, as after skip_actions or an edit, so these "
            "figures may be wrong."
        )
