"""What `explain()` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from rmm_ext._base.sites import Block, Frame, Site
from rmm_ext._base.sizes import format_bytes

KINDS = ("parameters", "gradients", "optimizer", "activations", "other")

_RIGHT, _LEFT = 'style="text-align:right;white-space:nowrap"', 'style="text-align:left"'


class Table(NamedTuple):
    title: str
    head: str
    rows: tuple[tuple[str, int], ...]  # each label, with its bytes


class Failure(NamedTuple):
    """A request of PyTorch's that could not be served, and the GPU at that moment."""

    request_bytes: int
    total_bytes: int
    live_bytes: int
    available_bytes: int  # free or idle, and under the cap
    is_too_much_live: bool  # and not a cap, another process, or memory that is held but unused
    blocks: list[Block]
    frames: tuple[Frame, ...]  # innermost first


def tables_text(tables: tuple[Table, ...], total_bytes: int) -> str:
    """Laid out as the core's tables are, to follow them."""
    lines = []
    for title, _, rows in tables:
        lines += [f"{title}:"] * bool(rows)
        for label, size in rows:
            shown = "".join(character if character.isprintable() else "?" for character in label)
            lines.append(
                f"{format_bytes(size):>13}{(200 * size // total_bytes + 1) // 2:5}%  {shown}"
            )
    return "".join(f"\n{line}" for line in lines)


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """Where a GPU's memory is. `live_bytes` to `free_bytes` add up to total plus overflow."""

    __module__ = "rmm_ext"

    device: int
    sites: tuple[Site, ...]
    """The lines that hold the most, largest first."""
    kinds: Mapping[str, int]
    """All live bytes, as "parameters", "gradients", "optimizer", "activations" and "other"."""
    modules: Mapping[str, int]
    """Live bytes by the class of the module that owns or made them, largest first."""
    total_bytes: int
    live_bytes: Mapping[str, int]
    """By library. What no sample tells the library of is under "other"."""
    graph_bytes: int
    """Kept for CUDA graphs and `MemPool`s, and not live."""
    stranded_bytes: int
    """The unused parts of pages that have a live block."""
    idle_bytes: int
    """In pages that any request can have, and that `trim()` gives back."""
    outside_bytes: int | None
    """Of other processes, other allocators and CUDA itself. None until the GPU has been used."""
    free_bytes: int | None
    overflow_bytes: int
    """In pages that the host's memory backs."""
    paused_bytes: int
    """What a resume needs. Paused blocks are in no site and in no other count."""
    region_bytes: Mapping[str, int]
    """What each region holds, live or not."""

    # In the core's words, which are also those of the out-of-memory error.
    _text: str
    _places: tuple[tuple[str, bool], ...]  # each site's, and whether its bytes are an estimate
    _more: tuple[int, int]  # the lines past `top`, and their bytes
    _account_title: str
    _account: tuple[tuple[str, int], ...]
    _regions: tuple[tuple[str, int], ...]
    _tables: tuple[Table, ...]  # of kinds, modules and holders, which the core does not know

    def __repr__(self) -> str:
        return self._text + tables_text(self._tables, self.total_bytes)

    def _repr_html_(self) -> str:
        lines = [
            self._row(site.bytes, f"{site.blocks:,}", site.library, place, is_estimate=is_estimate)
            for site, (place, is_estimate) in zip(self.sites, self._places, strict=True)
        ]
        count, size = self._more
        lines += [self._row(size, "", "", f"{count:,} more")] * bool(count)
        title = f"The lines that hold the most on GPU {self.device}"
        title += " (~ is estimated from samples)" * any(estimate for _, estimate in self._places)
        html = _table(title, ["Blocks", "Library", "Line"], lines)
        account = Table(self._account_title, "Where", self._account)
        regions = Table("Regions and pauses", "Which", self._regions)
        for title, head, rows in (account, regions, *self._tables):
            html += _table(title, [head], [self._row(size, label) for label, size in rows])
        return html

    def _row(self, size: int, *cells: str, is_estimate: bool = False) -> str:
        figures = ("~" * is_estimate + format_bytes(size), f"{size / self.total_bytes:.0%}")
        return _cells("td", [*figures, *cells])


def _table(title: str, heads: list[str], rows: list[str]) -> str:
    if not rows:
        return ""
    # The classes keep a notebook from typesetting the dollar signs in a name.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption {_LEFT}>{escape(title)}</caption>'
        f"<thead>{_cells('th', ['Bytes', 'Share', *heads])}</thead>"
        f"<tbody>{''.join(rows)}</tbody></table>"
    )


def _cells(tag: str, texts: list[str]) -> str:
    styles = [_RIGHT] * (len(texts) - 1) + [_LEFT]
    cells = (f"<{tag} {s}>{escape(text)}</{tag}>" for s, text in zip(styles, texts, strict=True))
    return f"<tr>{''.join(cells)}</tr>"
