"""Lays out stacks as a flame graph: a tree of bars, each as wide as its bytes."""

import heapq
import html
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rmm_ext._base.sites import Holding, package_of
from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.attribution import Breakdown
from rmm_ext._trace.report.wording import short_place

_LEAST_SHARE = 0.002
_MOST_LEVELS = 24
_MARKUP_BYTES = 80  # of one bar

_Key = tuple[str, str, str]  # shade, label, and the place in full


@dataclass
class Bar:
    shade: str
    label: str
    title: str
    percent: float  # of the bar above
    children: list["Bar"] = field(default_factory=list)


@dataclass
class _Node:
    bytes: int = 0
    below: dict[_Key, "_Node"] = field(default_factory=dict)


def draw(holders: Breakdown, *, budget: int) -> Bar:
    """The widest bars that take at most `budget` bytes of the page."""
    root = _Node(holders.bytes)
    for region, holding in holders.stacks:
        node = root
        for key in _path(region, holding):
            node = node.below.setdefault(key, _Node())
            node.bytes += holding.bytes

    top = Bar("all", f"all: {format_bytes(root.bytes)}", f"all: {format_bytes(root.bytes)}", 100)
    waiting: list[tuple[int, int, _Key, _Node, Bar, int]] = []
    order = itertools.count()

    def offer(node: _Node, bar: Bar) -> None:
        for key, child in node.below.items():
            heapq.heappush(waiting, (-child.bytes, next(order), key, child, bar, node.bytes))

    offer(root, top)
    while waiting:
        *_, (shade, label, place), node, parent, parent_bytes = heapq.heappop(waiting)
        title = f"{brief(place)}: {format_bytes(node.bytes)}, {node.bytes / root.bytes:.1%}"
        # Rounded down, or a full row would wrap.
        bar = Bar(shade, brief(label), title, node.bytes * 10_000 // parent_bytes / 100)
        budget -= _MARKUP_BYTES + _page_bytes(bar.label + bar.title)
        if budget < 0 or node.bytes < _LEAST_SHARE * root.bytes:
            break
        parent.children.append(bar)
        offer(node, bar)
    return top


def brief(text: str, limit: int = 160) -> str:
    """Cuts out the middle, until the text takes at most `limit` bytes of the page."""
    shown, half = text, min(len(text), limit) // 2
    while _page_bytes(shown) > limit:
        half = half * 7 // 8
        shown = f"{text[:half]}…{text[len(text) - half :]}"
    return shown


def _page_bytes(text: str) -> int:
    return len(html.escape(text).encode())


def _path(region: str, holding: Holding) -> list[_Key]:
    frameless = "backward pass" if holding.node else "no Python frame"
    path = list(_calls(holding)) or [("library", frameless, frameless)]
    if holding.node:
        path.append(("library", holding.node, f"autograd's {holding.node}"))
    if len(path) > _MOST_LEVELS:
        path[4 : 5 - _MOST_LEVELS] = [("all", "…", "more frames")]
    return [("region", f"region {region}", f"region {region}"), *path] if region else path


def _calls(holding: Holding) -> Iterator[_Key]:
    """Outermost first. A library's frames in a row are one bar, named after the last."""
    for package, frames in itertools.groupby(holding.frames[::-1], lambda f: package_of(f.file)):
        if package is None:
            yield from (("own", short_place(*frame), str(frame)) for frame in frames)
        else:
            *_, frame = frames
            yield "library", f"{package}: {short_place(*frame)}", str(frame)
