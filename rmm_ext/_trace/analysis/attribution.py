"""Adds up live blocks by where they come from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rmm_ext._base.sites import Holding, Site, gather_sites, library_of
from rmm_ext._trace.analysis.blocks import Indices
from rmm_ext._trace.format.events import Events, Origin

# These bound what is kept for each rank of a large job.
LISTED_SITES = 5
LISTED_REGIONS = 8
DRAWN_STACKS = 300


class Source(NamedTuple):
    origin: int
    is_torch: bool


class Amount(NamedTuple):
    """`bytes` and `blocks` are estimated from samples. `exact_bytes` is for regions' totals."""

    bytes: float = 0
    blocks: float = 0
    exact_bytes: float = 0


Attribution = dict[Source, Amount]


@dataclass(frozen=True)
class Breakdown:
    """The largest holders of some memory, largest first."""

    sites: tuple[Site, ...] = ()
    regions: tuple[tuple[str, int], ...] = ()
    stacks: tuple[tuple[str, Holding], ...] = ()  # each with its region
    bytes: int = 0  # of all stacks, including those that are not listed
    is_estimate: bool = False


def of_blocks(history: Events, live: Indices) -> Attribution:
    live = live[(history["origin"][live] != 0) | (history["weight"][live] != 0)]
    keys = history["origin"][live].astype(np.int64) << 1 | history["is_torch"][live]
    sizes, weights = history["bytes"][live].astype(float), history["weight"][live]
    found = np.flatnonzero(np.bincount(keys))
    sums = [
        np.bincount(keys, column)[found].tolist() for column in (sizes * weights, weights, sizes)
    ]
    sources = (Source(key >> 1, bool(key & 1)) for key in found.tolist())
    return dict(zip(sources, map(Amount, *sums), strict=True))


def increase(before: Attribution, after: Attribution) -> Attribution:
    changes = ((source, after[source], before.get(source, Amount())) for source in after)
    return {
        source: Amount(*(max(a - b, 0) for a, b in zip(now, then, strict=True)))
        for source, now, then in changes
        if now.bytes > then.bytes or now.exact_bytes > then.exact_bytes
    }


def with_block(attribution: Attribution, source: Source, size: int) -> Attribution:
    old = attribution.get(source, Amount())
    return attribution | {source: Amount(old.bytes + size, old.blocks + 1, old.exact_bytes + size)}


def break_down(attribution: Attribution, origins: Sequence[Origin]) -> Breakdown:
    regions: Counter[str] = Counter()
    stacks = []
    for (origin, is_torch), amount in attribution.items():
        frames, node, region = origins[origin]
        if region and amount.exact_bytes:
            regions[region] += round(amount.exact_bytes)
        if size := round(amount.bytes):
            library = library_of(frames, is_torch=is_torch)
            stacks.append((region, Holding(frames, node, library, size, amount.blocks)))
    stacks.sort(key=lambda stack: -stack[1].bytes)
    return Breakdown(
        tuple(gather_sites(holding for _, holding in stacks)[:LISTED_SITES]),
        tuple(regions.most_common(LISTED_REGIONS)),
        tuple(stacks[:DRAWN_STACKS]),
        sum(holding.bytes for _, holding in stacks),
        any(amount.bytes > amount.exact_bytes for amount in attribution.values()),
    )
