"""From stacks to the lines that hold memory. The rules are in the core's site_rules.hpp."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rmm_ext._base._site_rules import library_of as library_of
from rmm_ext._base._site_rules import package_of as package_of
from rmm_ext._base._site_rules import site_frame as site_frame


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Holding(NamedTuple):
    """What the blocks of one stack add up to."""

    frames: tuple[Frame, ...]  # innermost first
    node: str  # of autograd; empty outside a backward pass
    library: str
    bytes: int
    blocks: float


@dataclass(frozen=True)
class Site:
    """A line that holds memory. Without a Python frame, `file` is empty and `line` is 0."""

    __module__ = "rmm_ext"

    file: str
    line: int
    function: str
    bytes: int
    blocks: int
    library: str
    nodes: tuple[str, ...] = ()
    """The autograd nodes that made its blocks in backward passes, largest first."""
    frames: tuple[Frame, ...] = field(default=(), repr=False)
    """The stack that holds most of it, innermost first."""

    @property
    def place(self) -> str:
        return str(Frame(self.file, self.line, self.function)) if self.file else "(no Python frame)"


def gather_sites(holdings: Iterable[Holding]) -> list[Site]:
    """One site for each line and library, largest first."""
    groups: dict[tuple[Frame, str], list[Holding]] = {}
    for holding in holdings:
        frame = site_frame(holding.frames) or Frame("", 0, holding.node)
        groups.setdefault((frame, holding.library), []).append(holding)
    sites = [_site(frame, library, group) for (frame, library), group in groups.items()]
    return sorted(sites, key=lambda site: (-site.bytes, site.file, site.line))


def _site(frame: Frame, library: str, holdings: list[Holding]) -> Site:
    nodes: Counter[str] = Counter()
    for holding in holdings:
        nodes[holding.node] += holding.bytes
    return Site(
        *frame,
        bytes=nodes.total(),
        blocks=round(sum(holding.blocks for holding in holdings)),
        library=library,
        nodes=tuple(node for node, _ in nodes.most_common() if node),
        frames=max(holdings, key=lambda holding: holding.bytes).frames,
    )
