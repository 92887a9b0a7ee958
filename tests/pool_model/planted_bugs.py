"""Bugs that are written into a copy of the core, each behind a switch, for the model to find.

The same way makes common what only huge programs meet, in a third of the seeds.
"""

from pathlib import Path

# In a file, a piece of the source and what takes its place; `@` stands for the piece.
EDITS = [
    (
        "pool/pool.cpp",
        "&lane == block->lane",
        '@ || model::is_planted("tail-to-any-stream")',
    ),
    (
        "pool/placement/stitches.cpp",
        "space_.put(run.block, heir, stitch.block->freed_at);",
        """space_.put(run.block, heir,
                      model::is_planted("home-with-no-fence") ? 0 : stitch.block->freed_at);
           if (model::is_planted("stitch-with-no-fence")) stitch.block->freed_at = 0;""",
    ),
    (
        "pool/placement/stitches.cpp",
        "stitch->block->lane == &lane",
        '(@ || model::is_planted("parked-stitch-to-any-stream"))',
    ),
    (
        "pool/blocks/lanes.cpp",
        "  if (is_alive && !lane.blocking_handle) return",
        '  if (model::is_planted("uncovered-stream")) return;\n@',
    ),
    (
        "pools/ledger/pending_frees.cpp",
        "!no_capture && !is_beside",
        '@ && !model::is_planted("fence-in-a-capture")',
    ),
    (
        "pools/members/overflow_pages.cpp",
        "place(placed, on_device) > left.on_host",
        '@ && !model::is_planted("overflow-without-bound")',
    ),
    (
        "pools/overflow.cpp",
        "  for (const auto& member : members_.all()) member->trim();",
        '  if (!model::is_planted("overflow-beside-idle-pages"))\n@',
    ),
    (
        "pools/ledger/private_pool.cpp",
        "kind == wanted && backing->is_running()",
        """(kind == wanted || (model::is_planted("overflow-sticks") && kind.overflows &&
                              kind.region == wanted.region)) &&
           (backing->is_running() || model::is_planted("paused-mem-pool-serves"))""",
    ),
    (
        "pools/ledger/ledger.cpp",
        "if (!entry->paused) count_allocated",
        'if (!entry->paused || model::is_planted("paused-counted-twice")) count_allocated',
    ),
    (
        "pools/ledger/ledger.cpp",
        "    if (stream_device < 0)",
        '    if (model::is_planted("ignore-recorded-streams")) return;\n@',
    ),
    (
        "pool/placement/stitches.cpp",
        "limits::keeps_pages(stitch.runs.size())",
        "@ || model::forces_rare_cases()",
    ),
    (
        "pool/placement/stitches.cpp",
        "mappings_ > limits::second_mappings_kept",
        "@ || (model::forces_rare_cases() && all_.size() > 2)",
    ),
    (
        "pool/pool.cpp",
        "pages_.second_mappings() <= limits::second_mappings_kept",
        "@ && !model::forces_rare_cases()",
    ),
    (
        "profile/sampling/profile.cpp",
        "> most_fingerprints",
        "> (model::forces_rare_cases() ? 1 : most_fingerprints)",
    ),
]


def edited_source(core: Path, path: Path) -> str:
    text = path.read_text()
    for name, piece, replacement in EDITS:
        if path != core / name:
            continue
        if text.count(piece) != 1:
            raise ValueError(f"{name} no longer has `{piece}` once. Update {Path(__file__).name}.")
        text = text.replace(piece, replacement.replace("@", piece))
    return f'#line 1 "{path}"\n{text}'
