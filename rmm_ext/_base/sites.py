"""From stacks to the lines that hold memory. The rules are in the core's site_rules.hpp."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rmm_ext._base._site_rules import library_of as library_of
from rmm_ext._base._site_rules import model_frame as model_frame
from rmm_ext._base._site_rules import package_of as package_of
from rmm_ext._base._site_rules import site_frame as site_frame


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Block(NamedTuple):
    """A live block. Only a sampled one has a weight and a stack."""

    address: int
    bytes: int  # as requested
    weight: int = (
        0  # the bytes that it stands for: more than its own if it is one small block of many
    )
    frames: tuple[Frame, ...] = ()  # innermost first
    made_in_backward: bool = False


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
    model_frame: Frame | None = None
    """The line of an installed model or framework, called from this line, that made most of it."""
    holders: tuple[str, ...] = ()
    """The variables that keep its tensors alive, largest first. Only `holders=True` finds them."""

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
    model_frames: Counter[Frame | None] = Counter()
    for holding in holdings:
        nodes[holding.node] += holding.bytes
        model_frames[model_frame(holding.frames)] += holding.bytes
    return Site(
        *frame,
        bytes=nodes.total(),
        blocks=round(sum(holding.blocks for holding in holdings)),
        library=library,
        nodes=tuple(node for node, _ in nodes.most_common() if node),
        frames=max(holdings, key=lambda holding: holding.bytes).frames,
        model_frame=next((model for model, _ in model_frames.most_common() if model), None),
    )
